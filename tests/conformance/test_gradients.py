"""Gradients through staged flow equal eager's."""

import numpy as np
import pytest

import stagelift
from tests.targets import outcome


def unbounded_loop(xp, x):
    while x > 1:
        x = xp.sqrt(x) * 0.9
    return x


def early_return(xp, x):
    for _ in range(10):
        if x < 2:
            return x * x
        x = xp.log(x) + 0.5
    return x


def untaken_branch_is_nan(xp, x):
    return xp.sqrt(x) if x > 0 else x * 2


@pytest.mark.parametrize("program", [unbounded_loop, early_return, untaken_branch_is_nan])
def test_gradient(target, program):
    if target.differentiates not in ("all", "all" if program is unbounded_loop else "bounded"):
        pytest.skip("this target cannot differentiate the program")
    converted = stagelift.convert(program)
    example = (target.tensor(np.float32(3)),)
    graph = target.stage(target.gradient(lambda x: converted(target.xp, x)), example)
    for x in (30.0, 1.5, -2.0):
        eager = outcome(target, target.gradient(lambda x: program(target.xp, x)), (x,))
        np.testing.assert_allclose(outcome(target, graph, (x,)).values, eager.values, 1e-4)


def test_an_item_has_no_gradient(target):
    def program(x):
        return x * (x.item() if hasattr(x, "item") else float(x))

    if target.differentiates == "nothing":
        pytest.skip("this target has no gradient")
    example = (target.tensor(np.float32(3)),)
    graph = target.stage(target.gradient(stagelift.convert(program)), example)
    assert outcome(target, graph, (1.5,)).values == [1.5]
