import pickle

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze
from flax.training.train_state import TrainState

import stagelift
from stagelift import jit
from stagelift.caching.store import open_store
from tests.compiling.test_jit import X, same


class TooSmall(ValueError):
    def __init__(self, value, limit):
        super().__init__(f"{value:.1f} is under {limit}")
        self.limit = limit


def root(x):
    assert x > 0, f"got {x:.1f}"
    guess = x
    while abs(guess * guess - x) > 1e-4:
        guess = (guess + x / guess) / 2
    return guess


def in_scan(x):
    return jax.lax.scan(lambda total, row: (total + root(row), total), 0.0, jnp.stack([x * x, x]))


def in_loop(x):
    while x < 3:
        x = x + jax.grad(root)(x)
    return x


def in_branch(x):
    return jax.lax.cond(x < 5, jax.checkpoint(root), lambda x: x, x)


def in_while(x):
    return jax.lax.while_loop(lambda v: root(v) < 2, lambda v: v + root(v), x)


def in_lanes(x):
    return jax.vmap(root)(jnp.stack([x * x, x, x]))


def before_endless_loop(x):
    y = jax.grad(root)(x)
    while x < 3:
        x = x * 2
    return x + y


@pytest.mark.parametrize(
    "function",
    [root, jax.grad(root), in_scan, in_loop, in_branch, in_while, in_lanes, before_endless_loop],
)
def test_checks_are_stored_with_the_executable(function, builds):
    expected = jax.jit(stagelift.convert(function))(2.0)
    line = root.__code__.co_firstlineno + 1
    for jitted in (jit(function), jit(function)):
        same(jitted(jnp.float32(2)), expected)
        with pytest.raises(AssertionError, match=rf"got -1.0 \(raised at .*on_jax.py:{line},"):
            jitted(jnp.float32(-1))
    assert len(builds) == 1


def test_errors_keep_their_class_and_are_the_frameworks_too(builds):
    def function(x, i):
        if x < 1:
            raise TooSmall(x, 1)
        return [x, x * 2][i]

    for jitted in (jit(function), jit(function)):
        with pytest.raises(TooSmall, match=r"0\.5 is under 1") as caught:
            jitted(jnp.float32(0.5), jnp.int32(0))
        assert caught.value.limit == 1 and isinstance(caught.value, jax.errors.JaxRuntimeError)
        with pytest.raises(IndexError) as caught:
            jitted(jnp.float32(2), jnp.int32(2))
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        assert jitted(jnp.float32(2), jnp.int32(-1)) == 4
    assert len(builds) == 1


def test_a_program_that_prints_is_not_stored(capsys):
    def function(x):
        print("before", x)
        y = root(x)
        print("after")
        return y

    jitted = jit(function)
    jitted(jnp.float32(4))
    with pytest.raises(AssertionError):
        jitted(jnp.float32(-4))
    jax.effects_barrier()
    assert capsys.readouterr().out == "before 4.0\nafter\nbefore -4.0\n"
    assert not list(open_store().headers())


def test_under_transformations(builds):
    jitted = jit(root)
    for x in (X, X * 2):
        same(jax.vmap(jitted)(x), jnp.stack([root(v) for v in x]))
        same(jax.grad(jitted)(x[1]), jax.grad(root)(x[1]))
    assert len(builds) == 1
    same(jax.jit(jax.vmap(jax.grad(jitted)))(X), jnp.stack([jax.grad(root)(v) for v in X]))
    with pytest.raises(Exception, match=r"AssertionError: got -1\.0"):
        jax.vmap(jitted)(-X)


def test_a_jitted_callee_fails_only_on_the_path_taken():
    inner = jit(root)
    function = lambda x: inner(x) if x > 0 else -x
    same(jax.vmap(jit(function))(X - 2.5), jnp.stack([function(v) for v in X - 2.5]))


def test_gradient_by_a_captured_array():
    def outer(w):
        return jit(lambda x: (x * w).sum() if w[0] > 0 else x.sum())(X)

    same(jax.grad(outer)(X * 2), X)


def test_settings_count():
    jitted = jit(lambda x: x + jnp.ones(3))
    assert jitted(X).dtype == "float32"
    with jax.enable_x64():
        assert jitted(X).dtype == "float64"


