"""Shapes whose sizes are known only when the graph runs."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stagelift.runtime import numbers, operators, text
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import is_framework, local, refuse


def _traced_size(size: Tensor) -> numbers.Number:
    return numbers.Number(numbers.scalar_of(size).tensor, int, (0, math.inf))


def _asked_by_user() -> bool:
    caller = sys._getframe(2)
    through_numpy = str(caller.f_globals.get("__name__")).startswith("numpy.")
    return local.session is not None and not (through_numpy or is_framework(caller))


class RunningShape(tf.TensorShape):  # type: ignore[misc]
    """Gives the user's code the sizes that eager code sees, and TensorFlow its usual None."""

    def __init__(self, static: tf.TensorShape, running: Callable[[], Tensor]) -> None:
        super().__init__(static)
        self.static, self.running = static, running

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return tf.cast(self.running(), dtype or tf.int32)

    def _sizes(self) -> list[Any]:
        if self.static.rank is None:
            raise refuse(
                "the rank of this tensor is known only when the graph runs",
                "give it one rank on every path, or state it with `tf.ensure_shape`.",
            )
        return [self._size(axis) for axis in range(self.static.rank)]

    def _size(self, axis: int) -> Any:
        size = self.static[axis]
        return _traced_size(self.running()[axis]) if size is None else size

    def __getitem__(self, key: Any) -> Any:
        if not _asked_by_user():
            return self.static[key]
        if not isinstance(key, slice):
            return self._size(key)
        static = self.static[key] if self.static.rank is not None else self.static
        return _shape(static, lambda: self.running()[key])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sizes() if _asked_by_user() else self.static)

    def __len__(self) -> int:
        return len(self._sizes() if self.static.rank is None and _asked_by_user() else self.static)

    def as_list(self) -> Any:
        return self._sizes() if _asked_by_user() else self.static.as_list()

    def num_elements(self) -> Any:
        return _traced_size(tf.reduce_prod(self.running())) if _asked_by_user() else None

    @property
    def rank(self) -> Any:
        known = self.static.rank is not None or not _asked_by_user()
        return self.static.rank if known else _traced_size(tf.size(self.running()))

    ndims = rank

    def __eq__(self, other: object) -> Any:
        if not _asked_by_user() or not isinstance(other, tf.TensorShape | list | tuple):
            return self.static == other
        theirs = other._sizes() if type(other) is RunningShape else list(other)
        return operators.equal(self._sizes(), theirs)

    def __ne__(self, other: object) -> Any:
        return operators.not_(self == other) if _asked_by_user() else self.static != other

    def __hash__(self) -> int:
        return hash(self.static)

    def __add__(self, other: Any) -> Any:
        return _joined(self, other) if _asked_by_user() else self.static + other

    def __radd__(self, other: Any) -> Any:
        return _joined(other, self) if _asked_by_user() else other + self.static

    def __str__(self) -> str:
        return text.defer(str, tuple(self._sizes())) if _asked_by_user() else str(self.static)


def _shape(static: tf.TensorShape, running: Callable[[], Tensor]) -> tf.TensorShape:
    return static if static.is_fully_defined() else RunningShape(static, running)


def _joined(first: Any, second: Any) -> tf.TensorShape:
    sizes = [*first, *second]
    static = tf.TensorShape([size if type(size) is int else None for size in sizes])
    return _shape(static, lambda: tf.stack([numbers.test_of(size) for size in sizes]))


def attribute(tensor: Tensor, name: str) -> Any:
    if name == "shape":
        return _shape(tensor.shape, lambda: tf.shape(tensor))
    if name == "get_shape":
        return lambda: attribute(tensor, "shape")
    if name == "ndim" and tensor.shape.rank is None:
        return attribute(tensor, "shape").rank
    return getattr(tensor, name)
