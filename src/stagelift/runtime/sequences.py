"""Sequences whose length or position is traced, and the iterators that a graph can step."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from stagelift.runtime import (
    branching,
    choices,
    failures,
    forms,
    indexing,
    numbers,
    streams,
    tables,
)
from stagelift.runtime.journal import Journal
from stagelift.runtime.session import Staged, current, is_staged, refuse


def _unknown_length(*_: object) -> NoReturn:
    raise refuse(
        "a sequence whose length depends on a traced value is used where the shape of the result "
        "would depend on data",
        "loop over it with `for`, or reduce it with `sum`, `min`, `max`, `any` or `all`.",
    )


def _unchecked(function: str, *operands: Any) -> Any:
    """Index arithmetic, which like a framework's own is not checked for overflow."""
    return current().backend.apply(function, *(numbers.tensor_of(x, int) for x in operands))


def _stepped(start: Any, step: Any, index: Any, bounds: numbers.Bounds) -> Any:
    """`start + step * index`."""
    if not any(map(is_staged, (start, step, index))):
        return start + step * index
    operands = start, step, index
    staged = functools.partial(_step, *operands, bounds)
    return tables.exactly(lambda a, b, i: a + b * i, operands, staged, True)


def _step(start: Any, step: Any, index: Any, bounds: numbers.Bounds) -> Any:
    if type(step) is not int or step != 1:
        index = numbers.Number(_unchecked("multiply", step, index), int)
    if type(start) is not int or start:
        index = numbers.Number(_unchecked("add", start, index), int)
    return numbers.Number(numbers.tensor_of(index, int), int, bounds)


