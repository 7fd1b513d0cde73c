"""What the names that a function does not bind stand for."""

import ast
import builtins
from types import FunctionType, ModuleType
from typing import Any

from stagelift.editing.objects import UNKNOWN, Attributes
from stagelift.source.closures import cells_of, contents


class Namespace:
    def __init__(
        self, function: FunctionType, owner: object, receiver: str | None, attributes: Attributes
    ) -> None:
        self.function = function
        self.owner, self.receiver = owner, receiver  # a method's object, and its name there
        self.attributes = attributes
        self.added: dict[str, Any] = {}  # values that edits brought in
        code = function.__code__
        self._cells = cells_of(function)
        self._locals = frozenset(code.co_varnames + code.co_cellvars)

    def lookup(self, name: str) -> Any:
        if name == self.receiver:
            return self.owner
        if name in self.added:
            return self.added[name]
        if name in self._cells:
            return contents(self._cells[name], UNKNOWN)
        return self.function.__globals__.get(name, vars(builtins).get(name, UNKNOWN))

    def outer_names(self) -> list[str]:
        return [*self._cells, *self.function.__globals__, *vars(builtins)]

    def is_library(self, syntax: ast.expr) -> bool:
        """Whether an expression such as `torch.nn.init` names a Python module or a class."""
        return isinstance(self._dotted(syntax), ModuleType | type)

    def works_in_place(self, callee: ast.Attribute) -> bool:
        """Whether a callee is a layer such as `nn.ReLU(inplace=True)`."""
        if getattr(callee.value, "id", "") != self.receiver:
            return False
        layer = self.attributes.get(self.owner, callee.attr)
        return getattr(layer, "__dict__", {}).get("inplace") is True

    def _dotted(self, syntax: ast.expr) -> Any:
        if isinstance(syntax, ast.Attribute):
            return self.attributes.get(self._dotted(syntax.value), syntax.attr)
        if isinstance(syntax, ast.Name) and syntax.id not in self._locals:
            return self.lookup(syntax.id)
        return UNKNOWN
