"""Tensors whose size depends on the path taken, as that of tokens which grow by `torch.cat`.

PyTorch's loop demands one shape for all trips. So such a tensor crosses the edge of a region
padded to the largest size that it can have, beside its true size, and is cut back on arrival.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stagelift.backends.torch import markers, private, recording, specs
from stagelift.runtime.backend import Spec, Tensor, Tensors
from stagelift.runtime.session import refuse


@dataclass(frozen=True)
class Growing:
    """A size in a loop's state, from `first` to `first + room`."""

    first: Any
    room: int
    group: str  # the sizes of one group gain alike
    most: int | None = None  # that one trip adds; None if a trip may give any size in the range

    def __repr__(self) -> str:
        return f"{self.first} or more"


class Uneven:
    """A size that differs between the arms of a branch."""


def _difference(larger: Any, smaller: Any) -> Any:
    with private.unrecorded():
        gap = specs.plain(larger) - specs.plain(smaller)
    fixed = gap if type(gap) is int else private.fixed_value(gap)
    return gap if fixed is None else fixed


def stretched(first: Spec, second: Spec, in_loop: bool, trips: int | None) -> Spec | None:
    """The type that holds two whose sizes differ on one axis."""
    if len(first.shape) != len(second.shape) or first.dtype != second.dtype:
        return None
    axes = [i for i, size in enumerate(first.shape) if size != second.shape[i]]
    if len(axes) != 1:
        return None
    before, after = first.shape[axes[0]], second.shape[axes[0]]
    if type(before) is Growing:
        return first  # `while_loop` checks the step.
    size = _in_loop(before, after, trips) if in_loop else Uneven()
    if size is None:
        return None
    return Spec((*first.shape[: axes[0]], size, *first.shape[axes[0] + 1 :]), first.dtype)


def _in_loop(before: Any, after: Any, trips: int | None) -> Growing | None:
    step = _difference(after, before)
    least, most = private.bounds_of(step)
    if least < 0 and private.depends_on_data(
        specs.plain(after)
    ):  # as for candidates that are filtered
        room = max(private.bounds_of(specs.plain(size))[1] for size in (before, after))
        return Growing(0, int(room), f"{before} to {after}") if room < math.inf else None
    if trips is None or before == 1 or least < 0 or most == math.inf:
        return None  # A size of 1 is more likely to have been broadcast.
    return Growing(before, int(most) * trips, str(step), int(most))


def _padded(tensor: Tensor, axis: int, extra: Any) -> Tensor:
    if type(extra) is int and not extra:
        return tensor
    padding = tensor.new_zeros((*tensor.shape[:axis], extra, *tensor.shape[axis + 1 :]))
    return recording.current().tag(torch.cat([tensor, padding], axis), markers.HOLDS, (0,))


def _cut(tensor: Tensor, axis: int, size: Any) -> Tensor:
    # A slice would get a new symbol for its size wherever PyTorch cannot prove its bounds.
    part = tensor.split_with_sizes([size, tensor.shape[axis] - size], axis)[0]
    part = part.clone(memory_format=torch.contiguous_format)
    return recording.current().tag(part, markers.HOLDS, (0,))


def _symbol(count: Tensor, most: Any) -> Any:
    symbol = count.clone().item()
    private.assume(symbol >= 0)
    private.assume(symbol <= most)
    return symbol


def _count(size: Any) -> Tensor:
    return specs.convert(size, Spec((), "int64"))


def even_out(sides: list[Tensors], inside: Callable[[int], Any]) -> Callable[[Tensors], Tensors]:
    """Pad results whose sizes differ by a constant, and give the way to undo that.

    `cond` itself would give each a size of its own, with no bound and no tie to the others.
    """
    count, cuts, groups = len(sides[0]), [], dict[int, int]()
    for i in range(count):
        shapes = [specs.spec_of(side[i]).shape for side in sides]
        for axis, (first, second) in enumerate(zip(*shapes, strict=True)):
            if first == second or type(gap := _difference(second, first)) is not int:
                continue
            groups.setdefault(gap, len(sides[0]))
            for arm, side in enumerate(sides):
                with inside(arm):
                    missing = max(-gap if arm else gap, 0)
                    side[i] = _padded(side[i], axis, missing)
                    if len(side) == groups[gap]:
                        side.append(_count(missing))
            cuts.append((i, axis, gap))

    def undo(results: Tensors) -> Tensors:
        lacks = {gap: _symbol(results[at], abs(gap)) for gap, at in groups.items()}
        for i, axis, gap in cuts:
            size = results[i].shape[axis] - lacks[gap]
            private.assume(size >= 0)
            results[i] = _cut(results[i], axis, size)
        return results[:count]

    return undo


class Growth:
    """The growing part of one loop's state. Each group has a count of what it has gained."""

    def __init__(self, inputs: Sequence[Spec]) -> None:
        self.sizes = [
            (i, axis, size)
            for i, spec in enumerate(inputs)
            for axis, size in enumerate(spec.shape)
            if type(size) is Growing
        ]
        self.groups = {size.group: size for _, _, size in self.sizes}
        self.gained: dict[str, Any] = {}

    def specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        found = list(inputs)
        for i, axis, size in self.sizes:
            shape = list(found[i].shape)
            with private.unrecorded():
                shape[axis] = specs.plain(size.first) + size.room
            found[i] = found[i]._replace(shape=tuple(shape))
        return found + [Spec((), "int64")] * len(self.groups)

    def unpack(self, tensors: Tensors, in_trip: bool) -> Tensors:
        kept = len(tensors) - len(self.groups)
        found, pairs = tensors[:kept], zip(self.groups.items(), tensors[kept:], strict=True)
        self.gained = {
            group: _symbol(count, size.room - in_trip * (size.most or 0))
            for (group, size), count in pairs
        }
        for i, axis, size in self.sizes:
            first = found[i].shape[axis] - size.room
            found[i] = _cut(found[i], axis, first + self.gained[size.group])
        return found

    def pack(self, tensors: Tensors, in_trip: bool) -> Tensors:
        found, counts = list(tensors), dict[str, Any]()
        for i, axis, size in self.sizes:
            gained = found[i].shape[axis] - specs.plain(size.first)
            if size.most is None:
                fits = private.bounds_of(gained)[1] <= size.room
            else:
                least, most = private.bounds_of(gained - self.gained[size.group] if in_trip else 0)
                fits = least >= 0 and most <= size.most
            if not fits or str(counts.setdefault(size.group, gained)) != str(gained):
                raise refuse(
                    "a tensor in this staged loop changes its size with no limit that is known",
                    "give it one size on every trip: pad it, and keep a length.",
                )
            found[i] = _padded(found[i], axis, size.room - gained)
        return found + list(map(_count, counts.values()))


def trace(function: Callable[[Tensors], Tensors], inputs: Sequence[Spec]) -> "recording.Trace":
    growth, state = Growth(inputs), recording.current()
    blanks = list(map(specs.blank, growth.specs(inputs)))
    traced = state.trace(lambda tensors: function(growth.unpack(tensors, True)), blanks)
    state.latest = traced, growth
    return traced


def while_loop(body: Callable[[Tensors], Tensors], first: Tensors) -> Tensors:
    """`body` replays the latest trace."""
    state = recording.current()
    traced: recording.Trace = state.latest[0]
    growth: Growth = state.latest[1]

    def trip(tensors: Tensors) -> Tensors:
        traced.last_inputs = tensors[len(first) :]
        return growth.pack(body(tensors[: len(first)]), True)

    return growth.unpack(state.while_loop(trip, growth.pack(first, False)), False)
