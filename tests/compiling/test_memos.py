"""Helpers under `lru_cache` never make `jit` give a result that eager Python would not."""

import functools
import types

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

from stagelift import do_not_convert, jit

X = jnp.arange(3.0)
each_size = pytest.mark.parametrize("memoize", [functools.cache, functools.lru_cache(8)])


@each_size
@pytest.mark.parametrize("later_process", [False, True])
@pytest.mark.parametrize("is_method", [False, True])
def test_each_object_gets_its_own_remembered_result(memoize, later_process, is_method):
    twice = memoize(lambda layer: layer.weights * 2)

    class Layer:
        doubled = twice

        def __init__(self, weights):
            self.weights = weights

    hidden = do_not_convert(lambda layer: layer.doubled() if is_method else twice(layer))
    program = lambda x, layer: x * hidden(layer)
    jitted, layers = jit(program), [Layer(X + 1), Layer(X + 2)]
    expected = [program(X, layer) for layer in layers]
    for n in (0, 1, 0, 1):
        same((jit(program) if later_process else jitted)(X, layers[n]), expected[n])
    layers[0].weights = X + 5
    twice.cache_clear()
    fresh = program(X, layers[0])
    same(jitted(X, layers[0]), fresh)


@each_size
def test_an_outdated_result_does_not_reach_a_later_process(memoize):
    options = {"scale": 2}
    scale = memoize(lambda: options["scale"])
    program = lambda x: x * scale()
    scale()
    options["scale"] = 3
    same(jit(program)(X), X * 2)
    scale.cache_clear()
    same(jit(program)(X), X * 3)


@each_size
@pytest.mark.parametrize("ones", [np.ones, jnp.ones])
def test_a_change_to_a_memoized_object_is_seen(memoize, ones):
    model = memoize(lambda: types.SimpleNamespace(weights=ones(3)))
    program = lambda x: x * model().weights
    jitted = jit(program)
    for value in (1, 2, 4):
        for function in (jitted, jit(program)):
            same(function(X), X * value)
        model().weights *= 2


@each_size
def test_a_pure_helper_costs_no_more_compilations(memoize, builds, looks):
    ramp = memoize(lambda n: np.arange(n))
    program = lambda x: x * ramp(len(x)) + ramp(len(x))
    jitted = jit(program)
    for x in (X, X[:2]) * 3:
        same(jitted(x), x * x + x)
    assert (len(builds), len(looks)) == (2, 2)
    ramp.cache_clear()
    same(jit(program)(X), X * X + X)
    assert len(builds) == 2


@pytest.mark.slow
def test_a_memoized_torch_parameter_is_read_anew_and_compiles_once(builds):
    import torch

    weights = functools.cache(lambda: torch.ones(3))
    weights()
    jitted = jit(lambda x: x * weights())
    for value in (1, 2, 4):
        same(jitted(torch.ones(3)), [value] * 3)
        weights().mul_(2)
    assert len(builds) == 1
