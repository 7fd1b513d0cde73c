"""The ways of staging that shared tests run on. Each module here lists its own in `TARGETS`."""

import contextlib
import importlib
import io
import os
import pkgutil
from dataclasses import dataclass

import numpy as np
import pytest

import stagelift


class Target:
    name: str
    xp: object  # the framework's functions, under NumPy's names
    calls_host = True  # whether prints and host calls can be staged
    names_errors = True  # whether a run-time error carries the original's type and message
    differentiates = "all"  # or only "bounded" loops, or "nothing"
    is_slow = False  # left to `make test-slow`

    def tensor(self, array):
        raise NotImplementedError

    def stage(self, function, example):
        """Trace `function` once, on the tensors `example`, and return the graph as a callable."""
        raise NotImplementedError

    def gradient(self, function):
        """A function like `function` that gives the gradient of its scalar result by each float."""
        raise NotImplementedError

    def as_float(self, value):
        """A result, ready for arithmetic with floats, where the framework does not promote."""
        return value

    def numpy(self, value):
        return np.asarray(value)

    def wait(self):
        """Let the effects of the last call finish."""


def all_targets():
    """Those of every framework, or of the ones that `TEST_FRAMEWORKS` names."""
    names = [f"on_{name}" for name in os.environ.get("TEST_FRAMEWORKS", "").split()]
    names = names or [module.name for module in pkgutil.iter_modules(__path__)]
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return [target for module in modules for target in module.TARGETS]


def target_parameters():
    return [pytest.param(t, id=t.name, marks=[pytest.mark.slow] * t.is_slow) for t in all_targets()]


def as_array(value):
    array = np.asarray(value)
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))


def leaves(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


@dataclass
class Outcome:
    values: list | None
    error: Exception | None
    printed: str


def outcome(target, function, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            result = function(*(target.tensor(as_array(a)) for a in arguments))
            values, error = [target.numpy(leaf) for leaf in leaves(result)], None
            target.wait()
        except Exception as raised:
            values, error = None, raised
    return Outcome(values, error, out.getvalue())


def stage(target, program, example):
    """`program` takes the array namespace, then tensors."""
    converted = stagelift.convert(program)
    tensors = tuple(target.tensor(as_array(a)) for a in example)
    return target.stage(lambda *arguments: converted(target.xp, *arguments), tensors)


def assert_agrees(target, program, *inputs):
    """One graph gives eager's values, prints and errors on each input."""
    inputs = [given if isinstance(given, tuple) else (given,) for given in inputs]
    graph = stage(target, program, inputs[0])
    for arguments in inputs:
        eager = outcome(target, lambda *tensors: program(target.xp, *tensors), arguments)
        staged = outcome(target, graph, arguments)
        assert staged.printed == eager.printed, arguments
        if eager.error is not None:
            assert staged.error is not None, f"{arguments}: expected {eager.error!r}"
            assert not target.names_errors or type(eager.error).__name__ in str(staged.error)
            continue
        if staged.error is not None:
            raise staged.error
        assert [v.shape for v in staged.values] == [v.shape for v in eager.values], arguments
        for got, expected in zip(staged.values, eager.values, strict=True):
            np.testing.assert_allclose(
                got * 1.0, expected * 1.0, 1e-4, 1e-5, err_msg=str(arguments)
            )
