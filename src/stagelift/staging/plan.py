"""What is worked out once for each code object, and only when it is first needed."""

import ast
import dis
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from stagelift.analysis.accesses import Accesses
from stagelift.analysis.cfg import FlowGraph
from stagelift.analysis.liveness import Liveness
from stagelift.analysis.scopes import REFLECTIVE, Scopes, bound_name, walk_scope
from stagelift.errors import SourceError
from stagelift.source import compile_nested, mangle, source_of
from stagelift.source.collector import collector_paused
from stagelift.source.shipping import NO_FILE

# Generated code names the runtime's objects by string constants with this mark, which `link`
# replaces. So it adds no global or closure variable, and shares the original's.
MARK = "⁂sl⁂"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_GUARDS = ast.Try, ast.TryStar, ast.With
_BRANCHES = ast.If, ast.While, ast.For, ast.Match, ast.YieldFrom
_INLINED_COMPREHENSION = dis.opmap.get("LOAD_FAST_AND_CLEAR")


class Plan:
    """Holds no reference to the code, so that it dies with it."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self.source = source_of(function)
        self.node = self.source.node
        self.class_name = self.source.class_name
        shipped = code.co_filename == NO_FILE
        self.filename = self.source.filename if shipped else code.co_filename
        self.flags = code.co_flags
        self.free = code.co_freevars
        self.locals = tuple(dict.fromkeys(code.co_varnames + code.co_cellvars))
        if _INLINED_COMPREHENSION and _INLINED_COMPREHENSION in code.co_code[::2]:
            self._drop_comprehension_variables()
        self.first_parameter = code.co_varnames[0] if code.co_argcount else None
        self.suspends = bool(code.co_flags & _SUSPENDS)
        self.is_reflective = not REFLECTIVE.isdisjoint(code.co_names)
        known = function.__globals__.keys() & code.co_names
        self.shadowed = {*self.locals, *self.free, *known}  # names that are not builtins
        self.leaves: dict[Hashable, CodeType] = {}
        self._assigned: dict[ast.AST, tuple[str, ...]] = {}

    def _drop_comprehension_variables(self) -> None:
        """From 3.12 the code lists them with its own, though their scope is as it was."""
        own = set(map(self.mangled, Scopes(self.node).root.locals))
        self.locals = tuple(name for name in self.locals if name in own)

    @cached_property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body

    @cached_property
    def accesses(self) -> Accesses:
        return Accesses(self.node, graph=FlowGraph(self.node, swallowing=True))

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.accesses)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """The statement, handler or case around each statement."""
        found: dict[ast.AST, ast.AST] = {}
        pending: list[ast.AST] = list(self.body)
        for node in pending:
            for name in ("body", "orelse", "finalbody", "handlers", "cases"):
                if type(children := getattr(node, name, None)) is list:
                    found.update(dict.fromkeys(children, node))
                    pending += children
        return found

    @cached_property
    def declared(self) -> list[str]:
        """The names in `global` and `nonlocal` statements."""
        found = [n for n in walk_scope(list(self.body)) if isinstance(n, ast.Global | ast.Nonlocal)]
        return [name for statement in found for name in statement.names]

    @cached_property
    def can_be_visited(self) -> bool:
        """Whether it is a generator that branches, and that ignores how its consumer goes on."""
        if not self.flags & inspect.CO_GENERATOR:
            return False
        nodes = list(walk_scope(list(self.body)))
        statements = {node.value: node for node in nodes if type(node) is ast.Expr}
        for node in nodes:
            if isinstance(node, ast.Yield | ast.YieldFrom):
                around: ast.AST | None = statements.get(node)
                while around in self.parents and not isinstance(around, _GUARDS):
                    around = self.parents[around]
                if around is None or isinstance(around, _GUARDS):
                    return False
        return any(isinstance(node, _BRANCHES) for node in nodes)

    @cached_property
    def is_endless(self) -> bool:
        return any(type(n) is ast.While and type(n.test) is ast.Constant for n in self.body)

    def assigned(self, node: ast.AST) -> tuple[str, ...]:
        """The variables that a statement may bind or delete."""
        if node not in self._assigned:
            names = []
            for part in walk_scope([node]):
                names.append(bound_name(part))
                if isinstance(part, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
                    names += [w.target.id for w in ast.walk(part) if type(w) is ast.NamedExpr]
            self._assigned[node] = tuple(dict.fromkeys(filter(None, names)))
        return self._assigned[node]

    def mangled(self, name: str) -> str:
        return mangle(name, self.class_name)

    def compile(self, node: Any, free: Iterable[str], find: Callable[[str], Any]) -> CodeType:
        code = compile_nested(node, self.source.qualname, self.filename, free, self.flags)
        return link(code, find)


def link(code: CodeType, find: Callable[[str], Any]) -> CodeType:
    def linked(constant: Any) -> Any:
        if type(constant) is str and constant.startswith(MARK):
            return find(constant.removeprefix(MARK))
        return link(constant, find) if type(constant) is CodeType else constant

    return code.replace(co_consts=tuple(map(linked, code.co_consts)))


@dataclass(eq=False, slots=True)
class Site:
    """A place where native code can hand over to the interpreter."""

    plan: Plan
    node: Any  # a statement, or a comprehension
    operand: ast.AST | None = None  # the part that has been evaluated
    zone: ast.stmt | None = None  # the statement to finish; None for the whole function
    held: tuple[str, ...] = ()  # the variables with the open iterators and context managers
    has_exit: bool = False


class Handover(BaseException):
    """Leaves the native statements of one frame, which then goes on in the interpreter."""

    def __init__(self, site: Site, value: Any) -> None:
        self.site, self.value = site, value


@dataclass(eq=False)
class Conversion:
    plan: Plan
    codes: dict[bool, CodeType] = field(default_factory=dict)  # by whether it is interpreted


_conversions: dict[int, tuple[Any, Conversion | SourceError]] = {}


def conversion_of(function: FunctionType) -> Conversion:
    code = function.__code__
    key = id(code)
    if key not in _conversions:
        found: Conversion | SourceError
        try:
            with collector_paused():
                found = Conversion(Plan(function))
        except SourceError as error:
            found = type(error)(*error.args)  # with no traceback, which would keep the code alive
        forget = _conversions.pop
        _conversions[key] = weakref.ref(code, lambda _: forget(key, None)), found
    found = _conversions[key][1]
    if isinstance(found, SourceError):
        raise type(found)(*found.args)
    return found
