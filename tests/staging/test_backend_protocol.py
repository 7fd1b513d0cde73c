"""How a back end is found."""

import os
import subprocess
import sys
import tomllib

import pytest

import stagelift
from tests.targets.on_minigraph import FOLDER

PROGRAM = """
import sys
import stagelift

@stagelift.convert
def halve(x):
    while x > 1:
        x = x / 2
    return x

assert halve(4) == 1 and "minigraph" not in sys.modules
import minigraph
print(minigraph.jit(halve, 0.0)(6.0)[0])
"""


def run_with_entry_points(folder, points):
    installed = folder / "minigraph-0.1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: minigraph\nVersion: 0.1.0\n")
    lines = [f"{name} = {place}" for name, place in points.items()]
    (installed / "entry_points.txt").write_text("\n".join(["[stagelift.backends]", *lines]))
    (folder / "program.py").write_text(PROGRAM)
    path = os.pathsep.join([str(FOLDER), *sys.path])
    command, environment = (
        [sys.executable, folder / "program.py"],
        os.environ | {"PYTHONPATH": path},
    )
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_an_entry_point_loads_once_its_framework_is_imported(tmp_path):
    project = tomllib.loads((FOLDER / "pyproject.toml").read_text())["project"]
    points = project["entry-points"]["stagelift.backends"] | {"unused": "missing.module:BACKEND"}
    run = run_with_entry_points(tmp_path, points)
    assert run.stdout == "0.75\n", run.stderr


def test_an_entry_point_must_be_a_back_end(tmp_path):
    run = run_with_entry_points(tmp_path, {"minigraph": "minigraph.backend:MinigraphBackend"})
    assert "MinigraphBackend is not an instance of Backend" in run.stderr


def test_only_a_back_end_can_be_registered():
    with pytest.raises(TypeError, match="an instance of Backend"):
        stagelift.register_backend(stagelift.Backend)
