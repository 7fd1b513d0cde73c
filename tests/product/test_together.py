"""The features with each other, and with the tools that run around them."""

import bdb
import json
import subprocess
import sys
import textwrap
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import pytest

import stagelift

TUTORIAL = Path(__file__).parents[2] / "examples" / "tutorial.ipynb"


def shrink(x):
    while jnp.abs(x) > 1:
        x = jnp.sqrt(x) - 0.5
    return x


def edited():
    tree = stagelift.edit(shrink)
    assert tree.rewrite(lambda a: jnp.sqrt(a), lambda a: a / 4) == 1
    return tree.build()


def test_an_edited_function_is_explained_staged_and_cached(tmp_path):
    function = edited()
    sites = stagelift.explain(function, jnp.ones(())).sites
    assert [site.verdict for site in sites if site.kind == "while"] == ["staged"]
    assert stagelift.fingerprint(function) == stagelift.fingerprint(edited())
    cached = stagelift.checkpoint(directory=tmp_path)
    results = [cached(jax.jit(stagelift.convert(f)))(16.0) for f in (function, shrink)]
    assert results == [0.375, pytest.approx(shrink(16.0))]


def test_a_converted_function_is_edited_and_explained():
    converted = stagelift.convert(shrink)
    assert "staged" in {site.verdict for site in stagelift.explain(converted, jnp.ones(())).sites}
    tree = stagelift.edit(converted)
    tree.rewrite(lambda a: jnp.sqrt(a), lambda a: a / 4)
    assert jax.jit(tree.build())(16.0) == 0.375


@pytest.mark.slow
def test_a_model_is_edited_converted_and_exported():
    import torch
    from torch import nn

    from tests.targets.on_torch import onnx_runner

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(2, 2), nn.ReLU())

        def forward(self, x):
            while x.norm() > 1:
                x = x / 2 + self.block(x) / 10
            return x

    tree = stagelift.edit(original := Net().eval())
    tree.replace(tree.find(nn.ReLU)[0], nn.Sigmoid())
    model = tree.build()
    run = onnx_runner(stagelift.convert(model), (torch.ones(2),))
    for x in torch.tensor([[30.0, -4.0], [2.0, 1.0]]):
        torch.testing.assert_close(torch.from_numpy(run(x)[0]), model(x))
        assert not torch.allclose(model(x), original(x))


@pytest.mark.parametrize("wrapper", ["jit", "compile", "DataParallel"])
def test_a_wrapped_torch_model_is_explained_as_the_model(wrapper):
    import torch

    class Magnitude(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    wrap = {"jit": stagelift.jit, "compile": torch.compile, "DataParallel": torch.nn.DataParallel}
    report = stagelift.explain(wrap[wrapper](Magnitude()), torch.ones(2))
    assert [site.verdict for site in report.sites if site.kind == "ifexp"] == ["staged"]


def test_rewritten_assertions():
    def program(x):
        assert x > 0, "it is negative"
        while x > 1:
            assert x != 4 and jnp.isfinite(x)
            x = x / 2
        return x

    assert "@pytest_ar" in program.__code__.co_names
    graph = jax.jit(stagelift.convert(program))
    assert graph(3.0) == 0.75
    for given, message in [(-1.0, "AssertionError.*it is negative"), (8.0, "AssertionError")]:
        with pytest.raises(Exception, match=message):
            graph(given).block_until_ready()


PROGRAM = """\
import jax, stagelift
def f(x, python=False):
    rate = 2
    if python:
        rate = 3
    while x > 1:
        box = [x]
        box.append(rate)
        if x > 100:
            box[0] = x - 50
        x = box[0] / box[1]
    return x
print("result", jax.jit(stagelift.convert(f))(114.0))
"""


def run(folder, *arguments, typed=None):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=folder, input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_pdb_stops_in_a_staged_loop_and_shows_its_variables(tmp_path):
    typed = "tbreak 10\ncontinue\np 'seen', rate, len(box), python\ncontinue\nquit\ny\n"
    output = run(tmp_path, "pdb", "program.py", typed=typed)
    assert "program.py(10)f()" in output and "result 1.0" in output
    assert "('seen', 2, 2, False)" in output


def test_stepping_through_every_line_changes_nothing(load):
    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            len(frame.f_locals)  # as a debugger that shows variables does
            if frame.f_code.co_filename == f.__code__.co_filename:
                lines.add(frame.f_lineno)

    f, lines = load(PROGRAM.rpartition("print")[0]).f, set()
    traced = Stepper(skip=["jax*"]).runcall(jax.jit(stagelift.convert(f)).trace, 114.0)
    assert traced.lower().compile()(114.0) == 1
    assert lines - {2} == {3, 4, 6, 7, 8, 9, 10, 11, 12}


def test_coverage_counts_the_lines_that_were_traced(tmp_path):
    assert "result 1.0" in run(tmp_path, "coverage", "run", "--include=program.py", "program.py")
    report = json.loads(run(tmp_path, "coverage", "json", "-q", "-o", "-"))
    assert report["files"]["program.py"]["missing_lines"] == [5]


def test_the_tutorial_runs_in_a_kernel(tmp_path, monkeypatch):
    """Its own assertions check that a redefined cell takes effect."""
    monkeypatch.setenv("STAGELIFT_CACHE_DIR", str(tmp_path))
    notebook = nbformat.read(TUTORIAL, 4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    printed = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", ()))
    assert printed.count("computing") == 2 and "Remedy:" in printed


def ramp(n):
    return list(range(n))


def test_staged_code_calls_a_cached_helper_with_python_values(tmp_path):
    cached = stagelift.checkpoint(ramp, directory=tmp_path)

    def shift(x):
        return x + cached(3)[2] if x > 0 else x

    assert shift(1.0) == jax.jit(stagelift.convert(shift))(1.0) == 3


def test_threads_read_source_at_once():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1e-4)  # Another thread gets to run in the middle of a parse.

    def read(depth):
        if depth:
            return read(depth - 1)
        Garbage()
        return stagelift.edit(textwrap.TextWrapper._wrap_chunks).source()

    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(read, range(40)))) == 1
    assert warnings.filters == filters
