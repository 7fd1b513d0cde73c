"""The types of live objects. Nothing here runs a property, `__getattr__` or other user code."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import os
import types
from collections.abc import Hashable, Mapping
from typing import Any

from stagelift.analysis.scopes import Scopes
from stagelift.analysis.types import catalog, classes, frameworks
from stagelift.analysis.types.heap import Box, Cell
from stagelift.analysis.types.lattice import (
    ANYTHING,
    NEVER,
    OBJECT,
    Array,
    Library,
    Method,
    Tensor,
    Type,
    of,
)
from stagelift.analysis.types.names import builtin, imported, literal
from stagelift.analysis.types.program import Function, Program, Unit
from stagelift.analysis.types.transforms import PASSING_ON, Transform
from stagelift.errors import SourceError
from stagelift.source import source_of
from stagelift.source.closures import cells_of, contents, defaults_of

MAX_DEPTH = 8  # of containers in containers
_LITERALS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
# Modules whose functions are described by tables, where other Python code is read.
_DESCRIBED = frozenset({
    *catalog.FRAMEWORKS, "numpy", "stagelift", "builtins", "abc", "collections", "contextlib",
    "copy", "dataclasses", "enum", "functools", "itertools", "logging", "math", "operator", "re",
    "typing", "warnings", "json", "pathlib", "io", "sys", "inspect", "importlib", *catalog.IMPURE,
})  # fmt: skip
_AROUND_MODELS = ("OptimizedModule", "DataParallel")
_ALIASES = {"_operator": "operator", "_functools": "functools", "posix": "os", "_random": "random"}


def _is(value: object, *options: type) -> bool:
    return issubclass(type(value), options)  # `isinstance` would ask the object for `__class__`


def _root(module: object) -> str:
    root = module.partition(".")[0] if isinstance(module, str) else ""
    return _ALIASES.get(root, root)


def _library(module: object, name: str) -> Type:
    """A function that users hold is a public one, wherever it is defined."""
    module = str(module).replace("._src", "")
    return imported(f"{_ALIASES.get(module, module)}.{name}")


def _class_name(cls: type) -> str:
    return f"{type.__dict__['__module__'].__get__(cls)}.{type.__dict__['__name__'].__get__(cls)}"


def _namespace(value: object) -> Mapping[str, Any]:
    """An object's own attributes."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _mro(cls: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(cls)  # type: ignore[no-any-return]


def unwrap(value: Any) -> Any:
    """The function that a decorator says it wraps, or the model in one of PyTorch's wrappers."""
    if (name := _class_name(type(value))).startswith("torch.") and name.endswith(_AROUND_MODELS):
        return next(iter(_namespace(value)["_modules"].values()))
    return inspect.getattr_static(value, "__wrapped__", None) if not _is(value, type) else None


