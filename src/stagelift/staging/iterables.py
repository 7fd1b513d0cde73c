"""Builtins and library functions that loop, for traced values."""

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

from stagelift.runtime import (
    branching,
    choices,
    failures,
    forms,
    host,
    indexing,
    mathematics,
    numbers,
    operators,
    regions,
    sequences,
    streams,
    tables,
    text,
)
from stagelift.runtime.backend import Spec
from stagelift.runtime.journal import ABSENT, IMMUTABLE, Marker
from stagelift.runtime.numbers import Number
from stagelift.runtime.session import current, is_staged, negate, read
from stagelift.staging import calls, generators, prelude, protocols
from stagelift.staging.overrides import overrides

_EMPTY = Marker("no item")


def each(items: Any, step: Callable[[Any], Any]) -> Any:
    """Call `step` on each item until it gives a true value, and say whether it did."""
    if type(items) is generators.Visitor:
        return items.visit(step)
    return calls.converted(prelude.each)(items, step)


def visit(items: Any, step: Callable[[Any], Any]) -> Any:
    """`each`, for a caller that is the last to draw from `items`."""
    return each(generators.exhausted(items), step)


def _written_out(original: Any, /, *arguments: Any, **options: Any) -> Any:
    """The generator in `prelude` that does what a native iterator does."""
    return calls.converted(getattr(prelude, f"{original.__name__}_"))(*arguments, **options)


def _is_plain(*values: Any) -> bool:
    """Whether these are collections of Python values, for which the builtin will do."""
    return all(
        type(value) in IMMUTABLE
        or (type(value) in (list, tuple, set, dict) and IMMUTABLE.issuperset(map(type, value)))
        for value in values
    )


def collect(items: Any) -> list[Any]:
    result: list[Any] = protocols.made([])
    visit(items, lambda item: branching.touch(result).append(item))
    return result


def _fold(items: Any, start: Any, combine: Callable[[Any, Any], Any]) -> Any:
    total = regions.variable("the running result", start)
    visit(items, lambda item: regions.write(total, combine(total.get(), item)))
    return total.get()


