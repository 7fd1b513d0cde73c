"""Converted modules, and calls of sub-modules from converted code."""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from stagelift.backends.torch import private, recording
from stagelift.runtime import indexing, twins
from stagelift.runtime.session import is_staged
from stagelift.source.shipping import with_source

_CALLS_MODULES = ("Sequential.", "Transformer", "MultiheadAttention.__call__", "Module._call_impl")
_HOLDERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_SUBSCRIPTS = tuple(kind.__getitem__ for kind in _HOLDERS)
_classes: "weakref.WeakValueDictionary[Any, type]" = weakref.WeakValueDictionary()


def converts(function: FunctionType) -> bool:
    """Whether a function of PyTorch's own may call the user's modules or hooks, or branch."""
    name = function.__qualname__
    runs = name.endswith(("forward", "_block")) or name.startswith("Module.")
    if str(function.__module__).startswith("torch.distributions."):  # They check their arguments.
        return True
    return function in _SUBSCRIPTS or (runs and name.startswith(_CALLS_MODULES))


class Converted:
    """The first base of a converted module's class."""

    stagelift_conversion: tuple[type, Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_source(self, _blank, self.stagelift_conversion, self.__getstate__())


def _blank(original: type, convert: Any) -> Any:
    key = original, convert.keywords["recursive"]
    if (kind := _classes.get(key)) is None:
        names = [name for name in ("forward", "_call_impl") if hasattr(original, name)]
        if original.__call__ is not nn.Module.__call__:
            names.append("__call__")
        kind = _classes[key] = twins.subclass(original, names, convert, Converted)
        kind.stagelift_conversion = original, convert
    return object.__new__(kind)


def adapt(module: Any, convert: Callable[[Any], Any]) -> Any:
    """A module of a subclass that converts `forward`, and that shares all of `module`'s state."""
    if isinstance(module, Converted):
        return module
    if not isinstance(module, nn.Module):
        return None
    return twins.sharing(_blank(type(module), convert), module)


def callee(function: Any, resolve: Callable[[Any], Any]) -> Any:
    """Stands in for `Module.__call__`, which would call `forward` as it is."""
    if type(function) is MethodType:
        module, call = function.__self__, function.__func__
    else:
        module, call = function, type(function).__call__
    if call in _SUBSCRIPTS:
        return functools.partial(_item, module)
    if call is not nn.Module.__call__ or not isinstance(module, nn.Module):
        return None
    return functools.partial(_call, module, resolve)


def _item(holder: Any, key: Any) -> Any:
    if not is_staged(key):
        return holder[key]
    is_dict = isinstance(holder, nn.ModuleDict | nn.ParameterDict)
    return indexing.getitem(dict(holder.items()) if is_dict else list(holder), key)


def _call(module: Any, resolve: Any, /, *arguments: Any, **options: Any) -> Any:
    target, tracer = private.call_hooked(module), recording.current().tracer
    depth = len(tracer.module_stack)
    try:
        # The tracer notes which module each node belongs to.
        return tracer.call_module(module, resolve(target), arguments, options)
    finally:
        while len(tracer.module_stack) > depth:
            tracer.module_stack.popitem()
