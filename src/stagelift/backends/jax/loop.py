"""Loops that JAX can differentiate in both directions, to any order."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir

from stagelift.backends.jax import (
    costs,
    loop_derivatives,  # noqa: F401 (registers the rules)
    private,
)
from stagelift.backends.jax.loop_primitive import Step, loop


def while_loop(body: Step, init: Sequence[Any], max_iterations: int | None = None) -> list[Array]:
    """Run `while carry[0]: carry = body(carry)`, tracing `body` once.

    Each carry keeps its initial type. Under `vmap`, `body` sees `carry[0]` false in the lanes that
    have finished. The caller vouches for `max_iterations`, which sizes the gradient's memory.
    """
    return list(loop(body, [jnp.asarray(value) for value in init], bound=max_iterations))


class _Undecided(int):
    """A scan's `unroll`, to be chosen after all transformations, each of which keeps it."""


def repeat(body: Step, init: Any, trips: int) -> Any:
    return lax.scan(lambda carry, _: (body(carry), None), init, length=trips, unroll=_Undecided(1))[
        0
    ]


def _lower_scan(ctx: Any, *operands: Any, **params: Any) -> Any:
    if type(params["unroll"]) is _Undecided:
        body = params["jaxpr"]
        # A gradient's scans go through rows of saved values, and are slower unrolled.
        has_rows = [*ctx.avals_in, *ctx.avals_out] != [*body.in_avals, *body.out_avals]
        params["unroll"] = 2 if not has_rows and costs.gains_by_pairing(body.jaxpr) else 1
    return private.lowering_of(lax.scan_p)(ctx, *operands, **params)


mlir.register_lowering(lax.scan_p, _lower_scan, platform="cpu")
