import keras
import numpy as np
import pytest
import tensorflow as tf

from stagelift import jit
from stagelift.caching.store import open_store

X = tf.constant([1.0, 2.0, 3.0])


class Shrink(tf.Module):
    def __init__(self, rate):
        self.rate, self.shift = tf.Variable(rate), tf.constant(rate)
        self.trips = tf.Variable(0)

    def __call__(self, x):
        assert tf.reduce_sum(x) > 0, "not positive"
        while tf.reduce_sum(x) > 1:
            x = x * self.rate
            self.trips.assign_add(1)
        return x + self.shift


def outcome(function, module, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return np.hstack([y, *tape.gradient(y, [x, module.rate]), module.trips])


def test_variables_and_tensors_are_inputs_with_gradients(builds):
    def apply(module, x):
        return module(x)

    for jitted in (jit(apply), jit(apply)):
        for rate in (0.5, 0.25):
            ours, eager = Shrink(rate), Shrink(rate)
            got = outcome(lambda x: jitted(ours, x), ours, X)
            np.testing.assert_allclose(got, outcome(eager, eager, X), rtol=1e-6)
        with pytest.raises(tf.errors.InvalidArgumentError, match="AssertionError: not positive"):
            jitted(ours, -X)
    assert len(builds) == 1


def test_module_and_an_outer_function():
    module = jit(Shrink(0.5))
    np.testing.assert_allclose(module(X), Shrink(0.5)(X))
    np.testing.assert_allclose(tf.function(lambda x: module(x), autograph=False)(X), module(X))
    assert module.trips == 9


def test_keras_weights_are_inputs(builds, looks):
    layer = keras.layers.Dense(2)
    layer.build((None, 3))
    jitted = jit(layer)
    for _ in range(2):
        np.testing.assert_allclose(jitted(X[None]), layer(X[None]), rtol=1e-6)
        layer.kernel.assign(layer.kernel + 1)
    assert len(builds) == 1
    looks.clear()
    jitted(X[None])
    assert not looks
    layer.activation = keras.activations.sigmoid
    np.testing.assert_allclose(jitted(X[None]), layer(X[None]), rtol=1e-6)


def test_a_program_that_prints_is_not_stored(capsys):
    def function(x):
        if x > 0:
            print("positive")

    jitted = jit(function)
    assert [jitted(x) for x in (X[0], -X[0])] == [None, None]
    assert capsys.readouterr().out == "positive\n"
    assert not list(open_store().headers())


@pytest.mark.slow
def test_a_second_process_converts_nothing_and_names_the_new_line(script):
    text = """
        import re, stagelift, tensorflow as tf
        @stagelift.jit
        def check(x):
            assert x > 0
            return x * 2
        print(float(check(tf.constant(1.0))))
        try:
            check(tf.constant(-1.0))
        except tf.errors.InvalidArgumentError as error:
            print(re.search(r"raised at .*, (line \\d+)", str(error))[1])
    """
    assert script(text) == ("2.0\nline 5", True)
    assert script("\n" + text) == ("2.0\nline 6", False)


@pytest.mark.parametrize("is_traced", [True, False])
def test_an_inner_tf_function_keeps_no_weights(is_traced):
    def helper(weights):
        return tf.function(lambda x: x * weights, autograph=False)

    x = tf.ones(2)
    for weights in (x + 1, x + 2):
        inner = helper(weights)
        if is_traced:
            inner(x)
        np.testing.assert_allclose(jit(lambda x: inner(x))(x), weights)
        np.testing.assert_allclose(inner(x), weights)


@pytest.mark.parametrize("is_method", [True, False])
def test_a_warm_tf_function_serves_each_object_its_own_graph(is_method):
    scale = tf.function(lambda layer, x: x * layer.weights, autograph=False)

    class Layer:
        scaled = scale

    def program(x, layer):
        return layer.scaled(x) if is_method else scale(layer, x)

    jitted, x = jit(program), tf.ones(2)
    for weights in (x + 1, x + 2):
        (layer := Layer()).weights = weights
        np.testing.assert_allclose([program(x, layer), jitted(x, layer)], [weights] * 2)


def test_an_outdated_tf_function_does_not_reach_a_later_process():
    def process(is_warm):
        options = {"scale": 1}
        inner = tf.function(lambda x: x * options["scale"], autograph=False)
        if is_warm:
            inner(X)
        options["scale"] = 2
        return jit(lambda x: inner(x))(X)

    np.testing.assert_allclose([process(True), process(False)], [X, X * 2])
