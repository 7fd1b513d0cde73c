"""Keras layers, modules, and saved models."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, assert_same

X = np.float32(np.random.default_rng(0).normal(size=(20, 3)) * 3)
Y = X.sum(1, keepdims=True)


class Pondering(keras.layers.Layer):
    """Its inner layer is first called, and so built, inside a staged loop."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.step = keras.layers.Dense(3, kernel_initializer=keras.initializers.Constant(0.1))

    def call(self, x, training=False):
        for _ in range(10):
            if tf.reduce_max(tf.abs(x)) < 1:
                break
            x = self.step(x)
        return x * 2 if training and x.shape[0] < 8 else x


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = Pondering()
        self.head = keras.layers.Dense(1, kernel_initializer="ones")

    def call(self, x, training=False):
        return self.head(self.body(x, training=training))


class Decorated(Pondering):
    @stagelift.convert
    def call(self, x, training=False):
        return super().call(x, training)


def fitted(model, **settings):
    model.compile(keras.optimizers.SGD(0.01), "mse", **settings)
    history = model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return history.history["loss"], model.get_weights(), model.predict(X, verbose=0)


@pytest.fixture(scope="module")
def eagerly():
    model = Network()
    model(X)
    return fitted(model, run_eagerly=True)


@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
class TestFit:
    def test_converted_model(self, eagerly):
        original = Network()
        model = stagelift.convert(original)
        assert isinstance(model, Network) and stagelift.convert(model) is model
        assert_same(fitted(model), eagerly)
        assert_same(original.get_weights(), eagerly[1])
        assert not hasattr(Pondering.call, "__wrapped__")

    @pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
    def test_decorated_call(self, eagerly, xla):
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([3]), Decorated(), head])
        assert_same(fitted(model, jit_compile=xla), eagerly)


def test_layers_called_by_converted_code():
    class Counting(keras.layers.Layer):
        seen = 0

        def call(self, x):
            if tf.reduce_sum(x) > 0:
                self.seen += 1
            return x - 1

    layer = Counting()
    model = keras.Sequential([layer, keras.layers.ReLU()])
    model.build = lambda shape: None

    @agrees([[3.0]], [[-3.0]])
    def _(x):
        layer.seen = 0
        while tf.reduce_sum(x) > 0:
            x = model(x)
        count, layer.seen = layer.seen, 0
        return x, count


class Solver(tf.Module):
    def __init__(self):
        self.rate = tf.Variable(0.5)

    def __call__(self, x):
        if x < 0:
            raise ValueError(f"{x} is negative")
        path = [x]
        while path[-1] > 1:
            path.append(path[-1] * self.rate)
        return tf.stack(path)


LOAD = """
import sys
import tensorflow as tf

loaded = tf.saved_model.load(sys.argv[1])
with tf.GradientTape() as tape:
    path = loaded.run(4.0)
print(path.numpy().tolist(), tape.gradient(path, loaded.rate).numpy())
try:
    loaded.run(-1.0)
except tf.errors.InvalidArgumentError as error:
    print("ValueError: -1.0 is negative" in error.message, "stagelift" in sys.modules)
"""


def save(module, folder):
    module.run = tf.function(module.__call__, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, folder, signatures=module.run.get_concrete_function())


def test_saved_model(tmp_path):
    save(stagelift.convert(Solver()), tmp_path)
    assert tf.saved_model.load(tmp_path).run(4.0).numpy().tolist() == [4.0, 2.0, 1.0]
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()


@pytest.mark.slow
def test_saved_model_runs_without_stagelift(tmp_path):
    save(stagelift.convert(Solver()), tmp_path)
    run = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert run.stdout == "[4.0, 2.0, 1.0] 8.0\nTrue False\n", run.stderr


def test_saving_a_host_call_is_refused(tmp_path):
    class Noisy(tf.Module):
        def __call__(self, x):
            print(x)
            return x

    with pytest.raises(ValueError, match=r"test_keras.py:\d+: this line calls Python"):
        save(stagelift.convert(Noisy()), tmp_path)
