"""Builtins and library functions that make or advance an iterator, for traced values."""

import functools
import itertools
from typing import Any

from stagelift.runtime import (
    branching,
    failures,
    host,
    indexing,
    operators,
    regions,
    sequences,
    streams,
)
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import is_staged
from stagelift.staging import calls, generators, iterables, prelude, protocols
from stagelift.staging.overrides import overrides


def _written_out(original: Any, /, *arguments: Any, **options: Any) -> Any:
    """The generator in `prelude` that does what a native iterator does."""
    return calls.converted(getattr(prelude, f"{original.__name__}_"))(*arguments, **options)


@overrides(enumerate, iter, itertools.islice, itertools.pairwise)
def _over_first(original: Any, items: Any, *arguments: Any, **options: Any) -> Any:
    if generators.is_generator(items) and original in (enumerate, itertools.islice):
        return _written_out(original, items, *arguments, **options)
    start = options.get("start", arguments[0] if arguments else 0)
    if original is enumerate and is_staged(start):
        return zip(
            sequences.counting(indexing.as_index(start)), protocols.iterable(items), strict=False
        )
    if original is iter and streams.is_stream(items):
        return iter(items)
    if original is itertools.islice and arguments:
        return streams.sliced(protocols.iterable(items), *arguments)
    return original(
        items if original is iter and arguments else protocols.iterable(items),
        *arguments,
        **options,
    )


@overrides(zip, itertools.chain)
def _over_all(original: Any, *sources: Any, **options: Any) -> Any:
    if original is zip and len(sources) == 2 and not options.get("strict"):
        for side, (items, other) in enumerate((sources, sources[::-1])):
            if generators.is_generator(items) and host.holds_staged(items.generator, calls.NEARBY):
                if not hasattr(other, "__next__") and (cursor := _cursor(other)):
                    return _written_out(zip, items, cursor.length, cursor.item, side)
    return original(*map(protocols.iterable, sources), **options)


def _cursor(items: Any) -> sequences.Cursor | None:
    plain = type(items) in (list, tuple, range, sequences.Range) or is_staged(items)
    return sequences.describe(protocols.iterate(items)) if plain else None


@overrides(itertools.takewhile, itertools.dropwhile, itertools.filterfalse, itertools.compress)
def _selected(original: Any, *arguments: Any) -> Any:
    return _written_out(original, *arguments)


@overrides(itertools.cycle, itertools.repeat)
def _repeated(original: Any, items: Any, *times: Any, **options: Any) -> Any:
    finite = type(items) in (list, tuple, range) or is_staged(items)
    wanted = finite if original is itertools.cycle else any(map(is_staged, times))
    return (functools.partial(_written_out, original) if wanted else original)(
        items, *times, **options
    )


@overrides(map)
def _map(function: Any, *sources: Any, **options: Any) -> Any:
    if len(sources) == 1 and generators.is_generator(sources[0]):
        return _written_out(map, function, *sources)
    return map(calls.lazily(function), *map(protocols.iterable, sources), **options)


@overrides(itertools.starmap)
def _starmap(function: Any, items: Any) -> Any:
    return itertools.starmap(calls.lazily(function), protocols.iterable(items))


@overrides(itertools.accumulate)
def _accumulate(items: Any, func: Any = None, **initial: Any) -> Any:
    return itertools.accumulate(protocols.iterable(items), func and calls.lazily(func), **initial)


@overrides(filter)
def _filter(function: Any, items: Any) -> Any:
    keep = calls.lazily(function or bool)
    if not (generators.is_generator(items) or host.holds_staged((function, items), 200)):
        return filter(keep, protocols.iterable(items))

    return generators.Visitor(
        lambda emit: iterables.each(
            items, lambda item: iterables.when(keep(item), lambda: emit(item))
        )
    )


@overrides(reversed)
def _reversed(items: Any) -> Any:
    if method := protocols.in_python(items, "__reversed__"):
        return method()
    cursor = sequences.over(items)
    return sequences.backwards(cursor) if cursor else reversed(items)


@overrides(next)
def _next(iterator: Any, *default: Any) -> Any:
    if type(iterator) is generators.Visitor:
        first = regions.variable("the first item", iterables.EMPTY)

        def take(item: Any) -> bool:
            regions.write(first, item)
            return True

        iterator.visit(take)
        if not default:
            failures.raise_if(
                branching.truth(operators.is_(first.get(), iterables.EMPTY)), StopIteration()
            )
        return iterables.on_each(
            first.get(), lambda v: (*default, ABSENT)[0] if v is iterables.EMPTY else v
        )
    if method := protocols.in_python(iterator, "__next__"):
        return next(iter(method, iterables.EMPTY), *default)
    if streams.is_stream(iterator) and hasattr(iterator, "__next__"):
        return streams.next_item(iterator, *default)
    return next(sequences.iterable(iterator), *default)


@overrides(range)
def _range(*arguments: Any) -> Any:
    return sequences.range_of(arguments)


@overrides(itertools.count)
def _count(*arguments: Any, **options: Any) -> Any:
    staged = any(map(is_staged, (*arguments, *options.values())))
    return (sequences.counting if staged else itertools.count)(*arguments, **options)
