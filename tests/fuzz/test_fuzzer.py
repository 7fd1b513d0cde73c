import ast
import itertools
from collections import Counter

import jax
import pytest

from stagelift.backends.jax.backend import JaxBackend
from stagelift.runtime import failures, host, journal, numbers
from stagelift.staging import api, interpreter  # noqa: F401  (`api` leads the import cycle)
from tests.fuzz import campaign, compare, grammar, inference, reducer
from tests.targets import all_targets
from tests.targets.on_jax import Jit

# The other frameworks take seconds to trace each program.
QUICK = ("jax", "jax-vmap", "minigraph")
TARGETS = [
    pytest.param(t, id=t.name, marks=[] if t.name in QUICK else [pytest.mark.slow])
    for t in all_targets()
]


@pytest.mark.parametrize("target", TARGETS)
def test_programs_agree_with_eager(target):
    verdicts = Counter()

    def report(source, gradient, verdict):
        assert not verdict.is_fault, f"{verdict.kind}: {verdict.detail}\n{source}"
        verdicts[verdict.kind] += 1

    campaign.fuzz(target, 16, 0, report)
    assert verdicts["agrees"] >= 10


def test_inferred_types_admit_the_values_of_eager_runs():
    sources = []
    campaign.for_each_program(sources.append, 40, 0)
    verdicts = [inference.check(source) for source in sources]
    assert not [verdict.detail for verdict in verdicts if verdict.is_fault]
    assert verdicts.count(compare.Verdict("agrees")) >= 30


def _twice(function):
    return lambda *arguments, **options: [function(*arguments, **options) for _ in "12"][-1]


def _stopped(speculate):
    return lambda *arguments: jax.lax.stop_gradient(speculate(*arguments))


# The kind of mismatch to expect, and how to plant the fault.
PLANTED = {
    "writes of a branch stay": (
        "value",
        lambda patch: patch.setattr(journal.Journal, "touch", lambda self, value: None),
    ),
    "continue breaks": (
        "value",
        lambda patch: patch.setitem(
            interpreter._STATEMENTS, ast.Continue, interpreter.Interpreter._break
        ),
    ),
    "promoted numbers add wrongly": (
        "value",
        lambda patch: patch.setitem(numbers.ARITHMETIC, "add", "subtract"),
    ),
    "failures are forgotten": (
        "error",
        lambda patch: patch.setattr(failures, "record", lambda code: None),
    ),
    "effects repeat": ("print", lambda patch: patch.setattr(host, "call", _twice(host.call))),
    "selects have no derivative": (
        "gradient",
        lambda patch: patch.setattr(JaxBackend, "speculate", _stopped(JaxBackend.speculate)),
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, monkeypatch):
    kind, plant = PLANTED[name]
    found = []

    def report(source, gradient, verdict):
        if verdict.kind == kind:
            found.append((source, gradient))
        return found

    with monkeypatch.context() as patch:
        plant(patch)
        campaign.fuzz(Jit(), 300, 0, report, 1 if kind == "gradient" else 300)
    assert found
    assert compare.check(Jit(), *found[0]).kind == "agrees"


def test_a_check_that_never_ends_is_a_fault(monkeypatch):
    monkeypatch.setattr(Jit, "stage", lambda *_: [None for _ in itertools.count() if False])
    source = f"def program({grammar.PARAMETERS}):\n    return x, y, n\n"
    verdict = compare.check(Jit(), source, seconds=0.5)
    assert verdict.kind == "hang" and verdict.is_fault


def test_the_reducer_keeps_what_fails():
    source = f"""def program({grammar.PARAMETERS}):
    t = x
    for i in range(3):
        if t > 0:
            t = y + abs(t) // 7
    return t
"""
    small = reducer.reduce(source, lambda text: "// 7" in text and "return" in text)
    assert small == f"def program({grammar.PARAMETERS}):\n    t = x // 7\n    return t\n"


@pytest.mark.parametrize("target", TARGETS)
def test_several_new_lists_keep_their_own_items(target):
    source = f"""def program({grammar.PARAMETERS}):
    slots, box = [x, y], Box(x, 0)
    x = x * 0
    if x > y:
        for k in (0, 2, 1):
            with contextlib.suppress(ValueError):
                slots = [checked(x, 1), slots[0]]
            box.size += k
    return slots[1], 0, 0
"""
    assert compare.check(target, grammar.HEADER + source).kind == "agrees"
