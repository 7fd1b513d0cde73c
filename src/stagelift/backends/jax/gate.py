"""`gate(test, x)` is `x`, with a derivative of zero where `test` is false.

A select runs an arm that is not taken, whose gradient may be NaN. This keeps that from its inputs.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, core, lax, typeof
from jax.interpreters import ad, mlir

from stagelift.backends.jax import private
from stagelift.backends.jax.loop_primitive import select_lanes
from stagelift.backends.jax.loop_rewrite import vary, varying

_gate_p = private.Primitive("stagelift_gate")


def gated(test: Array, values: Sequence[Any]) -> list[Any]:
    """Each value that can have a derivative, through a gate."""
    return [
        _gate_p.bind(vary(x, varying(typeof(x)) | varying(typeof(test))), test)
        if isinstance(x, core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        else x
        for x in values
    ]


_gate_p.def_abstract_eval(lambda x, test: x)
_gate_p.def_impl(lambda x, test: x)
mlir.register_lowering(_gate_p, lambda ctx, x, test: [x])
private.defjvp(_gate_p, lambda dx, x, test: select_lanes(test, dx, lax.full_like(dx, 0)), None)
ad.primitive_transposes[_gate_p] = lambda cotangent, x, test: [cotangent, None]
private.batch_in_front(_gate_p)
