"""Converted code under and around JAX's transformations, Flax and Equinox."""

import copy
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import stagelift


def shrink(x):
    while x > 1:
        x = jnp.sqrt(x) * 0.9
    return x * 2 if x > 0 else x


def assert_same(got, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), got, expected)


XS = jnp.array([30.0, 0.5, -2.0])
EACH = [shrink(x) for x in XS]
SLOPES = [jax.grad(shrink)(x) for x in XS]
jitted, mapped, derived = jax.jit(shrink), jax.vmap(shrink), jax.jit(jax.grad(shrink))


@jax.custom_vjp
def clipped(x):
    return x if x > 0 else x * 0.5


clipped.defvjp(lambda x: (clipped(x), x), lambda x, g: (g * 3 if x > 1 else g,))


@jax.custom_jvp
def ramp(x):
    return x if x > 0 else x * 0


ramp.defjvp(lambda xs, ts: (ramp(xs[0]), ts[0] * 7 if xs[0] > 1 else ts[0]))


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda xs: jax.vmap(shrink)(xs), EACH),
        (lambda xs: mapped(xs), EACH),
        (lambda xs: [jitted(x) for x in xs], EACH),
        (lambda xs: [jax.jit(shrink)(x) for x in xs], EACH),
        (lambda xs: [derived(x) for x in xs], SLOPES),
        (lambda xs: jax.vmap(jax.grad(jax.checkpoint(shrink)))(xs), SLOPES),
        (lambda xs: lax.scan(lambda c, x: (c, shrink(x)), 0, xs)[1], EACH),
        (lambda xs: jax.tree.map(shrink, list(xs)), EACH),
        (lambda xs: lax.map(functools.partial(shrink), xs), EACH),
        (lambda xs: jax.vmap(jax.grad(lambda x: clipped(x)))(xs), [3, 1, 1]),
        (lambda xs: jax.vmap(jax.grad(ramp))(xs), [7, 1, 1]),
    ],
)
def test_functions_handed_to_jax_are_converted(program, expected):
    assert_same(np.array(jax.jit(stagelift.convert(program))(XS)), np.array(expected))


def test_inner_jit_keeps_its_static_arguments_and_is_traced_anew_in_a_region():
    @functools.partial(jax.jit, static_argnames="size")
    def filled(x, size):
        assert x > -5
        return jnp.full(size, x if x > 1 else 0.0)

    def program(x):
        return filled(x, size=2) if x > -3 else filled(-x, 2)

    batched = jax.jit(jax.vmap(stagelift.convert(program)))
    assert_same(batched(jnp.array([2.0, -9.0])), np.array([[2.0, 2.0], [9.0, 9.0]]))


def test_hessian_and_forward_mode():
    converted = stagelift.convert(shrink)
    assert_same(jax.jit(jax.hessian(converted))(30.0), jax.grad(jax.grad(shrink))(30.0))
    assert_same(jax.jit(jax.vmap(jax.jacfwd(converted)))(XS), np.array(SLOPES))


def test_untaken_branch_gives_no_nan_under_vmap():
    def program(w, x):
        return jnp.log(x) * w if x > 0 else jnp.linalg.norm(jnp.outer(jnp.ones(99), w * x))

    def total(w):
        return jax.vmap(stagelift.convert(program), (None, 0))(w, XS).sum()

    assert_same(jax.grad(total)(2.0), sum(jax.grad(program)(2.0, x) for x in XS))


def test_effects_fire_only_in_the_lanes_that_take_the_path(capsys):
    @stagelift.convert
    def program(x):
        while x > 1:
            print("at", int(x))
            x = x / 8
        if x < -5:
            raise ValueError("too low")
        return x

    jax.block_until_ready(jax.jit(jax.vmap(program))(XS))
    jax.effects_barrier()
    assert capsys.readouterr().out == "at 30\nat 3\n"


def test_random_keys_are_state():
    def program(key, limit):
        total = 0.0
        while total < limit:
            key, draw = jax.random.split(key)
            total += jax.random.uniform(draw)
        return total, jax.random.key_data(key)

    for key in (jax.random.key(0), jax.random.PRNGKey(1)):
        assert_same(jax.jit(stagelift.convert(program))(key, 3.0), program(key, 3.0))


def test_dtypes_follow_eager():
    def program(x):
        scale = 1.0
        while x.sum() * scale > 1:
            scale *= 0.5
        return x * scale

    for dtype in (jnp.bfloat16, jnp.float16, jnp.float32):
        assert jax.jit(stagelift.convert(program))(jnp.ones(4, dtype)).dtype == dtype
    with jax.enable_x64():
        assert jax.jit(stagelift.convert(lambda n: int(n) * 2**40))(3) == 3 * 2**40


