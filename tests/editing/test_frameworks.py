import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagelift
from stagelift import edit

X = np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)


def test_an_edited_function_converts():
    def shrink(x):
        while jnp.abs(x).max() > 1:
            x = x / 2
        return x

    @jax.jit
    @stagelift.convert
    def compiled(x):
        while jnp.abs(x).max() > 1:
            x = x / 2
        return x

    np.testing.assert_allclose(compiled(X), X / 2)
    for function, finish in [
        (shrink, lambda f: jax.jit(stagelift.convert(f))),
        (compiled, lambda f: f),
    ]:
        tree = edit(function)
        tree.set_argument(tree["truediv"], 1, 10)
        np.testing.assert_allclose(finish(tree.build())(X), X / 10, rtol=1e-6)


def test_flax_linen():
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.relu(nn.Dense(3)(x))

    tree = edit(Model())
    tree.replace(tree.find(nn.relu)[0], jnp.abs)
    variables = Model().init(jax.random.key(0), X)
    dense = variables["params"]["Dense_0"]
    np.testing.assert_allclose(
        tree.build().apply(variables, X), abs(X @ dense["kernel"]), rtol=1e-5
    )


def test_flax_nnx():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return nnx.relu(self.linear(x))

    model = Model()
    tree = edit(model)
    tree.bypass(tree["relu"])
    built = nnx.jit(lambda model, x: model(x))(tree.build(), X)
    np.testing.assert_allclose(built, model.linear(X), rtol=1e-5)


def test_equinox_with_an_edit_in_a_sublayer():
    import equinox as eqx

    class Model(eqx.Module):
        layers: list

        def __call__(self, x):
            for layer in self.layers:
                x = layer(x)
            return self.finish(x)

        def finish(self, x):
            return jnp.sum(x)

    first, second = (eqx.nn.Linear(4, 4, key=jax.random.key(i)) for i in range(2))
    model = Model([first, second])
    tree = edit(model)
    tree.apply(tree["layer"].subtrees[0].outputs[0], jnp.tanh)
    tree.replace(tree["finish.sum"], jnp.max)
    built = tree.build()
    np.testing.assert_allclose(built(X[0]), second(jnp.tanh(first(X[0]))).max(), rtol=1e-5)
    assert eqx.filter_grad(lambda model: model(X[0]))(built).layers[0].weight.any()
    tree = edit(model.finish)
    tree.replace(tree["sum"], jnp.min)
    assert tree.build()(X) == -2


@pytest.mark.slow
def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    import keras

    class Inner(keras.Layer):
        def call(self, x):
            return keras.ops.relu(x)

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.inner = keras.layers.Dense(3), Inner()

        def call(self, x):
            return self.inner(self.dense(x)) * 2

    model = Model()
    before = model(X)
    tree = edit(model)
    tree.replace(tree.find(keras.ops.relu)[0], keras.ops.abs)
    tree.bypass(tree["mul"])
    built = tree.build()
    np.testing.assert_allclose(built(X), abs(model.dense(X)))
    np.testing.assert_allclose(model(X), before)
    assert len(built.weights) == 2


def test_a_built_model_shares_the_decorated_functions_that_it_holds():
    class Model:
        def __init__(self):
            self.activation = jax.nn.relu

        def __call__(self, x):
            return self.activation(x) * 2

    tree = edit(Model())
    tree.bypass(tree["mul"])
    built = tree.build()
    assert built.activation is jax.nn.relu
    np.testing.assert_allclose(jax.jit(stagelift.convert(built))(X), np.maximum(X, 0))
