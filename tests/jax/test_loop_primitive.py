"""The differentiable while loop, against the same loop run by Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagelift.backends.jax.loop import while_loop


def python_loop(body, init, max_iterations=None):
    carry = [jnp.asarray(value) for value in init]
    while carry[0]:
        carry = body(carry)
    return carry


def grow(loop, w, x, bound=None):
    def body(carry):
        _, x, total = carry
        x = x * w + 0.1 * jnp.sin(x)
        return [x < 10, x, total + jnp.cos(x)]

    _, x, total = loop(body, [x < 10, x, 0.0], bound)
    return x + total


def nested(loop, w, x):
    def body(carry):
        _, i, x = carry
        return [i < 2, i + 1, 1.0 + jnp.tanh(0.1 * grow(loop, w, x))]

    return loop(body, [x < 10, 0, x])[2]


def overflow_after_the_end(loop, w, x):
    def body(carry):
        x = jnp.sqrt(carry[1] * w) - 1.5
        return [x > 0, x]

    return loop(body, [x > 0, x])[1]


def assert_close(actual, expected, rtol=2e-4):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=1e-5)


def grad(f):
    return jax.grad(f, (0, 1))


def jvp(f):
    return lambda w, x: jax.jvp(f, (w, x), (jnp.float32(1), jnp.float32(2)))[1]


def transposed(f):
    return lambda w, x: jax.linear_transpose(jax.linearize(f, w, x)[1], w, x)(jnp.float32(1))


TRANSFORMS = {
    "value": lambda f: f,
    "grad": grad,
    "jvp": jvp,
    "transposed": transposed,
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: grad(jax.grad(f)),
    "grad of jvp": lambda f: grad(jvp(f)),
}
W, XS = jnp.float32(1.5), jnp.array([1.0, 6.0, 20.0, -1.0])


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_lanes_that_finish_early_or_never_start(name):
    def of(loop):
        return TRANSFORMS[name](lambda w, x: overflow_after_the_end(loop, w, x))

    expected = [of(python_loop)(W, x) for x in XS]
    assert_close(jax.jit(of(while_loop))(W, XS[2]), expected[2])
    stacked = jax.tree.map(lambda *lanes: np.stack(lanes), *expected)
    assert_close(jax.jit(jax.vmap(of(while_loop), (None, 0)))(W, XS), stacked)


@pytest.mark.parametrize("name", ["grad", "hessian", "grad of jvp"])
def test_derivatives_of_vmap_share_no_nan(name):
    def mapped(w, scale):
        lanes = jax.vmap(lambda x: overflow_after_the_end(while_loop, w, x))
        return lanes(XS * scale).sum()

    def summed(w, scale):
        return sum(overflow_after_the_end(python_loop, w, x * scale) for x in XS)

    transform, scale = TRANSFORMS[name], jnp.float32(1)
    assert_close(jax.jit(transform(mapped))(W, scale), transform(summed)(W, scale))


def test_gradient_of_two_vmaps():
    ws, rows = jnp.array([1.5, 2.0, 0.5]), jnp.stack([XS[::-1], XS, -jnp.abs(XS)])

    def mapped(shared, ws):
        def row(w, xs):
            return jax.vmap(lambda x: overflow_after_the_end(while_loop, shared * w, x))(xs)

        return jax.vmap(row)(ws, rows).sum()

    def summed(shared, ws):
        pairs = [(w, x) for w, xs in zip(ws, rows) for x in xs]
        return sum(overflow_after_the_end(python_loop, shared * w, x) for w, x in pairs)

    assert_close(jax.jit(grad(mapped))(1.1, ws), grad(summed)(1.1, ws))


def in_scan(f):
    return lambda w, x: lax.scan(lambda x, _: (1 + jnp.tanh(f(w, x) / 9), None), x, length=2)[0]


def with_jvp_rule(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


WRAPPERS = {
    "checkpoint": (jax.checkpoint, lambda f: f),
    "jit": (jax.jit, lambda f: f),
    "custom_jvp": (with_jvp_rule, lambda f: f),
    "scan": (in_scan, lambda f: lambda w, x: 1 + jnp.tanh(f(w, 1 + jnp.tanh(f(w, x) / 9)) / 9)),
    "cond": (
        lambda f: lambda w, x: lax.cond(x > 2, f, jnp.multiply, w, x),
        lambda f: lambda w, x: f(w, x) if x > 2 else w * x,
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_gradient_inside_other_constructs(name):
    staged, eager = WRAPPERS[name]
    ours = grad(staged(lambda w, x: grow(while_loop, w, x, 2)))
    expected = [grad(eager(lambda w, x: grow(python_loop, w, x)))(W, x) for x in XS[:3]]
    assert_close(jax.jit(jax.vmap(ours, (None, 0)))(W, XS[:3]), list(np.array(expected).T))


@pytest.mark.parametrize("name", ["grad", "jvp"])
def test_nested_loops(name):
    ours = TRANSFORMS[name](lambda w, x: nested(while_loop, w, x))
    eager = TRANSFORMS[name](lambda w, x: nested(python_loop, w, x))
    stacked = jax.tree.map(lambda *lanes: np.stack(lanes), *[eager(W, x) for x in XS[:3]])
    assert_close(jax.jit(jax.vmap(ours, (None, 0)))(W, XS[:3]), stacked)


@pytest.mark.parametrize("name", ["value", "grad", "jvp"])
def test_without_jit(name):
    ours = TRANSFORMS[name](lambda w, x: grow(while_loop, w, x))
    assert_close(ours(W, XS[0]), TRANSFORMS[name](lambda w, x: grow(python_loop, w, x))(W, XS[0]))
