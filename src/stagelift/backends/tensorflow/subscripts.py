"""Subscripts with traced integers, under XLA.

XLA would compile the function anew for each value that such an index depends on, reject one that
is out of range on a path that is not taken, and clamp one that is out of range in a loop.
"""

from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import private, tensors
from stagelift.runtime import failures, numbers
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import is_staged


def _is_traced_integer(part: Any) -> bool:
    tensor = numbers.test_of(part)
    if not (is_staged(part) and tf.is_tensor(tensor)):
        return False
    return bool(tensor.shape.rank == 0 and tensor.dtype.is_integer)


def getitem(tensor: Tensor, key: Any) -> Any:
    parts = list(key) if type(key) is tuple else [key]
    plain = [part for part in parts if not _is_traced_integer(part)]
    if not private.in_xla() or tensor.shape.rank is None or len(plain) == len(parts):
        return NotImplemented
    bounds = [(p.start, p.stop, p.step) if type(p) is slice else (p,) for p in plain]
    if any(is_staged(bound) for some in bounds for bound in some):
        return NotImplemented
    skipped = tensor.shape.rank - sum(part is not None and part is not ... for part in parts)
    axis = 0
    for part in parts:
        if _is_traced_integer(part):
            tensor = tensors.gather(tensor, _checked(part, tensor, axis), axis)
        else:
            axis += skipped if part is ... else part is not None
    return tensor[tuple(plain)] if plain else tensor


def _checked(part: Any, tensor: Tensor, axis: int) -> Tensor:
    index, size = tf.cast(numbers.test_of(part), tf.int32), tensor.shape[axis]
    low, high = numbers.bounds_of(part if type(part) is numbers.Number else numbers.scalar_of(part))
    if size is not None and 0 <= low <= high < size:
        return index
    size = tf.shape(tensor)[axis] if size is None else size
    error = tf.errors.InvalidArgumentError(None, None, "an index is out of bounds")
    failures.fail_if((index >= size) | (index < -size), error)
    return tf.clip_by_value(tf.where(index < 0, index + size, index), 0, size - 1)
