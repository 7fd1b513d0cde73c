"""A value that the path leaves unused adds nothing to a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagelift


def with_clipped_norm(x):
    size = jnp.linalg.norm(x)
    if size > 1:
        x = x / size
    return (x**2 + x).sum()


def with_trust_ratio(x):
    return (min(1.0, 2 / (x**2).sum() ** 0.5) * (x**2 + x)).sum()


def with_unused_roots(x):
    roots, sizes = jnp.sqrt(x), jnp.linalg.norm(x, axis=0, keepdims=True)
    return (roots * sizes).sum() if x.min() > 0 else (x**3).sum()


@pytest.mark.parametrize("program", [with_clipped_norm, with_trust_ratio, with_unused_roots])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd, jax.hessian])
def test_a_value_that_the_path_leaves_unused_adds_no_nan(program, derivative):
    inputs = jnp.array([[0.0, 0.0], [3.0, 4.0]])
    staged = jax.jit(jax.vmap(derivative(stagelift.convert(program))))
    expected = jnp.stack([derivative(program)(x) for x in inputs])
    np.testing.assert_allclose(staged(inputs), expected, 1e-4, 1e-6, equal_nan=False)


def test_a_used_value_keeps_its_infinite_slope():
    assert jax.jit(jax.grad(stagelift.convert(lambda x: jnp.sqrt(x))))(0.0) == jnp.inf
