"""Derivatives of the loop primitive.

Both modes go through one more primitive, the loop with its tangents. Run forwards, it is a single
loop over both. Transposed, it walks the tape backwards and pulls cotangents through each step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, mlir, partial_eval

from stagelift.backends.jax import private
from stagelift.backends.jax.loop_primitive import Step, loop, loop_p, merge, split, spread
from stagelift.backends.jax.loop_replay import replay, replayable
from stagelift.backends.jax.loop_rewrite import as_jaxpr, equations, rewrite
from stagelift.backends.jax.loop_tape import Schedule, Tape, record, unwind
from stagelift.backends.jax.private import JaxprEqn, Var, custom_vjp_call_p, jaxpr_as_fun

# Takes the loop's operands, a tangent for each that is `moving`, and the tape if one was recorded.
# Gives the last carry, then its tangents.
tangent_p = private.Primitive("stagelift_while_jvp")
tangent_p.multiple_results = True


def _groups(operands: Sequence[Any], moving: Sequence[bool]) -> tuple[Any, Any, Any]:
    first, second = len(moving), len(moving) + sum(moving)
    return operands[:first], operands[first:second], operands[second:]


def _step(body: Any, constants: Sequence[Any], moving: Sequence[bool]) -> Step:
    """A step of a gradient's forward pass."""
    run = jaxpr_as_fun(body)

    def by_forward_rules(carry: list[Array]) -> Any:
        inputs = [*constants, *carry]
        return jax.vjp(lambda *xs: run(*merge(moving, xs, inputs)), *compress(inputs, moving))[0]

    # A `custom_vjp` has no forward mode, which a Hessian needs, but its forward rule does.
    if any(equation.primitive is custom_vjp_call_p for equation in equations(body.jaxpr)):
        return by_forward_rules
    return lambda carry: run(*constants, *carry)


def _moving(body: Any, has_tangent: Sequence[bool]) -> tuple[bool, ...]:
    """Which operands have a tangent at some step."""
    real = [aval.to_tangent_aval().dtype != jax.dtypes.float0 for aval in body.in_avals]
    constants, carry = split([a and b for a, b in zip(has_tangent, real, strict=True)], body)

    def after_step(carry: list[bool]) -> list[bool]:
        reached = private.jvp_jaxpr(body, constants + carry, carry)[1]
        return [a and b for a, b in zip(reached, split(real, body)[1], strict=True)]

    return (*constants, *spread(carry, after_step))


def _push(primals: Any, tangents: Any, tape: Any, **params: Any) -> tuple[Any, list[Any]]:
    body, moving = params["body"], params["moving"]
    given = map(ad.instantiate_zeros, compress(tangents, moving))
    results = tangent_p.bind(*primals, *given, *tape, **params)
    carry, moved = results[: len(body.out_avals)], results[len(body.out_avals) :]
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in carry]
    return carry, merge(split(moving, body)[1], moved, zeros)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, list[Any]]:
    moving = _moving(params["body"], [type(t) is not ad.Zero for t in tangents])
    return _push(primals, tangents, (), moving=moving, **params)


def _linearize(is_vjp: bool, has_tangent: Any, *primals: Any, body: Any, **params: Any) -> Any:
    moving = _moving(body, has_tangent)
    constants, init = split(primals, body)
    moving_carry = split(moving, body)[1]
    tape = None
    if is_vjp and any(moving_carry) and not params["once"]:
        schedule = Schedule.plan(init, params["bound"])
        carry, tape = record(_step(body, constants, moving), init, schedule)
    else:
        carry = loop_p.bind(*primals, body=body, **params)
    silent = replayable(body)

    def push(residuals: Any, *tangents: Any) -> list[Any]:
        primals, tape = residuals[: len(moving)], residuals[len(moving) :]
        return _push(primals, tangents, tape, body=silent, moving=moving, **params)[1]

    return carry, moving_carry, [*primals, *jax.tree.leaves(tape)], push


def _as_one_loop(*operands: Any, body: Any, moving: Any, **params: Any) -> Any:
    primals, tangents, _ = _groups(operands, moving)
    return jaxpr_as_fun(_joint_loop(body, moving, **params))(*primals, *tangents)


# JAX remembers its work on a jaxpr by identity. A fresh one each time would double that work with
# each level of nesting.
@private.cache_by_jaxpr
def _joint_loop(body: Any, moving: Any, **params: Any) -> Any:
    moving_constants, moving_carry = split(moving, body)
    count, size = sum(moving_constants), len(moving_carry)
    joint, has_tangent = private.jvp_jaxpr(body, moving, moving_carry)
    wanted = [True] * size + list(compress(moving_carry, has_tangent))

    def run(*operands: Any) -> Any:
        primals, tangents, _ = _groups(operands, moving)
        constants, init = split(primals, body)

        def step(carry: list[Array]) -> list[Array]:
            inputs = [*constants, *carry[:size], *tangents[:count], *carry[size:]]
            return list(compress(jaxpr_as_fun(joint)(*inputs), wanted))

        return loop(step, [*init, *tangents[count:]], **params)

    return as_jaxpr(run, joint.in_avals)


