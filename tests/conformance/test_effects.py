"""Effects and exceptions happen on the path taken, once, and in order."""

import contextlib
import logging
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import stagelift
from tests.targets import outcome, stage


def test_prints(host, agrees):
    @agrees(9.0, 0.5)
    def _(xp, x):
        for step in range(5):
            print("step", step, f"x={float(x):.2f}", "%d%%" % step, f"{step:>3}", sep="|")
            if x < 1:
                print("done")
                break
            x = x / 2
        print("end", str(step).zfill(3))
        return x


def test_nothing_prints_after_a_failure(host, agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        try:
            print("checking", float(x))
            assert x > 0, f"{float(x)} is negative"
            print("fine")
        finally:
            print("cleanup")
        print("after")
        return x


def test_logging_and_warnings(host, caplog):
    def program(xp, x):
        if x > 1:
            logging.getLogger("solver").warning("large: %.1f", float(x))
            warnings.warn(f"clipped {float(x):.1f}", RuntimeWarning)
        return x

    graph = stage(host, program, (0.0,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (0.5, 3.0):
            assert outcome(host, graph, (x,)).error is None
    assert [str(w.message) for w in caught if w.category is RuntimeWarning] == ["clipped 3.0"]
    records = [r for r in caplog.records if r.name == "solver"]
    assert [(r.getMessage(), r.pathname) for r in records] == [("large: 3.0", __file__)]


def test_host_call_with_and_without_a_result(host):
    seen = []

    def program(xp, x):
        while x > 1:
            stagelift.host_call(lambda v: seen.append(float(v)), x)
            x = stagelift.host_call(lambda v: np.sqrt(v) - 0.5, x, like=x)
        return x

    graph = stage(host, program, (0.0,))
    assert seen == []
    assert outcome(host, graph, (6.25,)).values == [pytest.approx(2**0.5 - 0.5)]
    assert seen == [6.25, 2.0]


def test_unused_results_go_to_the_host(host, tmp_path):
    with open(tmp_path / "log.txt", "w") as file:

        def program(xp, x):
            if x > 1:
                np.save(tmp_path / "x.npy", x)
                file.write(f"saved {float(x)}\n")
            return x

        graph = stage(host, program, (0.0,))
        outcome(host, graph, (0.5,))
        assert not (tmp_path / "x.npy").exists()
        outcome(host, graph, (2.0,))
    assert np.load(tmp_path / "x.npy") == 2.0
    assert (tmp_path / "log.txt").read_text() == "saved 2.0\n"


def test_seeded_draws_start_again_on_every_run(host, agrees):
    @agrees(40.0, 0.5, 40.0, 5.0)
    def _(xp, x):
        rng, dice = np.random.default_rng(1), random.Random(2)
        while x > 1:
            x = x * rng.uniform(0.2, 0.7) - dice.randint(0, 1)
        return x, rng.normal()


def test_draws_from_an_outer_generator_advance_it(host):
    rng, twin = random.Random(0), random.Random(0)

    def program(xp, x):
        return x + rng.random() if x > 0 else x

    graph = stage(host, program, (0.0,))
    results = [outcome(host, graph, (x,)).values[0] for x in (1.0, -1.0, 1.0)]
    assert results == pytest.approx([1 + twin.random(), -1, 1 + twin.random()])


class Diverged(ArithmeticError):
    def __init__(self, size):
        super().__init__("diverged")
        self.size = size


def checked(x):
    if x > 10:
        raise Diverged(x)
    if x < 0:
        raise KeyError("negative")
    return x * 2


def test_raise_in_a_callee_is_caught(agrees):
    @agrees(1.0, 6.0, 20.0, -1.0)
    def _(xp, x):
        y, path = x, 0
        try:
            y = checked(y)
            y = checked(y) + 1
        except Diverged as error:
            y, path = y + error.size, 1
        else:
            path = 2
        return y, path


def test_raise_ends_a_loop_and_is_raised_again(agrees):
    @agrees(1.0, 0.001, 7.0)
    def _(xp, x):
        steps = 0
        try:
            while steps < 6:
                try:
                    x = checked(x)
                except ArithmeticError:
                    if steps < 2:
                        raise
                    break
                steps += 1
        except Diverged:
            steps = -1
        return x, steps


def test_errors_of_python_operations_are_caught(agrees):
    @agrees(1, 0, 5)
    def _(xp, n):
        n, ratio, item = int(n), -1.0, -1
        try:
            ratio = 10 / n
            item = [4, 5][n]
        except (ZeroDivisionError, IndexError):
            ratio -= 1
        return ratio, item


def test_suppress(agrees):
    @agrees(1.0, 20.0, -1.0)
    def _(xp, x):
        with contextlib.suppress(Diverged):
            if x > 10:
                raise Diverged(x)
            x = checked(x)
        return x


def test_falling_off_the_end_fails_only_where_taken(target):
    def program(xp, x):
        if x > 0:
            return x

    graph = stage(target, program, (1.0,))
    assert outcome(target, graph, (2.0,)).values == [2.0]
    assert outcome(target, graph, (-2.0,)).error is not None


def test_exceeding_a_bound_is_an_error(target):
    def program(xp, x):
        while x > 1:
            stagelift.loop_options(max_iterations=3)
            x = x / 2
        return x

    graph = stage(target, program, (1.0,))
    assert outcome(target, graph, (8.0,)).values == [1.0]
    assert outcome(target, graph, (9.0,)).error is not None


def test_a_print_of_python_values_waits_for_an_earlier_check(host, agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        assert x > 0
        print("checked")
        return x


def test_a_loop_that_only_a_traced_error_ends(target):
    def program(xp, x):
        running = True
        if x > 0:
            while running:
                x = x / 2
                assert x > 1
        return x

    graph = stage(target, program, (-1.0,))
    assert outcome(target, graph, (-1.0,)).values == [-1.0]
    assert outcome(target, graph, (9.0,)).error is not None


def test_an_object_prints_as_it_was(agrees, host):
    @agrees(1.0, -1.0)
    def _(xp, x):
        state = SimpleNamespace(seen=[1], step=0)
        if x > 0:
            print(state)
        state.seen.append(2)
        state.step = 1
        return x


@pytest.mark.parametrize("kind", [TypeError, IndexError, NameError, RuntimeError])
def test_any_error_may_show_a_traced_value(agrees, kind):
    @agrees(1.0, -1.0)
    def _(xp, x):
        try:
            if x < 0:
                raise kind(f"{float(x)} is negative")
        except kind:
            x = x * 10
        return x
