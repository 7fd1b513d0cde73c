"""Reads and writes of `tf.Variable`s happen in program order, on the path taken."""

import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, staged

both_ways = pytest.mark.parametrize("xla", [False, True], ids=["plain", "xla"])


@both_ways
def test_variable_in_a_loop_test(xla):
    count, total = tf.Variable(0), tf.Variable(0.0)

    @agrees(3, 0, 7, variables=[count, total], jit_compile=xla)
    def _(n):
        before = count.read_value()
        while count.assign_add(1) < n:
            if count % 2 == 0:
                total.assign_add(tf.cast(count, tf.float32))
                continue
            total.assign(total * 2)
        return before, count + 0


def test_variable_as_a_condition_is_read_once():
    flag, count = tf.Variable(True), tf.Variable(0)

    @agrees(1, 2, 3, variables=[flag, count])
    def _(x):
        seen, number = bool(flag), int(count)
        if flag:
            flag.assign(False)
            count.assign_add(10)
        else:
            flag.assign(True)
        if flag:
            x += 100
        return x, seen, number, 5 if seen else 6


def test_a_name_for_a_variable_stays_one():
    first, second = tf.Variable(1.0), tf.Variable(2.0)

    @agrees(1.0, -1.0, variables=[first, second])
    def _(x):
        chosen = first if x > 0 else second
        chosen.assign_add(x)
        either = first
        if x > 0:
            either = x * 3
        first.assign_add(10.0)
        return chosen * 2, x * chosen, either


def test_loop_that_starts_from_a_variable():
    start = tf.Variable(8.0)

    @agrees(1.0, 100.0, variables=[start])
    def _(limit):
        x, steps = start, 0
        while x > limit:
            x, steps = x / 2, steps + 1
        start.assign_add(steps)
        return x + 0


def test_branch_with_effects_only():
    hits = tf.Variable([0, 0])

    @agrees([1.0, -1.0, 2.0, 3.0, 4.0], [-1.0] * 5, variables=[hits])
    def _(xs):
        for x in xs:
            if x > 0:
                hits[0].assign(hits[0] + 1)
        for hit in hits:
            hits.assign_add([0, hit])
        return 0


def guarded_update(weight, log):
    def update(x):
        weight.assign_add(1.0)
        for i in tf.range(tf.cast(abs(x), tf.int32) + 1):
            assert x > 0 or i < 2, "negative step"
            log.assign_add(1)
        weight.assign_add(100.0)

    return update


def test_a_failure_keeps_earlier_writes_and_stops_later_ones():
    weight, log = tf.Variable(0.0), tf.Variable(0)
    graph = staged(guarded_update(weight, log))
    for _ in range(30):
        with pytest.raises(tf.errors.InvalidArgumentError, match="AssertionError: negative step"):
            graph(tf.constant(-5.0))
    assert (weight.numpy(), log.numpy()) == (30.0, 60)


def test_under_xla_a_failure_stops_later_writes():
    weight, log = tf.Variable(0.0), tf.Variable(0)
    graph = staged(guarded_update(weight, log), jit_compile=True)
    with pytest.raises(tf.errors.OpError, match="may_raise_AssertionError_at_line"):
        graph(tf.constant(-5.0))
    assert weight.numpy() <= 1.0 and log.numpy() <= 2
    weight.assign(0.0)
    graph(tf.constant(2.0))
    assert weight.numpy() == 101.0


def test_under_xla_a_hidden_write_after_a_failure_is_refused():
    generator = tf.random.Generator.from_seed(0)
    bump = tf.function(lambda: generator.skip(1))

    def program(x):
        assert x > 0
        bump()

    with pytest.raises(stagelift.StagingError, match="a variable is changed here"):
        staged(program, jit_compile=True)(tf.constant(1.0))


def test_host_calls_and_writes_interleave(capsys):
    count = tf.Variable(0)

    def program(n):
        for _ in tf.range(n):
            line = f"before {int(count)}"
            count.assign_add(1)
            if count > 1:
                print(line, int(count))
            stagelift.host_call(lambda: print("host sees", count.numpy()))

    staged(program)(tf.constant(2))
    assert capsys.readouterr().out == "host sees 1\nbefore 1 2\nhost sees 2\n"


def test_module_attributes_are_state():
    class Tally(tf.Module):
        def __init__(self):
            self.pair, self.named = [0.0, 0.0], {"count": 0}

        def add(self, x):
            if x > 0:
                self.pair[0] += x
                self.named["count"] += 1

    @agrees([1.0, -2.0, 3.0], [-1.0], specs=[tf.TensorSpec([None])])
    def _(xs):
        tally = Tally()
        for x in xs:
            tally.add(x)
        return tally.pair[0], tally.named["count"]


def test_a_module_list_cannot_grow():
    module = tf.Module()
    module.history = []

    def program(x):
        if x > 0:
            module.history.append(x)
        return len(module.history)

    with pytest.raises(stagelift.StagingError, match="plain, local list"):
        staged(program)(tf.constant(1.0))
