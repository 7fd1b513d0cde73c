"""Source for functions that were pickled by value, whose code no longer names a file."""

import functools
import gc
import linecache
import sys
import traceback
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from stagelift.source.nesting import nested_code

NO_FILE = "<dynamic-code>"  # cloudpickle's name
received: list[str] = []  # their names in `linecache`, the latest last
_HOLDERS = dict, list, tuple, MethodType, functools.partial, property, classmethod, staticmethod


class Shipment:
    """Pickles a function together with its source."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return with_source(self.function, Shipment, (self.function,))


def with_source(root: Any, maker: Any, arguments: Any, *state: Any) -> tuple[Any, ...]:
    """A result for `__reduce__` that adds the text of the files behind `root` and its helpers.

    Only cloudpickle is given it. Others name their code, and a saved model must not hold a script.
    """
    frames = traceback.walk_stack(sys._getframe())
    if not any("cloudpickle" in str(frame.f_globals.get("__name__")) for frame, _ in frames):
        return maker, arguments, *state
    names = {name for function in _reachable(root) for name in _files_of(function)}
    texts = {name: linecache.getlines(name) for name in sorted(names)}
    return _receive, (texts, maker, arguments), *state


def _files_of(function: FunctionType) -> list[str]:
    name = function.__code__.co_filename
    return received if name == NO_FILE else [name]


def _reachable(root: Any) -> list[FunctionType]:
    """The functions of `root`'s own module that it may call. Others are pickled by name."""
    found, seen = [root], {id(root)}
    homes = getattr(root, "__module__", None) or "__main__", "__main__"
    for value in found:
        for child in _parts(value):
            is_holder = isinstance(child, _HOLDERS) or _is_layer(child)
            if id(child) not in seen and (is_holder or getattr(child, "__module__", None) in homes):
                seen.add(id(child))
                found.append(child)
    return [value for value in found if type(value) is FunctionType]


def _is_layer(value: object) -> bool:
    """A library's container of layers, or its wrapper of a function, may hold the user's."""
    return callable(value) and not isinstance(value, type | FunctionType)


def _parts(value: Any) -> list[Any]:
    parts = [*getattr(value, "__dict__", {}).values(), type(value)]
    if type(value) is FunctionType:
        codes = value.__code__, *nested_code(value.__code__)
        parts += [value.__globals__.get(name) for code in codes for name in code.co_names]
        parts += gc.get_referents(*value.__closure__ or ())
    elif isinstance(value, _HOLDERS):
        parts += gc.get_referents(value)
    return [*parts, *value.__bases__] if isinstance(value, type) else parts


def _receive(texts: dict[str, list[str]], maker: Callable[..., Any], arguments: Any) -> Any:
    for filename, lines in texts.items():
        name = f"{filename} (as pickled, {hash(tuple(lines)) & 0xFFFFFFFF:08x})"
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
        if name not in received:
            received.append(name)
    return maker(*arguments)
