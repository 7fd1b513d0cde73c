"""`stagelift cache` and `stagelift fingerprint`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from stagelift import StageliftError, checkpoint
from stagelift.cli import app

SCRIPT = """
import os, stagelift, helper

RATE = 2

@stagelift.checkpoint
def fit(x):
    return helper.bump(x) * RATE, open("data.txt").read(), "FIT_MODE" in os.environ

if __name__ == "__main__":
    fit(1), fit(2)
"""


def command(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def python(*words):
    return subprocess.check_output([sys.executable, "-B", *words], text=True)


def fresh_command(*words):
    return python("-c", "from stagelift.cli import main; main()", *words)


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def test_why_names_what_changed(monkeypatch):
    def why():
        python("script.py")
        return [line.strip() for line in command("cache", "why").splitlines()[1:]]

    Path("script.py").write_text(SCRIPT)
    Path("helper.py").write_text("def bump(v):\n    return v + 1\n")
    Path("data.txt").write_text("a")
    assert why() == ["argument `x` changed"]
    assert "are as in entry" in fresh_command("cache", "why", "script.py:fit")
    edit("helper.py", "+ 1", "+ 2")
    assert fresh_command("cache", "why", "script.py:fit").endswith(
        ":\n  `helper.bump` was edited\n"
    )
    assert why() == ["`helper.bump` was edited"]
    edit("script.py", "= 2", "= 3"), edit("script.py", "fit", "train")
    assert why() == ["global `__main__.RATE` changed"]
    edit("data.txt", "a", "b"), monkeypatch.setenv("FIT_MODE", "private-value")
    assert why() == ["the file `data.txt` changed", "the environment variable `FIT_MODE` changed"]
    assert not any(b"private-value" in f.read_bytes() for f in Path("..").rglob("*.entry"))


def one(x):
    return x


def two(x):
    return [x]


def test_why_tells_a_first_call_and_a_damaged_entry(cache):
    assert command("cache", "why") == "No entries.\n"
    checkpoint(one)(1)
    assert "no earlier entry" in command("cache", "why", "one")
    (file,) = cache.rglob("*.entry")
    file.write_bytes(b"")
    checkpoint(one)(1)
    assert "the entry was damaged" in command("cache", "why", file.stem[:8])
    with pytest.raises(StageliftError, match="no entry has"):
        command("cache", "why", "two")


def test_list_and_stats(cache):
    assert command("cache", "list") == "No entries.\n" and not cache.exists()
    checkpoint(one)(1), checkpoint(one)(2), checkpoint(two)(1)
    names = [line.rpartition(".")[2] for line in command("cache", "list").splitlines()[1:]]
    assert names == ["two", "one", "one"]
    assert len(command("cache", "list", "two", "--directory", str(cache)).splitlines()) == 2
    stats = command("cache", "stats")
    assert "3 entries" in stats and ".one: 2 entries" in stats and ".two: 1 entry" in stats


def test_prune_and_clear_delete_only_entries(cache, tmp_path):
    checkpoint(one)(1)
    (old,) = cache.rglob("*.entry")
    os.utime(old, (0, time.time() - 3 * 86400))
    checkpoint(one, ttl=0)(2), checkpoint(one)(3), checkpoint(one)(4), checkpoint(two)(1)
    (tmp_path / "elsewhere").mkdir()
    shard = next(
        name
        for name in ("00", "01", "02", "03", "04", "05")
        if not (old.parents[1] / name).exists()
    )
    (old.parents[1] / shard).symlink_to(tmp_path / "elsewhere")
    others = [cache / "notes.txt", cache / old.name, old.with_name("mine.entry")]
    others.append(tmp_path / "elsewhere" / f"{shard * 32}.entry")
    for file in others:
        file.write_text("mine")
    assert "Deleted 1 entry" in command("cache", "prune")
    assert "Deleted 1 entry" in command("cache", "prune", "--older-than", "2d")
    assert not old.exists()
    assert "Deleted 0" in command("cache", "prune", "--max-size", "1MB")
    assert "Deleted 1 entry" in command("cache", "clear", "two")
    assert "Deleted 2 entries" in command("cache", "clear")
    assert [file.read_text() for file in others] == ["mine"] * 4
    checkpoint(one)(1)
    assert "Deleted 1 entry" in command("cache", "prune", "--max-size", "10")
    with pytest.raises(StageliftError, match="expected a duration"):
        command("cache", "prune", "--older-than", "old")


def test_explain_shows_the_form_the_renaming_and_the_writes():
    Path("counter.py").write_text(
        "import math\n"
        "calls = 0\n"
        "def norm(values: list):\n"
        '    "The length."\n'
        "    global calls\n"
        "    calls += 1  # count\n"
        "    return math.sqrt(sum(v * v for v in values))\n"
    )
    digest, explanation = fresh_command("fingerprint", "counter.py:norm", "--explain").split(
        "\n", 1
    )
    assert digest + "\n" == fresh_command("fingerprint", "counter.py:norm")
    form = "def f(v0):\n        g0 += 1\n        return g1(g2((v1 * v1 for v1 in v0)))"
    for text in (form, "values -> v0", "math.sqrt -> g1", "Writes globals:\n    calls"):
        assert text in explanation
    assert "Writes nonlocals: none" in explanation
