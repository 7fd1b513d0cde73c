"""The part of stagelift that is itself converted: native functions that loop or branch."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stagelift.runtime.indexing import refill
from stagelift.runtime.operators import invoke


def each(items: Iterable[Any], step: Callable[[Any], Any]) -> Any:
    for item in items:  # noqa: SIM110
        if invoke(step, item):
            return True
    return False


# Native iterators, as generators.


def until_stopped(iterator: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            item = iterator.__next__()
        except StopIteration:
            return
        yield item


def enumerate_(items: Iterable[Any], start: int = 0) -> Iterator[Any]:
    for item in items:
        yield start, item
        start += 1


def map_(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield function(item)


def zip_(items: Iterable[Any], size: int, other: Callable[[Any], Any], side: int) -> Iterator[Any]:
    """`items` is the argument at `side`. As the second, it is not drawn from after the end."""
    if side and size == 0:
        return
    for position, item in enumerate(items):
        if position == size:
            return
        yield (other(position), item) if side else (item, other(position))
        if side and position + 1 == size:
            return


def islice_(items: Iterable[Any], *limits: Any) -> Iterator[Any]:
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    wanted = start or 0
    if stop == 0:
        return
    for position, item in enumerate(items):
        if position == wanted:
            wanted += step or 1
            yield item
        if position + 1 == stop:
            return


def takewhile_(test: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


def dropwhile_(test: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    dropping = True
    for item in items:
        dropping = dropping and bool(test(item))
        if not dropping:
            yield item


def filterfalse_(test: Callable[[Any], Any] | None, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if not (test or bool)(item):
            yield item


def compress_(items: Iterable[Any], selectors: Iterable[Any]) -> Iterator[Any]:
    for item, selected in zip(items, selectors, strict=False):
        if selected:
            yield item


def cycle_(items: Any) -> Iterator[Any]:
    saved = list(items)
    if len(saved) == 0:
        return
    while True:
        yield from saved


def repeat_(item: Any, times: int) -> Iterator[Any]:
    for _ in range(times):
        yield item


# Lists whose length is traced.


def places(size: int, start: Any, stop: Any, step: Any) -> range:
    """The positions that a slice takes."""
    step = 1 if step is None else step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        return min(max(int(bound) + size if bound < 0 else int(bound), low), high)

    first, last = (
        clamped(start, low if step > 0 else high),
        clamped(stop, high if step > 0 else low),
    )
    return range(first, last, step)


def sliced(items: list[Any], start: Any, stop: Any, step: Any) -> list[Any]:
    taken = places(len(items), start, stop, step)
    return [items[taken[i]] for i in range(len(items)) if i < len(taken)]


def deque_method(queue: Any, name: str, *arguments: Any) -> Any:
    items, limit, result = list(queue), queue.maxlen, None
    if name == "popleft":
        result = items.pop(0)
    elif name == "appendleft":
        items = [*arguments] + items  # noqa: RUF005
    else:
        result = getattr(items, name)(*arguments)
    if limit is not None:
        skip = 0 if name == "appendleft" else max(len(items) - limit, 0)
        items = [items[skip + i] for i in range(limit) if skip + i < len(items)]
    refill(queue, items)
    return result


def pop(items: list[Any], place: int) -> Any:
    item, place = items[place], place % len(items)
    refill(items, [items[i + bool(i >= place)] for i in range(len(items) - 1)])
    return item


def remove(items: list[Any], item: Any) -> None:
    items.pop(items.index(item))


def insert(items: list[Any], place: int, item: Any) -> None:
    place, size = int(place) + len(items) if place < 0 else int(place), len(items)
    items.append(item)
    for i in range(size, max(place, 0), -1):
        items[i - 1], items[i] = items[i], items[i - 1]


def reverse(items: list[Any]) -> None:
    refill(items, list(reversed(items)))


def sorted_(items: list[Any], key: Any, descending: Any) -> list[Any]:
    pairs = [(key(item) if key else item, item) for item in items]
    for end in range(1, len(pairs)):
        for i in range(end, 0, -1):
            earlier, later = pairs[i - 1], pairs[i]
            if not (earlier[0] < later[0] if descending else later[0] < earlier[0]):
                break
            pairs[i - 1], pairs[i] = later, earlier
    return [item for _, item in pairs]


# Arithmetic.


def modular_power(base: int, exponent: int, modulus: int) -> int:
    if exponent < 0:
        raise NotImplementedError("a modular inverse of traced values is not staged")
    result, base = 1 % modulus, base % modulus
    while exponent:
        if exponent & 1:
            result = result * base % modulus
        base, exponent = base * base % modulus, exponent >> 1
    return result


def sum_of_products(first: list[Any], second: list[Any]) -> Any:
    if len(first) != len(second):
        raise ValueError("Inputs are not the same length")
    return sum(first[i] * second[i] for i in range(len(first)))


def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return abs(a)


def isclose(a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    gap = abs(a - b)
    return a == b or (gap < float("inf") and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


def index(items: Iterable[Any], wanted: Any) -> int:
    for position, item in enumerate(items):
        if item is wanted or item == wanted:
            return position
    raise ValueError("the item is not in the list")


def count(items: Iterable[Any], wanted: Any) -> int:
    return sum(bool(item is wanted or item == wanted) for item in items)


def lcm(a: int, b: int) -> int:
    return abs(a // math.gcd(a, b) * b) if a and b else 0


def perm(n: int, k: int | None = None) -> int:
    count = n if k is None else k
    if n < 0 or count < 0:
        raise ValueError("the arguments must not be negative")
    if count > n:
        return 0
    result = 1
    for factor in range(n - count + 1, n + 1):
        result *= factor
    return result


def comb(n: int, k: int) -> int:
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    result = int(k <= n)
    for i in range(1, min(k, n - k) + 1):
        common = math.gcd(result, i)  # Dividing first keeps each product within the result.
        result = result // common * ((n - i + 1) // (i // common))
    return result


def isqrt(n: int) -> int:
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = min(n, n // 2 + 1)
    while root and n // root < root:
        root = (root + n // root) // 2
    return root


# `statistics` computes these with exact fractions, dicts or counters, which no graph can hold.
EXACT = {"mean", "fmean", "harmonic_mean", "mode", "variance", "pvariance", "stdev", "pstdev"}
EXACT |= {"_mean_stdev"}


def mean(data: Iterable[float]) -> float:
    values = list(data)
    if not values:
        raise statistics.StatisticsError("mean requires at least one data point")
    return math.fsum(values) / len(values)


def fmean(data: Iterable[float], weights: Iterable[float] | None = None) -> float:
    if weights is None:
        return statistics.mean(data)
    values, shares = list(data), list(weights)
    if len(values) != len(shares) or not math.fsum(shares):
        raise statistics.StatisticsError("fmean needs one weight for each value, and not all 0")
    return math.fsum(v * s for v, s in zip(values, shares, strict=True)) / math.fsum(shares)


def harmonic_mean(data: Iterable[float], weights: Iterable[float] | None = None) -> float:
    values = list(data)
    shares = [1.0 for _ in values] if weights is None else list(weights)
    if not values or len(values) != len(shares) or min(*values, *shares) < 0:
        raise statistics.StatisticsError("harmonic_mean needs values and weights of at least 0")
    if any(value == 0 and share for value, share in zip(values, shares, strict=True)):
        return 0.0
    return math.fsum(shares) / math.fsum(s / v for v, s in zip(values, shares, strict=True) if s)


def mode(data: Iterable[Any]) -> Any:
    values = list(data)
    if not values:
        raise statistics.StatisticsError("no mode for empty data")
    return max(values, key=values.count)


def _mean_stdev(data: Iterable[float]) -> tuple[float, float]:
    values = list(data)
    return statistics.mean(values), statistics.stdev(values)


def pvariance(data: Iterable[float], mu: float | None = None) -> float:
    values = list(data)
    centre = statistics.mean(values) if mu is None else mu
    return statistics.mean([(value - centre) * (value - centre) for value in values])


def variance(data: Iterable[float], xbar: float | None = None) -> float:
    values = list(data)
    if len(values) < 2:
        raise statistics.StatisticsError("variance requires at least two data points")
    return statistics.pvariance(values, xbar) * len(values) / (len(values) - 1)


def pstdev(data: Iterable[float], mu: float | None = None) -> float:
    return math.sqrt(statistics.pvariance(data, mu))


def stdev(data: Iterable[float], xbar: float | None = None) -> float:
    return math.sqrt(statistics.variance(data, xbar))