class Halting(eqx.Module):
    layer: eqx.nn.Linear
    limit: float = eqx.field(static=True, default=0.3)

    def __call__(self, x):
        while self.is_large(x):
            x = jnp.tanh(self.layer(x)) * 0.2
        return x.sum()

    def is_large(self, x):
        return bool(jnp.abs(x).max() > self.limit)


def test_equinox():
    model, x = Halting(eqx.nn.Linear(3, 3, key=jax.random.key(0))), jnp.ones(3)

    def loss(model, x):
        if x[0] > 0:
            model = eqx.tree_at(lambda m: m.layer.bias, model, model.layer.bias * 0.5)
        return model(x) + eqx.nn.Sequential([eqx.nn.Lambda(shrink)])(x[0] * 9)

    staged = eqx.filter_jit(eqx.filter_value_and_grad(stagelift.convert(loss)))
    assert_same(staged(model, x), eqx.filter_value_and_grad(loss)(model, x))
    assert_same(eqx.filter_jit(stagelift.convert(model))(x), model(x))
    by_weights = eqx.filter_jit(eqx.filter_grad(lambda m: m(x)))(stagelift.convert(model))
    assert_same(
        jax.tree.leaves(by_weights), jax.tree.leaves(eqx.filter_grad(lambda m: m(x))(model))
    )


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.calls = nnx.Variable(jnp.array(0))

    def __call__(self, x):
        if x.mean() > 0:
            x = self.norm(x)
        while jnp.abs(x).max() > 0.5:
            x = self.drop(x) * 0.3
            self.calls[...] += 1
        return x


def test_flax_nnx_state_and_random_keys():
    staged, eager = Noisy(), Noisy()
    step = nnx.jit(stagelift.convert(lambda model, x: model(x)))
    for scale in (1.0, -3.0, 2.0):
        x = jnp.arange(6.0).reshape(2, 3) * scale
        assert_same(step(staged, x), eager(x))
    assert_same(staged.norm.mean[...], eager.norm.mean[...])
    assert staged.calls[...] == eager.calls[...] > 0


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense, norm = nn.Dense(3), nn.BatchNorm(use_running_average=False)
        if x.mean() > 0:
            x = norm(dense(x))
        steps = self.variable("batch_stats", "steps", lambda: jnp.array(0))
        while jnp.abs(x).max() > 0.5:
            x = x * 0.5
            steps.value += 1
        return x


def test_flax_linen_state():
    model, x = Gated(), jnp.arange(6.0).reshape(2, 3)
    variables = model.init(jax.random.key(0), x)

    def apply(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])

    for staged in (
        stagelift.convert(apply),
        functools.partial(stagelift.convert(model).apply, mutable=["batch_stats"]),
    ):
        for given in (x, -x):
            assert_same(jax.jit(staged)(variables, given), apply(variables, given))


class Drawing(nn.Module):
    @nn.compact
    def __call__(self, x):
        if x.sum() > 0:
            x = nn.Dense(3)(x)
        return nn.Dense(3)(x)


def test_flax_linen_names_that_depend_on_the_path_are_refused():
    model, x = Drawing(), jnp.ones(3)
    variables = model.init(jax.random.key(0), x)
    with pytest.raises(stagelift.StagingError, match="test_transformations.py"):
        jax.jit(stagelift.convert(lambda x: model.apply(variables, x)))(x)


def test_promoted_numbers_pass_through_tree_functions():
    def program(x):
        flags = {"low": bool(x > 0), "high": bool(x > 1)}
        doubled = jax.tree.map(lambda flag: flag + flag, flags)
        negated = jax.tree.map(jnp.negative, doubled)
        return sum(jax.tree.leaves(flags)), doubled, negated, isinstance(doubled["low"], int)

    for x in XS:
        assert_same(jax.jit(stagelift.convert(program))(x), program(x))


@pytest.mark.parametrize(
    "decorator",
    [eqx.filter_grad, eqx.filter_value_and_grad, eqx.filter_jit, eqx.filter_checkpoint]
    + [eqx.filter_jacfwd, eqx.Partial, lambda f: eqx.filter_jit(eqx.filter_grad(f))]
    + [nnx.jit, nnx.grad, nnx.remat, jax.grad, jax.checkpoint],
)
def test_a_callee_that_a_library_has_decorated(decorator):
    decorated, converted = decorator(shrink), decorator(stagelift.convert(shrink))
    staged = jax.jit(stagelift.convert(lambda x: decorated(x) if x > -9 else decorated(-x)))
    for x in XS:
        assert_same(staged(x), jax.jit(lambda x: converted(x))(x))


