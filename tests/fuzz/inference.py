"""Checks inferred types against the values of a program's eager runs. Nothing is staged."""

import contextlib

import numpy as np

from tests.fuzz import compare, support
from tests.targets import Target, as_array
from tests.types.soundness import contradictions


class OnNumPy(Target):
    xp = np

    def tensor(self, array):
        return array


def check(source):
    with compare.loaded(source) as program:
        cases = compare.eager_outcomes(OnNumPy(), program)
    if not cases:
        return compare.Verdict("unfit")
    runs = [(np, support.State(), *map(as_array, arguments)) for arguments, _ in cases[:3]]
    with contextlib.redirect_stdout(None):
        found = contradictions(source, "program", runs)
    return compare.Verdict("type", found[0]) if found else compare.Verdict("agrees")
