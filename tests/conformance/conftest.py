"""Every test here runs on every target."""

import pytest

from tests.targets import all_targets, assert_agrees


@pytest.fixture(params=all_targets(), ids=lambda target: target.name)
def target(request):
    return request.param


@pytest.fixture
def agrees(target):
    """`@agrees(input, ...)` checks a program against eager, on one input after another."""
    return lambda *inputs: lambda program: assert_agrees(target, program, *inputs)
