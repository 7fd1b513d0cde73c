import os
import subprocess
import sys
import textwrap

import pytest

from stagelift.compiling import api
from stagelift.compiling.programs import Builder


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STAGELIFT_CACHE_SECRET", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """The name of the function, each time that one is traced and compiled."""
    names, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda b: names.append(b.header.function) or build(b))
    return names


@pytest.fixture
def looks(monkeypatch):
    """Each call that missed the quick match."""
    found, look_up = [], api.Jitted._look_up
    monkeypatch.setattr(api.Jitted, "_look_up", lambda *a: found.append(a) or look_up(*a))
    return found


@pytest.fixture
def script(tmp_path):
    """Runs text in a new process. Gives its output, and whether it converted anything."""

    def run(text):
        report = "\nimport sys; print('stagelift.staging.api' in sys.modules)"
        (tmp_path / "main.py").write_text(textwrap.dedent(text) + report)
        command = [sys.executable, "-W", "error::UserWarning", "main.py"]
        environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        *lines, converted = done.stdout.splitlines()
        return "\n".join(lines), converted == "True"

    return run
