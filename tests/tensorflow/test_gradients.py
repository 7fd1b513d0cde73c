"""`GradientTape` through staged flow gives eager's gradients."""

import numpy as np
import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, assert_same, staged

WEIGHT = tf.Variable([0.5, -1.5])
SHORT, LONG = np.float32([[1, 2]]), np.float32([[1, 2], [-3, 4], [0.5, -6], [2, 1]])


@tf.custom_gradient
def tripled_gradient(x):
    return x * 1.0, lambda upstream: upstream * 3


@tf.function
def squashed(x):
    return tf.tanh(x * WEIGHT)


def recurrent(rows):
    state = tf.zeros(2)
    for row in rows:
        state = squashed(state + row) if row[0] > 0 else tripled_gradient(state * row)
    return tf.reduce_sum(state)


def swapped(rows):
    a, b, c = rows[0], WEIGHT * 2, rows[0] ** 2
    for _ in rows:
        a, b, c = b, c, a * b
    return tf.reduce_sum(a)


def listed(rows):
    states = [rows[0] * WEIGHT]
    for row in rows:
        assert row[0] < 100
        if row[1] > 0:
            states.append(tf.sin(states[-1] * row))
    last = states.pop()
    states.append(last * states[0] if states else last)
    return tf.reduce_sum(tf.stack(states) ** 2) + tf.reduce_sum(tf.concat(states, 0))


def grown(rows):
    sequence, written = rows[0], tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for i in tf.range(len(rows)):
        sequence = tf.concat([sequence, rows[i] * WEIGHT * sequence[-1]], 0)
        written = written.write(i, tf.reduce_mean(sequence))
    return tf.reduce_sum(tf.sin(sequence)) + tf.reduce_sum(written.stack())


def nested_with_return(rows):
    best = None
    for row in rows:
        y = row * WEIGHT
        while tf.norm(y) > 1:
            y = y * tf.sigmoid(y) * 0.5
        if best is None or y[0] > best[0]:
            best = y
        if row[1] < -5:
            return best[0] * y[1]
    return [best[0], best[1], rows[0, 0]][len(rows) % 3]


def over_a_dataset(rows):
    total = 0.0
    for n in tf.data.Dataset.range(5, output_type=tf.float32):
        if n >= len(rows):
            break
        total += tf.reduce_sum(rows * WEIGHT) * n
    return total


def gradient_of(program):
    def gradient(rows):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            result = program(rows)
        return tape.gradient(result, [rows, WEIGHT], unconnected_gradients="zero")

    return gradient


PROGRAMS = [recurrent, swapped, listed, grown, nested_with_return, over_a_dataset]


@pytest.mark.parametrize("program", PROGRAMS)
def test_tape_inside_the_graph(program):
    agrees(SHORT, LONG, specs=[tf.TensorSpec([None, 2])])(gradient_of(program))


@pytest.mark.parametrize("program", [recurrent, listed])
def test_tape_around_the_graph(program):
    graph, rows = staged(program, tf.TensorSpec([None, 2])), tf.constant(LONG)
    assert_same(gradient_of(graph)(rows), gradient_of(program)(rows))


def test_gradients_that_are_sums_of_one_tensor_survive_the_graph_optimizer():
    @agrees(1.5, 3.0)
    def _(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = (0 + x) * 1 + x + tf.reshape(x, []) if x < 2 else x
        return tape.gradient(y, x)


def test_second_derivative():
    @agrees(9.0, 0.5)
    def _(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = x * x * x
                while y > 2:
                    y = tf.sqrt(y) if y > 10 else y / x
            slope = inner.gradient(y, x)
        return slope, outer.gradient(slope, x)


def test_tape_that_spans_a_hand_over_and_ends_in_a_branch():
    @agrees(2.0, -2.0)
    def _(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x**3 if x > 0 else x * 5
        if x > -3:
            return tape.gradient(y, x)
        return x


def halve(x, bound):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x
        while y > 1:
            stagelift.loop_options(max_iterations=bound)
            y = tf.sqrt(y) * 0.9
    return tape.gradient(y, x)


def test_bounded_loop_under_xla():
    agrees(30.0, 0.5, jit_compile=True)(lambda x: halve(x, 20))


def test_unbounded_loop_under_xla_is_refused():
    with pytest.raises(stagelift.StagingError, match=r"test_gradients.py:\d+.*no bound"):
        staged(lambda x: halve(x, None), jit_compile=True)(tf.constant(3.0))
