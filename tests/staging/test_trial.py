"""Writes that hide from the converter, and library code as its authors wrote it."""

import array
import bisect
import collections
import contextlib
import contextvars
import dataclasses
import fractions
import functools
import hashlib
import heapq
import io
import itertools
import math
import operator
import random
import re
import statistics
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import stagelift
from tests.targets import assert_agrees
from tests.targets.on_jax import Jit


def agrees(*inputs):
    return lambda program: assert_agrees(Jit(), program, *inputs)


def halvings(x):
    count = 0
    while x > 1:
        x, count = x / 2, count + 1
    return count


def assert_refused(program, words):
    with pytest.raises(stagelift.StagingError, match=words) as caught:
        jax.make_jaxpr(stagelift.convert(program))(1.0)
    assert "test_trial.py" in str(caught.value)


def delegate(items):
    yield from items


HIDDEN_WRITES = {
    "view": (lambda: np.zeros(4), lambda a: operator.setitem(a[:2], 0, 3)),
    "flat": (lambda: np.zeros(4), lambda a: operator.setitem(a.flat, 0, 3)),
    "memoryview": (lambda: bytearray(2), lambda b: operator.setitem(memoryview(b), 0, 3)),
    "array": (lambda: array.array("d"), lambda a: a.append(1.0)),
    "hash": (hashlib.sha256, lambda h: h.update(b"a")),
    "context variable": (lambda: contextvars.ContextVar("v"), lambda v: v.set(1)),
    "search of an iterator": (lambda: iter([1, 2]), lambda items: 1 in items),
    "yield from": (lambda: iter([1, 2]), lambda items: next(delegate(items))),
}


@pytest.mark.parametrize("name", HIDDEN_WRITES)
def test_write_to_native_state_is_refused(name):
    make, write = HIDDEN_WRITES[name]

    def program(x):
        state = make()
        if x > 0:
            write(state)
        return x

    assert_refused(program, "from outside a staged region")


def test_writes_by_callbacks_and_library_containers():
    @agrees(1.0, -1.0)
    def program(xp, x):
        calls = 0

        def replace(match):
            nonlocal calls
            calls += 1
            return ""

        chain, items, local = collections.ChainMap({"a": 1}), collections.UserList([1]), Local()
        local.value = 1
        if x > 0:
            re.compile("a").sub(replace, "aa")
            chain["a"] = items[0] = local.value = 2
        return calls, chain["a"], items[0], local.value


class Local(threading.local):
    pass


class Forwarded:
    def __set__(self, owner, value):
        owner.inner.value = value


class Counted:
    uses = 0
    value = Forwarded()

    def __init__(self, x):
        self.inner, self.x = SimpleNamespace(value=0), x

    def __contains__(self, item):
        self.uses += 1
        return item > self.x

    def __getattr__(self, name):
        self.uses += 10
        return 1

    @functools.cached_property
    def size(self):
        return self.x if self.x > 0 else -self.x


def test_special_methods_and_class_defaults():
    @agrees(1.0, -1.0, 5.0)
    def program(xp, x):
        thing = Counted(x)
        if x > 0:
            thing.value = (3 in thing) + thing.missing + thing.size
        return thing.uses, thing.inner.value, thing.size


def test_store_into_one_of_two_lists():
    @agrees(1.0, -1.0)
    def program(xp, x):
        first, second = [x], [x * 2]
        chosen = first if x > 0 else second
        chosen[0] += 10
        return first, second


def test_identity_that_depends_on_the_path_is_refused():
    def program(x):
        best = start = (x, 1)
        if x > 0:
            best = (x * 2, 2)
        return best is start

    assert_refused(program, "one object on some paths only")


def test_functions_made_in_a_region():
    def scaler(factor):
        return lambda value, shift=factor + 1: value * factor + shift

    @agrees(2.0, -1.0)
    def program(xp, x):
        scale, add = scaler(1.0), functools.partial(operator.add, 1.0)
        if x > 0:
            scale, add = scaler(x * 2), functools.partial(operator.add, x * 3)
        return scale(x), add(x)


@pytest.mark.parametrize(
    "look",
    [lambda t: t.isdigit(), lambda t: t in "0123", lambda t: t <= "3", lambda t: t.rfind("")],
)
def test_unfinished_text_is_not_inspected(look):
    assert_refused(lambda x: look(str(halvings(x))), "text is not known yet")


def test_constants_that_would_vanish_or_wrap():
    agrees(0.0, 1.0)(lambda xp, x: float(x) < 1e-300)
    assert_refused(lambda x: halvings(x) * 1e-50 * 1e30, "1e-50 does not fit")
    assert_refused(lambda x: np.array([10**10, 1])[halvings(x)], "10000000000 does not fit")
    staged = jax.jit(stagelift.convert(lambda x: np.array([10**9, 1]) * halvings(x)))
    assert staged(2.0).tolist() == [10**9, 1]
    with pytest.raises(Exception, match="OverflowError"):
        staged(8.0).block_until_ready()


