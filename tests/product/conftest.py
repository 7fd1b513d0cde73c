import importlib.util
import itertools
import sys
import textwrap

import pytest


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import text as a module. Newer syntax and very large programs cannot be in a test's file."""
    numbers = itertools.count()

    def load(text):
        path = tmp_path / f"{next(numbers)}.py"
        path.write_text(textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location("program", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "program", module)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(autouse=True)
def usual_recursion_limit():
    """Deep code raises the limit for the process, which would hide a fault from the next test."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)
