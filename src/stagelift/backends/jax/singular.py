"""Functions whose derivative is not finite everywhere, and whose result a path may not use.

In `n = norm(x); if n > 1: x = x / n`, eager JAX never differentiates `norm` at 0. A graph does, and
gives it a cotangent of 0, which must not meet the infinite slope and become NaN.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, mlir

from stagelift.backends.jax import private
from stagelift.backends.jax.loop_rewrite import vary, varying

_ELEMENTWISE = frozenset({jnp.sqrt, jnp.cbrt, jnp.log, jnp.log2, jnp.log10, jnp.log1p, jnp.exp})
_ELEMENTWISE |= {jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.arccosh, lax.sqrt, lax.rsqrt, lax.log}
_REDUCTIONS = frozenset({jnp.linalg.norm, jnp.linalg.vector_norm, jnp.std})
_BY_ID = {id(function) for function in _ELEMENTWISE | _REDUCTIONS}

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
    x = arguments[0] if arguments and id(function) in _BY_ID else None
    if not isinstance(x, jax.core.Tracer) or not jnp.issubdtype(x.dtype, jnp.floating):
        return function(*arguments, **options)
    settings: tuple[Any, ...] = ()
    if arguments[1:] or options:
        named = inspect.signature(function).bind(*arguments, **options).arguments
        settings = tuple(named.items())[1:]
    if not all(isinstance(value, int | float | str | tuple | None) for _, value in settings):
        return function(*arguments, **options)
    return _guarded(function, settings)(x)


@functools.lru_cache(maxsize=256)
def _guarded(function: Any, settings: tuple[Any, ...]) -> Callable[[Any], Any]:
    """Each element of the operand bears on one of the result, so one slope for each will do."""
    options = dict(settings)
    plain = functools.partial(function, **options)
    guarded: Any = jax.custom_jvp(lambda x: plain(x))

    @guarded.defjvp  # type: ignore[untyped-decorator]
    def _(primals: Any, tangents: Any) -> Any:
        result, pull_back = jax.vjp(plain, *primals)
        change = _scale(*tangents, *pull_back(jnp.ones_like(result)))
        if function in _REDUCTIONS:
            change = change.sum(options.get("axis"), keepdims=options.get("keepdims", False))
        return result, change

    return jax.jit(guarded, inline=True)


def divide(left: Any, right: Any) -> Any:
    is_plain = isinstance(left, jax.Array | int | float) and not jnp.iscomplexobj(left)
    if not (is_plain and jnp.issubdtype(right.dtype, jnp.floating)):
        return left / right
    return _traced_once(left, right)


@jax.custom_jvp
def _quotient(left: Any, right: Any) -> Any:
    return left / right


def _quotient_change(position: int, tangent: Any, result: Any, left: Any, right: Any) -> Any:
    if tangent.dtype == jax.dtypes.float0:
        return jnp.zeros_like(result)
    slope = -result / right if position else jnp.ones_like(result) / right
    return _scale(tangent + jnp.zeros_like(result), slope)


_quotient.defjvps(*(functools.partial(_quotient_change, position) for position in range(2)))
_traced_once = jax.jit(_quotient, inline=True)
