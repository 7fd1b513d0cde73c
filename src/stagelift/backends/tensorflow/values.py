"""What is not a plain tensor: composite values, and what a `for` loop can run over."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import private, tensors
from stagelift.runtime import regions
from stagelift.runtime.backend import Parts, Rows, Source, Tensor, Tensors
from stagelift.runtime.journal import EntrySlot
from stagelift.runtime.session import refuse

COMPOSITES = (
    tf.RaggedTensor,
    tf.SparseTensor,
    tf.IndexedSlices,
    tf.data.Dataset,
    tf.experimental.Optional,
    tf.experimental.ExtensionType,
    tf.distribute.DistributedValues,
)
ITERATORS = tf.data.Iterator, private.DistributedIterator
STREAMS = tf.data.Dataset, private.DistributedDataset, *ITERATORS


@dataclass(frozen=True, eq=False)
class _ArrayType:
    """The shape of a `TensorArray`'s elements is unknown until the first write."""

    fixed: tuple[Any, ...]
    element_shape: tf.TensorShape

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, _ArrayType) and self.fixed == other.fixed
        return same and self.element_shape.is_compatible_with(other.element_shape)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.fixed)


def split(value: Any) -> Parts | None:
    """Keys leave out the sizes, so that the runtime can widen those of the parts."""
    if isinstance(value, tf.TensorArray):
        if not tf.is_symbolic_tensor(value.flow):
            return None
        key = _ArrayType((value.dtype, *private.array_type(value)), value.element_shape)
        return Parts(key, [value.flow], lambda parts: private.array_with_flow(value, *parts))
    if isinstance(value, tf.RaggedTensor):
        return _split_ragged(value)
    if isinstance(value, tf.SparseTensor):
        return _split_sparse(value)
    if isinstance(value, tf.IndexedSlices):
        fields = value.values, value.indices, value.dense_shape
        return Parts(tf.IndexedSlices, fields, lambda parts: tf.IndexedSlices(*parts))
    if isinstance(value, COMPOSITES) and isinstance(value, private.CompositeTensor):
        spec = tf.type_spec_from_value(value)
        pack = functools.partial(tf.nest.pack_sequence_as, spec, expand_composites=True)
        return Parts(spec, tf.nest.flatten(value, expand_composites=True), pack)
    return None


def write_back(array: tf.TensorArray, result: tf.TensorArray) -> tf.TensorArray:
    """Eagerly, a write changes the array itself. In a graph it would only give a new one."""
    if not (tf.is_symbolic_tensor(array.flow) and private.is_within_regions_of(array.flow.graph)):
        return result
    slot = EntrySlot(*private.flow_entry(array), "a TensorArray")
    if array.flow.graph is private.default_graph():  # It is new here, or is watched already.
        slot.set(result.flow)
    else:
        regions.write(slot, result.flow)
    return array


def _split_ragged(value: tf.RaggedTensor) -> Parts:
    if value.uniform_row_length is None:
        build = functools.partial(tf.RaggedTensor.from_row_splits, validate=False)
        return Parts(tf.RaggedTensor, [value.values, value.row_splits], lambda parts: build(*parts))
    known = value.shape[1]

    def uniform(parts: list[Any]) -> tf.RaggedTensor:
        values, width, rows = parts
        width = width if known is None else known
        return tf.RaggedTensor.from_uniform_row_length(values, width, rows, validate=False)

    fields = value.values, value.uniform_row_length, value.nrows()
    return Parts((tf.RaggedTensor, known), fields, uniform)


def _split_sparse(value: tf.SparseTensor) -> Parts:
    def rebuild(parts: list[Any]) -> tf.SparseTensor:
        indices, values, dense_shape, outline = parts
        result = tf.SparseTensor(indices, values, dense_shape)
        result.set_shape(outline.shape[1:])
        return result

    # An empty tensor carries what is known of the dense shape, which may widen like any other.
    known = vars(value)
    if "stagelift_outline" not in known:
        with private.beside(value.indices):
            sizes = [0, *(size or 0 for size in value.shape)] if value.shape.rank else [0]
            shape = tf.TensorShape([0]).concatenate(value.shape)
            empty = tf.zeros(sizes, tf.int32)
            known["stagelift_outline"] = tf.compat.v1.placeholder_with_default(empty, shape)
    fields = value.indices, value.values, value.dense_shape, known["stagelift_outline"]
    return Parts(tf.SparseTensor, fields, rebuild)


def length(tensor: Any) -> Any:
    if isinstance(tensor, tf.data.Dataset):
        size = tensor.cardinality()
        tf.debugging.assert_non_negative(size, "TypeError: the dataset's length is not known")
        return size
    if not isinstance(tensor, tf.Tensor) or tensor.shape.rank == 0:
        return len(tensor)  # which raises Python's own error
    return tf.shape(tensor)[0] if tensor.shape[0] is None else tensor.shape[0]


def rows(value: Any) -> Rows | None:
    if isinstance(value, tf.RaggedTensor):
        size = tf.cast(value.nrows(), tf.int32) if value.shape[0] is None else value.shape[0]
        return Rows(size, value.__getitem__)
    if not isinstance(value, tf.Tensor | tf.Variable) or value.shape.rank == 0:
        return None
    tensor = tf.convert_to_tensor(value)
    if tf.is_symbolic_tensor(tensor) and tensor.op.type == "Range" and tensor.dtype is tf.int32:
        return _counted(tensor)
    if not tensor.dtype.is_floating or private.in_xla():
        read = functools.partial(tensors.gather, tensor)
    else:  # The gradient of reading a row would otherwise be as large as the whole tensor.
        listed = tf.TensorArray(tensor.dtype, 0, element_shape=tensor.shape[1:]).unstack(tensor)
        read = listed.read
    return Rows(length(tensor), lambda i: tensor[i] if type(i) is int else read(i))


def _counted(tensor: Tensor) -> Rows:
    """A `tf.range` is never made, since a loop that breaks may be given a huge one."""
    start, stop, step = tensor.op.inputs
    is_plain = tf.get_static_value(start) == 0 and tf.get_static_value(step) == 1
    size = tensor.shape[0]
    if size is None:
        size = tf.maximum(stop if is_plain else -((start - stop) // step), 0)
    return Rows(size, lambda i: tf.identity(i) if is_plain else start + step * i)


class DatasetSource(Source):
    def __init__(self, stream: Any) -> None:
        if private.in_xla():
            raise refuse(
                "this loop draws from a dataset, which XLA cannot do",
                "keep the loop in a plain `tf.function`, and compile the step that it calls.",
            )
        self.iterator = stream if isinstance(stream, ITERATORS) else iter(stream)

    def advance(self) -> tuple[Tensor, Callable[[], Tensors]]:
        optional = self.iterator.get_next_as_optional()
        self.structure = optional.element_spec

        def take() -> Tensors:
            found = tf.nest.flatten(optional.get_value(), expand_composites=True)
            return [tf.stop_gradient(t) if t.dtype.is_floating else t for t in found]

        return optional.has_value(), take

    def build(self, tensors: Tensors) -> Any:
        return tf.nest.pack_sequence_as(self.structure, tensors, expand_composites=True)