class Lifter:
    """`is_argument` marks what an example holds: there NumPy's arrays stand for traced ones."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._seen: dict[tuple[int, bool], tuple[object, Type]] = {}
        self._variables: dict[Hashable, Cell] = {}

    def lift(self, value: Any, is_argument: bool = False, depth: int = 0) -> Type:
        if type(value) in _LITERALS:
            return literal(value)
        key = id(value), is_argument and not _is(value, type, types.FunctionType)
        if key not in self._seen:
            if depth > MAX_DEPTH:
                return ANYTHING
            self._seen[key] = value, ANYTHING  # for an object that holds itself
            self._seen[key] = value, self._lift(value, key[1], depth + 1)
        return self._seen[key][1]

    def _lift(self, value: Any, is_argument: bool, depth: int) -> Type:
        names = [_class_name(base) for base in _mro(type(value))]
        if {"numpy.ndarray", "numpy.generic"} & {*names}:
            return of(
                Tensor("", True, shape=value.shape)
                if is_argument
                else Array("numpy.ndarray" in names)
            )
        if framework := next(filter(None, map(frameworks.tensor_class, names)), None):
            sizes = tuple(size if type(size) is int else "?" for size in value.shape)
            return of(
                Tensor(framework, is_argument, framework == "torch" and value.requires_grad, sizes)
            )
        if _is(value, types.ModuleType):
            return self._module(value, is_argument)
        if _is(value, type):
            return self._class(value)
        if _is(value, types.FunctionType):
            return self._function(value)
        if _is(value, types.MethodType):
            receiver = self.lift(value.__self__, is_argument, depth).only
            function = self.lift(value.__func__).only
            if isinstance(receiver, Box) and isinstance(function, Function | Box):
                return of(Method(receiver, function))
            return (
                imported(f"random.{value.__name__}")
                if "random.Random" in map(_class_name, _mro(type(value.__self__)))
                else ANYTHING
            )
        if _is(value, staticmethod, classmethod):
            return self._wrapper(type(value).__name__, value.__func__)
        if type(value) is property:
            return self._wrapper("property", value.fget, value.fset)
        if type(value) is functools.cached_property:
            return self._wrapper("property", value.func)
        if type(value) is functools.partial:
            return self._wrapper("partial", value.func, *value.args, **value.keywords)
        if _is(value, *_CONTAINERS) and "optax._src.base.GradientTransformation" not in names:
            return self._container(value, is_argument, depth)
        if _root(names[0]) in _DESCRIBED and names[0] != "builtins.object":
            return self._native(value, names[0], is_argument, depth)
        return self._object(value, is_argument)

    def _module(self, module: types.ModuleType, is_argument: bool) -> Type:
        name = _namespace(module).get("__name__", "")
        if name == "numpy" and is_argument:
            return of(Library(catalog.EXAMPLE_NAMESPACE))
        if _root(name) in _DESCRIBED or not str(vars(module).get("__file__")).endswith(".py"):
            return imported(name)
        box = Box("module")
        box.fields = _Variables(self, vars(module))
        return of(box)

    def _class(self, cls: type) -> Type:
        name = _class_name(cls)
        if _root(name) in _DESCRIBED:
            return imported(name)
        box, members = Box("class", name.rpartition(".")[2]), type.__dict__["__dict__"].__get__(cls)
        if "stagelift_original" in members:  # the class of a jitted module
            return self.lift(members["stagelift_original"])
        self._seen[id(cls), False] = cls, of(box)
        box.bases = [self.lift(base).only or Library("") for base in _mro(cls)[1:]]
        hidden: set[Hashable] = set()
        if fields := members.get("__dataclass_fields__"):
            box.record = {n: self._default(f) for n, f in fields.items() if f.init}
            code = getattr(members.get("__init__"), "__code__", None)
            generated = code is None or code.co_filename.startswith("<") or classes.is_layer(box)
            hidden = {"__init__", "__setattr__", "__eq__", "__repr__"} if generated else set()
            if _root(getattr(members.get("replace"), "__module__", "")) in catalog.FRAMEWORKS:
                hidden.add("replace")
        elif issubclass(cls, tuple) and "_fields" in members:
            defaults = members["_field_defaults"]
            box.record = {
                n: self.lift(defaults[n]) if n in defaults else NEVER for n in members["_fields"]
            }
            hidden = {"__new__", "_replace", *box.record}
        else:
            box.record = next(
                (b.record for b in box.bases if isinstance(b, Box) and b.record), None
            )

        def seed(key: Hashable) -> Type:
            if key not in members or key in hidden or _is(members[key], types.MemberDescriptorType):
                return NEVER
            return self.lift(members[key])

        box.seed = seed
        return of(box)

    def _default(self, field: dataclasses.Field[Any]) -> Type:
        if field.default_factory is not dataclasses.MISSING:
            return self._wrapper("factory", field.default_factory)
        return NEVER if field.default is dataclasses.MISSING else self.lift(field.default)

    def _function(self, function: types.FunctionType) -> Type:
        module = function.__globals__.get("__name__")
        if _root(module) in _DESCRIBED:
            return self._wrapping(function) or _library(module, function.__name__)
        code, inner = function.__code__, unwrap(function)
        is_installed = f"-packages{os.sep}" in code.co_filename
        if (
            is_installed
            and code.co_flags & inspect.CO_VARKEYWORDS
            and _is(inner, types.FunctionType)
        ):
            return self._transformed(PASSING_ON, self.lift(inner))
        try:
            return of(self.function(function))
        except SourceError:
            return self._wrapping(function) or ANYTHING

    def function(self, function: types.FunctionType) -> Function:
        source = source_of(function)
        closure = cells_of(function)

        def outside(name: str) -> Cell | None:
            if name in closure:
                return self._closure_cell(closure[name])
            known = name in function.__globals__ or builtin(name) == ANYTHING
            return self.variable(function.__globals__, name) if known else None

        scopes = Scopes(source.node)
        unit = Unit(
            source.filename, source.lines, scopes, outside, source.qualname, source.class_name
        )
        lifted = self.program.function(source.node, unit, None)
        self._seen[id(function), False] = function, of(lifted)
        for name, default in defaults_of(function).items():
            lifted.defaults[name] = Cell(self.lift(default))
        return lifted

    def _closure_cell(self, cell: types.CellType) -> Cell:
        if id(cell) not in self._variables:
            value = contents(cell, cell)
            self._variables[id(cell)] = Cell(ANYTHING if value is cell else self.lift(value))
        return self._variables[id(cell)]

    def variable(self, namespace: Mapping[str, Any], name: Any) -> Cell:
        key = id(namespace), name
        if key not in self._variables:
            self._variables[key] = Cell(
                self.lift(namespace[name]) if name in namespace else ANYTHING
            )
        return self._variables[key]

    def _wrapping(self, wrapper: Any) -> Type | None:
        """A library's wrapper of the user's function, such as the result of `jit`."""
        inner = unwrap(wrapper)
        lifted = NEVER if inner is None else self.lift(inner)
        if not any(isinstance(atom, Function | Box | Method) for atom in lifted.atoms):
            return None
        module = (
            wrapper.__globals__["__name__"]
            if _is(wrapper, types.FunctionType)
            else _class_name(type(wrapper))
        )
        framework = frameworks.framework_of(module)
        if not framework or (_is(wrapper, types.FunctionType) and _root(module) != "jax"):
            return lifted
        return self._transformed(Transform("wrapper", framework, traces=True, static=None), lifted)

    @staticmethod
    def _transformed(transform: Transform, function: Type) -> Type:
        box = Box("transform")
        box.transform = transform
        box.put(0, function)
        return of(box)

    def _wrapper(self, kind: str, /, *parts: Any, **keywords: Any) -> Type:
        box = Box(kind)
        box.length = len(parts)
        for key, part in (*enumerate(parts), *keywords.items()):
            box.put(key, self.lift(part))
        return of(box)

    def _container(self, value: Any, is_argument: bool, depth: int) -> Type:
        base = next(cls for cls in _CONTAINERS if _is(value, cls))
        box = Box("set" if base is frozenset else base.__name__)
        if base is dict:
            for key, item in dict.items(value):
                lifted = self.lift(key, False, depth)
                box.keys.add(lifted)
                box.own.add(lifted.constant)
                box.put(lifted.constant, self.lift(item, is_argument, depth))
            box.own.discard(None)
            if type(value) not in (dict, collections.OrderedDict):
                box.put(None, ANYTHING)
            return of(box)
        items = [self.lift(item, is_argument, depth) for item in base.__iter__(value)]
        box.written = items
        box.length = len(items) if base is tuple else None
        for position, item in enumerate(items):
            box.put(position if base is tuple else None, item)
        if type(value) is not base and isinstance(cls := self.lift(type(value)).only, Box):
            box.cls = cls
            for name, item in zip(cls.record or (), items, strict=False):
                box.put(name, item)
        return of(box)

    def _native(self, value: Any, class_name: str, is_argument: bool, depth: int) -> Type:
        """An instance of a class of Python's own or of a framework."""
        if wrapping := self._wrapping(value):
            return wrapping
        short, root = class_name.rpartition(".")[2], _root(class_name)
        if class_name.startswith("torch.nn") and short in ("Sequential", "ModuleList"):
            layers = self._container(list(vars(value)["_modules"].values()), False, depth)
            next(iter(layers.atoms)).name = short  # type: ignore[attr-defined]
            return layers
        if class_name.startswith("torch.nn") and short == "ModuleDict":
            return self._container(dict(vars(value)["_modules"]), False, depth)
        if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            owner = getattr(value, "__self__", None)
            module = getattr(value, "__module__", None) or _class_name(type(owner or value))
            if (
                owner is not None
                and not _is(owner, types.ModuleType)
                and _root(module) not in ("random", "torch")
            ):
                return ANYTHING
            return _library(module, name)
        if root in catalog.FRAMEWORKS:
            if short.lower().endswith(("dtype", "device")):
                return OBJECT
            computes = callable(value) or root == "optax" or ".distributions." in class_name
            return of(Library(f"{class_name}()")) if computes else ANYTHING
        if _is(value, range, slice, type(...)) or root in ("typing", "pathlib", "re"):
            return OBJECT
        return of(Box("opaque")) if root in ("numpy", "logging", "random") else ANYTHING

    def _object(self, value: Any, is_argument: bool) -> Type:
        cls = self.lift(type(value)).only
        if not isinstance(cls, Box):
            return OBJECT
        box, own = Box("object"), dict(_namespace(value))
        for table in ("_parameters", "_buffers", "_modules"):  # where torch keeps them
            if _is(own.get(table), dict):
                own |= own[table]
        for base in _mro(type(value)):
            for name, slot in type.__dict__["__dict__"].__get__(base).items():
                if _is(slot, types.MemberDescriptorType) and not name.startswith("__"):
                    with contextlib.suppress(AttributeError):
                        own[name] = slot.__get__(value)
        box.cls, box.own = cls, set(own)
        box.seed = lambda key: self.lift(own[key], is_argument) if key in own else NEVER
        return of(box)


class _Variables(dict[Hashable, Cell]):
    """A live module's variables, lifted when first asked for."""

    def __init__(self, lifter: Lifter, namespace: Mapping[str, Any]) -> None:
        self._lifter, self._namespace = lifter, namespace

    def __missing__(self, name: Hashable) -> Cell:
        return self._lifter.variable(self._namespace, name)
