"""Host calls and run-time failures."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stagelift.backends.tensorflow import messages, ordering, private, tensors
from stagelift.runtime import failures, text
from stagelift.runtime.backend import Spec, Tensor, Tensors
from stagelift.runtime.session import current, here, refuse

_NO_XLA = "or leave out `jit_compile=True`."


def host_call(
    function: Callable[..., Sequence[Any]],
    active: Tensor,
    operands: Tensors,
    results: Sequence[Spec],
    pure: bool,
) -> Tensors:
    if private.in_xla():
        raise refuse(
            "this line has to run Python when the graph runs, which XLA cannot do",
            f"return the value and use it outside, {_NO_XLA}",
        )
    dtypes = [tf.as_dtype(spec.dtype) for spec in results]

    def run(is_active: Any, *arrays: Any) -> list[Any]:
        # The arrays are views of the graph's own memory.
        given = function(*map(np.array, arrays)) if is_active else map(_filler, results)
        pairs = zip(given, dtypes, strict=True)
        return [np.int32(0), *(np.asarray(value, dtype.as_numpy_dtype) for value, dtype in pairs)]

    for graph in private.function_graphs():
        graph.mark_as_unsaveable(
            f"{here()}: this line calls Python, which a SavedModel cannot hold. "
            "Use TensorFlow's own operation, such as `tf.print`."
        )
    inputs = [active, *map(_as_array, operands)]
    done, *outputs = tf.numpy_function(run, inputs, [tf.int32, *dtypes], stateful=not pure)
    if not pure:
        ordering.add_barrier(done.op)
    return [tf.ensure_shape(t, tensors.shape_of(s)) for t, s in zip(outputs, results, strict=True)]


def _filler(spec: Spec) -> Any:
    return np.zeros([size if isinstance(size, int) else 0 for size in spec.shape])


def _as_array(operand: Any) -> Tensor:
    if operand.dtype is not tf.variant:
        return tf.convert_to_tensor(operand)
    dtype = private.element_dtype(operand)
    if dtype is None:
        raise refuse("a dataset cannot be given to Python code", "pass its items one by one.")
    rows = {"input_handle": operand, "element_shape": -1, "element_dtype": dtype}
    return tf.cond(
        tf.raw_ops.TensorListLength(input_handle=operand) > 0,
        lambda: tf.raw_ops.TensorListStack(**rows),
        lambda: tf.zeros([0], dtype),
    )


def stop_if(test: Tensor | bool, message: str) -> None:
    def fail(holds: Any) -> Any:
        return tf.raw_ops.Assert(condition=holds, data=[messages.in_graph(message)])

    if test is True or not text.is_deferred(message):
        operation = fail(False if test is True else tf.logical_not(test))
    else:  # Formatting is slow, and so waits for the failure.
        operation = _producer(tf.cond(test, lambda: fail(False), tf.no_op))
    ordering.add_barrier(operation)


def _producer(result: Tensor) -> Any:
    """The branch behind the identity that `tf.cond` gives."""
    return result.op.inputs[0].op


def adopt(operations: Sequence[Any]) -> None:
    """Give TensorFlow's own assertions and prints the guarantees that Python's have."""
    for operation in operations:
        holds = _asserted(operation)
        if holds is not None and private.in_xla():
            current().has_staged = True
            error = tf.errors.InvalidArgumentError(None, None, "an assertion failed")
            failures.fail_if(tf.logical_not(holds()), error)
        elif holds is not None or operation.type == "PrintV2":
            ordering.add_barrier(operation)
        elif operation.type == "StatefulPartitionedCall":
            ordering.note_control_flow(operation, [private.called_graph(operation)])


def _asserted(operation: Any) -> Callable[[], Tensor] | None:
    guards = operation.type == "If" and "AssertGuard" in operation.name
    if guards or operation.type == "Assert":
        return lambda: operation.inputs[0]
    if operation.type == "CheckNumerics":
        return lambda: tf.reduce_all(tf.math.is_finite(operation.inputs[0]))
    return None


# XLA has no way to raise. But on a CPU it refuses to run a collective operation when there are
# no replicas, and finds that out only on reaching one. The channel keeps it from being pruned.
_FAILS = """module @stagelift_failure {
  func.func public @main(%code: tensor<1xi32>) -> tensor<2xi32> {
    %all = "stablehlo.all_gather"(%code) {
      all_gather_dim = 0 : i64,
      replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>,
      channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>
    } : (tensor<1xi32>) -> tensor<2xi32>
    return %all : tensor<2xi32>
  }
}"""
_NAMED = 3  # failures that the function's name lists


def check_in_xla(code: Tensor, reports: Sequence[Any]) -> None:
    if any(device.device_type != "CPU" for device in tf.config.get_visible_devices()):
        raise refuse(
            f"this line may fail at run time ({reports[0].text}), and XLA on an accelerator "
            "would drop the error",
            f"return a flag and test it outside, {_NO_XLA}",
            [reports[0].location] if reports[0].location else None,
        )

    def fail() -> Tensor:
        types = {"Tout": [tf.int32], "Sout": [(2,)], "platforms": ["CPU"]}
        return private.call_module([code[None]], version=9, module=_FAILS, **types)[0][1]

    tf.cond(code == 0, lambda: code, fail)
    # The function's name is the only part of XLA's error that can be chosen.
    causes = dict.fromkeys(
        f"{report.text.split()[0].rstrip(':')}_at_line_{getattr(report.location, 'line', 0)}"
        for report in reports
    )
    name = re.sub(r"\W", "_", "_or_".join(list(causes)[:_NAMED]), flags=re.ASCII)
    for graph in private.function_graphs():
        if "__may_raise_" not in graph.name:
            graph.name += f"__may_raise_{name}"
