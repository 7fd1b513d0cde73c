"""Inferred types never contradict what eager runs show."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagelift.analysis.types import flow, operators
from stagelift.analysis.types.context import Context
from stagelift.analysis.types.lattice import BOOL, NEVER
from tests.types.programs import program
from tests.types.soundness import contradictions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::SyntaxWarning")

INPUTS = [
    (2.0, 1.0, [1.0, -2.0, 3.0]),
    (-1.0, 5.0, [0.0, 0.5, 0.2]),
    (0.0, 0.0, [4.0, 4.0, -1.0]),
    (0.5, -2.0, [-1.0, -1.0, -3.0]),
]


def check(source, xp=np):
    runs = [(xp, *(xp.asarray(value, dtype=xp.float32) for value in row)) for row in INPUTS]
    return contradictions(source, "program", runs)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_random_programs(generator):
    source = program(generator)
    assert not check(source), source


@pytest.mark.parametrize("framework", ["jax.numpy", "torch"])
def test_random_programs_on_real_tensors(framework):
    xp = pytest.importorskip(framework)
    for seed in range(25):
        assert not check(program(random.Random(seed)), xp), seed


@pytest.mark.slow
@pytest.mark.parametrize("thousand", range(20))
def test_twenty_thousand_programs(thousand):
    for seed in range(1000 * thousand, 1000 * (thousand + 1)):
        assert not check(program(random.Random(seed))), seed


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (flow._Flow, "_merge_regions", lambda self, step: None),
        (Context, "guard_for", lambda self, box: NEVER),
        pytest.param(Context, "may_fail", lambda self, cause: None, marks=pytest.mark.slow),
        (operators, "_with_tensor", lambda *operands: BOOL),
    ],
)
def test_planted_faults_are_found(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert any(check(program(random.Random(seed))) for seed in range(200))


@pytest.mark.parametrize("jump", ["raise ValueError", "return int('a')"])
def test_code_that_only_a_swallowed_exception_reaches(jump):
    source = f"""
import contextlib
def program(xp, x, y, xs):
    best = None
    with contextlib.suppress(ValueError):
        if best is None:
            {jump}
    return x + y
"""
    assert not check(source)


def test_a_finally_sees_how_far_its_body_came():
    source = """
def checked(x):
    assert x > 0
def program(xp, x, y, xs):
    steps = 0
    try:
        checked(x)
        steps += 1
    finally:
        return steps
"""
    assert not check(source)


def test_a_swallowed_failure_decides_whether_a_list_grows():
    source = """
import contextlib
def checked(x):
    assert x > 0
def program(xp, x, y, xs):
    seen = []
    with contextlib.suppress(AssertionError):
        seen.append(checked(x))
    return len(seen)
"""
    assert not check(source)


@pytest.mark.parametrize("first", ["max", "next"])
def test_whether_there_is_a_first_item_decides_the_handler(first):
    source = f"""
def program(xp, x, y, xs):
    steps = 0
    try:
        {first}(1 for e in xs if e > 2)
    except (ValueError, StopIteration):
        steps += 1
    return steps
"""
    assert not check(source)
