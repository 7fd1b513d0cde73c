"""Every name taken from JAX's private modules, so that an upgrade has one place to look."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from jax._src import array as _array
from jax._src import callback as _callback
from jax._src import checkify as _checkify
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import effects as _effects
from jax._src import linear_util as _linear_util
from jax._src import source_info_util as _source_info
from jax._src import util as _util
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lax import lax as _lax
from jax._src.lax.control_flow import loops as _loops
from jax._src.random import prng as _prng
from jax.extend.core import ClosedJaxpr, DebugInfo, Effect, JaxprEqn

from stagelift import errors

# JAX's internals are only partly annotated, so they enter as `Any`.
Primitive: Any = _core.Primitive
apply_primitive: Any = _dispatch.apply_primitive
batch_jaxpr: Any = _batching.batch_jaxpr
cache_by_jaxpr: Any = _util.weakref_lru_cache
callback_sharding: Any = _callback._callback_op_sharding
checkify_jaxpr: Any = _checkify.checkify_jaxpr
checkify_rules: Any = _checkify.error_checks
checkify_while: Any = _checkify.while_loop_error_check
convert_element_type: Any = _lax._convert_element_type
jvp_jaxpr: Any = _ad.jvp_jaxpr
lower_while: Any = _loops._while_lowering
pvary: Any = _core.pvary
pvary_p: Any = _core.pvary_p
NamedAxisEffect = _core.NamedAxisEffect
STATE_EFFECTS = (_effects.JaxprInputEffect, _core.InternalMutableArrayEffect)

_source_info.register_exclusion(str(Path(errors.__file__).parent))


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The jaxpr of a flat function, and the values it closes over, which it takes first."""
    label = DebugInfo("stagelift", "loop body", None, None)
    wrapped = _linear_util.wrap_init(function, debug_info=label)
    jaxpr, _, captured = _partial_eval.trace_to_jaxpr_dynamic(wrapped, avals)
    return ClosedJaxpr(_partial_eval.convert_constvars_jaxpr(jaxpr), ()), list(captured)


