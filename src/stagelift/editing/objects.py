"""Look into live models without running their code, and without importing a framework."""

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda self: "<unknown>"})()

_TORCH_MEMBERS = ("_modules", "_parameters", "_buffers")


def is_torch(value: object, path: str = "nn.Module") -> bool:
    """Whether `value` is an instance of a torch class. It cannot be, if torch is not loaded."""
    kind: Any = sys.modules.get("torch")
    for name in path.split("."):
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(value, kind)


def is_model(value: object) -> bool:
    """Whether `value` is a callable object with state, as a layer of any framework is."""
    return (
        callable(value)
        and hasattr(value, "__dict__")
        and not isinstance(value, type | FunctionType | MethodType | ModuleType)
    )


def class_attribute(kind: type, name: str, after: type | None = None) -> Any:
    classes = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    return next((vars(base)[name] for base in classes if name in vars(base)), UNKNOWN)


def entry_method(model: object) -> str:
    """The method that holds what calling a model does."""
    if is_torch(model):
        return "forward"
    layered = any(base.__module__.startswith("keras.") for base in type(model).__mro__)
    return "call" if layered else "__call__"


def bound(value: Any, instance: object) -> Any:
    """A class attribute as an instance sees it; unknown where that would run code."""
    if isinstance(value, FunctionType):
        return MethodType(value, instance)
    if isinstance(value, staticmethod | classmethod) or inspect.ismethoddescriptor(value):
        plain = type(value).__module__ == "builtins" or type(value).__module__.startswith("equinox")
        return value.__get__(instance, type(instance)) if plain else UNKNOWN
    return UNKNOWN if hasattr(type(value), "__get__") else value


class Attributes:
    """The attributes of live objects, as they will be once the edited model is built."""

    def __init__(self) -> None:
        self.replaced: dict[tuple[int, str], tuple[Any, Any]] = {}  # -> (owner, value)

    def get(self, owner: Any, name: str) -> Any:
        if (id(owner), name) in self.replaced:
            return self.replaced[id(owner), name][1]
        if owner is UNKNOWN:
            return UNKNOWN
        if isinstance(owner, ModuleType):
            return vars(owner).get(name, UNKNOWN)
        if isinstance(owner, type):
            value = class_attribute(owner, name)
            return getattr(owner, name) if isinstance(value, staticmethod | classmethod) else value
        own = getattr(owner, "__dict__", {})
        if name in own:
            return own[name]
        for member in _TORCH_MEMBERS:
            if name in own.get(member, ()):
                return own[member][name]
        return bound(class_attribute(type(owner), name), owner)

    def items(self, container: Any) -> dict[Any, Any] | None:
        """What a container holds, by key or position; None for anything else."""
        if isinstance(container, list | tuple):
            return dict(enumerate(container))
        if isinstance(container, dict):
            return dict(container)
        if is_torch(container, "nn.ModuleDict"):
            return self.children(container)
        if is_torch(container, "nn.ModuleList") or is_torch(container, "nn.Sequential"):
            return dict(zip(range(len(container)), self.children(container).values(), strict=False))
        return None

    def children(self, module: Any) -> dict[str, Any]:
        return {name: self.get(module, name) for name in module._modules}


def parts_of(*models: object) -> dict[int, Any]:
    """The models, and the layers and containers that they hold at any depth, by identity."""
    found: dict[int, Any] = {}
    pending = list(models)
    while pending:
        part = pending.pop()
        if id(part) not in found:
            found[id(part)] = part
            pending += (v for _, v in members(part) if isinstance(v, _HOLDERS) or is_model(v))
    return found


_HOLDERS = (list, tuple, dict)


def members(part: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(part, list | tuple):
        return enumerate(part)
    return iter((part if isinstance(part, dict) else getattr(part, "__dict__", {})).items())
