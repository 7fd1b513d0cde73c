"""The part of stagelift that is itself converted: native functions that loop or branch."""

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
