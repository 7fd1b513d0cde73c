"""Each compilation here runs a C++ compiler, so each test gets much from one."""

import copy
import pickle

import pytest
import torch
from torch._inductor import config
from torch.testing import assert_close

from stagelift import StagingError, jit
from stagelift.caching.store import open_store
from tests.targets.on_torch import Program

X = torch.tensor([9.0, 3.0])


def shrink(x, rate, trips):
    assert x.sum() > 0, f"the sum is {x.sum():.1f}"
    while x.sum() > 1:
        x = x * rate if x[0] > 2 else x * rate * rate
        trips += 1
    return x


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)
        self.drop, self.last = torch.nn.Dropout(), torch.zeros(2)

    def forward(self, x):
        y = self.drop(self.norm(self.linear(x)))
        self.last = y.detach().sum(0)
        return y if x.sum() > 0 else y.exp()


def test_a_loop_a_write_and_a_check_in_one_stored_program(builds):
    for jitted in (jit(shrink), jit(shrink)):
        for rate in torch.tensor([0.5, 0.9]):
            ours, eager = torch.tensor(0), torch.tensor(0)
            assert_close((jitted(X, rate, ours), ours), (shrink(X, rate, eager), eager))
        with pytest.raises(AssertionError, match=r"the sum is -12\.0"):
            jitted(-X, rate, ours)
    outer = torch.compile(lambda x: jitted(x * 2, rate, ours) + 1, backend="eager")
    assert_close(outer(X), shrink(X * 2, rate, eager) + 1)
    assert len(builds) == 1


def test_a_missing_compiler_is_named():
    without = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with without, pytest.raises(StagingError, match=r"needs a C\+\+ compiler"):
        jit(lambda x: x + 1)(X)


def test_a_backward_pass_inside_is_refused():
    weight = torch.ones(2, requires_grad=True)
    for function in (lambda x: (x * weight).sum().backward(), lambda x: x - weight.grad):
        with pytest.raises(StagingError, match="call `.backward"):
            jit(function)(X)


def test_other_tracers_see_the_function_itself():
    flip = jit(lambda x: -x if x.sum() > 0 else x)
    assert_close(torch.vmap(flip)(torch.stack([X, -X])), torch.stack([-X, -X]))
    assert_close(torch.func.grad(lambda x: flip(x).sum())(X), -torch.ones(2))
    assert_close(torch.export.export(Program(flip), (X,)).module()(-X), (-X,))
    assert not list(open_store().headers())


def test_a_jitted_module_is_a_module():
    model = Model()
    jitted = jit(model).eval()
    assert not model.training and jitted.linear is model.linear and isinstance(jitted, Model)
    for twin in (pickle.loads(pickle.dumps(jitted)), copy.deepcopy(jitted)):
        assert type(twin) is type(jitted) and twin.linear is not model.linear


@pytest.mark.slow
def test_training_agrees_with_eager_and_compiles_once(builds, looks):
    def train(model):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)  # A larger step diverges.
        for sign in (1, -1, 1):
            optimizer.zero_grad()
            model(sign * torch.rand(4, 2)).square().sum().backward()
            optimizer.step()
        return model.state_dict(), model.last

    torch.manual_seed(0)
    model = Model()
    assert_close(train(jit(copy.deepcopy(model))), train(model), atol=1e-4, rtol=1e-4)
    assert len(builds) == 1 and len(looks) <= 2


@pytest.mark.slow
def test_gradient_through_a_loop_that_prints(capsys):
    def function(x, rate):
        while x.sum() > 2:
            x = x * rate
            print("trip")
        return x.sum()

    rate = torch.tensor(0.5, requires_grad=True)
    ours, eager = (torch.autograd.grad(f(X, rate), rate) for f in (jit(function), function))
    assert_close(ours, eager)
    assert capsys.readouterr().out == "trip\n" * 6


@pytest.mark.slow
def test_a_second_process_imports_no_compiler(script):
    text = """
        import sys, stagelift, torch
        @stagelift.jit
        def halve(x):
            while x > 1:
                x = x / 2
            return x
        print(halve(torch.tensor(3.0)).item(), "torch._inductor" in sys.modules)
    """
    assert script(text) == ("0.75 True", True)
    assert script(text.replace("halve", "shrink")) == ("0.75 False", False)


@pytest.mark.slow
def test_a_fixed_matrix_and_a_size_that_depends_on_data():
    def iterate(matrix, v):
        while v.norm() > 0.1:
            v = matrix @ v - torch.tensor([0.0, 0.0, 0.01])
        found = v[v > 0]
        return v / found.max() if len(found) else v

    matrix, jitted = torch.tensor([[1.0, 2, 0], [0, 1, 3], [1, 0, 0]]) / 5, jit(iterate)
    for v in (torch.ones(3), -torch.ones(3)):
        assert_close(jitted(matrix, v), iterate(matrix, v))
