"""`torch.compile` runs no stale graph, and makes the function's writes on every call."""

import dataclasses
import types

import numpy as np
import pytest
import torch
from torch import nn

import stagelift
from tests.torch.support import assert_agrees, compiled, exported

UP = torch.tensor([1.0, 2.0])
GAIN = 2.0
settings = types.ModuleType("settings")
settings.offset = 0.0


def amplified(x):
    return x * GAIN + settings.offset


class Tuned(nn.Module):
    bias = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.limit, self.unread = nn.Linear(2, 2), 1.0, 0
        self.options = {"weights": [1.0], "table": np.ones(2, np.float32)}

    @property
    def shift(self):
        return getattr(type(self), "bias") + self.extra if "extra" in vars(self) else self.bias

    def forward(self, x):
        if x.sum() > self.limit:
            x = amplified(self.linear(x)) * sum(self.options["weights"]) + self.shift
        return x * float(self.options["table"][0]) if self.training else -x


CHANGES = {
    "training": lambda model, patch: model.eval(),
    "attribute": lambda model, patch: setattr(model, "limit", 9.0),
    "new attribute": lambda model, patch: setattr(model, "extra", 3.0),
    "class attribute": lambda model, patch: patch.setattr(Tuned, "bias", 1.0),
    "list": lambda model, patch: model.options["weights"].append(2.0),
    "array": lambda model, patch: model.options["table"].fill(3),
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", 5.0),
    "function": lambda model, patch: patch.setitem(globals(), "amplified", torch.tanh),
    "module attribute": lambda model, patch: patch.setattr(settings, "offset", 1.0),
    "sub-module": lambda model, patch: setattr(model, "linear", nn.Tanh()),
    "parameter": lambda model, patch: setattr(model.linear, "bias", nn.Parameter(UP * 3)),
    "hook": lambda model, patch: model.linear.register_forward_hook(lambda *given: given[2] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_recompiles(change, monkeypatch):
    model = Tuned()
    fast = compiled(stagelift.convert(model), (), backend="eager")
    before = fast(UP)
    CHANGES[change](model, monkeypatch)
    torch.testing.assert_close(fast(UP), model(UP))
    assert not torch.equal(before, model(UP))


def test_a_closure_and_its_module():
    linear, scale = nn.Linear(2, 2), 1.0

    def program(x):
        return linear(x) * scale if x.sum() > 0 else x

    fast = compiled(stagelift.convert(program), ())
    for scale in (1.0, 3.0):
        gradients = [torch.autograd.grad(run(UP).sum(), linear.weight) for run in (fast, program)]
        torch.testing.assert_close(*gradients)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unread = nn.Linear(2, 2), 0

    @stagelift.convert
    def forward(self, x):
        return self.linear(x) if x.sum() > 0 else x


def test_like_modules_share_a_graph_whatever_else_changes():
    first, second = (compiled(Plain(), (), backend="eager") for _ in "12")
    first(UP)
    second._orig_mod.unread = 5
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(second(UP), second._orig_mod.linear(UP))


def test_many_functions_stay_under_the_limit_on_recompiling():
    for n in range(10):
        fast = torch.compile(
            stagelift.convert(lambda x, n=n: x * n if x.sum() > 0 else x),
            fullgraph=True,
            backend="eager",
        )
        assert fast(UP).tolist() == [n, 2 * n]


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    note: str


def test_writes_and_new_objects():
    last = UP * 0

    def program(state, x, *, log, missing=None):
        nonlocal last
        if x.sum() > 0:
            state.total = state.total + x
        last = x * 2
        log["x"] = x + 1
        return Result(state.total, "done"), {"state": state, "missing": missing}

    fast = compiled(stagelift.convert(program), ())
    state, log = types.SimpleNamespace(total=UP * 0), {}
    for x in (UP, -UP, UP):
        result, rest = fast(state, x, log=log)
        torch.testing.assert_close([last, log["x"]], [x * 2, x + 1])
    assert result.value.tolist() == state.total.tolist() == [2, 4] and result.note == "done"
    assert rest == {"state": state, "missing": None}


def test_a_write_by_compiled_code_is_not_missed():
    model = Tuned().eval()
    inner = stagelift.convert(model)

    def outer(x):
        inner.limit = 9.0
        return inner(x)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(outer, backend="eager")(UP), -UP)


def test_a_refusal_keeps_its_message():
    def program(x):
        seen = set()
        if x.sum() > 0:
            seen.add(1)
        return x

    with pytest.raises(Exception, match=r"StagingError: .*test_compile.py:\d+: .*of type set"):
        compiled(stagelift.convert(program), ())(UP)


def test_literals_and_new_iterators_in_a_region():
    """Dynamo's hook on frames stays after it has run, and adds a reference to each argument."""

    def program(x):
        while x.sum() > 1:
            for i, scale in enumerate(torch.tensor([2.0, 1.5])):
                x = x / (scale + i)
        return x

    for stage in (compiled, exported):
        assert_agrees(program, UP * 9, UP / 9, stage=stage)


@pytest.mark.slow
def test_inductor():
    def program(x):
        for step in range(9):
            if x.norm() < 1:
                break
            x = x / 2 if x[step % 2] > 1 else x.cumsum(0) / 3
        return x, step

    assert_agrees(program, UP * 9, UP / 9, stage=compiled, backend="inductor", gradients=True)
