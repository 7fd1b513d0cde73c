"""Loops over `tf.data`."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, assert_same, operations, staged

NUMBERS = tf.data.Dataset.range(10, output_type=tf.int32)
SQUARES = NUMBERS.map(lambda n: n * n, name="squares")


def test_break_continue_else_and_return():
    @agrees((NUMBERS, 4), (NUMBERS, 99), (NUMBERS.take(0), 1), (SQUARES, 50))
    def _(numbers, limit):
        total, last = 0, None
        for n in numbers:
            if n % 3 == 0:
                continue
            if n > limit:
                break
            if n == 25:
                return -1, n
            total, last = total + n, n
        else:
            total *= 10
        return total, 0 if last is None else last


def test_dataset_that_is_not_an_argument():
    @agrees(())
    def _():
        total = 0
        for n in NUMBERS:
            total += n
        return total


def test_builtins():
    @agrees(3, 20)
    def _(n):
        total = 0
        for i, (a, b, c) in enumerate(zip(NUMBERS, SQUARES.skip(2), range(n)), 1):
            total += i * a + b - c
        for a in itertools.islice(map(lambda v: v if v > 1 else -v, NUMBERS), n):
            total += a
        kept = [a for a in SQUARES if a > n]
        folded = sum(NUMBERS), max(SQUARES), any(a > n for a in NUMBERS), len(NUMBERS)
        return total, tf.stack(kept), tf.stack(list(NUMBERS)), folded


def test_an_iterator_is_left_where_python_leaves_it():
    def program(iterator, limit):
        first = next(iterator)
        for n in iterator:
            if n >= limit:
                break
        for _, _ in zip(range(2), iterator):
            first += 100
        return first, next(iterator, -1)

    graph = staged(program)
    for limit in (3, 7):
        ours, theirs = iter(NUMBERS), iter(NUMBERS)
        assert_same(graph(ours, tf.constant(limit)), program(theirs, limit))
        assert list(ours) == list(theirs)
    with pytest.raises(tf.errors.OutOfRangeError):
        graph(ours, tf.constant(1))


def test_stop_iteration_is_caught():
    @agrees(4, 30)
    def _(n):
        iterator, total = iter(NUMBERS), 0
        try:
            for _ in range(n):
                total += next(iterator)
        except StopIteration:
            total = -total
        return total


def test_structured_batches_of_uneven_size():
    columns = {
        "x": np.float32([1, 2, 3, 4, 5]),
        "words": tf.ragged.constant([[1], [], [2, 3], [], [4]]),
    }
    batches = tf.data.Dataset.from_tensor_slices(columns).batch(2)

    @agrees(batches)
    def _(batches):
        outputs, seen, words = [], 0, 0
        for batch in batches:
            batch["x"] = batch["x"] * 2
            outputs.append(batch["x"])
            seen += batch["x"].shape[0]
            words += tf.reduce_sum(batch["words"])
        return tf.concat(outputs, 0), seen, words


def test_nested_and_chosen_datasets():
    @agrees(1, 5)
    def _(n):
        numbers = NUMBERS
        if n > 2:
            numbers = numbers.map(lambda v: v * 2 if v > n else v)
        total = 0
        for window in numbers.window(3):
            for v in window:
                total = total * 2 + v
        return total


def test_distributed_dataset():
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")

    @agrees(strategy.experimental_distribute_dataset(NUMBERS.batch(4)))
    def _(batches):
        total = 0
        for batch in batches:
            total += strategy.run(lambda b: b[0] if b[0] > 4 else tf.reduce_sum(b), (batch,))
        return total


def test_a_generator_cannot_draw_from_a_dataset():
    def doubled():
        for n in NUMBERS:
            yield 2 * n

    with pytest.raises(stagelift.StagingError, match="items of a dataset"):
        staged(lambda: tuple(doubled()))()


def test_training_with_early_stopping_is_one_graph():
    rng = np.random.default_rng(0)
    inputs = np.float32(rng.normal(size=(50, 3)))
    data = tf.data.Dataset.from_tensor_slices((inputs, inputs @ np.float32([[1], [-2], [3]])))

    def trainer():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
        optimizer, mean = keras.optimizers.Adam(0.1), keras.metrics.Mean()

        def train(batches, patience):
            best, waited, history = float("inf"), 0, []
            for epoch in range(200):
                mean.reset_state()
                for x, y in batches:
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
                    if not tf.math.is_finite(loss):
                        raise FloatingPointError(f"the loss is {loss}")
                    weights = model.trainable_variables
                    optimizer.apply(tape.gradient(loss, weights), weights)
                    mean.update_state(loss)
                history.append(mean.result())
                if history[-1] < best - 0.2:
                    best, waited = history[-1], 0
                elif (waited := waited + 1) >= patience:
                    break
            return epoch, best, tf.stack(history)

        return train, model

    (eager, reference), (train, model) = trainer(), trainer()
    graph, arguments = staged(train), (data.batch(16), tf.constant(2))
    expected = eager(*arguments)
    assert 2 < expected[0] < 50
    assert_same((graph(*arguments), model.get_weights()), (expected, reference.get_weights()))
    assert operations(graph).count("IteratorGetNextAsOptional") <= 4
