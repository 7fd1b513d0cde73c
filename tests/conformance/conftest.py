"""Every test here runs on every target."""

import pytest

from tests.targets import all_targets, assert_agrees


def as_parameter(target):
    return pytest.param(target, id=target.name, marks=[pytest.mark.slow] * target.is_slow)


@pytest.fixture(params=[as_parameter(target) for target in all_targets()])
def target(request):
    return request.param


@pytest.fixture
def agrees(target):
    """`@agrees(input, ...)` checks a program against eager, on one input after another."""
    return lambda *inputs: lambda program: assert_agrees(target, program, *inputs)