@overrides(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    if _is_plain(items, start):
        return sum(items, start)
    return _fold(items, start, functools.partial(protocols.binary, "add"))


@overrides(math.prod)
def _product(items: Any, /, *, start: Any = 1) -> Any:
    return _fold(items, start, functools.partial(protocols.binary, "mul"))


@overrides(math.fsum)
def _exact_sum(items: Any) -> Any:
    values = collect(items)
    if not host.holds_staged(values):
        return math.fsum(values)

    def add(state: tuple[Any, Any], item: Any) -> tuple[Any, Any]:
        (total, lost), term = state, mathematics.as_float(item)
        new = total + term
        part = new - total
        return new, lost + ((total - (new - part)) + (term - part))

    return operator.add(*_fold(values, (0.0, 0.0), add))


def _sum_of_products(first: Any, second: Any) -> Any:
    columns = collect(first), collect(second)
    if not host.holds_staged(columns):
        return vars(math)["sumprod"](*columns)
    return calls.converted(prelude.sum_of_products)(*columns)


if hasattr(math, "sumprod"):
    overrides(math.sumprod)(_sum_of_products)


@overrides(any, all)
def _quantifier(original: Any, items: Any) -> Any:
    if _is_plain(items):
        return original(items)
    backend = current().backend
    if backend.is_traced(items) and len(backend.spec(items).shape) == 1:
        truths = backend.convert(read(items), Spec(backend.spec(items).shape, "bool"))
        return operators.as_bool(backend.apply(original.__name__, truths))
    if original is any:
        return each(items, lambda item: numbers.from_test(protocols.truth(item)))
    return operators.not_(
        each(items, lambda item: numbers.from_test(negate(protocols.truth(item))))
    )


@overrides(min, max)
def _extreme(original: Any, *given: Any, key: Any = None, **default: Any) -> Any:
    if key is None and _is_plain(*given):
        return original(*given, **default)
    if (
        key is None
        and len(given) > 1
        and any(getattr(v, "table", 0) for v in given if type(v) is Number)
    ):
        staged = functools.partial(_extreme, original, given)
        return tables.exactly(original, given, staged, True)
    beats = "lt" if original.__name__ == "min" else "gt"

    def better(best: Any, item: Any) -> Any:
        new = (item, calls.callee(key)(item)) if key else (item,)

        def against(old: Any) -> Any:
            if old is _EMPTY:
                return new
            return branching.select(
                protocols.truth(protocols.binary(beats, new[-1], old[-1])), new, old
            )

        return on_each(best, against)

    def result(best: Any) -> Any:
        return original((), **default) if best is _EMPTY else best[0]

    if len(given) > 1:
        return result(functools.reduce(better, given, _EMPTY))
    return on_each(_fold(given[0], _EMPTY, better), result)


def on_each(value: Any, function: Callable[[Any], Any]) -> Any:
    return choices.dispatch(value, function) if type(value) is choices.Choice else function(value)


@overrides(sorted)
def _sorted(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    if sequences.has_segment(listed := _list(items)):
        return calls.converted(prelude.sorted_)(listed, key, reverse)
    values = list(protocols.iterable(listed))
    keys = [calls.callee(key)(value) for value in values] if key else values
    if not host.holds_staged(keys):
        return [values[i] for i in sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)]
    pairs = list(zip(keys, values, strict=True)) if key else [(value,) for value in values]
    for sweep in range(len(pairs)):  # Swapping only neighbours keeps equal items in order.
        for i in range(sweep % 2, len(pairs) - 1, 2):
            a, b = pairs[i : i + 2]
            swap = protocols.truth(
                protocols.binary("lt", *((a[0], b[0]) if reverse else (b[0], a[0])))
            )
            pairs[i : i + 2] = branching.select(swap, (b, a), (a, b))
    return [pair[-1] for pair in pairs]


@overrides(list)
def _list(items: Any) -> Any:
    if type(items) is choices.Choice:
        return choices.dispatch(items, lambda option: protocols.made(_list(option)))
    if type(items) in (list, deque):
        return list(items)
    if type(items) is not sequences.Range:
        items = generators.exhausted(protocols.iterable(items))
    if type(items) in (generators.Visitor, sequences.Range):
        return collect(items)
    cursor = sequences.describe(items)
    staged = streams.feed(items) or (cursor and is_staged(cursor.length))
    return collect(items) if staged else list(items)


@overrides(set, frozenset)
def _set(original: Any, items: Any) -> Any:
    return original(protocols.iterable(items))


@overrides(tuple)
def _tuple(items: Any) -> Any:
    return (
        items
        if type(items) is tuple
        else on_each(_list(items), lambda v: tuple(protocols.iterable(v)))
    )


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


@overrides(complex)
def _complex(*parts: Any) -> Any:
    if not any(map(is_staged, parts)):
        return complex(*parts)
    return parts[0] + 1j * (*parts, 0)[1]


@overrides(filter)
def _filter(function: Any, items: Any) -> Any:
    keep = calls.lazily(function or bool)
    if not (generators.is_generator(items) or host.holds_staged((function, items), 200)):
        return filter(keep, protocols.iterable(items))

    return generators.Visitor(
        lambda emit: each(items, lambda item: when(keep(item), lambda: emit(item)))
    )


def when(test: Any, action: Callable[[], Any]) -> Any:
    return branching.branch(
        protocols.truth(test), lambda: _flag(action()), branching.constant(False)
    )


def _flag(stop: Any) -> Any:
    return False if stop is None else stop


@overrides(functools.reduce)
def _reduce(function: Any, items: Any, start: Any = _EMPTY) -> Any:
    def combine(total: Any, item: Any) -> Any:
        return on_each(
            total, lambda old: item if old is _EMPTY else calls.callee(function)(old, item)
        )

    total = _fold(items, start, combine)
    return on_each(total, lambda last: functools.reduce(function, ()) if last is _EMPTY else last)


@overrides(reversed)
def _reversed(items: Any) -> Any:
    if method := protocols.in_python(items, "__reversed__"):
        return method()
    cursor = sequences.over(items)
    return sequences.backwards(cursor) if cursor else reversed(items)


@overrides(next)
def _next(iterator: Any, *default: Any) -> Any:
    if type(iterator) is generators.Visitor:
        first = regions.variable("the first item", _EMPTY)

        def take(item: Any) -> bool:
            regions.write(first, item)
            return True

        iterator.visit(take)
        if not default:
            failures.raise_if(branching.truth(operators.is_(first.get(), _EMPTY)), StopIteration())
        return on_each(first.get(), lambda v: (*default, ABSENT)[0] if v is _EMPTY else v)
    if method := protocols.in_python(iterator, "__next__"):
        return next(iter(method, _EMPTY), *default)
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


def container_method(method: Any, /, *arguments: Any, **options: Any) -> Any:
    """A method of a list, dict or string. NotImplemented where the method itself will do."""
    receiver, name = method.__self__, method.__name__
    if isinstance(receiver, str):
        if name == "join":
            return operators.as_text(method(protocols.iterable(*arguments)))
        if name == "format" and host.holds_staged((arguments, options)):
            return text.defer(_formatted, receiver, arguments, options)
        text.check_known(receiver, *arguments)
    elif isinstance(receiver, dict):
        if name == "get" and host.holds_staged(arguments[0], 20):
            return indexing.lookup(receiver, arguments[0], lambda: (*arguments, None)[1])
    elif isinstance(receiver, deque):
        if name not in ("clear", "copy") and any(
            map(sequences.has_segment, (receiver, *arguments))
        ):
            if name in ("insert", "rotate", "extendleft") or name.startswith("_"):
                forms.used_whole()
            return calls.converted(prelude.deque_method)(receiver, name, *arguments)
    elif name == "extend" and type(receiver) is list:
        return branching.touch(receiver).extend(_list(*arguments))
    elif name in ("index", "count") and len(arguments) == 1:
        if host.holds_staged((receiver, arguments)):
            return calls.converted(getattr(prelude, name))(receiver, *arguments)
    elif sequences.has_segment(receiver) and name not in ("append", "copy", "clear", "sort"):
        if name == "pop" and arguments in ((), (-1,)):
            return indexing.pop(receiver)
        if name not in ("pop", "insert", "remove", "reverse"):
            forms.used_whole()
        return calls.converted(getattr(prelude, name))(receiver, *arguments)
    elif name in ("insert", "pop") and type(receiver) is list and arguments:
        if is_staged(arguments[0]):
            return getattr(indexing, f"{name}_at")(receiver, *arguments)
    elif name == "sort" and type(receiver) is list:
        branching.touch(receiver)[:] = _sorted(receiver, **options)
        return None
    return NotImplemented


def _formatted(template: str, arguments: Any, options: Any) -> str:
    return template.format(*arguments, **options)
