"""Where PyTorch's own derivatives of `cond` and `while_loop` are wrong, or fail."""

import pytest
import torch
from torch import nn

import stagelift
from tests.torch.support import Function, assert_agrees, compiled, decomposed, exported

LARGE, SMALL = [3.0, -4.0], [0.25, 0.0]


class Accumulate(nn.Module):
    """The total starts without a gradient, the loop may make no trip, and the branch has ints."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        total, steps = torch.zeros(2), torch.tensor(2**60 + 1)
        while x.abs().sum() > 1:
            if x[0] > 1:
                total, steps = total + self.linear(x), steps + 1
            x = x / 2
        return total, x, steps - 2**60


@pytest.mark.parametrize(
    "stage", [exported, compiled, pytest.param(decomposed, marks=pytest.mark.slow)]
)
def test_loops_and_branches(stage):
    assert_agrees(Accumulate(), LARGE, SMALL, stage=stage, gradients=True)


def test_a_program_exported_without_gradients_can_be_differentiated():
    assert_agrees(Accumulate(), LARGE, stage=torch.no_grad()(exported), gradients=True)


def test_a_root_that_no_path_uses_adds_no_nan():
    def clipped(x):
        norm = (x * x).sum().sqrt()
        if norm > 1:
            x = x / norm
        return x

    assert_agrees(clipped, LARGE, [0.0, 0.0], stage=exported, gradients=True)


def test_no_gradient_passes_item():
    assert_agrees(lambda x: x * x.sum().item(), LARGE, gradients=True)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(2, 2), nn.Dropout()

    def forward(self, x):
        return self.dropout(self.linear(x)) if x.sum() < 0 else x


def test_dropout_in_a_branch_is_refused_only_in_training():
    with pytest.raises(stagelift.StagingError, match=r"test_gradients.py:\d+.*random numbers"):
        exported(stagelift.convert(Noisy()), (torch.tensor(LARGE),))
    assert_agrees(Noisy().eval(), LARGE, SMALL, stage=exported, gradients=True)


@pytest.mark.parametrize("stage", [exported, decomposed])
def test_random_numbers_are_eagers_but_bar_a_later_gradient(stage):
    def walk(x):
        while x.norm() > 1:
            x = x * torch.rand(2)
        return x

    graph = stage(stagelift.convert(Function(walk)), (torch.tensor(LARGE),))
    results = [(torch.manual_seed(1), run(torch.tensor(LARGE)))[1] for run in (graph, walk)]
    torch.testing.assert_close(*results)
    with pytest.raises(NotImplementedError):
        graph(torch.tensor(LARGE, requires_grad=True)).sum().backward()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_backward_is_never_dropped():
    model = stagelift.convert(Function(lambda x: Reverse.apply(x)))
    with pytest.raises(stagelift.StagingError, match=r"test_gradients.py:\d+: `Reverse` has"):
        exported(model, (torch.ones(2, requires_grad=True),))
    graph = exported(model, (torch.ones(2),))
    assert graph(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(NotImplementedError):
        graph(torch.ones(2, requires_grad=True)).sum().backward()


def test_a_loop_whose_test_compares_its_state():
    def program(x):
        size, limit, count = x.abs().sum(), torch.tensor(2), 0
        while size > 0.7:
            size, count = size * 0.5 - 0.1, count + 1
        while limit < x.numel():
            limit = limit * 2
        return size + count, limit

    assert_agrees(program, [1.0, 2.0, 3.0], [0.1, 0.2, 0.0], stage=exported, gradients=True)


def equilibrium(x):
    with torch.no_grad():
        z = x
        while z.abs().max() > 0.5:
            z = z * x.sigmoid()
    return z + x


def scaled(x):
    y = x * 2
    with torch.no_grad():
        scale = 1 / y.norm() if y.norm() > 1 else torch.tensor(1.0)
        larger = y if y.sum() > 0 else y * 3
    return y * scale + larger


@pytest.mark.parametrize("stage", [exported, compiled])
@pytest.mark.parametrize("program", [equilibrium, scaled])
def test_staged_code_inside_no_grad(program, stage):
    assert_agrees(program, LARGE, SMALL, stage=stage, gradients=True)
