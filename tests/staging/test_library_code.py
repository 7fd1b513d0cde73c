"""Pure-Python numerical routines of the standard library stage unchanged."""

import bisect
import calendar
import colorsys
import heapq
import importlib.util
import math
import statistics
import sys
from fractions import Fraction
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagelift
from tests.targets import assert_agrees
from tests.targets.on_jax import Jit


def pure_python(module, *accelerators):
    """A second copy of a module, without its native parts."""
    spec = importlib.util.spec_from_file_location(module.__name__, module.__file__)
    copy = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, dict.fromkeys(accelerators)):
        spec.loader.exec_module(copy)
    return copy


def agrees(program, *inputs):
    assert_agrees(Jit(), program, *inputs)


@pytest.mark.parametrize("name", colorsys.__all__)
def test_colorsys(name):
    function = getattr(colorsys, name)
    pixels = np.random.default_rng(0).random((60, 3), np.float32)
    pixels[:6] = [[0, 0, 0], [1, 1, 1], [0.5, 0.5, 0.5], [1, 0, 0], [0, 1, 0.5], [0.25, 0, 1]]
    staged = jax.jit(jax.vmap(stagelift.convert(function)))(*pixels.T)
    eager = [function(*map(float, pixel)) for pixel in pixels]
    np.testing.assert_allclose(np.stack(staged, 1), eager, 1e-4, 1e-5)


def test_calendar():
    agrees(
        lambda xp, a, b: (calendar.isleap(a), calendar.leapdays(a, b)), (1900, 2000), (2024, 2100)
    )


def test_bisect():
    def program(xp, x):
        table = [1.0, 2.0, 2.0, 5.0]
        return bisect.bisect_left(table, x), bisect.bisect_right(table, x)

    agrees(program, 2.0, 0.0, 9.0)


def test_heapq():
    def program(xp, xs):
        heap = list(xs)
        heapq.heapify(heap)
        heapq.heappush(heap, xs[0] - 3)
        return [heapq.heappop(heap), heapq.heappop(heap), heapq.heappop(heap)]

    agrees(program, [4.0, 1.0, 3.0, 2.0, 0.0], [1.0, 2.0, 3.0, 4.0, 5.0])


def test_normal_distribution():
    def program(xp, p, sigma):
        normal = statistics.NormalDist(1.0, float(sigma))
        return normal.inv_cdf(float(p)), normal.cdf(float(p)), normal.pdf(float(p))

    agrees(program, (0.3, 2.0), (0.99, 0.5), (1e-7, 1.0), (1.5, 1.0), (0.5, -1.0))


def test_statistics():
    def program(xp, xs):
        data = xs.tolist()
        slope = statistics.linear_regression(data, [1.0, 2.0, 4.0, 8.0])
        centres = [statistics.median(data), statistics.fmean(data)]
        centres.append(statistics.geometric_mean(data))
        return centres, statistics.quantiles(data), tuple(slope)

    agrees(program, [3.0, 1.0, 4.0, 1.5], [2.0, 7.0, 1.0, 8.0])


def test_dates():
    import datetime

    if importlib.util.find_spec("_pydatetime"):
        library = importlib.import_module("_pydatetime")
    else:
        library = pure_python(datetime, "_datetime")

    def program(xp, day):
        year, month, day = library._ord2ymd(int(day))
        return year, month, day, library._ymd2ord(year, month, day)

    agrees(program, 738000, 730120, 1, 146097)


def test_excluded_module_is_called_as_it_is(monkeypatch):
    monkeypatch.setattr("stagelift.staging.policy.excluded_modules", set())
    stagelift.do_not_convert(colorsys)
    with pytest.raises(stagelift.StagingError, match="colorsys.py"):
        jax.jit(stagelift.convert(lambda x: colorsys.rgb_to_hls(x, x, x)))(jnp.float32(1))


def test_more_statistics():
    def program(xp, xs):
        data = xs.tolist()
        fitted = statistics.NormalDist.from_samples(data)
        moved = 2 * fitted + statistics.NormalDist(1, 2)
        harmonic = statistics.harmonic_mean(data), statistics.harmonic_mean(data, [1, 0, 2, 3])
        harmonic += (statistics.fmean(data, [1, 0, 2, 3]),)
        return moved.mean, moved.stdev, moved.variance, moved.mode, harmonic, statistics.mode(data)

    agrees(program, [3.0, 1.0, 4.0, 1.0], [2.0, 7.0, 7.0, 0.0])


def test_math_on_a_number_of_another_class():
    def program(xp, n):
        third = Fraction(int(n), 3)
        whole, rest = divmod(third, 2)
        return math.floor(third), math.ceil(third), math.sqrt(abs(third)), whole, rest.numerator

    agrees(program, 7, -8)


def test_remainder():
    agrees(lambda xp, x: math.remainder(x, -2), 2.5, 3.0, 5.0, -7.25, -1.0)
