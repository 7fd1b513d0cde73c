"""Every test here runs on every target."""

import pytest

from tests.targets import assert_agrees, target_parameters


@pytest.fixture(params=target_parameters())
def target(request):
    return request.param


@pytest.fixture
def agrees(target):
    """`@agrees(input, ...)` checks a program against eager, on one input after another."""
    return lambda *inputs: lambda program: assert_agrees(target, program, *inputs)


@pytest.fixture
def host(target):
    if not target.calls_host:
        pytest.skip("this target cannot call the host")
    return target
