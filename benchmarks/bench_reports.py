"""`stagelift check` against pyflakes, each as a command, on three installed libraries."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, once

LINES_PER_SECOND = 20_000


def folder_of(name):
    package, *rest = name.split(".")
    return Path(importlib.util.find_spec(package).origin).parent.joinpath(*rest)


def timed(bytecode, *arguments):
    """Each tool starts from compiled modules, as it does once it is installed."""
    command = [sys.executable, "-X", f"pycache_prefix={bytecode}", *map(str, arguments)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def call():
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr

    return once(call)


def best(folder, rounds, bytecode):
    tools = ("-c", "from stagelift.cli import main; main()", "check"), ("-m", "pyflakes")
    times = [[timed(bytecode, *tool, folder) for tool in tools] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def run():
    lines = ours = theirs = 0
    bytecode = tempfile.TemporaryDirectory()
    for name, rounds in (("torch.nn", 6), ("jax", 2), ("transformers", 1)):
        folder = folder_of(name)
        count = sum(file.read_bytes().count(b"\n") for file in folder.rglob("*.py"))
        check, pyflakes = best(folder, rounds, bytecode.name)
        lines, ours, theirs = lines + count, ours + check, theirs + pyflakes
        yield Row(f"check {name} ({count:,} lines)", "pyflakes", check, pyflakes)
    bytecode.cleanup()
    yield Row(f"check all three ({lines:,} lines)", "pyflakes", ours, theirs, 2)
    yield Row("check all three", f"{LINES_PER_SECOND:,} lines/s", ours, lines / LINES_PER_SECOND, 1)
