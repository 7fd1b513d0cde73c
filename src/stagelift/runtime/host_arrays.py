"""NumPy arrays that a graph holds, and that Python could go on changing."""

import zlib
from typing import Any

import numpy as np

from stagelift.runtime import plain
from stagelift.runtime.session import current, here, local, refuse


def _digest(array: Any) -> int:
    return zlib.crc32(np.asarray(array).tobytes())


def note_constant(value: object) -> None:
    """Call when a framework keeps `value` itself, and reads it only after the trace."""
    if local.session is not None and isinstance(value, np.ndarray) and value.flags.writeable:
        if (key := (id(value), _digest(value))) not in local.session.constants:
            local.session.constants[key] = value, here()


def check_constants() -> None:
    for (_, digest), (array, location) in current().constants.items():
        if _digest(array) != digest:
            raise refuse(
                "a NumPy array is changed after this line put it in the graph, which would read "
                "its last content",
                "give this line a `.copy()` of it.",
                [location] if location else None,
            )


def note_stand_in(tensor: Any) -> None:
    """`tensor` is, on some path, a NumPy array that has other names."""
    session = current()
    session.numpy_aliases[id(tensor)] = tensor
    plain.suspend(session)


def check_update(value: object) -> None:
    """Call before `value` is changed in place."""
    if local.session is not None and id(value) in local.session.numpy_aliases:
        raise refuse(
            "this changes in place what is, on some paths, a NumPy array with another name, and "
            "the graph has only a copy of it",
            "write `x = x + y` in place of `x += y`, or start from the framework's own array.",
        )
