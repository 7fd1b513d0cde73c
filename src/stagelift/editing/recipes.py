"""Edited functions and classes as plain data, from which pickle can make them again."""

import ast
import copyreg
import functools
import importlib
import itertools
import pickle
import types
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from stagelift.editing.callables import layers_of, rewrap
from stagelift.editing.compiling import compile_function, parse_function, publish
from stagelift.errors import EditError
from stagelift.source.closures import cells_of, defaults_of
from stagelift.source.shipping import with_source
from stagelift.source.versions import annotations_of

_RECIPES: WeakKeyDictionary[FunctionType, "Recipe"] = WeakKeyDictionary()


@dataclass(eq=False)
class Recipe:
    original: Any  # with its decorators
    text: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # new cells; a Recipe is made first
    defaults: dict[str, Any] = field(default_factory=dict)  # of new inputs

    @staticmethod
    def starting_from(outer: Any) -> "Recipe":
        """A recipe for a function that may itself have been built, and so has no name to pickle."""
        layers = layers_of(outer)
        earlier = _RECIPES.get(layers[-1])
        if earlier is None or len(layers_of(earlier.original)) != len(layers):
            return Recipe(outer)
        return Recipe(earlier.original, "", dict(earlier.values), dict(earlier.defaults))

    def __getstate__(self) -> dict[str, Any]:
        values = {
            name: _Import(value.__name__) if isinstance(value, ModuleType) else value
            for name, value in self.values.items()
        }
        return {**vars(self), "values": values}

    def make(self, made: dict["Recipe", Any]) -> Any:
        if self in made:
            return made[self]
        old: FunctionType = layers_of(self.original)[-1]
        code, file = compile_function(self.text, old, self.values)
        publish(code, file)
        new_cells = {name: CellType() for name in self.values}
        cells = cells_of(old) | new_cells
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, old.__globals__, old.__name__, None, closure)
        functools.update_wrapper(function, old)
        del function.__wrapped__  # type: ignore[attr-defined]
        function.__dict__.pop("__signature__", None)
        syntax, _ = parse_function(self.text, code.co_filename)
        _set_defaults(function, syntax.args, defaults_of(old) | self.defaults)
        _RECIPES[function] = self
        decorators = [
            compile(ast.Expression(decorator), code.co_filename, "eval")
            for decorator in reversed(syntax.decorator_list)
        ]
        made[self] = rewrap(self.original, function, decorators)
        for name, value in self.values.items():
            new_cells[name].cell_contents = value.make(made) if isinstance(value, Recipe) else value
        return made[self]


@dataclass
class _Import:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.name,)


def _set_defaults(function: FunctionType, syntax: ast.arguments, values: dict[str, Any]) -> None:
    """The defaults are the original's objects; their expressions never run again."""
    names, count = function.__code__.co_varnames, function.__code__.co_argcount
    function.__defaults__ = (
        tuple(values[n] for n in names[count - len(syntax.defaults) : count]) or None
    )
    by_name = zip(names[count:], syntax.kw_defaults, strict=False)
    function.__kwdefaults__ = {name: values[name] for name, given in by_name if given} or None
    function.__annotations__ = {
        name: value
        for name, value in annotations_of(function).items()
        if name in (*names, "return")
    }


@dataclass(eq=False)
class Blueprint:
    """A subclass, of the same name, that one edited object has to itself."""

    base: type
    methods: dict[str, Recipe]
    layers: int | None  # how many a Sequential had before its `forward` was written out

    @staticmethod
    def extending(kind: type, methods: dict[str, Recipe], layers: int | None) -> "Blueprint":
        earlier: Blueprint | None = vars(kind).get("__blueprint__")
        if earlier is None:
            return Blueprint(kind, methods, layers)
        return Blueprint(earlier.base, earlier.methods | methods, earlier.layers or layers)

    @functools.cached_property
    def made(self) -> type:
        base, made = self.base, dict[Recipe, Any]()
        members = {name: recipe.make(made) for name, recipe in self.methods.items()}
        members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        members |= {"__blueprint__": self, "__reduce_ex__": _reduce}
        if self.layers is not None:
            # Modules that edits added are not among the layers that other code counts on.
            members |= {"__getitem__": _one_layer, "__len__": _layer_count, "__iter__": _layers}
            members |= dict.fromkeys(("append", "insert", "__delitem__"), _refuse_resizing)
        return types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "made"}

    def __deepcopy__(self, memo: object) -> "Blueprint":
        return self


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    blueprint = self.__blueprint__
    maker, arguments, *state = blueprint.base.__reduce_ex__(self, max(protocol, 2))
    if maker is not copyreg.__newobj__:  # type: ignore[attr-defined]
        raise pickle.PicklingError(
            f"{blueprint.base.__name__} has its own way to pickle, which would lose the edits"
        )
    return with_source(self, _instantiate, (blueprint, *arguments[1:]), *state)


def _instantiate(blueprint: Blueprint, *arguments: Any) -> Any:
    kind: Any = blueprint.made
    return kind.__new__(kind, *arguments)


def _layer_count(self: Any) -> int:
    return int(self.__blueprint__.layers)


def _layers(self: Any) -> Any:
    return itertools.islice(self._modules.values(), len(self))


def _one_layer(self: Any, index: Any) -> Any:
    if isinstance(index, slice):
        _refuse_resizing(self)
    return self.__blueprint__.base.__getitem__(self, index)


def _refuse_resizing(self: Any, *arguments: Any) -> None:
    raise EditError(
        "an edited Sequential calls its layers one by one, so it cannot be sliced or resized; "
        "edit it again"
    )
