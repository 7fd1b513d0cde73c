"""The TensorFlow back end."""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import (
    calls,
    effects,
    extensions,
    graphs,
    modules,
    operations,
    private,
    shapes,
    subscripts,
    tensors,
    values,
)
from stagelift.runtime import text
from stagelift.runtime.backend import Backend, Graph, Spec, Tensor, Tensors
from stagelift.source.modules import package_of

_EXCLUDING_WRAPPER = tf.autograph.experimental.do_not_convert(lambda: None).__code__
_FAULTS = tf.errors.OperatorNotAllowedInGraphError, private.InaccessibleTensorError
_COMPLAINTS = (
    "'SymbolicTensor' object has no attribute 'numpy'",
    "Cannot convert a symbolic tf.Tensor",
    "numpy() is only available when eager execution is enabled",
    "is out of scope and cannot be used here",
    "len is not well defined for a symbolic Tensor",
    "'SymbolicTensor' object cannot be interpreted as an integer",
    "not SymbolicTensor",
    "not 'SymbolicTensor'",
    "of type 'SymbolicTensor'",
)


class TensorFlowBackend(Backend):
    name = "tensorflow"
    packages = frozenset({"tensorflow", "keras", "tf_keras", "tensorflow_probability"})
    default_dtypes = MappingProxyType({bool: "bool", int: "int32", float: "float32"})
    tree_functions = tf.nest.map_structure, tf.nest.flatten, tf.nest.pack_sequence_as
    skips_untaken = True
    composites, references, streams = values.COMPOSITES, (tf.Variable,), values.STREAMS

    spec = staticmethod(tensors.spec_of)
    convert = staticmethod(tensors.convert)
    common_spec = staticmethod(tensors.common_spec)
    take = staticmethod(tensors.take)
    put = staticmethod(tensors.put)
    numpy = staticmethod(operations.numpy)
    cond = staticmethod(graphs.cond)
    while_loop = staticmethod(graphs.while_loop)
    host_call = staticmethod(effects.host_call)
    stop_if = staticmethod(effects.stop_if)
    length = staticmethod(values.length)
    rows = staticmethod(values.rows)
    split = staticmethod(values.split)
    source = staticmethod(values.DatasetSource)
    attribute = staticmethod(shapes.attribute)
    getitem = staticmethod(subscripts.getitem)
    call = staticmethod(calls.call)
    adapt_module = staticmethod(modules.converted)
    adapt = staticmethod(modules.converting_layers)

    @property
    def calls_host(self) -> bool:  # type: ignore[override]
        return not private.in_xla()

    @property
    def stops_at_failure(self) -> bool:  # type: ignore[override]
        return not private.in_xla()

    @property
    def slices_by_data(self) -> bool:  # type: ignore[override]
        return not private.in_xla()

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly() and bool(tf.inside_function())

    def is_tensor(self, value: object) -> bool:
        return issubclass(type(value), tf.Tensor)

    def is_traced(self, value: object) -> bool:
        return issubclass(type(value), (private.SymbolicTensor, tf.Variable))

    def apply(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        if function == "where":
            return operations.where(*arguments)
        if function not in operations.OPERATIONS:
            raise NotImplementedError(function)
        return operations.OPERATIONS[function](*arguments, **options)

    def trace(self, function: Callable[[Tensors], Tensors], inputs: Sequence[Spec]) -> Graph:
        return graphs.RegionGraph(function, inputs)

    def check(
        self, code: Tensor, operands: Tensors, reports: Sequence[Any], outputs: Tensors
    ) -> Tensors:
        effects.check_in_xla(code, reports)
        return outputs

    def tracing_fault(self, error: BaseException) -> bool:
        if not isinstance(error, TypeError | AttributeError | NotImplementedError | ValueError):
            return False
        said = text.words_of(error)
        return isinstance(error, _FAULTS) or any(words in said for words in _COMPLAINTS)

    def as_operand(self, scalar: Tensor, other: Tensor | None) -> Tensor:
        if other is None:
            return tensors.adaptable(scalar)
        return tf.cast(scalar, other.dtype) if tensors.takes(other.dtype, scalar) else scalar

    def as_shown(self, array: Any, spec: Spec) -> Any:
        with tf.init_scope():
            return tf.constant(array, spec.dtype)

    def list_spec(self, row: Spec) -> Spec | None:
        dtype = "variant" if type(row.dtype) is tensors.ListOf else row.dtype
        return None if private.in_xla() else Spec((), tensors.ListOf(dtype))

    def snapshot(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, tf.Tensor) else tf.convert_to_tensor(tensor)

    def detached(self, tensor: Tensor, by_item: bool) -> Tensor:
        return tf.stop_gradient(tensor)

    def rejects_none(self, error: BaseException) -> bool:
        return "None values not supported" in text.words_of(error)

    def storage(self, value: Any) -> Any:
        wrapped = type(value) in (private.ListWrapper, private.DictWrapper)
        return private.storage(value) if wrapped else value

    def manages(self, value: object) -> bool:
        """A layer builds its weights in whichever call is traced first."""
        kinds = type(value).__mro__
        ours = any(package_of(kind.__module__) in self.packages for kind in kinds)
        return ours and not isinstance(value, list | dict)

    def excludes(self, function: Any) -> bool:
        return function.__code__ is _EXCLUDING_WRAPPER


extensions.install()
BACKEND = TensorFlowBackend()
