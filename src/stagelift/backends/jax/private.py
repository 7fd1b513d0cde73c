"""Every name taken from JAX's private modules, so that an upgrade has one place to look.

Some are also in `jax.extend`, whose import takes longer than most traces.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from jax._src import callback as _callback
from jax._src import checkify as _checkify
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import effects as _effects
from jax._src import linear_util as _linear_util
from jax._src import source_info_util as _source_info
from jax._src import util as _util
from jax._src.core import Jaxpr as Jaxpr
from jax._src.core import JaxprEqn as JaxprEqn
from jax._src.core import Literal as Literal
from jax._src.core import Var as Var
from jax._src.core import jaxpr_as_fun as jaxpr_as_fun
from jax._src.core import jaxprs_in_params as jaxprs_in_params
from jax._src.custom_derivatives import custom_vjp_call_p as custom_vjp_call_p
from jax._src.effects import Effect as Effect
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lax import lax as _lax
from jax._src.lax.control_flow import loops as _loops
from jax._src.linear_util import DebugInfo

from stagelift import errors

# JAX's internals are only partly annotated, so they enter as `Any`.
ClosedJaxpr: Any = getattr(_core, "ClosedJaxpr", Jaxpr)  # Newer versions have one class for both.
Primitive: Any = _core.Primitive
apply_primitive: Any = _dispatch.apply_primitive
batch_jaxpr: Any = _batching.batch_jaxpr
bdim_at_front: Any = _batching.bdim_at_front
cache_by_jaxpr: Callable[[Callable[..., Any]], Callable[..., Any]] = _util.weakref_lru_cache
callback_sharding: Any = _callback._callback_op_sharding
checkify_jaxpr: Any = _checkify.checkify_jaxpr
checkify_rules: Any = _checkify.error_checks
checkify_while: Any = _checkify.while_loop_error_check
convert_element_type: Any = _lax._convert_element_type
defjvp: Any = _ad.defjvp
jvp_jaxpr: Any = _ad.jvp_jaxpr
lower_while: Any = _loops._while_lowering
pvary: Any = _core.pvary
trace_state: Callable[[], Any] = _core.get_opaque_trace_state
pvary_p: Any = _core.pvary_p
_BatchTrace: Any = _batching.BatchTrace
_JVPTrace: Any = _ad.JVPTrace
_set_current_trace: Any = _core.set_current_trace
NamedAxisEffect = _core.NamedAxisEffect
STATE_EFFECTS = (_effects.JaxprInputEffect, _core.InternalMutableArrayEffect)
_contexts = count(1 << 20)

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


def _run_under(trace: Any, unpack: Any, function: Any, tracers: Any, params: Any) -> Any:
    with _set_current_trace(trace):
        return tuple(zip(*map(unpack, function(*tracers, **params)), strict=True))


def _jvp_as(function: Any, primals: Any, tangents: Any, **params: Any) -> Any:
    trace = _JVPTrace(_core.trace_ctx.trace, _core.TraceTag())
    tracers = map(partial(_ad.maybe_jvp_tracer, trace), primals, tangents)
    return _run_under(trace, trace.to_primal_tangent_pair, function, tracers, params)


def _batch_as(function: Any, axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    trace = _BatchTrace(_core.trace_ctx.trace, _core.TraceTag(), axis)
    tracers = map(partial(_batching.BatchTracer, trace), operands, dims)
    return _run_under(trace, trace.to_batch_info, function, tracers, params)


def transform_as(primitive: Any, function: Callable[..., Sequence[Any]]) -> None:
    """Differentiate and batch `primitive` by running `function` under the same transformation."""
    _ad.primitive_jvps[primitive] = partial(_jvp_as, function)
    _batching.fancy_primitive_batchers[primitive] = partial(_batch_as, function)


def lowering_of(primitive: Any) -> Any:
    """The rule for platforms that have none of their own."""
    return _mlir._lowerings[primitive].rule


def batch_in_front(primitive: Any) -> None:
    """Batch a primitive whose operands all have the lanes as their leading axes."""

    def rule(axis: Any, operands: Any, dims: Any) -> tuple[Any, int | None]:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands), None
        in_front = partial(bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
        return primitive.bind(*map(in_front, operands, dims)), 0

    _batching.fancy_primitive_batchers[primitive] = rule


def without_earlier_traces() -> Any:
    """A context in which `jit`, `scan` and the like trace anew, and so see globals as they are.

    JAX keys its traces by this setting, which means nothing until a program is compiled.
    """
    return _config.jax_xla_profile_version(next(_contexts))


def user_stack(equation: JaxprEqn | None = None) -> list[errors.Location]:
    """The user's line that made `equation`, by default the line being traced."""
    source = equation.source_info if equation else _source_info.current()
    frame = _source_info.user_frame(source.traceback)
    return [errors.Location(frame.file_name, frame.start_line)] if frame else []


