"""Packs the items of a list into the buffers of one segment."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from stagelift.runtime import forms, growing, joining, layout, numbers
from stagelift.runtime.backend import Spec, Tensor
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import current


def buffer_spec(row: Spec, capacity: Any) -> Spec:
    unbounded = current().backend.list_spec(row) if capacity == math.inf else None
    return unbounded or row._replace(shape=(capacity, *row.shape))


def run_leaves(tail: list[forms.Form], target: forms.Run) -> list[Any]:
    """Pack elements and segments, one after another, into the buffers of `target`."""
    session, rows = current(), layout.specs(target.element)
    backend = session.backend
    pieces: list[Any] = [
        f.value if type(f.value) is forms.Segment else layout.leaves(f, target.element)
        for f in tail
    ]

    def position(count: int, resolve: layout.Resolve) -> Any:
        segments = [p for p in pieces[:count] if type(p) is forms.Segment]
        total = session.scalar(count - len(segments))
        for segment in segments:
            total = backend.apply("add", total, resolve(segment.length))
        return total

    def rows_of(segment: forms.Segment, column: int, resolve: layout.Resolve) -> Iterator[Tensor]:
        for i in range(segment.capacity):
            row = iter([backend.take(resolve(b), session.scalar(i)) for b in segment.buffers])
            value = layout.build(segment.element, row, layout.Origin("an element", None))
            yield layout.realize(
                layout.leaves(forms.Same(value), target.element)[column], rows[column]
            )

    def pack(column: int, resolve: layout.Resolve) -> Tensor:
        spec, grows = buffer_spec(rows[column], target.capacity), target.capacity == math.inf
        if not grows and all(type(piece) is list for piece in pieces):
            stacked = [layout.realize(piece[column], rows[column], resolve) for piece in pieces]
            filled = backend.apply("stack", stacked) if stacked else None
            return _padded(filled, len(stacked), spec)
        buffer = None
        for count, piece in enumerate(pieces):
            if type(piece) is list:
                new = [layout.realize(piece[column], rows[column], resolve)]
            elif grows:
                buffer = with_segment(buffer, count, column, resolve)
                continue
            elif count == 0 and _aligned(piece.element, target.element):
                buffer = _padded(resolve(piece.buffers[column]), piece.capacity, spec)
                continue
            else:
                new = list(rows_of(piece, column, resolve))
            buffer = layout.realize(None, spec) if buffer is None else buffer
            start = position(count, resolve)
            for i, row in enumerate(new):
                index = backend.apply("add", start, session.scalar(i)) if i else start
                buffer = backend.put(buffer, index, row)
        return layout.realize(None, spec) if buffer is None else buffer

    def with_segment(buffer: Tensor, count: int, column: int, resolve: layout.Resolve) -> Tensor:
        old, spec = pieces[count], buffer_spec(rows[column], math.inf)
        if count == 0 and _aligned(old.element, target.element):
            if layout.specs(old.element)[column].dtype == rows[column].dtype:
                return resolve(old.buffers[column])
        buffers = list(map(resolve, old.buffers))
        segment = forms.Segment(old.element, buffers, resolve(old.length), old.capacity)
        buffer = layout.realize(None, spec) if buffer is None else buffer
        return growing.extended(buffer, position(count, resolve), segment, target.element, column)

    buffers = [layout.Lazy(lambda resolve, i=i: pack(i, resolve)) for i in range(len(rows))]  # type: ignore[misc]
    return [*buffers, layout.Lazy(lambda resolve: position(len(pieces), resolve))]


def _aligned(first: forms.Form, second: forms.Form) -> bool:
    """Whether the leaves of two forms correspond one to one."""
    if first is second:
        return True
    if isinstance(first, forms.Node) and isinstance(second, forms.Node):
        return all(map(_aligned, first.children, second.children))
    if isinstance(first, forms.Scalar | forms.Array):
        return (
            isinstance(second, forms.Scalar | forms.Array)
            and layout.specs(first)[1:] == layout.specs(second)[1:]
        )
    return type(first) is forms.Same and type(second) is forms.Same


def _padded(filled: Tensor | None, count: int, spec: Spec) -> Tensor:
    backend, capacity = current().backend, spec.shape[0]
    if filled is None:
        return layout.realize(None, spec)
    filled = backend.convert(filled, spec._replace(shape=(count, *spec.shape[1:])))
    if count >= capacity:
        return filled if count == capacity else filled[:capacity]
    padding = layout.realize(None, spec._replace(shape=(capacity - count, *spec.shape[1:])))
    return backend.apply("concatenate", [filled, padding])


def stack(values: list[Any]) -> forms.Segment:
    """The elements of a list as one segment. Raises `Mismatch` if they cannot be stacked."""
    session = current()
    if len(values) == 1 and type(values[0]) is forms.Segment:
        return values[0]
    kinds = set(map(type, values))
    if kinds and kinds <= {int, float, bool}:  # the quick, common case
        kind, types = numbers.wider(*kinds), numbers.in_order(kinds)
        for extreme in (min(values), max(values)):
            numbers.tensor_of(extreme, kind)
        bounds = (min(values), max(values)) if kind is not float else (-np.inf, np.inf)
        element: forms.Form = forms.Scalar(ABSENT, kind, bounds, types)
        columns = values, [numbers.TYPES.index(type(value)) for value in values]
        buffers = [
            session.backend.convert(np.array(column, row.dtype), row._replace(shape=(len(values),)))
            for column, row in zip(columns, layout.specs(element), strict=False)
        ]
        return forms.Segment(element, buffers, session.scalar(len(values)), len(values))
    node = forms.expand(forms.Same(list(values)))
    assert isinstance(node, forms.Node)
    elements, capacity = forms.split_tail(node, 0)
    element, joiner = forms.NOTHING, joining.Joiner(set())
    for form in elements:
        element = joiner.join(element, form)
    regular = all(isinstance(size, int) for spec in layout.specs(element) for size in spec.shape)
    run = forms.Run(
        ABSENT, element, capacity if regular or not forms.has_list_tensors() else math.inf
    )
    packed = map(layout.realize, run_leaves(node.children, run), layout.specs(run))
    result: forms.Segment = layout.build(run, packed, layout.Origin("an element", None))
    return result
