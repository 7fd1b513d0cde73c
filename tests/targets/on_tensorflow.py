from types import SimpleNamespace

import tensorflow as tf

from tests.targets import Target


def _paired(function):
    """NumPy takes a Python number on either side; a graph takes its dtype from the first."""

    def paired(*operands):
        *first, a, b = operands
        if not tf.is_tensor(a) and tf.is_tensor(b):
            a = tf.convert_to_tensor(a, b.dtype)
        return function(*first, a, b)

    return paired


xp = SimpleNamespace(
    abs=tf.abs,
    all=tf.reduce_all,
    any=tf.reduce_any,
    arange=tf.range,
    argmax=lambda x, axis=0: tf.argmax(x, axis, tf.int32),
    asarray=tf.convert_to_tensor,
    exp=tf.exp,
    log=tf.math.log,
    max=tf.reduce_max,
    maximum=_paired(tf.maximum),
    mean=tf.reduce_mean,
    min=tf.reduce_min,
    minimum=_paired(tf.minimum),
    ones_like=tf.ones_like,
    sqrt=tf.sqrt,
    stack=tf.stack,
    sum=tf.reduce_sum,
    tanh=tf.tanh,
    where=_paired(tf.where),
    zeros=tf.zeros,
    zeros_like=tf.zeros_like,
)


class Function(Target):
    name = "tensorflow"
    xp = xp
    settings = {"autograph": False}

    def tensor(self, array):
        return tf.constant(array)

    def stage(self, function, example):
        return tf.function(function, **self.settings).get_concrete_function(*example)

    def as_float(self, value):
        return tf.cast(value, tf.float32)

    def gradient(self, function):
        def gradient(*arguments):
            floats = [argument for argument in arguments if argument.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(floats)
                result = tf.convert_to_tensor(function(*arguments))
            return tape.gradient(result, floats, unconnected_gradients="zero")

        return gradient


class Xla(Function):
    name = "tensorflow-xla"
    settings = {"autograph": False, "jit_compile": True}
    calls_host = names_errors = False
    differentiates, is_slow = "bounded", True


TARGETS = [Function(), Xla()]