def source_of(equation: JaxprEqn) -> Any:
    """A context in which new equations are credited to the line that made `equation`."""
    return _source_info.user_context(equation.source_info.traceback)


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


def keep_fast_dispatch(effect: Effect, unless: Effect) -> None:
    """Order `effect` only within a program, since a token passed in rules out C++ dispatch."""
    start = Primitive("stagelift_start")
    mlir: Any = _mlir
    lower_module = mlir.lower_jaxpr_to_module

    def make_token(ctx: Any) -> list[Any]:
        tokens = dict(ctx.tokens_in.items()) | {effect: mlir.create_token()}
        ctx.set_tokens_out(mlir.TokenSet(tokens))
        return []

    def lower_with_own_token(name: str, program: Any, **options: Any) -> Any:
        # A program with no outputs has only the token to show that it failed.
        if effect in program.effects and unless not in program.effects and program.out_avals:
            options["ordered_effects"].remove(effect)  # the executable is given this same list
            equations = [_core.new_jaxpr_eqn([], [], start, {}, set()), *program.jaxpr.eqns]
            program = ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)
        return lower_module(name, program, **options)

    mlir.register_lowering(start, make_token, cacheable=False)
    mlir.lower_jaxpr_to_module = lower_with_own_token


def keep_out_of_loop_tests(effect: Effect) -> None:
    """Under `vmap`, move a `lax.while_loop` test that has this ordered effect into the body.

    JAX lowers such a test wrongly: finished lanes keep stepping until the last one ends.
    """
    batch = _batching.fancy_primitive_batchers[_loops.while_p]

    def rotated(*operands: Any, cond_jaxpr: Any, body_jaxpr: Any, **counts: int) -> Any:
        first, second = counts["cond_nconsts"], counts["cond_nconsts"] + counts["body_nconsts"]
        test = partial(jaxpr_as_fun(cond_jaxpr), *operands[:first])
        step = partial(jaxpr_as_fun(body_jaxpr), *operands[first:second])

        def tested(carry: Sequence[Any]) -> list[Any]:
            return [*test(*carry), *carry]

        init = tested(operands[second:])
        return _loops.while_loop(lambda s: s[0], lambda s: tested(step(*s[1:])), init)[1:]

    def batch_rotated_if_ours(*arguments: Any, **params: Any) -> Any:
        rule = partial(_batch_as, rotated) if effect in params["cond_jaxpr"].effects else batch
        return rule(*arguments, **params)

    _batching.fancy_primitive_batchers[_loops.while_p] = batch_rotated_if_ours


def keep_inside_scans(effect: Effect) -> None:
    """Stop the gradient of a `scan` from moving this effect out of it, or losing it.

    JAX 0.10 hoists whatever depends on constants alone, so that `print("step")` would run once.
    """
    loops: Any = _loops
    if not hasattr(loops, "_scan_known_hoisting"):
        return
    hoist, split_rule = loops._scan_known_hoisting, loops._scan_partial_eval_custom

    def hoist_unless_ours(body: Any, constants: Any, residuals: int) -> Any:
        if effect not in body.effects:
            return hoist(body, constants, residuals)
        return body, constants, [False] * residuals, []

    def split_unless_ours(body: Any, varies: list[bool], outputs: list[bool]) -> Any:
        if effect not in body.effects:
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


def watch_constants(note: Callable[[Any], None]) -> None:
    """Call `note` on each constant of a trace, which JAX keeps with no copy."""
    kind: Any = _partial_eval.DynamicJaxprTrace
    new_const = kind.new_const

    def noted(self: Any, value: Any, *arguments: Any, **options: Any) -> Any:
        note(value)
        return new_const(self, value, *arguments, **options)

    kind.new_const = noted


def is_tracing() -> bool:
    return _core.trace_ctx.trace is not _core.eval_trace
