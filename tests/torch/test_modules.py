import copy
import functools
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import stagelift
from tests.torch.support import Function, assert_agrees, compiled, decomposed, exported, in_onnx

SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
UP = torch.tensor([[1.0, 2.0], [3.0, 5.0], [0.5, 4.0]])


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x, scale=2.0):
        if x.sum() > 0:
            return self.linear(x) * scale
        return -x


def clip(module, arguments, result):
    return result / result.abs().max() if result.abs().max() > 1 else result


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(Gate(), nn.Tanh(), nn.Sequential(Gate()))
        self.blocks = nn.ModuleList([Gate(), nn.Linear(2, 2)])
        self.blocks[1].register_forward_hook(clip)
        self.register_forward_pre_hook(
            lambda _, given: given[0] * 2 if given[0].max() > 4 else None
        )

    def forward(self, x):
        x = self.stem(x) * 9
        for block in self.blocks:
            x = block(x)
            if x.mean() > 3:
                break
        return x


@pytest.mark.parametrize("stage", [exported, compiled])
def test_sub_modules_and_hooks(stage):
    torch.manual_seed(0)
    assert_agrees(Tower(), UP, -UP, UP / 9, stage=stage)


def test_a_converted_module_is_a_module():
    model = Gate()
    converted = stagelift.convert(model)
    assert isinstance(converted, Gate) and type(model) is Gate
    assert stagelift.convert(converted) is converted
    assert converted.state_dict().keys() == model.state_dict().keys()
    assert converted.linear.weight is model.linear.weight
    assert not converted.eval().training and not converted.linear.training
    assert converted.double()(UP.double(), scale=1.0).dtype == torch.float64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_and_independent(duplicate):
    model = Gate()
    twin = duplicate(stagelift.convert(model))
    assert twin.linear.weight is not model.linear.weight
    graph = exported(twin, (UP,))
    for x in (UP, -UP):
        torch.testing.assert_close(graph(x), model(x))


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(2))
        self.shadow = nn.Parameter(torch.ones(2))

    def forward(self, x):
        before = self.mean
        if x.sum() > 0:
            self.seen += 1
            self.mean = 0.5 * self.mean + x.detach().mean(0)
            x = self.norm(x) * x
        return x + self.mean, before


@pytest.mark.parametrize("stage", [exported, SLOW(decomposed), compiled])
def test_buffers_change_only_on_the_path_taken(stage):
    assert_agrees(nn.Sequential(Tracker()), UP, -UP, UP * 2, stage=stage)


def test_a_buffer_of_the_root_is_assigned():
    assert_agrees(Tracker(), UP, -UP, UP * 2, stage=exported, gradients=True)


def test_statistics_in_a_loop():
    class Repeated(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

        def forward(self, x):
            while x.abs().max() > 1:
                x = x / 2 + self.norm(x) / 9
            return x

    assert_agrees(Repeated(), UP, UP / 9, stage=exported, gradients=True)


class Frozen(Gate):
    def forward(self, x):
        if x.sum() > 0:
            with torch.no_grad():
                size = self.linear(x).norm()
            x = self.linear(x) * size
        return x


class HalfInside(Gate):
    def forward(self, x):
        if x.sum() > 0:
            with torch.autocast("cpu", torch.bfloat16):
                x = self.linear(x).float()
        return x


class HalfAround(Gate):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.linear(x) if x.max() > 1 else self.linear(-x)
        return y.float()


@pytest.mark.parametrize("stage", [exported, SLOW(decomposed), SLOW(compiled)])
@pytest.mark.parametrize("kind", [Frozen, HalfInside, HalfAround])
def test_no_grad_and_autocast(kind, stage):
    assert_agrees(kind(), UP, -UP, stage=stage, gradients=stage is exported)


def test_nodes_name_their_module():
    program = torch.export.export(stagelift.convert(nn.Sequential(Gate(), nn.Linear(2, 2))), (UP,))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert [path for path, _ in node.meta["nn_module_stack"].values()] == ["", "1"]


def nested(x):
    assert x.max() < 50, "too large"
    while x.abs().sum() > 1:
        if x.sum() > 0:
            x = x @ torch.tensor([[0.5, 0.0], [0.1, -0.5]])
        else:
            for _ in range(5):
                x = x * 0.8
                if x.max() < 0.5:
                    break
    return x


@pytest.mark.slow
def test_a_saved_program_runs_without_stagelift(tmp_path):
    program = torch.export.export(stagelift.convert(Function(nested)), (UP,))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save([(x, nested(x)) for x in (UP, -UP)], tmp_path / "cases.pt")
    script = """
import sys, torch
sys.modules["stagelift"] = None
graph = torch.export.load("model.pt2").module()
for x, expected in torch.load("cases.pt"):
    torch.testing.assert_close(graph(x), expected)
graph(x * -99)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"AssertionError: too large" in run.stderr.splitlines()[-1]


def test_onnx_keeps_nested_flow_and_checks():
    graph = in_onnx(stagelift.convert(Function(nested)).eval(), (UP,))
    for x in (UP, -UP, UP / 99):
        torch.testing.assert_close(graph(x), [nested(x)])
    with pytest.raises(Exception, match="out of data bounds"):
        graph(UP * 99)


def test_a_print_on_a_path_is_refused():
    def program(x):
        if x.sum() > 0:
            print("positive")
        return x

    with pytest.raises(
        stagelift.StagingError, match=r"test_modules.py:\d+: this line calls Python"
    ):
        exported(stagelift.convert(Function(program)), (UP,))
