"""TensorFlow's tensors in the runtime's terms: their types, and conversions between them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from stagelift.backends.tensorflow import private
from stagelift.runtime import numbers
from stagelift.runtime.backend import Spec, Tensor

ANY_RANK = (...,)


@dataclass(frozen=True)
class ListOf:
    """The dtype of a tensor list."""

    row: str

    def __str__(self) -> str:
        return "list"


def spec_of(tensor: Tensor) -> Spec:
    dtype, shape = tensor.dtype, tensor.shape
    if not isinstance(dtype, tf.DType):
        return Spec(tuple(shape), tf.as_dtype(dtype).name)
    if dtype is tf.variant and (row := private.element_dtype(tensor)) is not None:
        return Spec((), ListOf(row.name))
    return Spec(ANY_RANK if shape.rank is None else tuple(shape.as_list()), dtype.name)


def shape_of(spec: Spec) -> tf.TensorShape:
    return tf.TensorShape(None if spec.shape == ANY_RANK else spec.shape)


def placeholder(spec: Spec) -> Tensor:
    if type(spec.dtype) is not ListOf:
        return private.placeholder(tf.as_dtype(spec.dtype), shape_of(spec))
    tensor = private.placeholder(tf.variant, shape_of(spec))
    private.mark_as_list(tensor, tf.as_dtype(spec.dtype.row))
    return tensor


def convert(value: Any, spec: Spec) -> Tensor:
    if not isinstance(value, tf.Tensor):
        return _constant(value, spec)
    if value.dtype is tf.variant:
        return value
    if value.dtype.name != spec.dtype:
        value = tf.cast(value, spec.dtype)
    if spec.shape and value.shape.rank is None:  # such as a row of a list
        value = tf.ensure_shape(value, shape_of(spec))
    return value


def _constant(value: Any, spec: Spec) -> Tensor:
    if type(spec.dtype) is ListOf:
        empty = {"element_shape": -1, "max_num_elements": -1, "element_dtype": spec.dtype.row}
        return tf.raw_ops.EmptyTensorList(**empty)
    if spec.dtype == "variant":
        return tf.raw_ops.OptionalNone()
    dtype = tf.as_dtype(spec.dtype)
    if isinstance(value, np.ndarray | np.generic):
        return tf.constant(value.astype(dtype.as_numpy_dtype))
    # Only a value that no path reads has an unknown size, so it may as well be empty.
    shape = () if spec.shape == ANY_RANK else [size or 0 for size in spec.shape]
    if shape:
        return tf.fill(shape, _constant(value, spec._replace(shape=())))
    known = private.notes(private.default_graph()).constants
    key = repr(value), spec.dtype
    if key not in known:
        scalar = (
            value or "" if dtype is tf.string else np.asarray(value).astype(dtype.as_numpy_dtype)
        )
        known[key] = tf.constant(scalar, dtype)
    return known[key]


def common_spec(first: Spec, second: Spec) -> Spec | None:
    dtype = _common_dtype(first, second)
    shape = first.shape if first.shape == second.shape else _common_shape(first, second)
    if dtype is None or shape is None:
        return None
    return Spec(shape, dtype, first.weak and second.weak)


def _common_shape(first: Spec, second: Spec) -> tuple[Any, ...] | None:
    unknown = ANY_RANK in (first.shape, second.shape)
    if (first.weak or second.weak) and not unknown:
        return None  # A number that meets an array stays a number.
    if private.in_xla() and not shape_of(first).is_compatible_with(shape_of(second)):
        return None
    if unknown or len(first.shape) != len(second.shape):
        return ANY_RANK
    return tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))


def _rank(dtype: Any) -> int | None:
    """Where a dtype stands among Python's bool, int, float and complex."""
    if "complex" in str(dtype):
        return len(numbers.KINDS)
    kind = numbers.dtype_kind(dtype)
    return None if kind is None else numbers.KINDS.index(kind)


def _common_dtype(first: Spec, second: Spec) -> Any:
    if first.dtype == second.dtype:
        return first.dtype
    ours, theirs = _rank(first.dtype), _rank(second.dtype)
    if ours is None or theirs is None:
        return None
    if first.weak or second.weak:
        return (first if (ours, not first.weak) > (theirs, not second.weak) else second).dtype
    names = (name.replace("bfloat16", "float32") for name in (first.dtype, second.dtype))
    return np.promote_types(*names).name


def takes(dtype: tf.DType | None, tensor: Tensor) -> bool:
    """Whether TensorFlow would convert the Python number that `tensor` stands for to `dtype`."""
    wanted, given = dtype and _rank(dtype.name), _rank(tensor.dtype.name)
    return wanted is not None and given is not None and wanted >= given


def adaptable(tensor: Tensor) -> Tensor:
    """A copy that takes the dtype that an operation asks for, as a Python or NumPy value does."""
    copy = tf.identity(tensor)
    copy.__tf_tensor__ = partial(_adapt, copy, tensor)
    return copy


def is_adaptable(value: Any) -> bool:
    return type(value) is private.SymbolicTensor and type(value.__tf_tensor__) is partial


def _adapt(copy: Tensor, tensor: Tensor, dtype: Any = None, name: str | None = None) -> Tensor:
    if dtype != copy.dtype and takes(dtype, copy):
        return tf.cast(tensor, dtype)
    return type(copy).__tf_tensor__(copy, dtype, name)


def take(tensor: Tensor, index: Tensor) -> Tensor:
    if tensor.dtype is tf.variant:
        row = {"element_shape": -1, "element_dtype": private.element_dtype(tensor)}
        return tf.raw_ops.TensorListGetItem(input_handle=tensor, index=index, **row)
    first, last = (_constant(n, spec_of(index)) for n in (0, tensor.shape[0] - 1))
    inside = private.operation("Maximum", private.operation("Minimum", index, last), first)
    return gather(tensor, inside)


def gather(tensor: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    if tensor.dtype.is_floating or tensor.dtype.is_complex:
        tensor = tf.reshape(tensor, tf.shape(tensor))  # which makes the gradient dense
    return tf.gather(tensor, index, axis=axis)


def put(tensor: Tensor, index: Tensor, row: Tensor) -> Tensor:
    if tensor.dtype is tf.variant:
        result = tf.raw_ops.TensorListSetItem(
            input_handle=tensor, index=index, item=row, resize_if_index_out_of_bounds=True
        )
        private.mark_as_list(result, row.dtype)
        return result
    last = tensor.shape[0] - 1
    kept = tf.where(index <= last, row, tensor[last])
    return tf.tensor_scatter_nd_update(tensor, [[tf.minimum(index, last)]], [kept])
