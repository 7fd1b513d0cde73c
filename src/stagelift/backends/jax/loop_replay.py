"""A loop body as the backward pass runs it again: silent, and finite in finished lanes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from stagelift.backends.jax import private
from stagelift.backends.jax.host import refuse
from stagelift.backends.jax.loop_primitive import idle_p, select_lanes
from stagelift.errors import StagingError

# Gives the function to run in place of an equation, or None to keep it.
Rule = Callable[[JaxprEqn], Callable[..., Any] | None]


def replayable(body: Any) -> Any:
    return rewrite(body, _replay_rule)


def rewrite(program: Any, rule: Rule) -> Any:
    """Apply `rule` at every depth of a jaxpr. Other parameters of equations pass through."""
    if type(program) is tuple:
        return tuple(rewrite(item, rule) for item in program)
    if isinstance(program, Jaxpr):
        return rewrite(ClosedJaxpr(program, ()), rule).jaxpr
    if not isinstance(program, ClosedJaxpr) or not _applies(rule, program.jaxpr):
        return program

    def run(equation: JaxprEqn, *operands: Any) -> Any:
        if replacement := rule(equation):
            return replacement(*operands)
        params = {name: rewrite(value, rule) for name, value in equation.params.items()}
        return rebind(equation, operands, params)

    return retrace(program, program.in_avals, run)


def retrace(program: Any, avals: Any, run: Callable[..., Any]) -> Any:
    """A new jaxpr, made by calling `run(equation, *operands)` for each equation."""
    jaxpr = program.jaxpr

    def evaluate(*inputs: Any) -> list[Any]:
        values = dict(zip(jaxpr.constvars + jaxpr.invars, [*program.consts, *inputs], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            with private.source_of(equation), equation.ctx.manager:
                results = run(equation, *map(read, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    traced, captured = private.trace(evaluate, avals)
    inputs, count = traced.jaxpr.invars, len(captured)
    return ClosedJaxpr(
        traced.jaxpr.replace(constvars=inputs[:count], invars=inputs[count:]), captured
    )


def rebind(equation: Any, operands: Any, params: dict[str, Any]) -> Any:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _applies(rule: Rule, jaxpr: Jaxpr) -> bool:
    return any(
        rule(equation) or any(_applies(rule, inner) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _replay_rule(equation: JaxprEqn) -> Callable[..., Any] | None:
    if equation.primitive is idle_p:
        return _borrow_running_lane
    acts = any(not isinstance(effect, private.NamedAxisEffect) for effect in equation.effects)
    if acts and not any(jaxprs_in_params(equation.params)):
        return partial(_skip_effect, equation)
    return None


def _skip_effect(equation: JaxprEqn, *_: Any) -> list[Any]:
    error = StagingError(
        "a gradient runs this loop's steps again, and needs the result of a host call in it, "
        "which may not be the same twice",
        "make the call before the loop and index its results, or draw from jax.random",
        private.user_stack(equation),
    )
    return [refuse(error, result.aval) for result in equation.outvars]


def _borrow_running_lane(flags: Array, x: Array) -> list[Array]:
    """Give finished lanes the value of a running one.

    A step from a finished state may overflow, and its zero cotangent times infinity would put NaN
    in the gradient of all that the lanes share. A running lane's step is taken anyway.
    """

    def first_running(flags: Array, x: Array) -> Array:
        return lax.dynamic_index_in_dim(x, jnp.argmax(flags))

    borrow = first_running
    for _ in flags.shape[1:]:
        borrow = jax.vmap(borrow)
    borrowed = lax.stop_gradient(borrow(flags, x))
    return [select_lanes(flags, x, jnp.broadcast_to(borrowed, x.shape))]
