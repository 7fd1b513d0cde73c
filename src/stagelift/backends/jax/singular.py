"""Functions whose derivative is not finite everywhere, and whose result a path may not use.

In `n = norm(x); if n > 1: x = x / n`, eager JAX never differentiates `norm` at 0. A graph does, and
gives it a cotangent of 0, which must not meet the infinite slope and become NaN.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, mlir

from stagelift.backends.jax import private
from stagelift.backends.jax.loop_rewrite import vary, varying

_ELEMENTWISE = {jnp.sqrt, jnp.cbrt, jnp.log, jnp.log2, jnp.log10, jnp.log1p, jnp.exp}
_ELEMENTWISE |= {jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.arccosh, lax.sqrt, lax.rsqrt, lax.log}
_BINARY = {operator.truediv, operator.pow, jnp.divide, jnp.hypot, jnp.arctan2}
_REDUCTIONS = {jnp.linalg.norm, jnp.linalg.vector_norm, jnp.std}
_OPERANDS = {id(f): 1 + (f in _BINARY) for f in _ELEMENTWISE | _BINARY | _REDUCTIONS}

_scale_p = private.Primitive("stagelift_scale")  # a tangent times a slope


def _scale(tangent: Any, slope: Any) -> Any:
    axes = varying(jax.typeof(tangent)) | varying(jax.typeof(slope))
    return _scale_p.bind(vary(tangent, axes), vary(slope, axes))


def _transposed(cotangent: Any, _: Any, slope: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    return [cotangent * jnp.where((cotangent == 0) & ~jnp.isfinite(slope), 0, slope), None]


_scale_p.def_abstract_eval(lambda tangent, slope: tangent)
_scale_p.def_impl(lax.mul)
mlir.register_lowering(_scale_p, mlir.lower_fun(lax.mul, multiple_results=False))
private.defjvp(_scale_p, lambda d, _, slope: _scale(d, slope), lambda d, tangent, _: tangent * d)
ad.primitive_transposes[_scale_p] = _transposed
private.batch_in_front(_scale_p)


def call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """`function(*arguments, **options)`, with a gradient of 0 where nothing uses the result."""
    count = _OPERANDS.get(id(function), 0)
    operands, settings = arguments[:count], tuple[Any, ...]()
    if not any(map(_is_traced_float, operands)) or not all(map(_is_real, operands)):
        return function(*arguments, **options)
    if len(arguments) != count or options:
        named = inspect.signature(function).bind(*arguments, **options).arguments
        settings = tuple(named.items())[count:]
    is_static = all(isinstance(value, int | float | str | tuple | None) for _, value in settings)
    if len(operands) < count or not is_static or not _is_small(function, operands, settings):
        return function(*arguments, **options)
    return _guarded(function, settings)(*operands)


def _is_small(function: Any, operands: Sequence[Any], settings: tuple[Any, ...]) -> bool:
    """Whether the result is a scalar or a vector. Guarding a network's layers would slow it."""
    rank = max(map(jnp.ndim, operands))
    is_total = function in _REDUCTIONS and dict(settings).get("axis") is None
    return is_total or rank <= 1


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)


def _is_real(value: Any) -> bool:
    return isinstance(value, jax.Array | int | float) and not jnp.iscomplexobj(value)


@functools.lru_cache(maxsize=256)
def _guarded(function: Any, settings: tuple[Any, ...]) -> Callable[..., Any]:
    """Each element of an operand bears on one of the result, so one slope for each will do."""
    options = dict(settings)

    def plain(*operands: Any) -> Any:
        return function(*operands, **options)

    def change(operands: Any, position: int, tangent: Any) -> Any:
        def of_one(operand: Any) -> Any:
            return plain(*operands[:position], operand, *operands[position + 1 :])

        x = operands[position]
        if function in _REDUCTIONS:
            each = _scale(tangent, jax.grad(lambda x: of_one(x).sum())(x))
            return each.sum(options.get("axis"), keepdims=options.get("keepdims", False))
        _, slope = jax.jvp(of_one, (x,), (jnp.ones_like(x),))
        return _scale(jnp.broadcast_to(tangent, slope.shape).astype(slope.dtype), slope)

    def rule(operands: Any, tangents: Any) -> Any:
        result = plain(*operands)
        moving = [(i, t) for i, t in enumerate(tangents) if type(t) is not SymbolicZero]
        changes = [change(operands, *pair) for pair in moving] or [jnp.zeros_like(result)]
        return result, functools.reduce(operator.add, changes)

    guarded = jax.custom_jvp(plain)
    guarded.defjvp(rule, symbolic_zeros=True)
    return jax.jit(guarded, inline=True)
