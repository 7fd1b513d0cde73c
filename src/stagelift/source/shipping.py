"""Source for functions that were pickled by value, whose code no longer names a file."""

import gc
import linecache
from types import FunctionType
from typing import Any

from stagelift.source.nesting import nested_code

NO_FILE = "<dynamic-code>"  # cloudpickle's name
received: list[str] = []  # their names in `linecache`, the latest last


class Shipment:
    """Pickles as the text of the files behind a function and the helpers that it names."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        names = {name for function in _reachable(self.function) for name in _files_of(function)}
        texts = {name: linecache.getlines(name) for name in sorted(names)}
        return _receive, (self.function, texts)


def _files_of(function: FunctionType) -> list[str]:
    name = function.__code__.co_filename
    return received if name == NO_FILE else [name]


def _reachable(root: Any) -> list[FunctionType]:
    """The functions of `root`'s own module that it may call. Others are pickled by name."""
    found, seen, home = [root], {id(root)}, getattr(root, "__module__", None)
    for value in found:
        inside = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "func")]
        if type(value) is FunctionType:
            codes = value.__code__, *nested_code(value.__code__)
            inside += [value.__globals__.get(name) for code in codes for name in code.co_names]
            inside += gc.get_referents(*value.__closure__ or ())
        inside += vars(value).values() if isinstance(value, type) else [type(value)]
        for child in inside:
            if id(child) not in seen and getattr(child, "__module__", None) in (home, "__main__"):
                seen.add(id(child))
                found.append(child)
    return [value for value in found if type(value) is FunctionType]


def _receive(function: Any, texts: dict[str, list[str]]) -> Shipment:
    for filename, lines in texts.items():
        name = f"{filename} (as pickled, {hash(tuple(lines)) & 0xFFFFFFFF:08x})"
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
        if name not in received:
            received.append(name)
    return Shipment(function)
