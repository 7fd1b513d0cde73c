"""Everything that the back end uses from TensorFlow's private modules."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.framework import full_type_pb2
from tensorflow.python.distribute import input_lib
from tensorflow.python.eager import record
from tensorflow.python.eager.graph_only_ops import graph_placeholder
from tensorflow.python.eager.polymorphic_function import transform
from tensorflow.python.framework import auto_control_deps, errors_impl, ops, random_seed
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
from tensorflow.python.ops import (
    cond_v2,
    control_flow_util,
    handle_data_util,
    resource_variable_ops,
    tensor_array_ops,
    while_v2,
)
from tensorflow.python.ops import control_flow_util_v2 as control_flow
from tensorflow.python.trackable import base as trackable
from tensorflow.python.trackable import data_structures

from stagelift.runtime.backend import Tensor, Tensors

SymbolicTensor, EagerTensor = ops.SymbolicTensor, ops.EagerTensor
CompositeTensor = tf.__internal__.CompositeTensor
Trackable = trackable.Trackable
AssignedVariable = resource_variable_ops._UnreadVariable
ListWrapper, DictWrapper = data_structures.ListWrapper, data_structures._DictWrapper
DistributedDataset, DistributedIterator = (
    input_lib._IterableInput,
    input_lib.DistributedIteratorBase,
)
InaccessibleTensorError = errors_impl.InaccessibleTensorError
default_graph = ops.get_default_graph
graph_transforms = transform.FUNC_GRAPH_TRANSFORMS
call_module = xla.call_module


@dataclass
class Notes:
    """What the back end remembers about one graph."""

    constants: dict[Hashable, Tensor] = field(default_factory=dict)
    barriers: set[Any] = field(default_factory=set)
    pinned: set[Any] = field(default_factory=set)


def notes(graph: Any) -> Notes:
    if not hasattr(graph, "stagelift_notes"):
        graph.stagelift_notes = Notes()
    found: Notes = graph.stagelift_notes
    return found


def in_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(default_graph()))


def function_graphs() -> Iterator[Any]:
    """The graphs of the `tf.function`s that are being traced, innermost first."""
    graph = default_graph()
    while graph.building_function:
        if not graph.is_control_flow_graph:
            yield graph
        graph = graph.outer_graph


def is_stateful(node: Any) -> bool:
    return bool(node._is_stateful)


def run_after(node: Any, earlier: Sequence[Any]) -> None:
    node._add_control_inputs(earlier)


def when_traced(action: Callable[[], None]) -> None:
    """Run `action` once the graph that is being built has all of its operations."""
    default_graph()._add_scope_exit_callback(action)


def placeholder(dtype: tf.DType, shape: tf.TensorShape) -> Tensor:
    return graph_placeholder(dtype, shape, "state")


def operation(name: str, *operands: Tensor) -> Tensor:
    """Several times quicker to add than through `tf.raw_ops`, and unseen by gradient tapes."""
    return default_graph()._create_op_internal(name, list(operands)).outputs[0]


def identity(tensor: Tensor) -> Tensor:
    copy = operation("Identity", tensor)
    handle_data_util.copy_handle_data(tensor, copy)
    return copy


def element_dtype(tensor: Tensor) -> tf.DType | None:
    """The dtype of the rows of a tensor list; None for any other variant."""
    data = handle_data_util.get_handle_data(tensor)
    held: Any = data.shape_and_type if data is not None and data.is_set else ()
    is_list = len(held) == 1 and held[0].type.type_id == full_type_pb2.TFT_ARRAY and held[0].dtype
    return tf.as_dtype(held[0].dtype) if is_list else None


def mark_as_list(tensor: Tensor, dtype: tf.DType) -> None:
    """Gradients need the dtype of the rows. Their shape stays open, since it may change."""
    data = handle_data_util.create_handle_data(tf.TensorShape(None), dtype)
    data.shape_and_type[0].type.type_id = full_type_pb2.TFT_ARRAY
    handle_data_util.set_handle_data(tensor, data)


def array_type(array: tf.TensorArray) -> tuple[int | None, bool]:
    """The size of a `TensorArray` if that is fixed and known, and whether it can grow."""
    inner = array._implementation
    size = None if inner._dynamic_size or inner._size is None else tf.get_static_value(inner._size)
    return None if size is None else int(size), bool(inner._dynamic_size)


def array_with_flow(array: tf.TensorArray, flow: Tensor) -> tf.TensorArray:
    result = tensor_array_ops.build_ta_with_new_flow(array, flow)
    result._implementation._size = array_type(array)[0]  # A traced size may be out of scope.
    return result


def flow_entry(array: tf.TensorArray) -> tuple[dict[str, Any], str]:
    """Where a `TensorArray` keeps the tensor that stands for its content."""
    return vars(array._implementation), "_flow"


def is_within_regions_of(graph: Any) -> bool:
    """Whether only staged regions lie between `graph` and the one that is being built."""
    inner = default_graph()
    while inner is not graph and hasattr(inner, "stagelift_region"):
        inner = inner.outer_graph
    return inner is graph


def called_graph(node: Any) -> Any:
    return node.graph._get_function(node.get_attr("f").name).graph


def without_gradient(tensor: Tensor, error: Exception) -> Tensor:
    """`tensor`, such that a tape which differentiates through it raises `error`."""

    def backward(*_: Any) -> None:
        raise error

    with record.stop_recording():
        copy = tf.identity(tensor)
    record.record_operation_backprop_only("NoGradient", [copy], [tensor], backward)
    return copy


def new_graph(is_loop: bool) -> Any:
    kind = control_flow.WhileBodyFuncGraph if is_loop else control_flow.CondBranchFuncGraph
    graph = _graph(kind, "body" if is_loop else "arm")
    graph.stagelift_region = True
    return graph


def _graph(kind: Any, name: str) -> Any:
    return kind(control_flow.unique_fn_name("", name), collections=default_graph()._collections)


@contextlib.contextmanager
def tracing_into(graph: Any) -> Iterator[None]:
    """As in a `tf.function`, operations on a variable keep their order and are sure to run."""
    # Under a global seed, random operations that have the same number make the same draws.
    outer, numbered = default_graph(), random_seed._graph_to_seed_dict
    numbered[graph] = numbered.get(outer, 0)
    with graph.as_default(), auto_control_deps.AutomaticControlDependencies() as order:
        yield
        if not any(map(is_stateful, graph.get_operations())):  # Spare the search for variables.
            order._n_operations = graph.num_operations()
    numbered[outer] = numbered[graph]
    graph.control_outputs.extend(order.ops_which_must_run)
    graph.collective_manager_ids_used = order.collective_manager_ids_used


def close(graph: Any, inputs: Tensors, outputs: Tensors) -> None:
    """Call inside `graph`. Its results wait for its effects, or a caller could skip those."""
    results = [graph.capture(tensor) for tensor in outputs]
    deferred = tf.nest.flatten(graph.deferred_internal_captures, expand_composites=True)
    graph.inputs = [*inputs, *graph.internal_captures, *deferred]
    done = [tf.no_op()] if graph.control_outputs else []
    taken = set(map(id, graph.inputs))  # Gradients tell inputs and results apart by identity.
    for i, result in enumerate(results):
        if done or id(result) in taken:
            results[i] = identity(result)
            run_after(results[i].op, done)
        taken.add(id(result))
    for waiting in done:
        run_after(waiting, graph.control_outputs)
    graph.outputs, graph.structured_outputs = results, list(results)
    graph.variables = graph._watched_variables


def close_body(graph: Any, state: Tensors, outputs: Tensors, one: Tensor) -> None:
    """The gradient of a loop expects its counter and its bound before the state."""
    counter, bound = (placeholder(tf.int32, tf.TensorShape(())) for _ in range(2))
    close(graph, [counter, bound, *state], [operation("AddV2", counter, one), *outputs])
    graph.outputs.insert(1, bound)
    graph.outputs += graph.inputs[len(graph.outputs) :]


def _captures(graph: Any) -> Tensors:
    deferred = [capture() for capture in graph.deferred_external_captures]
    return [*graph.external_captures, *tf.nest.flatten(deferred, expand_composites=True)]


def cond(test: Tensor, then: Any, otherwise: Any) -> Tensors:
    captures = _captures(then), _captures(otherwise)
    return list(cond_v2._build_cond(test, then, otherwise, *captures, False, False, name="if"))


def while_loop(body: Any, state: Tensors) -> Tensors:
    """`state` starts with the counter, the bound and the test."""
    first, test = [*state, *_captures(body)], _graph(control_flow.WhileCondFuncGraph, "test")
    while_v2._duplicate_body_captures_in_cond(test, body.inputs)  # all placeholders in one step
    test.outputs = [test.inputs[2]]
    shapes = [tensor.shape for tensor in body.inputs]
    with tf.control_dependencies(list(body.function_captures.control)):
        last = while_v2._build_while_op(first, test, body, shapes, 10, "while", len(first))
    return list(last[2 : len(state)])


def writes_variable(node: Any) -> bool:
    return is_stateful(node) and bool(get_read_write_resource_inputs(node)[1])


def beside(tensor: Tensor) -> Any:
    """A context in which new tensors can be used wherever `tensor` can."""
    return tensor.graph.as_default() if tf.is_symbolic_tensor(tensor) else tf.init_scope()


def with_python_function(function: Any, python: Callable[..., Any]) -> Any:
    """A `tf.function` with the settings of another."""
    return function if python is function.python_function else function._clone(python)


def layers_in(layer: Any) -> list[Any]:
    return list(layer._flatten_layers())


def storage(wrapper: Any) -> Any:
    return wrapper._storage if type(wrapper) is ListWrapper else wrapper.__wrapped__


def pin_operand(node: Any, position: int) -> None:
    with node.graph.as_default():
        pinned = identity(node.inputs[position])
    pinned.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    node._update_input(position, pinned)


def comes_from_region(graph: Any) -> bool:
    """Whether `graph` is a staged arm or loop body, or a gradient of one."""
    while graph is not None and not hasattr(graph, "stagelift_region"):
        graph = getattr(graph, "_forward_graph", None)
    return graph is not None
