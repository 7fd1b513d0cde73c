"""A loop body as the backward pass runs it again: silent, and finite in finished lanes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from stagelift.backends.jax import private
from stagelift.backends.jax.host import refuse
from stagelift.backends.jax.loop_primitive import idle_p, select_lanes
from stagelift.backends.jax.loop_rewrite import rewrite
from stagelift.backends.jax.private import JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from stagelift.errors import StagingError


def replayable(body: Any) -> Any:
    return rewrite(body, _replay_rule)


def replay(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` silently. This reaches custom derivative rules, which a body only names."""
    program, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jaxpr_as_fun(replayable(program))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(types), results)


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
    if flags.size == 0:
        return [x]

    def first_running(flags: Array, x: Array) -> Any:
        return lax.dynamic_index_in_dim(x, jnp.argmax(flags))

    borrow = first_running
    for _ in flags.shape[1:]:
        borrow = jax.vmap(borrow)
    borrowed = lax.stop_gradient(borrow(flags, x))
    return [select_lanes(flags, x, jnp.broadcast_to(borrowed, x.shape))]
