import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import stagelift
from tests.torch.support import Function, exported

BATCH = torch.tensor([[9.0, 4.0], [0.25, 0.5], [-3.0, 1.0], [0.0, 0.0]])
WEIGHT = torch.tensor([[0.5, 0.1], [-0.2, 0.4]], requires_grad=True)


def program(x):
    steps = 0
    while x.abs().sum() > 1:
        x = (x @ WEIGHT).sqrt() / 2 if x.min() > 2 else x / 3
        steps += 1
    assert steps < 9
    return x.sum() * (steps + 1)


def test_each_example_takes_its_own_path():
    batch = BATCH.clone().requires_grad_()
    results = torch.vmap(stagelift.convert(program))(batch), torch.stack([*map(program, batch)])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), (batch, WEIGHT)) for r in results))


def test_nested_maps_and_a_captured_batch():
    def outer(scale):
        return torch.vmap(stagelift.convert(lambda x: program(x * scale)))(BATCH)

    scales = torch.tensor([1.0, 0.25])
    expected = torch.stack([torch.stack([program(x * s) for x in BATCH]) for s in scales])
    torch.testing.assert_close(torch.vmap(outer)(scales), expected)


def test_a_gradient_for_each_example():
    got = torch.vmap(torch.func.grad(stagelift.convert(program)))(BATCH)
    torch.testing.assert_close(got, torch.stack([*map(torch.func.grad(program), BATCH)]))


def test_one_failing_example_fails_the_batch():
    with pytest.raises(RuntimeError, match="AssertionError"):
        torch.vmap(stagelift.convert(program))(BATCH * 1e9)


def test_vmap_in_an_exported_model():
    def one(x):
        return x.cumsum(0).sqrt() if x.min() > 0 else -x

    graph = exported(stagelift.convert(Function(lambda x: torch.vmap(one)(x))), (BATCH,))
    for batch in (BATCH, -BATCH):
        torch.testing.assert_close(graph(batch), torch.stack([*map(one, batch)]))


def test_make_fx():
    graph = make_fx(stagelift.convert(lambda x: x.cumsum(0) if x.sum() > 0 else x))(BATCH[0])
    assert graph(BATCH[0]).tolist() == [9, 13] and graph(BATCH[2]).tolist() == [-3, 1]
