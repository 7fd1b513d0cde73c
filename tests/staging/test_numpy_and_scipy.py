"""NumPy and SciPy in traced code keep their answers and errors, or are refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.sparse

import stagelift
from tests.targets import assert_agrees
from tests.targets.on_jax import Jit

VECTORS = [1.0, -2.0, 3.0], [0.0, 0.0, 0.0]
AGREEING, REFUSED = [], []


def agrees(*inputs):
    return lambda program: AGREEING.append(pytest.param(program, inputs, id=program.__name__))


@agrees(1.0, -1.0, 0.0)
def errors_of_linear_algebra(xp, x):
    matrix, found = xp.diag(xp.stack([x * 0 + 1, x])), []
    for solver in (np.linalg.cholesky, np.linalg.inv, lambda a: np.linalg.solve(a, np.ones(2))):
        try:
            total = solver(matrix).sum()
        except np.linalg.LinAlgError:
            total = -7.0
        found.append(total)
    return found


@agrees([[4.0, 5.0], [2.0, 3.0]])
def only_the_lower_triangle_is_read(xp, a):
    return np.linalg.eigvalsh(a), np.linalg.eigh(a)[0], np.linalg.cholesky(a)


@agrees(1, -4, 4)
def index_of_take(xp, i):
    return np.take(np.arange(4.0), i)


@agrees(1, -4, 4)
def index_of_a_computed_array(xp, i):
    return np.abs(xp.arange(4.0) - i)[i]


@agrees(2, -1)
def negative_power(xp, n):
    return np.power(2, xp.stack([n, n + 1]))


@agrees(*VECTORS)
def weights_of_zero(xp, w):
    return np.average(np.arange(3.0), weights=w)


@agrees([1.0, np.nan], [np.nan, np.nan])
def nothing_but_nan(xp, x):
    return np.nanargmax(x)


@agrees(*VECTORS)
def options_and_methods(xp, x):
    safe = np.divide(1, x, out=np.zeros(3), where=x != 0)
    kinds = isinstance(np.abs(x), np.ndarray)
    return safe, np.array(x, order="C", copy=True), np.maximum.accumulate(x), kinds


@agrees(*VECTORS)
def buffer_with_one_name(xp, x):
    total = np.zeros_like(x)
    total += np.asarray(x)
    while total.sum() < 4:
        total += 1
    return total


@agrees(1.0, -1.0)
def scipy_in_a_branch(xp, x):
    spline = scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4.0])
    matrix = scipy.sparse.csr_matrix(np.eye(2) * 3)
    y = matrix @ np.ones(2)
    if x > 0:
        y = matrix @ y * spline(1.5)
    return x * y


@agrees(*VECTORS)
def scipy_on_a_traced_array(xp, y):
    return scipy.integrate.simpson(y, dx=0.1)


@agrees(1.0)
def long_loops_keep_64_bits(xp, x):
    times, clock = 1.7e9 + np.arange(41.0), np.array([1.7e9])
    a = b = c = x
    for i in range(40):
        a = a + (times[i + 1] - times[i])
    for i in range(40):
        b = b + np.power(i, 8) / 1e12
    for _ in range(40):
        clock, c = clock + 1, c + 1
    return a, b, c, float(clock[0] - 1.7e9)


@functools.singledispatch
def weight(value):
    return 0


weight.register(int, lambda value: 1)
weight.register(float, lambda value: 2)


@agrees(1.0, -1.0)
def dispatch_on_a_promoted_number(xp, x):
    return weight(1 if x > 0 else 2), weight(float(x))


@pytest.mark.parametrize(("program", "inputs"), AGREEING)
def test_agrees(program, inputs):
    assert_agrees(Jit(), program, *inputs)


def add_into(buffer, x):
    buffer += x


@REFUSED.append
def through_another_name(x):
    y = np.array(x) * 2
    z = y
    y += 1
    return z


@REFUSED.append
def through_a_parameter(x):
    y = np.zeros_like(x)
    add_into(y, np.asarray(x))
    return y


@REFUSED.append
def through_a_view(x):
    y = np.copy(x)
    tail = y[1:]
    tail += 1
    return y


@REFUSED.append
def in_a_loop(x):
    start = y = np.copy(x)
    while y.sum() < 9:
        y += 1
    return start


@REFUSED.append
def by_a_method(x):
    y = np.array(x)
    y.sort()
    return y


@REFUSED.append
def by_an_option(x):
    y = np.array(x)
    np.add(y, 1, out=y)
    return y


@pytest.mark.parametrize("program", REFUSED)
def test_a_write_that_would_be_lost_is_refused(program):
    with pytest.raises(stagelift.StagingError, match="changes in place") as caught:
        jax.jit(stagelift.convert(program))(jnp.ones(3))
    assert caught.value.stack[0].filename == __file__


def test_float_errors_cannot_be_set_to_raise():
    def program(x):
        with np.errstate(invalid="raise"):
            return np.sqrt(x)

    with pytest.raises(stagelift.StagingError, match="set to raise"):
        jax.jit(stagelift.convert(program))(1.0)
