"""Calls from a JAX program back to Python: effects, and the check that raises its errors.

JAX's own callbacks cannot be ordered under `vmap`, sit in a batched `cond` or be differentiated.
One primitive does all three, because it takes the lanes that are to run as an operand.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from stagelift.backends.jax import private
from stagelift.backends.jax.private import Effect
from stagelift.errors import StagingError


class InOrder(Effect):
    """Host calls and checks run in program order, so nothing follows a failure."""


class Acts(Effect):
    """A host call, unlike a check, must also keep its order from one program to the next."""


IN_ORDER, ACTS = InOrder(), Acts()
private.allow_everywhere(InOrder)
private.allow_everywhere(Acts)
private.keep_in_order(InOrder)
private.keep_inside_scans(IN_ORDER)
private.keep_out_of_loop_tests(IN_ORDER)
private.keep_fast_dispatch(IN_ORDER, unless=ACTS)
private.finish_before_returning(IN_ORDER)


def host_call(
    function: Callable[..., Sequence[Any]],
    active: Any,
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    pure: bool = False,
) -> list[Array]:
    """Run `function` on the operands as NumPy arrays where `active`; elsewhere give zeros.

    Under `vmap` it runs lane by lane, or once if neither `active` nor an operand is mapped.
    """
    return _bind(function, active, operands, results, () if pure else (IN_ORDER, ACTS))


class Raiser:
    def __init__(self, reports: Sequence[Any]) -> None:
        self.reports = reports

    def __call__(self, code: int, *values: Any) -> NoReturn:
        raise RuntimeError(self.reports[code - 1](*values))


class Check:
    """The host function of a check, by which `jit` knows one."""

    def __init__(self, report: Callable[..., object]) -> None:
        self.report = report

    def __call__(self, code: Any, *values: Any) -> list[Any]:
        self.report(int(code), *values)
        return []


def check(
    code: Any, operands: Sequence[Any], report: Callable[..., object], outputs: Sequence[Array]
) -> list[Array]:
    """Fail the program with what `report(code, *operands)` raises, if `code` is not zero."""
    _bind(Check(report), code != 0, [code, *operands], [], (IN_ORDER,))
    return list(outputs)


def _bind(
    function: Any, active: Any, operands: Sequence[Any], results: Sequence[Any], marks: Any
) -> list[Array]:
    types = tuple((tuple(r.shape), jax.dtypes.canonicalize_dtype(r.dtype)) for r in results)
    arrays = [jnp.asarray(active, bool), *map(jnp.asarray, operands)]
    return list(host_p.bind(*arrays, function=function, results=types, marks=marks))


# The axes of `active` are lanes. They lead every operand too, with size 1 where it is shared.
host_p = private.Primitive("stagelift_host_call")
# The same, but it visits the host even when no lane is active.
_visit_p = private.Primitive("stagelift_host_visit")


def _result_types(*avals: Any, function: Any, results: Any, marks: Any) -> tuple[Any, Any]:
    varying = frozenset().union(*(aval.mat.varying for aval in avals))
    lanes, mat = avals[0].shape, avals[0].mat.update(varying=varying)
    types: list[Any] = [jax.core.ShapedArray(lanes + shape, dtype) for shape, dtype in results]
    if varying:
        sharding = avals[0].sharding
        types = [t.update(sharding=sharding.update(spec=()), manual_axis_type=mat) for t in types]
    return types, set(marks)


def _run_lanes(function: Any, results: Any, active: Any, *operands: Any) -> list[Any]:
    active = np.asarray(active)
    arrays = [np.broadcast_to(x, active.shape + x.shape[active.ndim :]) for x in operands]
    outputs = [np.zeros(active.shape + shape, dtype) for shape, dtype in results]
    for lane in map(tuple, np.argwhere(active)):
        # Copies, since the function may keep or change them and XLA reuses its buffers.
        values = function(*(np.array(array[lane]) for array in arrays))
        for output, value, result in zip(outputs, values if results else (), results, strict=True):
            output[lane] = _as_result(np.asarray(value), *result)
    return outputs


def _as_result(value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    whole = value.dtype.kind in "iu" and dtype.kind in "iu"
    if value.shape != shape or not (whole or np.can_cast(value.dtype, dtype, "same_kind")):
        given = f"{value.dtype}{list(value.shape)}"
        raise TypeError(f"a host call returned {given}, not {dtype}{list(shape)}")
    result = value.astype(dtype)
    if whole and (result != value).any():
        raise OverflowError(f"a host call returned {value}, which does not fit in {dtype}")
    return result


def _run_now(*arrays: Any, function: Any, results: Any, marks: Any) -> list[Array]:
    try:
        return list(map(jnp.asarray, _run_lanes(function, results, *arrays)))
    except Exception as error:
        raise jax.errors.JaxRuntimeError(f"{type(error).__name__}: {error}") from error


def _visit_if_active(active: Array, *operands: Array, **params: Any) -> Any:
    types, _ = _result_types(*map(jax.typeof, (active, *operands)), **params)
    return lax.cond(
        active.any(),
        lambda: _visit_p.bind(active, *operands, **params),
        lambda: list(map(ad.zeros_like_aval, types)),
    )


def _lower_visit(ctx: Any, *values: Any, function: Any, results: Any, marks: Any) -> Any:
    ordered = IN_ORDER in marks
    outputs, token, _ = mlir.emit_python_callback(
        ctx,
        partial(_run_lanes, function, results),
        ctx.tokens_in.get(IN_ORDER) if ordered else None,
        values,
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=ordered,
        returns_token=ordered,
        sharding=private.callback_sharding(ctx.module_context.axis_context, None, ctx.avals_out),
    )
    if ordered:
        ctx.set_tokens_out(mlir.TokenSet({IN_ORDER: token}))
    return outputs


def _batch(arrays: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    sizes = [size] + [1] * (len(arrays) - 1)
    outputs = host_p.bind(*map(batching.bdim_at_front, arrays, axes, sizes), **params)
    return outputs, [0] * len(outputs)


def _differentiate(primals: Any, tangents: Any, **params: Any) -> tuple[Any, list[Any]]:
    outputs = host_p.bind(*primals, **params)
    moving = [t for t in tangents if type(t) is not ad.Zero and t.dtype != jax.dtypes.float0]
    error = StagingError(
        "the result of a host call is differentiated, but Python code has no derivative",
        "pass its arguments through jax.lax.stop_gradient, or give it a rule with jax.custom_jvp",
        private.user_stack(),
    )
    return outputs, [
        refuse(error, aval, *moving)
        if moving and aval.dtype != jax.dtypes.float0
        else ad.Zero(aval)
        for aval in (jax.typeof(output).to_tangent_aval() for output in outputs)
    ]


for _primitive in (host_p, _visit_p):
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_result_types)
host_p.def_impl(_run_now)
mlir.register_lowering(host_p, mlir.lower_fun(_visit_if_active), cacheable=False)
mlir.register_lowering(_visit_p, _lower_visit, cacheable=False)
batching.primitive_batchers[host_p] = _batch
ad.primitive_jvps[host_p] = _differentiate


def refuse(error: StagingError, aval: Any, *sources: Any) -> Any:
    """A value that cannot be had. `error` is raised only if the program turns out to need it."""
    return _refuse_p.bind(*sources, error=error, aval=aval)


def _raise(*_: Any, error: StagingError, aval: Any) -> NoReturn:
    raise error


def _transpose_refusal(cotangent: Any, *sources: Any, error: StagingError, aval: Any) -> Any:
    if type(cotangent) is not ad.Zero:
        raise error
    return [None] * len(sources)


_refuse_p = private.Primitive("stagelift_refuse")
_refuse_p.def_abstract_eval(lambda *_, error, aval: aval)
_refuse_p.def_impl(_raise)
mlir.register_lowering(_refuse_p, _raise)
ad.primitive_transposes[_refuse_p] = _transpose_refusal
ad.primitive_jvps[_refuse_p] = lambda primals, tangents, error, aval: (
    refuse(error, aval, *primals),
    refuse(error, aval.to_tangent_aval(), *map(ad.instantiate_zeros, tangents)),
)
batching.primitive_batchers[_refuse_p] = lambda sources, _, error, aval: (
    refuse(error, aval, *sources),
    None,
)
