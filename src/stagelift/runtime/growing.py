"""Lists of any length, on a back end that has list tensors (`Backend.list_spec`)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stagelift.runtime import branching, forms, layout, numbers, sequences
from stagelift.runtime.backend import Body, Tensor, Tensors
from stagelift.runtime.session import current, here


def grows(items: Any) -> bool:
    return type(items) is list and any(type(v) is forms.Segment and v.grows for v in items)


def element(segment: forms.Segment, index: Tensor) -> Any:
    backend, specs = current().backend, layout.specs(segment.element)
    rows = map(backend.convert, (backend.take(b, index) for b in segment.buffers), specs)
    # Each read makes new objects, so a write to one of them would be lost.
    origin = layout.Origin("an item of a list whose length is traced", here())
    return layout.build(segment.element, rows, origin, set(map(id, _nodes(segment.element))))


def _nodes(form: forms.Form) -> Iterator[forms.Form]:
    yield form
    for child in form.forms if isinstance(form, forms.Options) else getattr(form, "children", ()):
        yield from _nodes(child)


def item(items: list[Any], index: Any) -> Any:
    """The item at an index that is in range. Joining the pieces first would copy the list."""
    if len(items) == 1:
        only = items[0]
        whole = type(only) is forms.Segment
        return element(only, numbers.tensor_of(index, int)) if whole else only
    first, rest = items[: len(items) // 2], items[len(items) // 2 :]
    size = sequences.length(first)
    return branching.branch(
        branching.truth(index < size), lambda: item(first, index), lambda: item(rest, index - size)
    )


def extended(
    buffer: Tensor, start: Tensor, segment: forms.Segment, target: forms.Form, column: int
) -> Tensor:
    """`buffer`, with one leaf of each of a segment's elements put in from `start` on."""
    session, spec = current(), layout.specs(target)[column]
    apply = session.backend.apply

    def trip(state: Tensors) -> Tensors:
        _, done, filled = state
        leaf = layout.leaves(forms.Same(element(segment, done)), target)[column]
        filled = session.backend.put(filled, apply("add", start, done), layout.realize(leaf, spec))
        done = apply("add", done, session.scalar(1))
        return [apply("less", done, segment.length), done, filled]

    zero = session.scalar(0)
    state = [apply("less", zero, segment.length), zero, buffer]
    return session.backend.while_loop(Body(None, trip), state, None)[2]
