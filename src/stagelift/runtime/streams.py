"""Iterators that only the graph can advance, such as those over a dataset."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from stagelift.runtime import branching, failures, numbers, sequences
from stagelift.runtime.backend import Source
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import current, local, refuse


class Stream:
    """Stands for a source inside `enumerate`, `zip` and `map`, until a loop takes them apart."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> NoReturn:
        raise refuse(
            "the items of a dataset are drawn by a generator or by native code, but how many "
            "there are is known only when the graph runs",
            "loop over it with `for` or a list comprehension, or use the dataset's own methods.",
        )


@dataclass
class Feed:
    """What a loop draws from. Both functions take the number of items drawn before."""

    pull: Callable[[Any], tuple[Any, Any]]  # the test that there is an item, and a token for it
    item: Callable[[Any, Any], Any]
    bound: int | None = None


def is_stream(value: object) -> bool:
    return local.session is not None and issubclass(type(value), local.session.backend.streams)


def feed(iterator: Any) -> Feed | None:
    """None unless `iterator` draws from a stream, and from nothing that a graph cannot step."""
    if not any(type(source) is Stream for source in sequences.sources(iterator)):
        return None
    return _feed(iterator)


def _feed(iterator: Any) -> Feed | None:
    kind = type(iterator)
    if kind is Stream:
        return _from_source(iterator.source)
    if cursor := sequences.describe(iterator):
        return _from_cursor(cursor)
    if kind not in (enumerate, zip, map):
        return None
    _, arguments, *strict = iterator.__reduce__()
    if kind is enumerate:
        return _zipped([_from_cursor(sequences.counting(arguments[1])), _feed(arguments[0])])
    if kind is zip:
        return None if any(strict) else _zipped([_feed(part) for part in arguments])
    function, given = arguments[0], _zipped([_feed(part) for part in arguments[1:]])
    return given and Feed(given.pull, lambda *at: function(*given.item(*at)), given.bound)


def _from_source(source: Source) -> Feed:
    def pull(_: Any) -> tuple[Any, Any]:
        test, take = source.advance()
        return test, branching.branch(test, lambda: tuple(take()), branching.constant(ABSENT))

    return Feed(pull, lambda _, tensors: _item(source, tensors))


def _item(source: Source, tensors: Any) -> Any:
    item = source.build(list(tensors))
    if (journal := current().journal) is not None:
        journal.adopt(item)
    return item


def _from_cursor(cursor: sequences.Cursor) -> Feed:
    def pull(position: Any) -> tuple[Any, Any]:
        return cursor.length is None or branching.truth(position < cursor.length), None

    return Feed(pull, lambda position, _: cursor.item(position), cursor.bound)


def _zipped(given: list[Feed | None]) -> Feed | None:
    parts = [part for part in given if part is not None]
    if len(parts) < len(given):
        return None

    def pull(position: Any, start: int = 0) -> tuple[Any, Any]:
        """As in Python, a part is not advanced once an earlier one has ended."""
        test, token = parts[start].pull(position)
        if start + 1 == len(parts):
            return test, (token,)

        def rest() -> tuple[Any, Any]:
            more, tokens = pull(position, start + 1)
            return numbers.from_test(more), tokens

        more, tokens = branching.branch(test, rest, branching.constant((False, ABSENT)))
        return numbers.test_of(more), ABSENT if tokens is ABSENT else (token, *tokens)

    def item(position: Any, tokens: Any) -> tuple[Any, ...]:
        return tuple(part.item(position, token) for part, token in zip(parts, tokens, strict=True))

    return Feed(pull, item, min((p.bound for p in parts if p.bound is not None), default=None))


def sliced(iterator: Any, *limits: Any) -> Any:
    """`itertools.islice`."""
    if len(limits) > 1 or limits[0] is None or feed(iterator) is None:
        return itertools.islice(iterator, *limits)
    positions = sequences.iterable(sequences.Range(*limits))
    return map(operator.itemgetter(1), zip(positions, iterator, strict=False))


def next_item(iterator: Any, *default: Any) -> Any:
    """`next(iterator)`, for one of the framework's own iterators."""
    if not default and not failures.is_caught(StopIteration()):
        return next(iterator)  # which fails in the framework's own way at the end

    def at_end() -> Any:
        return next(iter(()), *default)

    source = current().backend.source(iterator)
    test, take = source.advance()
    return branching.branch(test, lambda: _item(source, take()), branching.Inert(at_end))
