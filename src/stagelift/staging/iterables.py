"""Builtins and library functions that draw from an iterable, for traced values."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

from stagelift.runtime import (
    branching,
    choices,
    forms,
    growing,
    host,
    mathematics,
    numbers,
    operators,
    packing,
    regions,
    sequences,
    streams,
    tables,
)
from stagelift.runtime.backend import Spec
from stagelift.runtime.journal import IMMUTABLE, Marker
from stagelift.runtime.numbers import Number
from stagelift.runtime.session import current, is_staged, negate, read
from stagelift.staging import calls, generators, prelude, protocols
from stagelift.staging.overrides import overrides

EMPTY = Marker("no item")


def each(items: Any, step: Callable[[Any], Any]) -> Any:
    """Call `step` on each item until it gives a true value, and say whether it did."""
    if type(items) is generators.Visitor:
        return items.visit(step)
    return calls.converted(prelude.each)(items, step)


def visit(items: Any, step: Callable[[Any], Any]) -> Any:
    """`each`, for a caller that is the last to draw from `items`."""
    return each(generators.exhausted(items), step)


def _is_plain(*values: Any) -> bool:
    """Whether these are collections of Python values, for which the builtin will do."""
    return all(
        type(value) in IMMUTABLE
        or (type(value) in (list, tuple, set, dict) and IMMUTABLE.issuperset(map(type, value)))
        for value in values
    )


def collect(items: Any) -> list[Any]:
    result: list[Any] = branching.made([])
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
            if old is EMPTY:
                return new
            return branching.select(
                protocols.truth(protocols.binary(beats, new[-1], old[-1])), new, old
            )

        return on_each(best, against)

    def result(best: Any) -> Any:
        return original((), **default) if best is EMPTY else best[0]

    if len(given) > 1:
        return result(functools.reduce(better, given, EMPTY))
    return on_each(_fold(given[0], EMPTY, better), result)


def on_each(value: Any, function: Callable[[Any], Any]) -> Any:
    return choices.dispatch(value, function) if type(value) is choices.Choice else function(value)


@overrides(sorted)
def in_order(items: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    if sequences.has_segment(listed := as_list(items)):
        return calls.converted(prelude.sorted_)(listed, key, reverse)
    values = list(protocols.iterable(listed))
    keys = [calls.callee(key)(value) for value in values] if key else values
    if not host.holds_staged(keys):
        return [values[i] for i in sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)]
    if key is None and (ordered := _sorted_at_once(values)):
        return ordered[::-1] if reverse else ordered
    pairs = list(zip(keys, values, strict=True)) if key else [(value,) for value in values]
    for sweep in range(len(pairs)):  # Swapping only neighbours keeps equal items in order.
        for i in range(sweep % 2, len(pairs) - 1, 2):
            a, b = pairs[i : i + 2]
            swap = protocols.truth(
                protocols.binary("lt", *((a[0], b[0]) if reverse else (b[0], a[0])))
            )
            pairs[i : i + 2] = branching.select(swap, (b, a), (a, b))
    return [pair[-1] for pair in pairs]


def _sorted_at_once(values: list[Any]) -> list[Any] | None:
    """Numbers or 0-d arrays of one type take one operation, where swaps take hundreds."""
    session, kinds = current(), set[Any]()
    for form in (forms.expand(forms.Same(value)) for value in values):
        if isinstance(form, forms.Scalar) and form.types in ((int,), (float,)):
            kinds.add(form.types)
        elif isinstance(form, forms.Array) and not (form.number or form.spec.shape):
            kinds.add(numbers.dtype_kind(form.spec.dtype) in (int, float) and form.spec)
        else:
            return None
    if len(values) < 3 or len(kinds) > 1 or not all(kinds):
        return None
    stacked = packing.stack(values)
    try:
        stacked.buffers = [session.backend.numpy("sort", *stacked.buffers)]
    except NotImplementedError:
        return None
    return [growing.element(stacked, session.scalar(i)) for i in range(len(values))]


@overrides(list)
def as_list(items: Any) -> Any:
    if type(items) is choices.Choice:
        return choices.dispatch(items, as_list)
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
        else on_each(as_list(items), lambda v: tuple(protocols.iterable(v)))
    )


@overrides(complex)
def _complex(*parts: Any) -> Any:
    if not any(map(is_staged, parts)):
        return complex(*parts)
    return parts[0] + 1j * (*parts, 0)[1]


def when(test: Any, action: Callable[[], Any]) -> Any:
    return branching.branch(
        protocols.truth(test), lambda: _flag(action()), branching.constant(False)
    )


def _flag(stop: Any) -> Any:
    return False if stop is None else stop


@overrides(functools.reduce)
def _reduce(function: Any, items: Any, start: Any = EMPTY) -> Any:
    def combine(total: Any, item: Any) -> Any:
        return on_each(
            total, lambda old: item if old is EMPTY else calls.callee(function)(old, item)
        )

    total = _fold(items, start, combine)
    return on_each(total, lambda last: functools.reduce(function, ()) if last is EMPTY else last)
