"""Every command that reads a file, on files as users lay them out and save them."""

import os
import subprocess
import sys

import pytest

PROGRAM = '''\
"""Données."""
SEUIL = 1e-3  # précision


def racine(a):
    x = a
    while abs(x * x - a) > SEUIL:  # é
        x = (x + a / x) / 2
    return x
'''
UNCONVERTED = f"{PROGRAM}import jax\njax.jit(racine)\n"
HELPER = "def magnitude(x):\n    return x if x > 0 else -x\n"


def run(folder, *words, **environment):
    command = [sys.executable, "-B", "-m", "stagelift", *words]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True)
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


@pytest.mark.parametrize("command", ["show", "explain", "graph", "fingerprint", "check"])
def test_a_file_works_however_it_is_saved(tmp_path, command):
    text = f"# coding: utf-8\n{UNCONVERTED if command == 'check' else PROGRAM}"
    saved = {
        "clean": text.encode(),
        "windows é": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "latin": text.replace("utf-8", "latin-1").encode("latin-1"),
        "tabs": text.replace("    ", "\t").encode(),
    }
    results = {}
    for name, content in saved.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "modèle.py").write_bytes(content)
        target = "modèle.py" if command == "check" else "modèle.py:racine"
        results[name] = run(tmp_path / name, command, target)
    status, output = results["clean"]
    assert status == (command == "check") and "Traceback" not in output
    assert results["windows é"] == results["latin"] == results["clean"]
    assert results["tabs"] == (status, output.replace(":8:11:", ":8:8:"))


@pytest.mark.parametrize(
    "line", ["from ..util import", "from app.util import", "from .. import", "from app import"]
)
def test_a_file_inside_a_package(tmp_path, line):
    (tmp_path / "src/app/models").mkdir(parents=True)
    for name, text in {
        "__init__.py": "from .util import magnitude\n",
        "util.py": HELPER,
        "models/__init__.py": "",
        "models/net.py": f"{line} magnitude\ndef f(x):\n    return magnitude(x)\n",
    }.items():
        (tmp_path / "src/app" / name).write_text(text)
    assert "sl.callee(magnitude)" in run(tmp_path, "show", "src/app/models/net.py:f")[1]
    assert "1 staged" in run(tmp_path, "explain", "src/app/models/net.py:f")[1]


@pytest.mark.parametrize(
    ("text", "target", "status", "said"),
    [
        ("raise SystemExit(0)", "magnitude", 2, "raised SystemExit"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "magnitude", 0, "sl.if_"),
        ("RATE = 0.1", "RATE", 2, "is a float, not a function"),
    ],
)
def test_scripts_that_are_awkward_to_import(tmp_path, text, target, status, said):
    (tmp_path / "script.py").write_text(HELPER + text)
    found, output = run(tmp_path, "show", f"script.py:{target}")
    assert found == status and said in output


def test_output_to_a_pipe_with_a_narrow_encoding(tmp_path):
    (tmp_path / "a.py").write_text(HELPER)
    status, output = run(tmp_path, "explain", "a.py:magnitude", PYTHONIOENCODING="cp1252")
    assert (status, output) == run(tmp_path, "explain", "a.py:magnitude") and status == 0


def test_version(tmp_path):
    import stagelift

    assert run(tmp_path, "--version") == (0, f"stagelift, version {stagelift.__version__}\n")
