"""Arithmetic on the index of a loop that is rolled only for speed.

Unrolled, Python would compute `0.99**i` or `math.sin(i * step)` in double precision. So here it
does, for every trip, and the graph looks the result up.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stagelift.runtime import growing, numbers, packing
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import refuse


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
    values, limit = table.values(), numbers.limit(float)
    kinds = set(map(type, values))
    if not kinds <= set(numbers.KINDS):
        raise refuse("this loop computes what a graph cannot hold from its index", "unroll it.")
    if kinds in ({int}, {bool}) and min(values) == max(values):
        return values[0]
    # The table keeps what is too large for the graph, for later arithmetic to scale down.
    held = [v * math.inf if type(v) is float and abs(v) > limit else v for v in values]
    number = growing.element(packing.stack(held), table.position)
    number.table = table
    return number
