"""Traces and compiles for `jit`, with run-time checks turned into an error code.

A check is a host callback, which no executable can be saved with. Here the first failure is
state, threaded through the control flow around each check, after all transformations.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from stagelift.backends.jax import (
    costs,
    executables,
    host,
    loop_derivatives,
    modules,
    private,
)
from stagelift.backends.jax.loop_primitive import loop, loop_p, select_lanes, split
from stagelift.backends.jax.loop_rewrite import equations, evaluate, inside, rebind

_CALLS = {*costs.CALLS, "remat2", "checkpoint", "custom_vjp_call"}
_LOOPS = {"while", loop_p.name, loop_derivatives.tangent_p.name}
State = list[Any]  # the error code, then the operands of every check


class Traced:
    messages = ()

    def __init__(self, body: Callable[..., list[Any]], inputs: list[Any]) -> None:
        outer = private.trace_state()

        def program(*stand_ins: Any) -> list[Any]:
            with modules.transparent_to_nnx(outer), private.without_earlier_traces():
                return body(list(stand_ins), lambda value: isinstance(value, jax.Array))

        self.inputs, self.program = inputs, jax.make_jaxpr(program)(*inputs)
        self.reports: list[Any] = []
        self.sites: dict[Any, tuple[int, slice]] = {}  # of a check: its first code, its operands
        self.operands: list[Any] = []
        if not executables.is_transformed():
            for equation in filter(_is_check, equations(self.program.jaxpr)):
                self._add_site(equation)

    def _add_site(self, equation: Any) -> None:
        check, start = equation.params["function"], len(self.operands)
        if check not in self.sites:
            lanes = equation.invars[0].aval.ndim
            self.operands += [(v.aval.shape[lanes:], v.aval.dtype) for v in equation.invars[2:]]
            self.sites[check] = len(self.reports), slice(1 + start, 1 + len(self.operands))
            for report in check.report.reports:
                span = slice(start + report.operands.start, start + report.operands.stop)
                self.reports.append(dataclasses.replace(report, operands=span))

    def compile(self) -> tuple[Any, Any]:
        def run(*inputs: Any) -> list[Any]:
            if not self.reports:
                return list(jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, *inputs))
            state = [jnp.int32(0), *(jnp.zeros(*operand) for operand in self.operands)]
            outputs, state = self._run(self.program, inputs, state, may_have_failed=False)
            return [*outputs, *state]

        jitted = jax.jit(run)
        if executables.is_transformed() or self.program.effects - {host.IN_ORDER}:
            return jitted, None
        compiled = jitted.lower(*self.inputs).compile()
        saved = executables.save(compiled)
        return (executables.quickest(compiled) if saved else jitted), saved

    def _run(
        self, program: Any, inputs: Sequence[Any], state: State, may_have_failed: bool = True
    ) -> tuple[list[Any], State]:
        def run(equation: Any, *operands: Any) -> Any:
            nonlocal state, may_have_failed
            step = partial(self._step, equation, list(operands))
            if may_have_failed and _must_not_follow_failure(equation):
                blank = [jnp.zeros(v.aval.shape, v.aval.dtype) for v in equation.outvars]
                results, state = lax.cond(state[0] == 0, step, lambda same: (blank, same), state)
            else:
                results, state = step(state)
            may_have_failed |= host.IN_ORDER in equation.effects
            return results

        return evaluate(program, run, *inputs), state

    def _step(self, equation: Any, inputs: list[Any], state: State) -> tuple[list[Any], State]:
        name, params, size = equation.primitive.name, equation.params, len(state)
        if _is_check(equation):
            return [], self._record(params["function"], state, *inputs)
        if host.IN_ORDER not in equation.effects or not any(map(_is_check, inside(equation))):
            return list(rebind(equation, inputs)), state
        if name in _CALLS:
            inner = params.get("jaxpr") or params["call_jaxpr"]
            return self._run(inner, inputs, state)
        if name == "cond":
            arms = [partial(self._run, arm, inputs[1:]) for arm in params["branches"]]
            return lax.switch(inputs[0], arms, state)  # type: ignore[no-any-return]
        if name == "scan":
            return self._scan(inputs, state, **params)
        if name == "while":
            return self._while(inputs, state, **params)
        if equation.primitive is loop_derivatives.tangent_p:
            expanded = jax.make_jaxpr(partial(equation.primitive.impl, **params))(*inputs)
            return self._run(expanded, inputs, state)
        if equation.primitive is not loop_p:
            return list(rebind(equation, inputs)), state  # Its checks stay callbacks.
        constants, init = split(inputs, params["body"])
        if params["once"]:
            return self._run(params["body"], inputs, state)

        def trip(carry: list[Any]) -> list[Any]:
            (go, *rest), after = self._run(
                params["body"], [*constants, *carry[:-size]], carry[-size:], False
            )
            return [go & (after[0] == 0), *rest, *after]

        final = loop(trip, [*map(jnp.asarray, init), *state], params["bound"])
        return final[:-size], final[-size:]

    def _record(self, check: Any, state: State, failed: Any, *values: Any) -> State:
        """Keep the code and operands of the first lane that failed, if nothing has before."""
        if lanes := jnp.shape(failed):
            first = jnp.unravel_index(jnp.argmax(failed), lanes)
            values = tuple(
                jnp.broadcast_to(v, lanes + v.shape[len(lanes) :])[first] for v in values
            )
        offset, span = self.sites[check]
        is_first, state = jnp.any(failed) & (state[0] == 0), list(state)
        state[0] = jnp.where(is_first, jnp.asarray(values[0] + offset, jnp.int32), state[0])
        state[span] = map(partial(jnp.where, is_first), values[1:], state[span])
        return state

    def _scan(self, inputs: list[Any], state: State, **params: Any) -> tuple[list[Any], State]:
        first, second = params["num_consts"], params["num_consts"] + params["num_carry"]

        def trip(both: Any, rows: Any) -> Any:
            results, after = self._run(params["jaxpr"], [*inputs[:first], *both[0], *rows], both[1])
            return (results[: second - first], after), results[second - first :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (carry, state), rows = lax.scan(
            trip, (inputs[first:second], state), inputs[second:], **options
        )
        return [*carry, *rows], state

    def _while(self, inputs: list[Any], state: State, **params: Any) -> tuple[list[Any], State]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(carry: list[Any], state: State) -> Any:
            (go,), state = self._run(params["cond_jaxpr"], [*inputs[:first], *carry], state)
            return go, carry, state

        def trip(whole: Any) -> Any:
            go, old, state = whole
            new, state = self._run(
                params["body_jaxpr"], [*inputs[first:second], *old], state, False
            )
            return tested(list(map(partial(select_lanes, go), new, old)) if go.ndim else new, state)

        def goes_on(whole: Any) -> Any:
            return jnp.any(whole[0]) & (whole[2][0] == 0)

        return lax.while_loop(goes_on, trip, tested(inputs[second:], state))[1:]  # type: ignore[no-any-return]


def _is_check(equation: Any) -> bool:
    check = equation.params["function"] if equation.primitive is host.host_p else None
    return isinstance(check, host.Check) and isinstance(check.report, host.Raiser)


def _must_not_follow_failure(equation: Any) -> bool:
    """On what a failed call has left, a loop may never end, and an effect must not happen."""
    if equation.effects - {host.IN_ORDER}:
        return True
    return any(inner.primitive.name in _LOOPS for inner in (equation, *inside(equation)))