@pytest.mark.parametrize("mutable", [False, ["batch_stats"]])
def test_flax_linen_is_applied_inside_a_loop(mutable):
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(3)(x)
            return nn.Dense(3)(jnp.tanh(x) if x.sum() > 0 else x * 0.5)

    model, x = Gated() if mutable else Plain(), jnp.arange(6.0).reshape(2, 3)

    def program(variables, x, trips):
        for _ in range(trips):
            x = model.apply(variables, x, mutable=mutable)
            if mutable:
                x, changed = x
                variables = variables | changed
        return x, variables

    variables, staged = model.init(jax.random.key(0), x), jax.jit(stagelift.convert(program))
    for given in (x, -x):
        assert_same(staged(variables, given, 3), program(variables, given, 3))


class Exits(nn.Module):
    named: bool = True

    @nn.compact
    def __call__(self, x):
        for i in range(4):
            x = nn.Dense(3, name=f"block{i}" if self.named else None)(x)
            if x.sum() > 10:
                return x
        return nn.LayerNorm()(x)


def test_a_compact_linen_module_with_early_exits():
    model, xs = Exits(), [jnp.full(3, size) for size in (0.1, 30.0, -30.0, 8.0, -8.0)]
    variables = model.init(jax.random.key(0), xs[0])
    staged = jax.jit(stagelift.convert(model.apply))
    for x in xs:
        assert_same(staged(variables, x), model.apply(variables, x))


def test_a_layer_whose_number_depends_on_the_path_is_refused():
    model, x = Exits(named=False), jnp.zeros(3)
    variables = model.init(jax.random.key(0), x)
    with pytest.raises(stagelift.StagingError, match="name="):
        jax.jit(stagelift.convert(model.apply))(variables, x)


def test_a_copy_of_an_activation():
    relu = copy.deepcopy(jax.nn.relu)
    assert jax.jit(stagelift.convert(lambda x: relu(x) if x < 5 else x))(-1.0) == 0


def test_nnx_training_with_early_stopping():
    def train(x):
        model, seen = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), nnx.metrics.Average()
        optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
        for step in range(50):
            loss, slopes = nnx.value_and_grad(lambda m: (m(x)[0] - 3) ** 2)(model)
            if loss < 1:
                break
            optimizer.update(model, slopes)
            seen.update(values=loss)
        layers = nnx.List([model, nnx.Linear(2, 1, rngs=nnx.Rngs(1))])
        return step, seen.compute(), layers[int(x.argmax())](x)

    staged = jax.jit(stagelift.convert(train))
    for x in jnp.array([[1.0, 0.5], [-1.0, 2.0]]):
        assert_same(staged(x), train(x))


def test_nnx_mode_that_depends_on_data_is_refused():
    def program(x):
        model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        if x[0] > 0:
            model.eval()
        return model(x)

    with pytest.raises(stagelift.StagingError, match="its value is needed"):
        jax.jit(stagelift.convert(program))(jnp.ones(4))


def test_linen_keys_after_a_branch():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            dropout = nn.Dropout(0.5, deterministic=False)
            if x.sum() > 0:
                x = dropout(x)
            return dropout(x)

    def run(x):
        return Noisy().apply({}, x, rngs={"dropout": jax.random.key(0)})

    for x in (jnp.ones(16), -jnp.ones(16)):
        assert_same(jax.jit(stagelift.convert(run))(x), run(x))


def test_a_line_search_over_a_dict_of_parameters():
    def loss(parameters):
        return (parameters["w"] ** 2).sum()

    def program(x):
        parameters = {"w": x}
        for rate in (4.0, 0.25):
            slopes = jax.grad(loss)(parameters)
            tried = jax.tree.map(lambda w, g, rate=rate: w - rate * g, parameters, slopes)
            if loss(tried) < loss(parameters) - 1:
                parameters = tried
        return jax.tree.map(lambda w: w * 2, parameters)

    staged = jax.jit(stagelift.convert(program))
    for x in jnp.array([[3.0, 1.0], [0.1, 0.0]]):
        assert_same(staged(x), program(x))


def test_a_number_stays_one_on_its_way_through_a_transformation():
    def loss(w, step):
        return (w - 3) ** 2 * 10 ** -(step // 20)

    def program(w):
        for step in range(40):
            w = w - 0.1 * jax.grad(loss)(w, step)
        return jax.vmap(loss, (0, None))(w[None], 20 if w > 0 else 0)

    assert_same(jax.jit(stagelift.convert(program))(1.0), program(jnp.asarray(1.0)))
