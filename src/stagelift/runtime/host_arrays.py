"""NumPy arrays that a graph holds or stands in for, and that Python could go on changing."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from stagelift.errors import Location
from stagelift.runtime.journal import children
from stagelift.runtime.session import (
    callers,
    current,
    here,
    is_framework,
    is_own,
    is_staged,
    local,
    refuse,
)

VIEWS = frozenset({"asarray", "reshape", "ravel", "transpose", "squeeze", "swapaxes", "flip"})
_REMEMBERED = 32  # of the arrays whose memory one may share, so that long chains stay linear
_SEARCH = 2000  # how many objects are searched for another name


def _digest(array: Any) -> int:
    return zlib.crc32(np.asarray(array).tobytes())


def note_constant(value: object) -> None:
    """Call when a framework keeps `value` itself, and reads it only after the trace."""
    if local.session is None or not isinstance(value, np.ndarray) or not value.flags.writeable:
        return
    if (key := (id(value), _digest(value))) not in local.session.at_end:
        local.session.at_end[key] = functools.partial(_check_constant, value, key[1], here())


def _check_constant(array: Any, digest: int, location: Location | None) -> None:
    if _digest(array) != digest:
        raise refuse(
            "a NumPy array is changed after this line put it in the graph, which would read its "
            "last content",
            "give this line a `.copy()` of it.",
            [location] if location else None,
        )


def note_stand_in(tensor: Any, *sharing: Any) -> Any:
    """Eager Python may have a NumPy array for `tensor`, in the memory of those in `sharing`."""
    session = current()
    if session.backend.is_traced(tensor) and session.backend.spec(tensor).shape:
        known = session.numpy_arrays
        others = [one for other in sharing for one in known.get(id(other), [other])]
        known[id(tensor)] = [tensor, *others[:_REMEMBERED]]
        session.interpret_all = True
    return tensor


def is_stand_in(value: object) -> bool:
    return local.session is not None and id(value) in local.session.numpy_arrays


def note_computed(result: Any, operands: Sequence[Any]) -> Any:
    """Arithmetic gives a NumPy array unless one of the framework's takes part."""
    tensors = list(filter(current().backend.is_tensor, operands))
    arrays = [tensor for tensor in tensors if current().backend.spec(tensor).shape]
    is_numpy = arrays and all(map(is_stand_in, arrays)) and not is_stand_in(result)
    return note_stand_in(result) if is_numpy else result


def note_view(view: Any, array: object) -> Any:
    if is_stand_in(array) and view is not array and is_stand_in(note_stand_in(view, array)):
        current().numpy_arrays[id(array)].append(view)
    return view


def note_method(result: Any, method: Any) -> Any:
    array = getattr(method, "__self__", None)
    if getattr(method, "__name__", "").strip("_") in VIEWS:
        return note_view(result, array)
    return note_stand_in(result) if is_stand_in(array) and result is not array else result


def names_of(arrays: Sequence[Any]) -> int:
    """How many variables of the running calls, and places that they lead to, hold one of these."""
    wanted, variables = set(map(id, arrays)), dict[Any, Any]()
    for frame, _ in callers():
        if not is_own(frame) and not is_framework(frame):  # One call can have several frames.
            function = frame.f_code.co_filename, frame.f_code.co_name
            variables |= {(function, name): value for name, value in frame.f_locals.items()}
    found = [value for (_, name), value in variables.items() if not name.startswith("sl_")]
    seen = set[int]()
    for value in found:
        if id(value) not in seen and len(found) < _SEARCH and not is_staged(value):
            seen.add(id(value))
            found += children(value)
    return sum(id(value) in wanted for value in found)


def check_update(value: object, can_rebind: bool = False) -> None:
    """Call before `value` is changed in place. With `+=`, its only name can take a new tensor."""
    if not is_stand_in(value):
        return
    sharing = current().numpy_arrays[id(value)]
    if not any(type(array) is np.ndarray for array in sharing):
        if hasattr(type(value), "__iadd__") or (can_rebind and names_of(sharing) <= 1):
            return
    refuse_update("a NumPy array with another name" if can_rebind else "a NumPy array")


def refuse_update(what: str = "a NumPy array") -> NoReturn:
    raise refuse(
        f"this changes in place what is, on some paths, {what}, and the graph has only a copy",
        "build a new array, as with `x = x + y` or `np.where`, or use the framework's own arrays.",
    )
