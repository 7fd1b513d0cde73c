"""The part of stagelift that is itself converted: native functions that loop or branch."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from stagelift.runtime.operators import invoke


def each(items: Iterable[Any], step: Callable[[Any], Any]) -> Any:
    """Call `step` on each item until it gives a true value, and say whether it did."""
    for item in items:  # noqa: SIM110
        if invoke(step, item):
            return True
    return False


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


# `statistics` computes these in exact fractions, whose size no graph can hold.
EXACT = frozenset({"mean", "variance", "pvariance", "stdev", "pstdev"})


def mean(data: Iterable[float]) -> float:
    values = list(data)
    if not values:
        raise statistics.StatisticsError("mean requires at least one data point")
    return math.fsum(values) / len(values)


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
