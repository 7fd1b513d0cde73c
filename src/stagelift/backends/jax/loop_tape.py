"""Visiting a loop's states backwards in fixed memory, without knowing its length beforehand.

Steps are grouped in blocks. The tape holds every state of the latest block, and the first state of
some earlier blocks, the marks. Read a block's number as mixed-radix digits: its mark goes in a slot
named by its lowest digit that is not zero. So marks thin out with distance, and going back over a
round number costs one rerun from the round number before it. All the scheduling happens between
blocks, and a step pays for one write.

Counters are shared by all lanes of a `vmap`, so that a write is one slice and never a scatter.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from stagelift.backends.jax.loop_primitive import Step, loop, over_lanes

_CHEAP_BYTES = 1 << 16  # a buffer of this size takes no time to set up
_MOST_BYTES = 1 << 26  # for a block, unless that leaves fewer than `_FEWEST_STATES`
_FEWEST_STATES, _USUAL_STATES, _MOST_STATES = 8, 64, 512
_GUESSED_LENGTH = 64  # of an axis that `jax.export` leaves open

More = Callable[[Any, Array], Array]


class Tape(NamedTuple):
    steps: Array
    block: list[Array]
    marks: list[Array]


class Schedule(NamedTuple):
    block_size: int
    radices: tuple[int, ...]  # none if the whole loop fits in one block

    @classmethod
    def plan(cls, state: Sequence[Any], bound: int | None) -> "Schedule":
        size = sum(map(_bytes, map(jax.typeof, state)))
        most = min(max(_MOST_BYTES // size, _FEWEST_STATES), _MOST_STATES)
        usual = min(max(_CHEAP_BYTES // size, _USUAL_STATES), most)
        if bound is not None and bound <= most * most:
            block_size = max(min(bound, usual), math.isqrt(max(bound, 0)), 1)
            return cls(block_size, (-(-bound // block_size),) if bound > block_size else ())
        upper = min(usual, 16)
        levels = math.ceil(math.log((1 << 24) / usual**2, upper))
        return cls(usual, (usual,) + (upper,) * levels)

    @property
    def slots(self) -> int:
        return 2 + sum(radix - 1 for radix in self.radices)

    def locate(self, block: Array) -> tuple[Array, Array]:
        """The slot of a block's mark, and the latest earlier block whose mark is still there."""
        # Slot 0 is the start. Slot 1 serves numbers that outgrow the digits, which are reached
        # again from the start: slow, but never wrong.
        slot, previous = jnp.minimum(block, 1), jnp.zeros_like(block)
        stride, offset = math.prod(self.radices), self.slots
        for radix in reversed(self.radices):
            stride, offset = stride // radix, offset - (radix - 1)
            digit = lax.rem(lax.div(block, jnp.int32(stride)), jnp.int32(radix))
            slot = jnp.where(digit > 0, offset + digit - 1, slot)
            previous = jnp.where(digit > 0, block - stride, previous)
        return slot, previous


def _bytes(aval: Any) -> int:
    lengths = [_GUESSED_LENGTH if jax.export.is_symbolic_dim(n) else n for n in aval.shape]
    return int(math.prod(lengths) * aval.dtype.itemsize)


def record(step: Step, init: list[Array], schedule: Schedule) -> Any:
    """Run a loop to its end, and give its last state and its tape."""

    def buffers(length: int) -> list[Array]:
        return [lax.broadcast(lax.stop_gradient(x), (length,)) for x in init]

    def more(state: Any, _: Array) -> Any:
        return over_lanes(state[0])

    tape = Tape(jnp.int32(0), buffers(schedule.block_size), [])
    if not schedule.radices:
        return _fill_block(step, init, tape, schedule, more)
    return _advance(step, init, tape._replace(marks=buffers(schedule.slots)), schedule, more)


def unwind(
    step: Step, tape: Tape, schedule: Schedule, visit: Callable[[list[Array], Any], Any], value: Any
) -> Any:
    """Fold `value = visit(state, value)` over the state before each step, last step first."""
    size = jnp.int32(schedule.block_size)

    def visit_block(count: Array, tape: Tape, value: Any) -> Any:
        def back(count: Array, value: Any) -> tuple[Array, Any]:
            return count - 1, visit(_read(tape.block, count - 1), value)

        return _while(lambda count, _: count > 0, back, count, value)[1]

    # Writing a block before reading it, and not after, spares XLA from copying it.
    def unwind_block(end: Array, tape: Tape, value: Any) -> tuple[Array, Tape, Any]:
        state = _read(tape.marks, schedule.locate(lax.div(tape.steps, size))[0])
        _, tape = _advance(step, state, tape, schedule, lambda _, steps: steps < end)
        block = lax.div(end - 1, size)
        value = visit_block(end - block * size, tape, value)
        return block * size, tape._replace(steps=schedule.locate(block)[1] * size), value

    # A batched `cond` around the loop spreads even the shared count over its lanes.
    tape = tape._replace(steps=over_lanes(tape.steps))
    if not schedule.radices:
        return visit_block(tape.steps, tape, value)
    return _while(lambda end, *_: end > 0, unwind_block, tape.steps, tape, value)[2]


def _advance(step: Step, state: Any, tape: Tape, schedule: Schedule, more: More) -> Any:
    """Step and record from the start of a block, for as long as `more(state, steps)`."""

    def run_block(state: Any, tape: Tape) -> tuple[Any, Tape]:
        slot, _ = schedule.locate(lax.div(tape.steps, jnp.int32(schedule.block_size)))
        marked = tape._replace(marks=_write(tape.marks, slot, state))
        return _fill_block(step, state, marked, schedule, more)

    return _while(lambda state, tape: more(state, tape.steps), run_block, state, tape)


def _fill_block(
    step: Step, state: Any, tape: Tape, schedule: Schedule, more: More
) -> tuple[Any, Tape]:
    def forward(count: Array, state: Any, block: Any) -> tuple[Array, Any, Any]:
        return count + 1, loop(step, state, once=True), _write(block, count, state)

    def in_block(count: Array, state: Any, _: Any) -> Any:
        return (count < schedule.block_size) & more(state, tape.steps + count)

    count, state, block = _while(in_block, forward, jnp.int32(0), state, tape.block)
    return state, Tape(tape.steps + count, block, tape.marks)


def _while(test: Callable[..., Array], step: Callable[..., Any], *state: Any) -> Any:
    """A loop over pytrees. It is our own, so that a gradient has derivatives in turn."""
    leaves, tree = jax.tree.flatten(state)

    def flat_step(carry: list[Array]) -> list[Array]:
        state = step(*jax.tree.unflatten(tree, carry[1:]))
        return [test(*state), *jax.tree.leaves(state)]

    return jax.tree.unflatten(tree, loop(flat_step, [test(*state), *leaves])[1:])


def _read(buffers: list[Array], index: Array) -> list[Array]:
    return [
        lax.dynamic_index_in_dim(buffer, index, keepdims=False, allow_negative_indices=False)
        for buffer in buffers
    ]


def _write(buffers: list[Array], index: Array, state: list[Array]) -> list[Array]:
    return [
        lax.dynamic_update_index_in_dim(buffer, x, index, 0, allow_negative_indices=False)
        for buffer, x in zip(buffers, state, strict=True)
    ]
