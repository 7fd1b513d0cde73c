"""Rolling, selects and rotation apply where they should, and change no result."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagelift


def primitives(program, *arguments):
    jaxpr = jax.make_jaxpr(stagelift.convert(program))(*arguments)
    return [equation.primitive.name for equation in jaxpr.eqns]


def schedule(x):
    for i in range(1, 120):
        rate = min(1, i / 10) * 0.999**i + 1 / math.exp(i) + math.sin(i * 1e6 + 0.1)
        if i * 0.1 <= 0.3 or int(i * 0.7) % 5 == 0:
            rate = 0.5
        x = x * 0.5 + rate
    return x


def minibatches(x):
    data = jnp.arange(80.0)
    for i in range(40):
        x = x * 0.5 + data[i * 2 : (i + 1) * 2].sum()
    return x


def needs_the_index(x):
    for i in range(40):
        x = x * 0.5 + jnp.ones(i).sum()
    return x


def kept_unrolled(x):
    for _ in range(40):
        stagelift.loop_options(unroll=True)
        x = x * 0.5 + 1
    return x


def short_but_rolled(x):
    for _ in range(3):
        stagelift.loop_options(unroll=False)
        x = x * 0.5 + 1
    return x


def divides_by_the_index(x):
    for i in range(40):
        x = x + (1 / i if i else 0)
    return x


@pytest.mark.parametrize(
    ("program", "rolled"),
    [(schedule, True), (minibatches, True), (short_but_rolled, True)]
    + [(needs_the_index, False), (kept_unrolled, False), (divides_by_the_index, False)],
)
def test_rolling(program, rolled):
    assert ("scan" in primitives(program, 1.0)) == rolled
    np.testing.assert_allclose(
        jax.jit(stagelift.convert(program))(1.0), program(jnp.ones(())), 1e-6
    )


def test_only_cheap_and_harmless_branches_are_selects():
    def noisy(x):
        if x[0, 0] > 0:
            print("positive")
        return x

    x = jnp.ones((64, 64))
    assert "cond" not in primitives(lambda x: x * 2 if x[0, 0] > 0 else -x, x)
    assert "cond" in primitives(lambda x: x @ x if x[0, 0] > 0 else -x, x)
    assert "cond" in primitives(noisy, x)


def test_an_exit_leaves_no_select_in_the_loop():
    def program(x):
        for step in range(50):
            if x.max() < 1:
                break
            x = x * 0.5
        return x, step

    staged = jax.jit(stagelift.convert(program))
    text = staged.lower(jnp.ones(8)).as_text()
    loop = (
        text[text.index("stablehlo.while") :]
        .partition("} do {")[2]
        .partition("stablehlo.return")[0]
    )
    assert "multiply" in loop and "select" not in loop
    for x in (0.5, 1.0, 9.0, 1e30):
        np.testing.assert_allclose(staged(jnp.full(8, x))[1], program(jnp.full(8, x))[1])


def test_an_elif_chain_is_one_switch():
    def program(x, m):
        if x < 0:
            m = m @ m
        elif jnp.float32(1) / x > 1:
            m = m @ m.T * x
        elif x < 2:
            m = jnp.linalg.inv(m)
        return m.sum() * x

    def chain(x, m):
        if x < 0:
            m = m @ m
        elif x < 1:
            m = m @ m.T * jnp.sqrt(x)
        elif x < 2:
            m = jnp.linalg.inv(m)
        return m.sum() * x

    m = jnp.eye(64) * 2
    equations = jax.make_jaxpr(stagelift.convert(chain))(1.0, m).eqns
    assert [len(e.params["branches"]) for e in equations if e.primitive.name == "cond"] == [4]
    xs = jnp.array([-1.0, 0.5, 1.5, 3.0])
    for function in (chain, program):
        staged = jax.jit(jax.vmap(jax.value_and_grad(stagelift.convert(function)), (0, None)))
        eager = [jax.value_and_grad(function)(x, m) for x in xs]
        np.testing.assert_allclose(np.transpose(staged(xs, m)), eager, 1e-5)


@pytest.mark.parametrize("trips", [40, 41])
def test_cheap_branches_run_in_pairs_but_their_gradients_do_not(trips):
    def program(x, levels):
        for level in levels:
            x = x * x * 0.5 if level > 0 else x - 0.5 * level
        return x.sum()

    def loop_lengths(function):
        text = jax.jit(function).lower(*arguments).compile().as_text()
        return set(map(int, re.findall(r'known_trip_count":{"n":"(\d+)', text)))

    arguments = jnp.full(8, 0.5), jnp.sin(jnp.arange(trips))
    staged = stagelift.convert(program)
    assert loop_lengths(staged) == {20}
    assert loop_lengths(jax.grad(staged)) == {trips}
    np.testing.assert_allclose(jax.jit(staged)(*arguments), program(*arguments), 1e-5)