class Range(Staged):
    """A `range` with a traced bound or step."""

    __slots__ = ("length", "start", "step", "stop")

    def __init__(self, *arguments: Any) -> None:
        given = [indexing.as_index(argument) for argument in arguments]
        start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
        self.start, self.stop, self.step = start, stop, step
        error = ValueError("range() arg 3 must not be zero")
        failures.raise_if(branching.truth(step == 0), error)
        (low, high), (stop_low, stop_high) = map(numbers.bounds_of, (start, stop))
        if is_staged(step):
            span, size = max(stop_high - low, high - stop_low), 1
            step = branching.select(branching.truth(step == 0), 1, step)
        else:
            span, size = (stop_high - low if step > 0 else high - stop_low), abs(step)
        if type(step) is int and step == 1:
            trips: Any = numbers.Number(_unchecked("subtract", stop, start), int)
        else:
            trips = -(numbers.Number(_unchecked("subtract", start, stop), int) // step)
        limit = max(0, math.ceil(span / size)) if math.isfinite(span) else math.inf
        self.length = numbers.Number(_unchecked("maximum", trips, 0), int, (0, limit))

    def item(self, index: Any) -> Any:
        (low, high), (stop_low, stop_high) = map(numbers.bounds_of, (self.start, self.stop))
        least, most = numbers.bounds_of(self.step)
        bounds = (low if least > 0 else min(low, stop_low + 1), max(high, stop_high - 1))
        return _stepped(self.start, self.step, index, (bounds[0], high) if most < 0 else bounds)

    def __getitem__(self, key: Any) -> Any:
        return indexing.getitem(self, key)

    __iter__ = __len__ = __bool__ = __array__ = _unknown_length


def range_of(arguments: Sequence[Any]) -> Any:
    return Range(*arguments) if any(map(is_staged, arguments)) else range(*arguments)


@dataclass(eq=False)
class Cursor:
    """An iterator that can give any of its items, also at a traced position."""

    length: Any  # an int, a `Number`, or None for no end
    item: Callable[[Any], Any]
    position: int = 0
    is_counting: bool = False  # its items take no memory
    has_rows: bool = False  # of a tensor
    lists: list[Any] = field(default_factory=list)  # that the loop must not change
    wants_graph: bool = False  # the framework's users expect this loop to be staged

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        if is_staged(self.length):
            _unknown_length()
        if self.length is not None and self.position >= self.length:
            raise StopIteration
        self.position += 1
        return self.item(self.position - 1)

    @property
    def bound(self) -> int | None:
        limit = math.inf if self.length is None else numbers.bounds_of(self.length)[1]
        return int(limit) if limit < 2**31 else None

    def rest(self) -> Cursor:
        """A cursor that starts where this one stands."""
        skip, size = self.position, self.length
        item = (lambda index: self.item(index + skip)) if skip else self.item
        size = size - skip if skip and size is not None else size
        return replace(self, length=size, item=item, position=0)


def has_segment(value: Any) -> bool:
    return type(value) in (list, deque) and forms.Segment in map(type, value)


def length(value: Any) -> Any:
    if type(value) is Range:
        return value.length
    if type(value) is choices.Choice:
        return choices.dispatch(value, length)
    if has_segment(value):
        return sum(
            numbers.Number(v.length, int, (0, v.capacity)) if type(v) is forms.Segment else 1
            for v in value
        )
    if streams.is_stream(value) or (is_staged(value) and current().backend.is_tensor(value)):
        return _size(current().backend.length(value))
    return len(value)


def _size(size: Any) -> Any:
    if not is_staged(size):
        return size
    number = numbers.scalar_of(size)
    return numbers.Number(number.tensor, int, (0, number.bounds[1]))


def over(value: Any) -> Cursor | None:
    """A cursor over a sequence that Python's own iterator would not do for."""
    backend = current().backend
    if type(value) is Range:
        return Cursor(value.length, value.item, is_counting=True)
    if has_segment(value):
        return Cursor(length(value), indexing.reader(value), lists=[value])
    if rows := backend.rows(value):

        def item(index: Any) -> Any:
            return rows.item(index if type(index) is int else numbers.tensor_of(index, int))

        return Cursor(_size(rows.length), item, has_rows=True, wants_graph=True)
    if backend.is_traced(value) and backend.spec(value).shape:
        return Cursor(length(value), lambda index: indexing.row(value, index), has_rows=True)
    return None


def backwards(cursor: Cursor) -> Cursor:
    last = cursor.length - 1
    low, high = 0, numbers.bounds_of(last)[1]

    def item(index: Any) -> Any:
        return cursor.item(_stepped(last, -1, index, (low, high)))

    return replace(cursor, item=item, position=0)


def counting(start: Any = 0, step: Any = 1) -> Cursor:
    """`itertools.count`."""
    if numbers.kind_of(start) is int and numbers.kind_of(step) is int:
        low = numbers.bounds_of(start)[0] if numbers.bounds_of(step)[0] >= 0 else -math.inf
        return Cursor(None, lambda i: _stepped(start, step, i, (low, math.inf)), is_counting=True)
    return Cursor(None, lambda index: start + step * index, is_counting=True)


_RANGE_ITERATORS = {type(iter(range(size))) for size in (1, 1 << 99)}
_FORWARD: set[type] = {type(iter([])), type(iter(()))}
_BACKWARD = {type(reversed([])), reversed}


def describe(iterator: Any) -> Cursor | None:
    """What is left of an iterator, which is not advanced."""
    kind = type(iterator)
    if kind is Cursor:
        rest: Cursor = iterator.rest()
        return rest
    if kind is itertools.count:
        return counting(*_count_arguments(iterator))
    if kind not in (*_RANGE_ITERATORS, *_FORWARD, *_BACKWARD, enumerate, zip):
        return None
    _, arguments, *state = iterator.__reduce__()
    if kind is enumerate:
        return _zipped([counting(arguments[1]), describe(arguments[0])])
    if kind is zip:
        return _zipped([describe(part) for part in arguments], strict=any(state))
    whole, position = arguments[0], (state[0] if state else None) or 0
    if kind in _RANGE_ITERATORS:
        return _over_range(whole[position:])
    if type(whole) not in (list, tuple):
        return None
    items = whole[position:] if kind in _FORWARD else whole[: position + 1][::-1]
    return Cursor(len(items), indexing.reader(items), lists=[whole])


def _count_arguments(counter: Any) -> list[Any]:
    # Newer versions of Python cannot copy or pickle a count.
    texts = repr(counter).removeprefix("count(").removesuffix(")").split(", ")
    return [int(text) if text.lstrip("-").isdigit() else float(text) for text in texts]


def _over_range(values: range) -> Cursor:
    start, step = values.start, values.step
    size = (values[-1] - start) // step + 1 if values else 0
    bounds = (min(start, values[-1]), max(start, values[-1])) if values else (0, 0)
    return Cursor(size, lambda index: _stepped(start, step, index, bounds), is_counting=True)


def _zipped(described: list[Cursor | None], strict: bool = False) -> Cursor | None:
    parts = [part for part in described if part is not None]
    if not parts or len(parts) < len(described):
        return None
    sizes = [part.length for part in parts if part.length is not None]
    size: Any = sizes[0] if sizes else None
    if strict:
        if len(sizes) < len(parts) or len({s for s in sizes if not is_staged(s)}) > 1:
            return None
        unequal = branching.any_of(branching.truth(other != size) for other in sizes[1:])
        error = ValueError("the arguments of a strict zip() differ in length")
        if unequal is not False and failures.is_caught(error):
            return None  # Python raises it after the last trip, which a handler could tell.
        failures.fail_if(unequal, error)
    for other in sizes[1:]:
        if is_staged(size) or is_staged(other):
            limit = min(numbers.bounds_of(size)[1], numbers.bounds_of(other)[1])
            size = numbers.Number(_unchecked("minimum", size, other), int, (0, limit))
        else:
            size = min(size, other)
    return Cursor(
        size,
        lambda index: tuple(part.item(index) for part in parts),
        0,
        all(part.is_counting for part in parts),
        any(part.has_rows for part in parts),
        [whole for part in parts for whole in part.lists],
        any(part.wants_graph for part in parts),
    )


def iterable(value: Any) -> Any:
    """`value`, or a stand-in to iterate over. Call before anything advances an iterator."""
    if type(value) is choices.Choice:
        value = choices.dispatch(value, lambda option: list(iterable(option)))
    if isinstance(value, np.ndarray | str | dict | range | tuple):
        return value
    if streams.is_stream(value):
        return streams.Stream(current().backend.source(value))
    for source in sources(value):
        check_advance(source)
    cursor = over(value)
    return value if cursor is None else cursor


def sources(iterator: Any) -> Iterator[Any]:
    """An iterator, and those that it draws from."""
    if hasattr(type(iterator), "__next__"):
        yield iterator
        if type(iterator) in (enumerate, zip, map, filter):
            for part in iterator.__reduce__()[1]:
                yield from sources(part)


def check_advance(iterator: Any) -> None:
    session = current()
    if hasattr(type(iterator).__next__, "__code__") and type(iterator) is not Cursor:
        return  # Its state is in attributes, which are carried like any others.
    if id(iterator) in session.on_host:
        cause = f"how far this iterator got at {session.on_host[id(iterator)][1]} depends on data"
    elif not _may_advance(iterator, session.journal):
        cause = "an iterator from outside a staged region is advanced inside it"
    else:
        return
    raise refuse(cause, "index a list or an array with a counter, or use `stagelift.host_call`.")


def _may_advance(iterator: Any, journal: Journal | None) -> bool:
    if journal is None or id(iterator) in journal.born:
        return True
    if journal.advanced is None:
        return False
    journal.advanced.append(iterator)
    return _may_advance(iterator, journal.outer)


def lists_under(iterator: Any) -> list[Any]:
    kinds: tuple[type, ...] = type(iter([])), type(reversed([]))
    return [part.__reduce__()[1][0] for part in sources(iterator) if type(part) in kinds]


def list_changed() -> Exception:
    return refuse("a staged region changes the list that a loop runs over", "loop over a copy.")


def unchanged(cursor: Cursor) -> Callable[[], None]:
    """A check that the lists under `cursor` still hold what they hold now."""
    before = [tuple(whole) for whole in cursor.lists]

    def check() -> None:
        for whole, old in zip(cursor.lists, before, strict=True):
            if len(whole) != len(old) or not all(map(operator.is_, whole, old)):
                raise list_changed()

    return check
