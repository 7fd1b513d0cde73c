"""Calls that converted code makes to TensorFlow, with arguments that stand for Python values."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import effects, lists, modules, private, tensors, values
from stagelift.runtime import (
    branching,
    forms,
    growing,
    looping,
    numbers,
)
from stagelift.runtime.backend import Tensor
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import current, refuse

# Their functions take a list as one tensor, except those with one of the words that follow.
_OPERATION_MODULES = ("tensorflow.python.ops.", "tensorflow.python.framework.", "keras.src.ops.")
_TAKE_STRUCTURES = (
    *("cond", "while", "case", "gradient", "map_fn", "scan", "print", "global"),
    *("identity_n", "shape_n", "accumulate_n", "tuple", "group", "function"),
)
_WRITERS = ("assign", "scatter_", "apply", "update_state", "reset_state")
_ARRAY_WRITES = frozenset({"write", "unstack", "scatter", "split"})
_DECLARE_SHAPES = frozenset({"TensorShape", "TensorSpec", "set_shape", "ensure_shape"})


def call(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    session, graph = current(), private.default_graph()
    if function is tf.autograph.experimental.set_loop_options:
        return _set_loop_options(*arguments, **options)
    if not session.has_staged:
        return _plainly(function, arguments, options)
    if all(type(region.failure) is int and not region.failure for region in session.regions):
        return _with_stand_ins(function, arguments, options)
    # Under XLA a failure waits for the function's end, and must hold back the writes until then.
    if _is_writer(function):
        write = functools.partial(_with_stand_ins, function, arguments, options)
        return branching.branch(session.active(), write, branching.constant(ABSENT))
    first = graph.num_operations()
    result = _with_stand_ins(function, arguments, options)
    if any(map(private.writes_variable, graph.get_operations()[first:])):
        raised = session.failures[-1]
        raise refuse(
            f"a variable is changed here, after the {type(raised.error).__name__} that "
            f"{raised.location} may raise, and XLA would change it all the same",
            "make the change before that line, or leave out `jit_compile=True`.",
        )
    return result


def _is_writer(function: Any) -> bool:
    if modules.has_state(getattr(function, "__self__", None)):
        return True
    return inspect.ismethod(function) and function.__name__.startswith(_WRITERS)


def _plainly(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    receiver, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    graph = private.default_graph()
    first, result = graph.num_operations(), function(*arguments, **options)
    if type(result) is private.AssignedVariable and isinstance(receiver, tf.Variable):
        return receiver  # of which the result is another name
    if isinstance(receiver, tf.TensorArray) and name in _ARRAY_WRITES:
        return values.write_back(receiver, result)
    is_graph = isinstance(receiver, tf.types.experimental.PolymorphicFunction)
    if is_graph or name.lower().startswith(("assert", "check_numerics", "print")):
        effects.adopt(graph.get_operations()[first:])
    return result


def _with_stand_ins(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    module = function.__module__ if inspect.isfunction(function) else ""
    is_operation = module.startswith(_OPERATION_MODULES)
    takes_tensors = is_operation and not any(word in name for word in _TAKE_STRUCTURES)
    if any(map(growing.grows, (*arguments, *options.values()))):
        if is_operation and name in lists.JOINS:
            return lists.JOINS[name](*arguments, **options)
        if takes_tensors:
            arguments, options = _each(arguments, options, lists.as_stacked)
    leaves = _leaves((*arguments, *options.values()))
    for leaf in leaves:
        if type(leaf) is forms.Segment:
            forms.used_whole()
    if not any(map(tensors.is_adaptable, leaves)):
        return _plainly(function, arguments, options)
    if function is tf.constant:
        return _constant(*arguments, **options)
    if name in _DECLARE_SHAPES:
        arguments, options = _each(arguments, options, _as_declared)
    elif function is tf.TensorArray and "element_shape" in options:
        options = options | {"element_shape": _as_declared(options["element_shape"])}
    try:
        return _plainly(function, arguments, options)
    except (TypeError, ValueError):
        if not takes_tensors:
            raise
    # A graph's operation takes its dtype from its first operand, even if that is a number.
    arguments, options = _each(arguments, options, functools.partial(_cast, _widest(leaves)))
    return function(*arguments, **options)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if type(value) not in (list, tuple):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


def _each(arguments: Any, options: Any, change: Callable[[Any], Any]) -> tuple[Any, Any]:
    return list(map(change, arguments)), {name: change(value) for name, value in options.items()}


def _widest(leaves: list[Any]) -> tf.DType:
    typed = [v.dtype for v in leaves if tf.is_tensor(v) and not tensors.is_adaptable(v)]
    if numeric := [dtype for dtype in typed if dtype is not tf.bool]:
        return numeric[0]
    floats = any(type(v) is float or (tf.is_tensor(v) and v.dtype.is_floating) for v in leaves)
    return tf.float32 if floats else tf.int32


def _cast(dtype: tf.DType, value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_cast(dtype, item) for item in value]
    numeric = tensors.is_adaptable(value) and value.dtype is not tf.bool
    return tf.cast(value, dtype) if numeric and tensors.takes(dtype, value) else value


def _constant(value: Any, dtype: Any = None, shape: Any = None, name: str = "Const") -> Tensor:
    dtype = dtype or (value.dtype if tf.is_tensor(value) else _widest(_leaves(value)))
    tensor = tf.identity(tf.convert_to_tensor(_cast(tf.as_dtype(dtype), value), dtype), name)
    if shape is None:
        return tensor
    return tf.fill(shape, tensor) if tensor.shape.rank == 0 else tf.reshape(tensor, shape)


def _as_declared(shape: Any) -> Any:
    if type(shape) not in (list, tuple):
        return shape
    return [None if tensors.is_adaptable(size) else size for size in shape]


def _set_loop_options(
    parallel_iterations: Any = None,
    swap_memory: Any = None,
    maximum_iterations: Any = None,
    shape_invariants: Any = (),
) -> None:
    """The first two change no result."""
    if tf.is_tensor(maximum_iterations):
        known = tf.get_static_value(maximum_iterations)
        maximum_iterations = numbers.scalar_of(maximum_iterations) if known is None else int(known)
    invariants = [
        (value, tensors.spec_of(tf.TensorSpec(shape, value.dtype)))
        for value, shape in shape_invariants
        if isinstance(value, tf.Tensor) and isinstance(shape, tf.TensorShape | list | tuple)
    ]
    current().loop_options = looping.LoopOptions(maximum_iterations, None, invariants)
