"""Code that was written for AutoGraph, or that meets it."""

import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, staged

set_loop_options = tf.autograph.experimental.set_loop_options


def halvings(x):
    steps = 0
    for steps in range(100):
        if x < 1:
            break
        x /= 2
    return steps


def test_autograph_left_on():
    agrees(40.0, 0.5, autograph=True)(halvings)
    converted = stagelift.convert(halvings)
    assert tf.function(lambda x: converted(x) + 1)(tf.constant(4.0)) == 4


def test_convert_above_tf_function():
    graph = stagelift.convert(tf.function(halvings, input_signature=[tf.TensorSpec([])]))
    assert graph(4.0) == 3
    assert stagelift.convert(graph) is graph


def test_a_refusal_keeps_its_type_through_autograph():
    converted = stagelift.convert(lambda x: x.numpy() if x > 0 else 0.0)
    with pytest.raises(stagelift.StagingError, match=r"test_migration.py:\d+"):
        tf.function(lambda x: converted(x))(tf.constant(1.0))


def test_do_not_convert():
    calls = 0

    @tf.autograph.experimental.do_not_convert
    def count():
        nonlocal calls
        calls += 1

    @agrees(1.0, -1.0)
    def _(x):
        nonlocal calls
        calls = 0
        if x > 0:
            count()
        result, calls = calls, 0
        return result

    excluded = tf.autograph.experimental.do_not_convert(halvings)
    for program in (excluded, lambda x: excluded(x)):
        with pytest.raises(stagelift.StagingError, match="needs its content"):
            staged(program)(tf.constant(4.0))


def test_shape_invariants_are_the_first_guess():
    @agrees(3, 0)
    def _(n):
        xs = tf.zeros([0])
        for i in tf.range(n):
            set_loop_options(parallel_iterations=1, shape_invariants=[(xs, tf.TensorShape([None]))])
            last = xs[-1] if i > 0 else 1.0
            xs = tf.concat([xs, [last * 2]], 0)
        return xs


@pytest.mark.parametrize("traced", [False, True])
def test_maximum_iterations_is_never_a_silent_stop(traced):
    def program(x, limit):
        while x > 1:
            set_loop_options(maximum_iterations=limit if traced else 3)
            x /= 2
        return x

    graph = staged(program)
    assert graph(tf.constant(8.0), tf.constant(3)) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_iterations=3"):
        graph(tf.constant(9.0), tf.constant(3))


def test_functions_given_to_tensorflow_are_converted():
    @agrees([4.0, 0.5, 40.0])
    def _(xs):
        scale = 2 if xs[0] > 0 else 3
        counts = tf.map_fn(lambda x: halvings(x) * scale, xs, fn_output_signature=tf.int32)
        return counts, tf.cond(xs[1] > 0, lambda: halvings(xs[2]), lambda: 0)


def test_inner_tf_function_is_traced_once_for_all_paths():
    @tf.function
    @stagelift.convert
    def root(x):
        assert x >= 0, "negative"
        return tf.sqrt(x)

    graph = agrees(4.0, -4.0)(lambda x: root(x) if x > 0 else root(-x) + 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="negative"):
        graph(tf.constant(float("nan")))


def test_prints_show_eager_tensors(capsys):
    def program(x):
        for row in x:
            if row[0] > 0:
                print(row, [row[1]], f"{row[0]:.2f} {row[1]}", tf.constant("a"))

    x = tf.constant([[1.0, 2.5], [-1.0, 0.0]])
    program(x)
    expected = capsys.readouterr().out
    staged(program, tf.TensorSpec([None, 2]))(x)
    assert capsys.readouterr().out == expected != ""


@pytest.mark.parametrize(
    "describe",
    [
        lambda x, n: f"x is {x}, or {x:.2f}, after {n} ({n > 1})",
        lambda x, n: "x is %.1f after %d" % (x, n),
        lambda x, n: f"x is {float(x):.3f} after {n}",
        lambda x, n: "after " + str([n, 0.5]),
        lambda x, n: n,
    ],
)
def test_errors_show_their_values(describe):
    def program(x):
        if x < 0:
            raise ValueError(describe(x, int(-x)))
        return x

    with pytest.raises(ValueError) as eager:
        program(tf.constant(-2.5))
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        staged(program)(tf.constant(-2.5))
    assert f"ValueError: {eager.value} (raised at {__file__}" in caught.value.message
