"""A value whose type depends on the path has, on each path, the type that Python gives it."""

import numbers

import numpy as np
import pytest

from tests.targets import outcome, stage

SOME_POSITIVE, NONE_POSITIVE = [1.0, -2.0, 3.0], [-1.0, -2.0, 0.0]


def positive_sum(xs):
    total, count = 0.0, 0
    for x in xs:
        if x > 0:
            total = total + x
            count += 1
    return total, count


def test_dividing_a_number_that_may_be_an_array_by_zero(agrees):
    @agrees(SOME_POSITIVE, NONE_POSITIVE)
    def _(xp, xs):
        total, count = 0.0, 0
        for x in xs:
            if x > 0:
                total += x
                count += 1
        return (2 * total + 1) / count


def test_a_caller_catches_that_division(agrees):
    def mean(xs):
        total, count = positive_sum(xs)
        return 2 * total / count

    agrees(SOME_POSITIVE, NONE_POSITIVE)(lambda xp, xs: mean(xs))

    @agrees(SOME_POSITIVE, NONE_POSITIVE)
    def _(xp, xs):
        try:
            return mean(xs)
        except ZeroDivisionError:
            return -1.0


def test_an_array_divided_by_zero_is_no_error(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        total, count = 0.0, 1
        if x > 0:
            total, count = x, 0
        return total / count


def test_asking_whether_it_is_a_number(agrees):
    @agrees(0, 2)
    def _(xp, n):
        loss = 0
        for _ in range(n):
            loss += xp.sum(xp.ones_like(xp.zeros(2)))
        match loss:
            case int():
                matched = 1
            case _:
                matched = 2
        scaled = loss * 0.5
        asked = isinstance(loss, int), isinstance(scaled, numbers.Real), type(scaled) is float
        return loss, asked, hasattr(loss, "shape"), matched


def test_a_number_taken_from_an_array_leaves_the_array_alone(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        value = float(x) if x > 0 else x
        return isinstance(value, float), isinstance(x, float)


def test_flags_that_may_be_arrays(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        found = True
        if x > 0:
            found = x > 5
        return found is True, found is False


def test_an_int_or_a_float(agrees):
    @agrees(2.0, 0.5, -1.0)
    def _(xp, x):
        size = True
        if x > 0:
            size = 2
        if x > 1:
            size = 2.5
        doubled = size * 2
        kinds = isinstance(size, bool), isinstance(doubled, int), type(size / 1) is float
        return kinds, size is True, type(doubled + 0.0) is float, (5, 6, 7)[size]


def test_printing_shows_the_type_of_the_path(agrees, host):
    @agrees((1.0, 0), (-1.0, 1), (-1.0, 2))
    def _(xp, x, i):
        size, total = 1, 0
        if x > 0:
            size, total = 0.5, x
        print(size, size + 1, -size, [0, 1.0, True][i], f"{total + 1}")
        return x


def test_numpy_integers_do_not_wrap(target):
    def carried(xp, steps):
        n = np.int64(1)
        for _ in range(steps):
            n = n * 1000
        return n, isinstance(n, int)

    def looked_up(xp, i):
        primes = np.array([3, 1_000_003])
        return primes[i] * primes[i] % 1000

    for program, small, large in ((carried, 2, 4), (looked_up, 0, 1)):
        graph = stage(target, program, (small,))
        for given in (small, large):
            staged, eager = outcome(target, graph, (given,)), program(None, given)
            failed = staged.error is not None and given == large
            assert failed or np.array_equal(np.ravel(staged.values), np.ravel(eager))


def test_unpacking_a_list_of_traced_length_in_the_caller(target):
    def kept(xs):
        return [xs[0], *[x for x in xs[1:] if x > 0]]

    def program(xp, xs):
        first, _ = kept(xs)
        return first

    with pytest.raises(Exception, match="length depends on a traced value"):
        stage(target, program, (SOME_POSITIVE,))


def test_finally_reads_what_a_handler_wrote(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        steps, seen = 0, []
        try:
            if x > 0:
                raise KeyError
        except LookupError:
            steps += 2
        finally:
            seen.append(steps)
        return seen


def test_a_numpy_array_with_one_name_may_change_after_a_branch(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        weights = np.ones(2, np.float32)
        if x > 0:
            weights = np.zeros(2, np.float32)
        weights += 1
        return weights


def test_the_lesser_of_an_array_and_its_own_number_bounds_a_loop(agrees):
    @agrees(3, 0)
    def _(xp, n):
        count = 0
        while count < min(n, int(n)):
            count += 1
        return count, isinstance(n, int)


def test_a_number_has_no_attribute_of_an_array(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        total = 0.0
        if x > 0:
            total = total + x
        return len(total.shape)
