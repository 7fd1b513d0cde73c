"""Sizes that are symbolic, or that depend on data."""

import pytest
import torch
from torch.export import Dim

import stagelift
from tests.torch.support import assert_agrees, compiled, decomposed, exported, in_onnx

ROWS = [torch.linspace(-1, n, 2 * n).reshape(n, 2) for n in (5, 1, 2, 8)]
UP, DOWN = [1.0, 2.0, 3.0], [-3.0, 1.0, -2.0]


def halved(x):
    while x.abs().max() > 1:
        x = x / 2 if x.sum() > 9 else (x - x.mean(0)).reshape(len(x), -1) / 3
    return x


def two_states(x):
    state = torch.zeros_like(x)
    for step in range(9):
        new = (state + x) / 2
        if (new - state).abs().max() < 0.3:
            break
        state = new
    return state, step


def by_size(x):
    if x.shape[0] == 1:
        return x.sum(0) * 9
    return x.mean(0) if len(x) > 4 and x.sum() > 0 else x.amax(0) + min(len(x), 3)


def over_rows(x):
    state = torch.zeros(2)
    for t in range(x.shape[0]):
        state = torch.tanh(state + x[t]) * (t + 1)
    for row in x:
        state = state - row
    return state


def windowed(x):
    if x.shape[0] > 4:
        x = x[:1]
    return x * 2


def stacked(x):
    state, states = torch.zeros(2), []
    for row in x:
        state = state / 2 + row
        states.append(state)
    return torch.stack(states)


@pytest.mark.parametrize("stage", [decomposed, pytest.param(in_onnx, marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", [halved, two_states, by_size, over_rows, windowed, stacked])
def test_dynamic_rows(program, stage):
    assert_agrees(program, *ROWS, stage=stage, dynamic_shapes=(({0: Dim("rows", max=16)},),))


def test_compile_with_dynamic_sizes():
    assert_agrees(halved, *ROWS, stage=compiled, dynamic=True, gradients=True)


def grown(x):
    weights = torch.ones(3)
    for _ in range(6):
        last = (x * weights).sum() / 2
        if last.abs() > 9:
            break
        x, weights = torch.cat([x, last[None]]), torch.cat([weights, weights[-1:] * 1.5])
    return x, weights


def prefix(x):
    n = int((x > 0).sum())
    return x[:n].sum(), torch.ones(n).cumsum(0), torch.full((2,), n), torch.tensor([n, 1]), x * n


def masked(x):
    kept = x[x > 0]
    if kept.sum() > 2:
        kept = kept.cumsum(0)
    while kept.max() > 1:
        kept = kept / 2
    return kept


def made_on_one_path(x):
    if any_large := x.max() > 2:
        places = (x > 1).nonzero()
    x = x * 2
    return x[places].sum() if any_large else x.sum()


def uneven(x):
    return torch.cat([x, x]) if x.sum() > 0 else x


def sliding(x):
    i, total = 0, x[:2] * 0
    while i < 2 and total.sum() < 2:
        total = total + x[i : i + 2]
        i += 1
    return total


def used_only_if_found(x):
    found = x[x > 2]
    if len(found) == 0:
        return x.sum()
    if len(found) == 3:
        x = x * found
    while found[0] < 5:
        found = found * 2
    return (found / found.max()).sum() + x.sum()


def thinned(x):
    order, kept = x.argsort(descending=True), []
    while len(order):
        stagelift.loop_options(max_iterations=3)
        kept.append(order[0].item())
        order = order[x[order] < x[order[0]] - 1.5]
    return torch.tensor(kept)


@pytest.mark.parametrize(
    "stage",
    [exported, *(pytest.param(s, marks=pytest.mark.slow) for s in (decomposed, in_onnx, compiled))],
)
@pytest.mark.parametrize(
    "program",
    [grown, prefix, masked, made_on_one_path, uneven, sliding, used_only_if_found, thinned],
)
def test_sizes_that_depend_on_data(program, stage):
    assert_agrees(program, UP, DOWN, [9.0, 9.0, 9.0], stage=stage)


def test_gradient_through_growth():
    assert_agrees(grown, UP, stage=exported, gradients=True)
