"""A while loop that JAX can differentiate in both directions, to any order."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from stagelift.backends.jax import loop_derivatives  # noqa: F401 (registers the rules)
from stagelift.backends.jax.loop_primitive import Step, loop


def while_loop(body: Step, init: Sequence[Any], max_iterations: int | None = None) -> list[Array]:
    """Run `while carry[0]: carry = body(carry)`, tracing `body` once.

    Each carry keeps its initial type. Under `vmap`, `body` sees `carry[0]` false in the lanes that
    have finished. `max_iterations` sizes the gradient's memory and never changes a result.
    """
    return list(loop(body, [jnp.asarray(value) for value in init], bound=max_iterations))
