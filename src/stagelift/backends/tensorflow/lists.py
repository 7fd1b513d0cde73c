"""Makes one tensor of a list whose length is traced."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import private, tensors
from stagelift.runtime import branching, forms, growing, layout, looping, packing, sequences
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import refuse


def _as_list_tensor(items: list[Any]) -> tuple[Tensor, tf.DType, tf.TensorShape]:
    try:
        segment = packing.stack(items)
    except forms.Mismatch:
        segment = None
    if segment is None or not isinstance(forms.expand(segment.element), forms.Scalar | forms.Array):
        raise refuse(
            "a list whose length depends on a traced value is given to TensorFlow, and its items "
            "are not tensors or numbers of one type",
            "keep one list for each field of the items.",
        )
    spec = layout.specs(segment.element)[0]
    whole = tf.raw_ops.TensorListResize(input_handle=segment.buffers[0], size=segment.length)
    private.mark_as_list(whole, tf.as_dtype(spec.dtype))
    return whole, tf.as_dtype(spec.dtype), tensors.shape_of(spec)


def _sizes(shape: tf.TensorShape) -> Any:
    return (
        -1 if shape.rank is None else tf.constant([-1 if n is None else n for n in shape], tf.int32)
    )


def as_stacked(value: Any) -> Any:
    return _stack(value) if growing.grows(value) else value


def _stack(
    values: list[Any] | None = None, axis: int = 0, name: Any = None, x: Any = None
) -> Tensor:
    whole, dtype, shape = _as_list_tensor(values or x)
    stacked = tf.raw_ops.TensorListStack(
        input_handle=whole, element_shape=_sizes(shape), element_dtype=dtype
    )
    stacked.set_shape(tf.TensorShape([None]).concatenate(shape))
    return tf.experimental.numpy.moveaxis(stacked, 0, axis) if axis else stacked


def _concat(values: list[Any], axis: int = 0, name: Any = None) -> Tensor:
    if axis:
        move = tf.experimental.numpy.moveaxis
        return move(_concat(_mapped(values, lambda item: move(item, axis, 0))), 0, axis)
    whole, dtype, shape = _as_list_tensor(values)
    shape = tf.TensorShape([None]).concatenate(shape[1:])
    joined, _ = tf.raw_ops.TensorListConcatV2(
        input_handle=whole,
        element_shape=_sizes(shape),
        leading_dims=tf.zeros([0], tf.int64),
        element_dtype=dtype,
    )
    joined.set_shape(shape)
    return joined


def _mapped(items: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    results: list[Any] = []

    def visit(index: Any) -> bool:
        branching.touch(results).append(change(growing.item(items, index)))
        return False

    looping.search(sequences.length(items), visit)
    return results


JOINS: dict[str, Callable[..., Tensor]] = {
    "stack": _stack,
    "concat": _concat,
    "concatenate": _concat,
    "add_n": lambda inputs, name=None: tf.reduce_sum(_stack(inputs), 0),
}