def register_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule` gives outputs, which have tangents, residuals, and `push(residuals, *tangents)`."""

    def with_structured_residuals(*args: Any, **params: Any) -> Any:
        *results, push = rule(*args, **params)
        return *results, None, lambda residuals, _, *tangents: push(residuals, *tangents)

    newer = "structured_residuals" in _ad.LinearizeTrace.__annotations__
    _ad.primitive_linearizations[primitive] = with_structured_residuals if newer else rule


def transform_as(primitive: Any, function: Callable[..., Sequence[Any]]) -> None:
    """Differentiate and batch `primitive` by running `function` under the same transformation."""

    def under(trace: Any, tracers: Any, params: Any, unpack: Any) -> Any:
        with _core.set_current_trace(trace):
            return tuple(zip(*map(unpack, function(*tracers, **params)), strict=True))

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        trace = _ad.JVPTrace(_core.trace_ctx.trace, _core.TraceTag())
        tracers = map(partial(_ad.maybe_jvp_tracer, trace), primals, tangents)
        return under(trace, tracers, params, trace.to_primal_tangent_pair)

    def batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
        trace = _batching.BatchTrace(_core.trace_ctx.trace, _core.TraceTag(), axis)
        tracers = map(partial(_batching.BatchTracer, trace), operands, dims)
        return under(trace, tracers, params, trace.to_batch_info)

    _ad.primitive_jvps[primitive] = jvp
    _batching.fancy_primitive_batchers[primitive] = batch


def user_stack(equation: JaxprEqn | None = None) -> list[errors.Location]:
    """The user's line that made `equation`, by default the line being traced."""
    source = equation.source_info if equation else _source_info.current()
    frame = _source_info.user_frame(source.traceback)
    return [errors.Location(frame.file_name, frame.start_line)] if frame else []


def source_of(equation: JaxprEqn) -> Any:
    """A context in which new equations are credited to the line that made `equation`."""
    return _source_info.user_context(equation.source_info.traceback)


def has_traced(effect: Effect) -> bool:
    """Whether a program being traced has `effect` so far."""
    current: Any = _core.trace_ctx.trace
    while current is not None:
        if isinstance(current, _partial_eval.DynamicJaxprTrace):
            # Only equations without effects are held by weak reference.
            equations = reversed(current.frame.tracing_eqns)
            if any(effect in getattr(equation, "effects", ()) for equation in equations):
                return True
        current = getattr(current, "parent_trace", None)
    return False


def allow_everywhere(kind: type[Effect]) -> None:
    for allowed in (
        _effects.lowerable_effects,
        _effects.control_flow_allowed_effects,
        _effects.custom_derivatives_allowed_effects,
        _effects.remat_allowed_effects,
        _effects.partial_eval_kept_effects,
    ):
        allowed.add_type(kind)


def keep_in_order(kind: type[Effect]) -> None:
    _effects.ordered_effects.add_type(kind)
    _effects.shardable_ordered_effects.add_type(kind)


def finish_before_returning(effect: Effect) -> None:
    """Make a call with this ordered effect wait for it, and raise there if the program fails.

    JAX would wait at the next such call, and fail that one too with the old error.
    """
    tokens: Any = _dispatch.RuntimeTokenSet
    store = tokens.set_token_result

    def wait_and_store(self: Any, finished: Effect, token: Any) -> None:
        if finished is effect:
            try:
                token.block_until_ready()
            except Exception:
                self.clear()
                raise
        store(self, finished, token)

    tokens.set_token_result = wait_and_store


def keep_fast_dispatch(kind: type[Effect]) -> None:
    """Leave `kind` out of an executable's unordered effects; any there rule out C++ dispatch.

    JAX has no registry for this, and makes that list with the one method wrapped here.
    """
    ordered: Any = _effects.ordered_effects
    unordered = ordered.filter_not_in

    def unordered_but_ours(effects: Iterable[Effect]) -> list[Effect]:
        return [effect for effect in unordered(effects) if not isinstance(effect, kind)]

    ordered.filter_not_in = unordered_but_ours


def keep_inside_scans(*effects: Effect) -> None:
    """Stop the gradient of a `scan` from moving these effects out of it, or losing them.

    JAX 0.10 hoists whatever depends on constants alone, so that `print("step")` would run once.
    """
    loops: Any = _loops
    if not hasattr(loops, "_scan_known_hoisting"):
        return
    hoist, split_rule = loops._scan_known_hoisting, loops._scan_partial_eval_custom

    def hoist_unless_ours(body: Any, constants: Any, residuals: int) -> Any:
        if body.effects.isdisjoint(effects):
            return hoist(body, constants, residuals)
        return body, constants, [False] * residuals, []

    def split_unless_ours(body: Any, varies: list[bool], outputs: list[bool]) -> Any:
        if body.effects.isdisjoint(effects):
            return loops.pe.partial_eval_jaxpr_nounits(body, varies, outputs)
        constant = [not flag for flag in varies]
        avals = list(compress(body.in_avals, constant))
        nothing, _ = trace(lambda *constants: constants, avals)
        return nothing, loops.pe.move_binders_to_front(body, constant), [True] * len(outputs), avals

    loops._scan_known_hoisting = hoist_unless_ours
    # Under `jax.checkpoint` it hoists with a function that has other uses, so only a copy of that
    # rule is given the replacement.
    helpers = SimpleNamespace(**vars(loops.pe) | {"partial_eval_jaxpr_nounits": split_unless_ours})
    loops.pe.partial_eval_jaxpr_custom_rules[loops.scan_p] = FunctionType(
        split_rule.__code__, vars(loops) | {"pe": helpers}
    )


ARRAY_TYPES = (_core.Tracer, _array.ArrayImpl, _prng.PRNGKeyArray)


def is_tracing() -> bool:
    return _core.trace_ctx.trace is not _core.eval_trace
