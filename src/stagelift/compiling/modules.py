"""A jitted module is an instance of a subclass, with the very same attributes as the original."""

import functools
from collections.abc import Callable
from typing import Any

from stagelift.identity.known_types import class_name
from stagelift.runtime import twins
from stagelift.source.shipping import with_source

_MODULES = {"torch.Module", "equinox.Module", "flax.Module", "tensorflow.Module", "keras.Layer"}


def is_module(value: object) -> bool:
    return not _MODULES.isdisjoint(map(class_name, type(value).__mro__))


def _entry_name(cls: type) -> str:
    """Linen calls a module only from inside its `apply`."""
    return "apply" if any(c.__module__ == "flax.linen.module" for c in cls.__mro__) else "__call__"


def entry_of(module: Any) -> Any:
    return module if (name := _entry_name(type(module))) == "__call__" else getattr(module, name)


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return entry_of(module)(*args, **kwargs)


def jitted(module: Any, static: frozenset[int | str], wrap: Callable[..., Any]) -> Any:
    original = vars(type(module)).get("stagelift_original", type(module))
    return _view(_subclass(original, static, wrap), module)


def _view(cls: type, module: Any) -> Any:
    return twins.sharing(object.__new__(cls), module)


@functools.cache
def _subclass(original: Any, static: frozenset[int | str], wrap: Callable[..., Any]) -> type:
    name = _entry_name(original)
    compiled = wrap(call_module, frozenset(p + 1 if isinstance(p, int) else p for p in static))

    @functools.wraps(getattr(original, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return compiled(_view(original, self), *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return with_source(self, jitted, (_view(original, self), static, wrap))

    members = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    cls: type = type(original)(original.__name__, (original,), members)
    # Set afterwards, as metaclasses wrap the methods that they find.
    for key, value in {
        name: method,
        "__reduce_ex__": reduce,
        "stagelift_original": original,
    }.items():
        type.__setattr__(cls, key, value)
    return cls
