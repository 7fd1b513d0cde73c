"""Digest installed code by its name and version, and what it holds of the user's by content."""

import functools
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

from stagelift.identity.origins import (
    STAGELIFT,
    Package,
    package_of_callable,
    package_of_module,
    package_of_namespace,
)
from stagelift.identity.values import CODE, SCALARS, Describe, ValueWalker
from stagelift.source import is_edited
from stagelift.source.modules import package_of

# A stagelift wrapper may hold, under this name, a function that lists further dependencies.
DECLARED = "__stagelift_declared__"

_IMMUTABLE_TYPE = 1 << 8
_CLASS_FACTORIES = ("types", "abc", "enum", "collections", "pydantic.main")


class LibraryWalker(ValueWalker):
    def __init__(self, describe_input: Describe | None = None) -> None:
        super().__init__(describe_input)
        self.packages: set[Package] = set()
        self.libraries: set[str] = set()  # top-level modules, the standard library's too
        self.wrappers: set[int] = set()  # ids of stagelift's own
        self.words: set[str] = set()  # attributes, and the names of library functions

    def by_version(self, package: Package, module: object, *names: object) -> None:
        self.packages.add(package)
        self.libraries.add(package_of(module))
        self.emit("installed", *package, module, *names)

    def stands_for_code(self, value: Any) -> bool:
        cls = type(value)
        if cls.__name__ in ("Random", "RandomState") and _is_global_generator(value):
            self.code(cls)
            return True
        if not callable(value) or not (package := package_of_module(cls.__module__)):
            return False
        if package == STAGELIFT and hasattr(value, "__wrapped__"):
            self._own_wrapper(value)
            return True
        return self._by_public_name(value)

    def _by_public_name(self, value: object) -> bool:
        home = getattr(value, "__module__", None)
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        if not isinstance(name, str) or not (package := package_of_module(home)):
            return False
        found: object = sys.modules.get(str(home))
        for step in name.split("."):
            found = getattr(found, "__dict__", {}).get(step)
        if getattr(found, "__func__", found) is not value:
            return False
        self.by_version(package, home, name)
        self.words.update((name, f"{home}.{name}"))
        return True

    def _own_wrapper(self, wrapper: Any, handed_out: bool = True) -> None:
        """stagelift's wrappers do what the wrapped function does; their state is not read."""
        home = getattr(wrapper, "__globals__", {}).get("__name__") or type(wrapper).__module__
        if not home.startswith("stagelift.caching"):
            self.by_version(STAGELIFT, home)
        self.code_or_value(wrapper.__wrapped__, handed_out)
        is_new = id(wrapper) not in self.wrappers
        self.wrappers.add(id(wrapper))
        if is_new and (declared := getattr(wrapper, DECLARED, None)):
            self.guards.complete = False
            self.part(f"the `depends_on` of `{wrapper.__name__}`", declared())

    def code_or_value(self, value: object, handed_out: bool = False) -> None:
        """Write a callable. Unless it is `handed_out`, it is only called, and by known code."""
        if type(value) is FunctionType:
            self.code(value, handed_out)
        elif isinstance(value, functools.partial) and without_own_wrappers(value) is not value:
            self._own_wrapper(value, handed_out)
        else:
            self.value(value)

    def library_function(self, function: FunctionType, package: Package, handed_out: bool) -> None:
        if package == STAGELIFT and hasattr(function, "__wrapped__"):
            self._own_wrapper(function, handed_out)
        elif not self._by_public_name(function) and not self.is_repeat(function):
            # The library made it at run time, usually around something of the user's.
            code, home = function.__code__, function.__globals__["__name__"]
            self.by_version(package, home, code.co_qualname, code.co_firstlineno)
            if hasattr(function, "registry") and hasattr(function, "dispatch"):
                self.value(function.registry)
                return
            cells = [self.guards.attribute(c, "cell_contents") for c in function.__closure__ or ()]
            held = *cells, function.__defaults__, vars(function).get("__wrapped__")
            self.value(held, lenient=True)

    def native_function(self, function: BuiltinFunctionType) -> None:
        owner = function.__self__
        self.emit("native", function.__name__)
        self.words.add(function.__name__)
        if owner is None or isinstance(owner, ModuleType) or _is_binding(owner):
            home = function.__module__ or getattr(owner, "__name__", None)
            self.value(sys.modules.get(home or "builtins"))
        else:
            self.value(owner)

    def library_member(self, holder: Mapping[str, Any], name: str, target: Any) -> bool:
        """Write a library's own state, such as `sys.stdout`, by its name alone."""
        if target is sys.stdout or target is sys.stderr or target is sys.modules:
            word = "sys.modules" if target is sys.modules else "stream"
            self.emit(word)
            self.words.add(word)
            return True
        if type(target) is MethodType and _is_global_generator(target.__self__):
            self.words.add(f"{type(target.__self__).__module__}.{target.__name__}")
            self.value(target)
            return True
        if package := package_of_namespace(holder):
            self.words.update((name, f"{holder['__name__']}.{name}"))
        if issubclass(type(target), CODE):
            self.code(target)
            return True
        if self.stands_for_code(target):
            return True
        patched = not package_of_module(type(target).__module__) or "Mock" in type(target).__name__
        if not package or patched or type(target) in SCALARS or target is sys.argv:
            return False
        self.by_version(package, holder["__name__"], name)
        return True


def without_own_wrappers(function: Any) -> Any:
    while package_of_callable(function) == STAGELIFT and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _is_binding(owner: object) -> bool:
    """What binding generators put in the `__self__` of a plain native function."""
    return type(owner).__name__.startswith(("PyCapsule", "pybind11"))


def is_native_class(cls: type) -> bool:
    slots = (member for member in vars(cls).values() if type(member) is WrapperDescriptorType)
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or any(s.__objclass__ is cls for s in slots)


def is_library_class(cls: type) -> bool:
    """False for one that a library made for the user, as `make_dataclass` does."""
    home = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    if home.get(cls.__name__) is cls or is_native_class(cls):
        return True
    made_to_order = cls.__module__ in _CLASS_FACTORIES or is_edited(cls)
    return not made_to_order and all(package_of_module(base.__module__) for base in cls.__mro__)


def _is_global_generator(owner: object) -> bool:
    """The state behind `random.random` and `numpy.random.rand`, which `checkpoint` tracks."""
    draws = (getattr(sys.modules.get(name), "random", None) for name in ("random", "numpy.random"))
    return any(draw is not None and owner is getattr(draw, "__self__", draw) for draw in draws)
