"""`stagelift check` against pyflakes, each as a command, on three installed libraries."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row, once

LINES_PER_SECOND = 20_000


def folder_of(name):
    package, *rest = name.split(".")
    return Path(importlib.util.find_spec(package).origin).parent.joinpath(*rest)


def timed(*command):
    def call():
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr

    return once(call)


def run():
    lines = ours = theirs = 0
    for name in ("torch.nn", "jax", "transformers"):
        folder = folder_of(name)
        count = sum(file.read_bytes().count(b"\n") for file in folder.rglob("*.py"))
        check = timed("-c", "from stagelift.cli import main; main()", "check", folder)
        pyflakes = timed("-m", "pyflakes", folder)
        lines, ours, theirs = lines + count, ours + check, theirs + pyflakes
        yield Row(f"check {name} ({count:,} lines)", "pyflakes", check, pyflakes)
    yield Row(f"check all three ({lines:,} lines)", "pyflakes", ours, theirs, 2)
    yield Row("check all three", f"{LINES_PER_SECOND:,} lines/s", ours, lines / LINES_PER_SECOND, 1)
