"""Harmless edits keep the result and others do not, with the uncached program as the oracle."""

import ast
import importlib
import linecache
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from stagelift import FingerprintError
from tests.caching import edit_runner

_, *PIECES = re.split(
    r"^== (hit|miss): (.*)\n", Path(__file__).with_name("edits.txt").read_text(), flags=re.M
)
CASES = [pytest.param(PIECES[i], PIECES[i + 2], id=PIECES[i + 1]) for i in range(0, len(PIECES), 3)]
CACHED, UNCACHED = "from stagelift import checkpoint as CACHE", "CACHE = lambda f: f"


def write(case, side, decorator):
    """Put one side of the edit in the working folder, and return its call."""
    text = re.sub(r"<<(.*?)\|(.*?)>>", lambda edit: edit[side], case)
    text = text.replace("NEWLINE", "\n")
    call = re.search(r"^call: (.*)", text, re.M)
    text = re.sub(r"^(call|refused): .*\n", "", text, flags=re.M)
    main, *others = re.split(r"^-- (.*)\n", text, flags=re.M)
    for path in Path().iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    main = re.sub(r'\A(".*"\n)?', rf"\g<0>{decorator}\n", main)
    for name, content in [("main.py", main), *zip(others[::2], others[1::2])]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    return call[1] if call else "f(3)"


def in_this_process(call, seed):
    importlib.invalidate_caches()
    linecache.clearcache()
    loaded = set(sys.modules)
    try:
        with (
            mock.patch.dict(os.environ),
            mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=True),
        ):
            return edit_runner.run(call)
    finally:
        for name in set(sys.modules) - loaded:
            if (vars(sys.modules[name]).get("__file__") or "").startswith(os.getcwd()):
                del sys.modules[name]


def in_a_new_process(call, seed):
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    command = [sys.executable, "-Wignore", edit_runner.__file__, call]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if "FingerprintError" in done.stderr:
        raise FingerprintError(done.stderr)
    assert not done.stderr
    return ast.literal_eval(done.stdout)


@pytest.mark.parametrize(
    "run", [in_this_process, pytest.param(in_a_new_process, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("expected, case", CASES)
def test_edit(expected, case, run, recwarn):
    before, after = (run(write(case, side, UNCACHED), side)[0] for side in (1, 2))
    assert (before == after) == (expected == "hit"), "the case itself is wrong"
    if refusal := re.search(r"^refused: (.*)", case, re.M):
        with pytest.raises(FingerprintError, match=refusal[1]):
            run(write(case, 1, CACHED), 1)
        return
    assert run(write(case, 1, CACHED), 1) == (before, True)
    assert run(write(case, 1, CACHED), 3) == (before, False)
    assert run(write(case, 2, CACHED), 2) == (after, expected == "miss")
