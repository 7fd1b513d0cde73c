"""The whole programs in examples/ give eager's answers, and do their jobs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from examples import (
    beam_search,
    early_exit_network,
    fit_adaptive_ode,
    policy_rollout,
    slice_sampler,
)


def assert_same(staged, eager):
    for got, expected in zip(jax.tree.leaves(staged), jax.tree.leaves(eager), strict=True):
        np.testing.assert_allclose(got, expected, 1e-3, 1e-5)


def test_beam_search():
    model, starts = beam_search.make_model(jax.random.key(0)), jnp.arange(1, 4)
    tokens, lengths, scores = jax.jit(jax.vmap(beam_search.beam_search, (None, 0)))(model, starts)
    assert len(set(lengths.tolist())) == 3
    for i, start in enumerate(starts):
        assert_same((tokens[i], lengths[i], scores[i]), beam_search.beam_search(model, start))


def test_fit_adaptive_ode():
    truth = {"gravity": 3.0, "damping": 0.4}
    assert_same(fit_adaptive_ode.fit(fit_adaptive_ode.angles(truth)), truth)


def test_policy_rollout():
    weights, episode = jnp.array([[0.0, 0.5], [0.0, 1.0], [0.1, 0.0]]), policy_rollout.episode
    staged = jax.jit(episode)
    for key in jax.random.split(jax.random.key(1), 3):
        assert_same(staged(weights, key), episode(weights, key))


@pytest.mark.slow
def test_policy_improves():
    history = policy_rollout.train()
    assert history[0] < 0.3 and history[-1] > 0.8


def test_slice_sampler():
    samples = slice_sampler.sample()
    first = jax.random.split(jax.random.key(0), len(samples))[0]
    assert_same(samples[0, :5], slice_sampler.chain(first, length=5))
    assert samples.mean() == pytest.approx(3, abs=0.15)
    assert samples.var() == pytest.approx(3, abs=0.4)


def test_early_exit_network():
    model = early_exit_network.train()
    exported, depths = early_exit_network.export(model), set()
    for radius in np.linspace(0.8, 1.6, 41).tolist():
        point = torch.tensor([radius, 0.0])
        (logits, depth), (expected, expected_depth) = exported(point), model(point)
        torch.testing.assert_close(logits, expected)
        assert depth == expected_depth
        depths.add(expected_depth)
    assert len(depths) > 1
