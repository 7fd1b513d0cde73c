"""TensorFlow's operations, under their NumPy names."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import lists, private, tensors
from stagelift.runtime import growing
from stagelift.runtime.backend import Tensor

_raw = tf.raw_ops


def _binary(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def apply(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype.is_floating:  # which a gradient tape must see
            return getattr(_raw, name)(x=x, y=y)
        return private.operation(name, x, y)

    return apply


def _trunc(x: Tensor) -> Tensor:
    return tf.where(x < 0, tf.math.ceil(x), tf.floor(x))


def _is_negative(x: Tensor) -> Tensor:
    return tf.bitcast(x, tf.int32) < 0  # also for -0.0


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    """The squares of float32 numbers fit in float64."""
    x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
    return tf.cast(tf.sqrt(x * x + y * y), tf.float32)


def _gamma(x: Tensor) -> Tensor:
    size = tf.exp(tf.math.lgamma(x))
    signed = tf.where((x < 0) & (tf.floor(x) % 2 == 1), -size, size)
    return tf.where((x <= 0) & (x == tf.floor(x)), math.nan, signed)


_SAME_NAME = "abs negative minimum maximum floor ceil rint sqrt exp expm1 log log1p sin cos tan"
_SAME_NAME += " sinh cosh tanh erf erfc lgamma nextafter logical_xor"
_INVERSE = "sin cos tan sinh cosh tanh tan2"

# For operands of one dtype.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(tf.math, name) for name in _SAME_NAME.split()},
    **{f"arc{name}": getattr(tf.math, f"a{name}") for name in _INVERSE.split()},
    "add": _binary("AddV2"),
    "subtract": _binary("Sub"),
    "multiply": _binary("Mul"),
    "divide": _binary("RealDiv"),
    "floor_divide": _binary("FloorDiv"),
    "remainder": _binary("FloorMod"),
    "fmod": _binary("TruncateMod"),
    "power": _binary("Pow"),
    "less": _binary("Less"),
    "less_equal": _binary("LessEqual"),
    "greater": _binary("Greater"),
    "greater_equal": _binary("GreaterEqual"),
    "equal": _binary("Equal"),
    "not_equal": _binary("NotEqual"),
    "logical_and": _binary("LogicalAnd"),
    "logical_or": _binary("LogicalOr"),
    "logical_not": lambda x: private.operation("LogicalNot", x),
    "bitwise_and": tf.bitwise.bitwise_and,
    "bitwise_or": tf.bitwise.bitwise_or,
    "bitwise_xor": tf.bitwise.bitwise_xor,
    "left_shift": tf.bitwise.left_shift,
    "right_shift": tf.bitwise.right_shift,
    "isnan": tf.math.is_nan,
    "isinf": tf.math.is_inf,
    "isfinite": tf.math.is_finite,
    "reshape": lambda x, shape: tf.reshape(x, list(shape)),
    "any": tf.reduce_any,
    "all": tf.reduce_all,
    "sum": tf.reduce_sum,
    "stack": tf.stack,
    "concatenate": lambda parts: tf.concat(parts, 0),
    "trunc": _trunc,
    "hypot": _hypot,
    "gamma": _gamma,
    "cbrt": lambda x: tf.sign(x) * tf.abs(x) ** (1 / 3),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: tf.cast(tf.math.log(tf.cast(x, tf.float64)) / math.log(2), x.dtype),
    "log10": lambda x: tf.cast(tf.math.log(tf.cast(x, tf.float64)) / math.log(10), x.dtype),
    "copysign": lambda x, y: tf.where(_is_negative(y), -tf.abs(x), tf.abs(x)),
}


def where(test: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """A select would broadcast its operands, and cannot take lists."""
    shape = if_true.shape
    if if_true.dtype is not tf.variant and shape.is_fully_defined() and shape == if_false.shape:
        return _raw.SelectV2(condition=test, t=if_true, e=if_false)
    return tf.cond(test, lambda: if_true, lambda: if_false)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = tf.convert_to_tensor(x)
    if ord is not None and axis is None and x.shape.rank == 2:
        axis = (0, 1)
    return tf.norm(x, "euclidean" if ord is None else ord, axis, keepdims)


def _solve(matrix: Any, right: Any) -> Tensor:
    if len(right.shape) > 1:
        return tf.linalg.solve(matrix, right)
    return tf.linalg.solve(matrix, right[:, None])[..., 0]


_NOT_IN_NUMPY_MODULE: dict[str, Callable[..., Tensor]] = {
    "linalg.norm": _norm,
    "linalg.solve": _solve,
    "linalg.inv": tf.linalg.inv,
    "linalg.det": tf.linalg.det,
    "linalg.cholesky": tf.linalg.cholesky,
    "trunc": _trunc,
    "rint": tf.math.rint,
}


def numpy(function: str, *arguments: Any, **options: Any) -> Any:
    found = _NOT_IN_NUMPY_MODULE.get(function) or getattr(tf.experimental.numpy, function, None)
    if arguments and growing.grows(arguments[0]):
        if function in lists.JOINS:
            found = lists.JOINS[function]
        else:
            arguments = lists.as_stacked(arguments[0]), *arguments[1:]
    if found is None:
        raise NotImplementedError(function)

    def as_numpy_gives(value: Any) -> Any:
        return tensors.adaptable(value) if tf.is_symbolic_tensor(value) else value

    return tf.nest.map_structure(as_numpy_gives, found(*arguments, **options))