def _reaching(body: Any, moving: Any, wanted: list[bool]) -> list[bool]:
    """Which operands' tangents reach the `wanted` entries of the last carry.

    The rest must be left out and not given zeros: a residual norm that only ends the loop has an
    infinite slope at the solution, and zero times that is NaN.
    """

    def open_up(equation: JaxprEqn) -> Callable[..., Any] | None:
        return partial(_as_one_loop, **equation.params) if equation.primitive is tangent_p else None

    joint, has_tangent = private.jvp_jaxpr(body, moving, split(moving, body)[1])
    joint = rewrite(joint, open_up)

    def sources(carry: list[bool]) -> list[bool]:
        outputs = [False] * len(carry) + list(compress(carry, has_tangent))
        return merge(moving, partial_eval.dce_jaxpr(joint.jaxpr, outputs)[1][len(moving) :], moving)

    carry = spread(wanted, lambda carry: split(sources(carry), body)[1])
    return split(sources(carry), body)[0] + carry


def _transpose(
    cotangents: Any, *operands: Any, body: Any, moving: Any, bound: int | None, once: bool
) -> list[Any]:
    primals, tangents, recorded = _groups(operands, moving)
    constants, init = split(primals, body)
    given = merge(split(moving, body)[1], cotangents[len(init) :], [None] * len(init))
    wanted = [ct is not None and type(ct) is not ad.Zero for ct in given]
    if not any(wanted):
        return [None] * len(operands)
    active = _reaching(body, moving, wanted)
    active_constants, active_carry = split(active, body)
    count = sum(active_constants)

    def pull(state: list[Array], sums: list[Array]) -> list[Array]:
        """`sums` has the constants' cotangents so far, then the carry's."""

        def pull_lane(flagged: list[Array]) -> list[Array]:
            go, *sums = flagged
            inputs = [*constants, go, *state[1:]]

            def step(*chosen: Array) -> list[Array]:
                results = jaxpr_as_fun(body)(*merge(active, chosen, inputs))
                return list(compress(results, active_carry))

            _, pull_back = replay(partial(jax.vjp, step), *compress(inputs, active))
            pulled = pull_back(sums[count:])
            return [go, *map(ad.add_jaxvals, sums[:count], pulled[:count]), *pulled[count:]]

        return list(loop(pull_lane, [state[0], *sums], once=True)[1:])

    sums = [
        *(ad.zeros_like_aval(jax.typeof(x).to_tangent_aval()) for x in compress(constants, active)),
        *map(ad.instantiate_zeros, compress(given, active_carry)),
    ]
    if once:
        sums = pull(init, sums)
    else:
        step, schedule = partial(replay, _step(body, constants, moving)), Schedule.plan(init, bound)
        if recorded:
            steps, *buffers = recorded
            tape = Tape(steps, buffers[: len(init)], buffers[len(init) :])
        else:
            _, tape = record(step, init, schedule)
        sums = unwind(step, tape, schedule, pull, sums)
    pulled = compress(merge(active, sums, [None] * len(active)), moving)
    results = [
        ct if type(t) is ad.UndefinedPrimal else None
        for ct, t in zip(pulled, tangents, strict=True)
    ]
    return [None] * len(primals) + results + [None] * len(recorded)


def _partial_eval(trace: Any, *tracers: Any, moving: Any, **params: Any) -> Any:
    """Run the loop now, effects and all, and leave a silent one to give the tangents."""
    primals = tracers[: len(moving)]
    if all(t.is_known() for t in tracers) or not all(t.is_known() for t in primals):
        return trace.default_process_primitive(tangent_p, tracers, {**params, "moving": moving})
    carry = loop_p.bind(*(t.pval.get_known() for t in primals), **params)
    silent = {**params, "moving": moving, "body": replayable(params["body"])}
    return [*carry, *trace.default_process_primitive(tangent_p, tracers, silent)[len(carry) :]]


def _partial_eval_for_checkpoint(_: Any, unknown: Any, present: Any, equation: Any) -> Any:
    """The same split, on an equation under `jax.checkpoint`."""
    params = dict(equation.params)
    count, size = len(params.pop("moving")), len(params["body"].out_avals)
    outputs = equation.outvars
    residuals = [
        x for x, here in zip(equation.invars, present, strict=True) if type(x) is Var and not here
    ]
    if any(unknown[:count]):
        return None, equation, [True] * len(outputs), [True] * len(outputs), residuals
    silent = replayable(params["body"])
    later = equation.replace(params={**equation.params, "body": silent}, effects=silent.effects)
    now = equation
    if any(unknown):
        now = now.replace(
            primitive=loop_p, invars=now.invars[:count], outvars=outputs[:size], params=params
        )
    unknown_outputs = [i >= len(now.outvars) for i in range(len(outputs))]
    return now, later, unknown_outputs, [True] * len(outputs), residuals


def _result_types(*_: Any, body: Any, moving: Any, **__: Any) -> tuple[Any, Any]:
    carry = split(body.in_avals, body)[1]
    tangents = [aval.to_tangent_aval() for aval in compress(carry, split(moving, body)[1])]
    return carry + tangents, body.effects


ad.primitive_jvps[loop_p] = _jvp
private.register_linearization(loop_p, _linearize)
tangent_p.def_effectful_abstract_eval(_result_types)
tangent_p.def_impl(_as_one_loop)
private.transform_as(tangent_p, _as_one_loop)
mlir.register_lowering(tangent_p, mlir.lower_fun(_as_one_loop), cacheable=False)
ad.primitive_transposes[tangent_p] = _transpose
partial_eval.custom_partial_eval_rules[tangent_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[tangent_p] = _partial_eval_for_checkpoint