def test_random_keys():
    jitted = jit(lambda key: (jax.random.normal(key), jax.random.split(key)[0]))
    for seed in (0, 1):
        value, key = jitted(jax.random.key(seed))
        same(value, jax.random.normal(jax.random.key(seed)))
        assert key == jax.random.split(jax.random.key(seed))[0]


class Gated(eqx.Module):
    layer: eqx.nn.MLP

    def __call__(self, x):
        return self.layer(x) if x.sum() > 0 else -self.layer(x)


def test_equinox_training_step(builds, looks):
    def step(model, x):
        gradient = eqx.filter_grad(lambda m: m(x).sum())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradient))

    model = eager = Gated(eqx.nn.MLP(3, 3, 4, 1, key=jax.random.key(0)))
    jitted = jit(step)
    for x in (X, -X, X):
        model, eager = jitted(model, x), step(eager, x)
    assert len(builds) == 1 and len(looks) <= 2
    same(jit(model)(-X), eager(-X))
    assert isinstance(jit(model), Gated)


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.drop(self.norm(x)) if x.sum() > 0 else x


def test_nnx_module_keeps_its_state(builds, looks):
    eager, jitted, rows = Normed(), jit(Normed()), jnp.stack([X, X * 2])
    for x in (rows, -rows, rows * 2):
        np.testing.assert_allclose(jitted(x), eager(x), rtol=1e-4)
    same(jitted.norm.mean[...], eager.norm.mean[...])
    assert len(builds) == 1 and len(looks) <= 2
    jitted.eval(), eager.eval()
    np.testing.assert_allclose(jitted(rows), eager(rows), rtol=1e-4)


class Dense(linen.Module):
    @linen.compact
    def __call__(self, x):
        y = linen.Dense(2)(x)
        return y if x.sum() > 0 else -y


def test_linen(builds):
    model = Dense()
    variables = model.init(jax.random.key(0), X)
    for apply in (jit(model).apply, jit(model.apply)):
        for x in (X * 2, -X):
            same(apply(variables, x), model.apply(variables, x))
    assert len(builds) == 2


SOLVER = """
import jax, jax.numpy as jnp, stagelift
{comment}
def {name}(x):
    {comment}
    assert x.sum() > 0, f"sum is {{x.sum()}}"
    while x.sum() > 1:
        x = jnp.linalg.solve({scale} * jnp.eye(2), x)
    return x.sum()

gradient = stagelift.jit(jax.grad({name}))
print(gradient(jnp.ones(2)))
try:
    gradient(-jnp.ones(2))
except AssertionError as error:
    print(str(error).partition(" (")[0], str(error).rpartition(", ")[2])
"""


def test_a_second_process_converts_nothing_and_names_the_new_line(script):
    first = script(SOLVER.format(comment="", name="solve", scale=2))
    assert first == ("[0.5 0.5]\nAssertionError: sum is -2.0 line 6)", True)
    second = script(SOLVER.format(comment='"""A\n    note."""', name="shrink", scale=2))
    assert second == ("[0.5 0.5]\nAssertionError: sum is -2.0 line 8)", False)


@pytest.mark.slow
def test_a_scripts_function_goes_to_another_process(script):
    output, _ = script("""
        import pickle, subprocess, sys, cloudpickle, jax.numpy as jnp, stagelift

        @stagelift.jit
        def flip(x):
            return -x if x > 0 else x

        assert pickle.loads(pickle.dumps(flip))(jnp.float32(1)) == -1
        load = "import pickle, sys, jax; print(pickle.load(sys.stdin.buffer)(jax.numpy.int32(2)))"
        subprocess.run([sys.executable, "-c", load], input=cloudpickle.dumps(flip), check=True)
    """)
    assert output == "-2"


def test_flax_training_state_and_frozen_weights_are_inputs_on_the_quick_path(builds, looks):
    def step(state, x):
        slopes = jax.grad(lambda weights: state.apply_fn(weights, x).sum())(state.params)
        return state.apply_gradients(grads=slopes)

    model, jitted = Dense(), jit(step)
    weights = jax.tree.map(jnp.copy, freeze(model.init(jax.random.key(0), X)))  # sorts the keys
    ours = TrainState.create(apply_fn=model.apply, params=weights, tx=optax.sgd(0.1))
    eager = ours = ours.replace(step=jnp.int32(0))
    for _ in range(3):
        looks.clear()
        ours, eager = jitted(ours, X), step(eager, X)
        jax.tree.map(same, ours.params, eager.params)
    assert len(builds) == 1 and not looks
