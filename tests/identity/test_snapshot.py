"""Staleness in a running process, arrays as inputs, and where code comes from."""

import importlib
import sys
import types

import numpy as np
import pytest

from stagelift import fingerprint
from stagelift.identity import Snapshot

PROGRAM = """
import math

RATE, TABLE, SEEN = 2, {"a": [1]}, {1}

class Base:
    def shift(self, v):
        return v + self.by

class Model(Base):
    __slots__ = ("size",)
    by = 1

def make(n):
    return lambda v: v + n

def helper(v, by=1, *, times=1):
    return abs(v + by) * times

model, closure = Model(), make(1)

def f(x):
    return helper(x) * RATE + TABLE["a"][0] + model.shift(x) + closure(x) + len(SEEN) + math.pi
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, name="program", folder=tmp_path, encoding="utf-8"):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_bytes(text.encode(encoding))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
        return importlib.import_module(name)

    return load


@pytest.mark.parametrize(
    "change",
    [
        "RATE = 2.0",
        "del RATE",
        "TABLE['a'][0] = 2",
        "TABLE['a'].append(2)",
        "TABLE['b'] = TABLE.pop('a')",
        "SEEN.add(2)",
        "helper = lambda v: v",
        "helper.__code__ = (lambda v, by, *, times: 0).__code__",
        "helper.__defaults__ = (2,)",
        "helper.__kwdefaults__['times'] = 2",
        "helper.note = 1",
        "abs = float",
        "closure.__closure__[0].cell_contents = 2",
        "model.by = 2",
        "model.size = 2",
        "Model.by = 2",
        "Model.shift = lambda self, v: v",
        "Base.shift = lambda self, v: v",
        "model.__class__ = type('Other', (Model,), {'__slots__': ()})",
        "import cmath as math; math = type('M', (), {'pi': 3})",
    ],
)
def test_a_change_in_a_running_process_is_noticed(load, change):
    program = load(PROGRAM)
    Snapshot(program.f)
    snapshot = Snapshot(program.f)
    program.f(1)
    program.unrelated = 1
    assert snapshot.is_current()
    exec(change, vars(program))
    assert not snapshot.is_current()
    assert Snapshot(program.f).digest != snapshot.digest


def test_an_array_that_is_read_is_never_taken_to_be_unchanged():
    weights = np.zeros(3)
    snapshot = Snapshot(lambda: weights)
    weights[0] = 1
    assert not snapshot.is_current()


def test_arrays_can_count_by_type_and_be_listed():
    def by_type(value):
        return (value.shape, value.dtype.str) if isinstance(value, np.ndarray) else None

    model = types.SimpleNamespace(w=np.zeros(3), layers=[np.zeros(2)])

    def f(x):
        return model.w + x

    first = Snapshot(f, by_type)
    assert list(map(id, first.inputs)) == [id(model.w), id(model.layers[0])]
    model.w += 1
    assert first.is_current()
    model.w = np.ones(3)
    second = Snapshot(f, by_type)
    assert not first.is_current()
    assert second.digest == first.digest and second.inputs[0] is model.w
    model.w = np.ones(4)
    assert Snapshot(f, by_type).digest != first.digest


@pytest.mark.parametrize(
    "saved, encoding",
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace("    ", "\t"), "utf-8"),
        (lambda text: "# coding: latin-1\n" + text.replace("helper", "hélper"), "latin-1"),
    ],
)
def test_how_and_where_a_file_is_saved_does_not_count(load, tmp_path, saved, encoding):
    expected = fingerprint(load(PROGRAM).f)
    assert fingerprint(load(saved(PROGRAM), folder=tmp_path / "b", encoding=encoding).f) == expected


def test_a_file_edited_after_import_counts_by_the_code_that_runs(load, tmp_path):
    running = load("def f(x):\n    return x + 1\n").f
    edited = load("def f(x):\n    return x + 2\n").f
    assert fingerprint(running) != fingerprint(edited)


def test_installed_code_counts_by_version_and_editable_code_by_content(load, tmp_path):
    def key(place, version, result, listed="library.py"):
        folder = tmp_path / place / "site-packages"
        record = folder / f"library-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "RECORD").write_text(f"{listed},,\n")
        home = folder if listed == "library.py" else tmp_path / place / "src"
        library = load(f"def go():\n    return {result}\n", "library", home)
        return fingerprint(lambda: library.go())

    assert key("a", "1.0", 1) == key("b", "1.0", 2) != key("c", "1.1", 1)
    assert key("d", "1.0", 1, "library.pth") != key("e", "1.0", 2, "library.pth")
    assert key("f", "1.0", 1, "library.pth") == key("g", "1.1", 1, "library.pth")


def test_a_variable_or_module_that_a_string_names_counts(load, monkeypatch):
    program = load(
        "import importlib, os\n"
        "NAME = 'plugin'\n"
        "def f():\n"
        "    return importlib.import_module(NAME), os.environ['RATE']\n"
    )
    keys = set()
    for rate, text in [("1", "A = 1"), ("2", "A = 1"), ("2", "A = 2")]:
        monkeypatch.setenv("RATE", rate)
        load(text, "plugin")
        keys.add(fingerprint(program.f))
    assert len(keys) == 3
