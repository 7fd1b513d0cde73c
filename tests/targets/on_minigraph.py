"""The example back end of docs/backends.md."""

import importlib
import sys
from pathlib import Path

import stagelift
from tests.targets import Target

FOLDER = Path(__file__).parents[2] / "examples" / "minigraph"
sys.path.append(str(FOLDER))
minigraph = importlib.import_module("minigraph")
stagelift.register_backend(importlib.import_module("minigraph.backend").BACKEND)


class Minigraph(Target):
    name = "minigraph"
    xp = minigraph
    differentiates = "nothing"

    def tensor(self, array):
        return minigraph.Tensor(array)

    def stage(self, function, example):
        return minigraph.jit(function, *example)


TARGETS = [Minigraph()]