def test_long_loop_keeps_the_digits_of_python_floats():
    @agrees(1.0)
    def program(xp, x):
        for i in range(1, 200):
            x = x * 0.9 + 1e-3 / (1 - 0.99999**i)
        return x


def test_loop_with_a_counter_and_an_exit_is_not_unrolled():
    def program(x):
        calls = 0
        if x < 0:
            x = -x
        for _ in range(200):
            x, calls = x / 2, calls + 1
            if x < 1:
                break
        return x, calls

    assert len(jax.make_jaxpr(stagelift.convert(program))(1.0).eqns) < 50


def test_loop_that_only_returns_gives_no_none():
    def first_below_one(x):
        while True:
            x = x / 2
            if x < 1:
                return x

    agrees(9.0, 0.5)(lambda xp, x: xp.stack([first_below_one(x)]))


def test_seeding_the_global_generator():
    @agrees(5.0, 40.0, 5.0)
    def program(xp, x):
        np.random.seed(0)
        while x > 1:
            x = x * np.random.rand()
        np.random.seed(1)
        return x


def test_recursion_that_reflects_its_argument():
    def odd(x):
        if x < 0:
            return -odd(-x)
        return x * x

    agrees(2.0, -3.0, math.nan)(lambda xp, x: odd(float(x)))


class Congruential(random.Random):
    def seed(self, state):
        self.state = state

    def random(self):
        self.state = (self.state * 75 + 74) % 65537
        return self.state / 65537


@pytest.mark.parametrize(
    "name", ["triangular", "normalvariate", "gauss", "vonmisesvariate", "betavariate"]
)
def test_random_variates(name):
    agrees(5, 1234, 40000)(lambda xp, seed: getattr(Congruential(int(seed)), name)(0.5, 2.0))


def test_integer_functions():
    @agrees((7, 3), (0, 0), (12, 5), (2, 9), (-1, 1))
    def program(xp, n, k):
        n, k = int(n), int(k)
        counts = math.factorial(n), math.comb(n + 20, k), math.perm(n, k)
        return counts, math.isqrt(n * 1000 + k), math.lcm(n, k), n.bit_count(), n.numerator


def test_fractions():
    @agrees((6, 4), (3, -9), (1, 0))
    def program(xp, a, b):
        total = fractions.Fraction(int(a), int(b)) + fractions.Fraction(1, 3)
        return total.numerator, total.denominator


@dataclasses.dataclass(order=True)
class Entry:
    cost: float
    position: int


def test_ordering_and_statistics():
    @agrees([3.0, 1.0, 4.0, 1.5], [2.0, 7.0, 1.0, 2.0])
    def program(xp, xs):
        data, table = xs.tolist(), [1.0, 2.0, 5.0]
        bisect.insort(table, data[0])
        cheapest = min(map(Entry, data, range(4)))
        spread = statistics.mean(data), statistics.stdev(data), statistics.pvariance(data, 1.0)
        return table.pop(cheapest.position), table, heapq.nsmallest(2, data), spread


def test_scipy():
    @agrees(2.0, 9.0)
    def program(xp, a):
        root = scipy.optimize.newton(lambda x: x * x - a, 1.0, tol=1e-5)
        return root, scipy.special.expit(a), np.dot([a, a], [1, 2])


class Stack:
    def __init__(self):
        self.items = []

    def __len__(self):
        return len(self.items)


def test_truth_by_length():
    @agrees(1.0, -1.0)
    def program(xp, x):
        stack, handler = Stack(), None
        if x > 0:
            stack.items.append(x)
            handler = abs
        return 1 if stack else 0, not stack, len(stack or [1, 2]), callable(handler)


def entries(x):
    found = [Entry(x, 0)]
    if x > 0:
        found.append(Entry(x, 1))
    return found


@pytest.mark.parametrize(
    "use",
    [
        lambda x: len(collections.deque(entries(x))),
        lambda x: len(list(itertools.zip_longest(entries(x)))),
        lambda x: len((*entries(x),)),
        lambda x: entries(x) == [x],
        lambda x: setattr(entries(x)[-1], "cost", 2.0),
    ],
)
def test_list_of_traced_length_is_not_misread(use):
    assert_refused(use, "length (depends on a traced value|is traced)")


def test_last_trip_surely_returns():
    @agrees(1.0, 3.0, 50.0)
    def program(xp, x):
        for depth, step in enumerate([abs, abs, abs]):
            x = step(x) / 2
            if x < 1 or depth == 2:
                return x, depth
        return []


def test_print_that_the_program_redirects():
    @agrees(1.0)
    def program(xp, x):
        with contextlib.redirect_stdout(io.StringIO()):
            if x > 0:
                print("hidden")
        print("shown", x)
        return x


def test_numpy_array_that_changes_after_it_was_chosen():
    def program(x):
        ones = np.ones(2)
        chosen = ones if x > 0 else np.zeros(2)
        ones[0] = 7
        return chosen

    assert_refused(program, "another name on some paths only")
