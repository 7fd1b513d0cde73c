"""Arithmetic on the index of a loop that is rolled only for speed.

Unrolled, Python would compute `0.99**i` or `math.sin(i * step)` in double precision. So here it
does, for every trip, and the graph looks the result up.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagelift.runtime import numbers
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import current, refuse


class Table(NamedTuple):
    position: Tensor
    values: Callable[[], Sequence[Any]]  # a number's value on each trip


def exactly(
    function: Callable[..., Any], arguments: Sequence[Any], staged: Callable[[], Any], whole: bool
) -> Any:
    """`function(*arguments)`. `staged()` gives that too, and is exact on ints if `whole`."""
    tables = [a.table for a in arguments if type(a) is numbers.Number]
    first = tables[0] if tables else None
    plain = all(type(a) in (numbers.Number, *numbers.KINDS) for a in arguments)
    if first is None or not plain or any(not t or t.position is not first.position for t in tables):
        return staged()

    @functools.cache
    def values() -> list[Any]:
        columns = (
            a.table.values() if type(a) is numbers.Number and a.table else itertools.repeat(a)
            for a in arguments
        )
        try:
            return list(map(function, *columns))
        except (ArithmeticError, ValueError) as error:
            raise refuse(f"some trip of this loop may raise {error!r}", "unroll it.") from None

    table = Table(first.position, values)
    if not whole or float in map(numbers.kind_of, arguments):
        return _looked_up(table)
    if type(result := staged()) is numbers.Number and all(result is not a for a in arguments):
        result.table = table
    return result


def _looked_up(table: Table) -> Any:
    session, values = current(), table.values()
    kinds = set(map(type, values))
    kind, *others = {float} if kinds == {int, float} else kinds
    low, high = (min(values), max(values)) if kind in numbers.KINDS and not others else (0, 0)
    if (
        others
        or kind not in numbers.KINDS
        or (kind is int and not numbers.fits(max(-low, high), int))
    ):
        raise refuse("this loop computes what a graph cannot hold from its index", "unroll it.")
    if kind is not float and low == high:
        return low
    spec = session.scalar_spec(kind)._replace(shape=(len(values),))
    with np.errstate(over="ignore"):
        column = session.backend.convert(np.array(values, spec.dtype), spec)
    tensor = session.backend.take(column, table.position)
    number = (
        numbers.Number(tensor, kind) if kind is float else numbers.Number(tensor, kind, (low, high))
    )
    number.table, number.mixed = table, len(kinds) > 1
    return number
