"""Python numbers that depend on traced values keep Python's meaning."""

import collections
import dataclasses
import enum
import math

import numpy as np
import pytest

from tests.targets import outcome, stage


def test_flags_and_types(agrees):
    @agrees(2.0, 0.5, -1.0)
    def _(xp, x):
        a = b = False
        n = 0
        if x > 0:
            a, n = True, 1
        if x > 1:
            b = True
        kinds = isinstance(n, int), isinstance(n, float), type(a) is bool, isinstance(n / 2, float)
        return a + b, -a, a is True, b is not False, a & b, ~n, kinds


def test_division_and_powers(agrees):
    @agrees((7, 2), (-7, 2), (7, -2), (-7, -2), (7, 0))
    def _(xp, a, b):
        a, b = int(a), int(b)
        return a // b, a % b, a / b, a**b, float(a) // b, float(a) % b, a << 2, a >> 1


def test_sequences_at_a_traced_index(agrees):
    @agrees(0, 2, -1, -3, 3, -4)
    def _(xp, i):
        i = int(i)
        cells, grid = [0.0, 0.0, 0.0], [[1, 2], [3, 4], [5, 6]]
        cells[i] += 1.5
        return (10, 20, 30)[i], np.array([0.5, 1.5, 2.5], np.float32)[i], cells, grid[i][i % 2]


def test_dict_at_a_traced_key(agrees):
    @agrees(1, 5, 2)
    def _(xp, k):
        rates = {1: 0.5, 5: 2.0}
        return rates.get(int(k) + 4, -1.0), rates[int(k)]


@pytest.mark.parametrize(
    "grow", [lambda n: n * 1000, lambda n: n + n, lambda n: n << 9, lambda n: n**3 + 1]
)
def test_integers_never_wrap(target, grow):
    def program(xp, steps):
        n = 1
        for _ in range(steps):
            n = grow(n)
        return n

    graph = stage(target, program, (2,))
    assert outcome(target, graph, (2,)).values == [grow(grow(1))]
    assert outcome(target, graph, (70,)).error is not None


def test_math_functions(agrees):
    @agrees(0.5, 2.5, -1.0)
    def _(xp, x):
        rounded = (
            math.floor(x),
            math.ceil(x),
            math.trunc(float(x)),
            math.isnan(x),
            math.copysign(2, x),
        )
        mixed = math.hypot(x, 2), math.isclose(x, 0.5), math.gcd(int(x * 4), 6), math.fsum([x, 1])
        return math.sqrt(x), math.log(x, 2), math.exp(x), math.atan2(x, 1), rounded, mixed


def test_numpy_functions(agrees):
    @agrees([1.0, -2.0], [3.0, 4.0])
    def _(xp, x):
        if np.linalg.norm(x) > 3:
            x = np.clip(x, 0, 3.5)
        return np.sum(np.abs(np.asarray(x))), np.where(x > 0, x, 0.0), np.maximum(x, 1.0)


def test_slices_of_a_fixed_size_at_traced_positions(agrees):
    @agrees(([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 3), ([6.0, 5.0, 4.0, 3.0, 2.0, 1.0], 1))
    def _(xp, xs, n):
        total = xp.sum(xs[n : n + 2])
        for i in range(n):
            total = total * 2 + xp.sum(xs[i * 2 : (i + 1) * 2])
        for i in range(0, 6, 4):  # Its last slice is short.
            total = total + xp.mean(xs[i : i + 4])
            if total > 1000:
                break
        return total


def test_enum_member_by_value(agrees):
    level = enum.Enum("Level", {"LOW": 0, "HIGH": 2})

    @agrees(0, 2, 1)
    def _(xp, n):
        return 10 if level(int(n)) is level.HIGH else 20


def test_sorting_numbers_and_arrays(agrees):
    @agrees([2.0, -1.0, 3.0, 0.5], [0.0, 0.0, -4.0, 9.0])
    def _(xp, x):
        cells = [int(x[0]), 1, int(x[2]), -2]
        del cells[int(x[1])]
        return sorted(x), sorted(cells, reverse=True)


def test_overflow_that_python_raises_can_be_caught(agrees):
    @agrees(1.0, 1000.0, -np.inf)
    def _(xp, x):
        try:
            return math.exp(x) + int(x)
        except OverflowError:
            return -1.0


def test_counters_and_lists_by_value(agrees):
    @agrees(0, 1)
    def _(xp, n):
        counts, sums = collections.Counter({0: 5, 1: 7}), collections.defaultdict(int, {0: 1, 1: 2})
        left = [1, 0, 2]
        counts[int(n)] += 1
        sums[int(n)] += counts[int(n) + 1]
        left.remove(int(n))
        return list(counts.values()), list(sums.values()), left


def test_whole_quotients_and_logarithms_are_exact(agrees):
    @agrees(49, 8192, 1000, 21)
    def _(xp, n):
        n = int(n)
        return math.ceil(n / 7), int(math.log2(n)), int(math.log10(n))


def test_a_cost_that_started_as_infinity_is_an_index(agrees):
    @agrees(1, 3)
    def _(xp, n):
        cost = math.inf
        if n < 2:
            cost = int(n)
        return xp.stack([n, n * 5])[cost if cost != math.inf else -1]


def test_a_number_in_a_dataclass_is_compared_in_a_loop(agrees):
    box = dataclasses.make_dataclass("Box", ["size"])

    @agrees(3, 0)
    def _(xp, n):
        small = 0
        for _ in range(n):
            size = -int(n)
            if box(size).size < 1:
                small += 1
        return small
