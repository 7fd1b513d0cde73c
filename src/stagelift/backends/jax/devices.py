"""Staging over several devices: sharded types, and the per-device values of `shard_map`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from stagelift.backends.jax import private
from stagelift.backends.jax.loop_rewrite import Axes, refuse_collectives, replay, vary, varying


class Placement(NamedTuple):
    """How a value lies on the devices, where JAX counts that as part of its type."""

    varying: Axes
    mesh: Any = None
    parts: tuple[Any, ...] = ()  # for the last dimensions, so that it also fits a stack of rows


def is_per_device() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def placement_of(aval: Any) -> Placement | None:
    if aval.sharding.mesh.empty:
        return None
    parts = tuple(aval.sharding.spec)
    if any(parts):
        return Placement(varying(aval), aval.sharding.mesh, parts)
    return Placement(axes) if (axes := varying(aval)) else None


def joined(first: Placement | None, second: Placement | None) -> Placement | None:
    if first is None or second is None:
        return first or second
    return (first if first.parts else second)._replace(varying=first.varying | second.varying)


def place(value: Any, placement: Placement | None) -> Any:
    if placement is None:
        return value
    if placement.parts and value.ndim:
        parts = ((None,) * value.ndim + placement.parts)[-value.ndim :]
        if parts != tuple(jax.typeof(value).sharding.spec):
            sharding = jax.NamedSharding(placement.mesh, jax.P(*parts))  # type: ignore[no-untyped-call]
            value = jax.reshard(value, sharding)  # type: ignore[no-untyped-call]
    return vary(value, placement.varying)


def cond(test: Any, *bodies: Callable[[], Sequence[Any]]) -> Any:
    """A branch under `shard_map`, where each device may take its own arm."""
    axes, arms = varying(jax.typeof(test)), [private.trace(body, []) for body in bodies]
    pairs = zip(*(program.out_avals for program, _ in arms), strict=True)
    outputs = [axes.union(*map(varying, pair)) for pair in pairs]

    def run(program: Any, operands: list[Any]) -> list[Any]:
        return list(map(vary, replay(program, *operands), outputs))

    for program, _ in arms:
        refuse_collectives(program, axes)
    # A shared operand's gradient is summed over the devices, which must happen outside the arms.
    return lax.cond(test, *(partial(run, p, [vary(x, axes) for x in xs]) for p, xs in arms))
