"""Joins the nested branches of an `elif` chain into one switch, so any arm is one jump away."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax

from stagelift.backends.jax import costs, private
from stagelift.backends.jax.gate import gated

Arm = Callable[[], list[Any]]
_MOST_ARMS = 16  # Joining replays every arm, so a longer chain is several switches.


def branch(test: Any, then: Arm, otherwise: Arm) -> list[Any]:
    closed, captured = private.trace(otherwise, [])
    rest = closed.jaxpr
    places = [i for i, equation in enumerate(rest.eqns) if equation.primitive.name == "cond"]
    if len(places) != 1 or not _can_join(rest, *places):
        return list(lax.cond(test, then, lambda: jax.core.eval_jaxpr(rest, (), *captured)))
    before, (inner, *after) = rest.eqns[: places[0]], rest.eqns[places[0] :]
    known = [*rest.invars, *(variable for equation in before for variable in equation.outvars)]
    # The later tests now run first, and must not reach the gradient where this one holds.
    start = rest.replace(eqns=before, outvars=[*known, *inner.invars])
    values = jax.core.eval_jaxpr(start, (), *gated(lax.bitwise_not(test), captured))
    values, (index, *operands) = values[: len(known)], values[len(known) :]
    end = rest.replace(invars=[*known, *inner.outvars], eqns=after)

    def later(arm: Any) -> Any:
        return jax.core.eval_jaxpr(end, (), *values, *private.jaxpr_as_fun(arm)(*operands))

    arms = [partial(later, arm) for arm in inner.params["branches"]]
    return list(lax.switch(lax.select(test, lax.full_like(index, len(arms)), index), [*arms, then]))


def _can_join(rest: Any, place: int) -> bool:
    inner, around = rest.eqns[place], [*rest.eqns[:place], *rest.eqns[place + 1 :]]
    plain = (
        not inner.params.get("branches_platforms") and len(inner.params["branches"]) < _MOST_ARMS
    )
    return plain and costs.is_negligible(around)
