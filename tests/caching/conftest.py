import os

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has a store and a working folder of its own."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("STAGELIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STAGELIFT_CACHE_SECRET", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def runs(capfd):
    """How often a body has printed "ran" since the last look. A counter would be a global."""
    return lambda: capfd.readouterr().out.split(os.linesep).count("ran")
