"""`convert` and its companions, and the commands around them."""

import functools
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import pytest
from click.testing import CliRunner

import stagelift
from stagelift.cli import app


def magnitude(x, scale=1.0):
    """The size of `x`."""
    return (x if x > 0 else -x) * scale


@stagelift.convert
def decorated(x):
    return magnitude(x)


def test_convert_keeps_the_signature_and_leaves_its_argument_alone():
    code, converted = magnitude.__code__, stagelift.convert(magnitude)
    assert stagelift.convert(converted) is converted
    assert (converted.__name__, converted.__doc__) == ("magnitude", "The size of `x`.")
    assert inspect.signature(converted) == inspect.signature(magnitude)
    assert jax.jit(converted)(-2.0) == 2 and magnitude.__code__ is code


def test_what_convert_takes():
    class Scaler:
        factor = 2.0

        def __call__(self, x):
            return magnitude(x, self.factor)

        @stagelift.convert
        def method(self, x):
            return self(x)

        @stagelift.convert
        @classmethod
        def of_class(cls, x):
            return magnitude(x, cls.factor)

    first, second = (lambda x: x if x > 0 else -2 * x), (lambda x: x if x < 0 else -x)
    wrapped = [Scaler(), Scaler().__call__, functools.partial(magnitude, scale=2.0), first]
    for function in [*map(stagelift.convert, wrapped), Scaler().method, Scaler.of_class]:
        assert jax.jit(function)(-1.5) == 3
    assert jax.jit(stagelift.convert(second))(-1.5) == -1.5
    with pytest.raises(TypeError):
        stagelift.convert(3)


def test_not_recursive():
    alone = stagelift.convert(recursive=False)
    assert jax.jit(alone(magnitude))(-2.0) == 2
    assert jax.jit(alone(lambda x: decorated(x)))(-2.0) == 2
    with pytest.raises(stagelift.StagingError, match="not converted"):
        jax.jit(alone(lambda x: magnitude(x)))(-2.0)


def test_changed_defaults_take_effect():
    def program(x):
        def scale(v, factor=2):
            return v * factor

        first = scale(x)
        scale.__defaults__ = (3,)
        return first, scale(x)

    assert jax.jit(stagelift.convert(program))(1.0) == (2, 3)


def test_frames_show_only_the_users_variables():
    def program(x):
        items = [1, 2]
        for i in range(2):
            y = items[i - 1]
        before = sorted(locals())
        if x > 0:
            x = x + eval("y")
        names.extend([before, sorted(locals())])
        return x

    names = []
    assert jax.jit(stagelift.convert(program))(1.0) == 2
    assert names[0] == ["i", "items", "names", "x", "y"]
    assert names[1] == ["before", *names[0]]


def test_to_source_is_python():
    text = stagelift.to_source(decorated)
    assert "sl.callee(magnitude)(x)" in text
    for function in (decorated, magnitude, lambda x: f"{x[1:]}" if x else None, inspect.signature):
        compile(stagelift.to_source(function), "<converted>", "exec")


def test_pickling():
    local = stagelift.convert(lambda x: x if x > 0 else -x)
    copies = pickle.loads(pickle.dumps(decorated)), cloudpickle.loads(cloudpickle.dumps(local))
    assert [jax.jit(copy)(-2.0) for copy in copies] == [2, 2]


def test_threads_trace_at_once():
    together = threading.Barrier(4, timeout=60)

    wait = stagelift.do_not_convert(lambda: together.wait())

    def halve(x, rate):
        wait()
        while x > 1:
            x = x / rate
        return x

    def run(rate):
        return float(jax.jit(lambda x: stagelift.convert(halve)(x, rate))(16.0))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [2, 4, 8, 32])) == [1, 1, 0.25, 0.5]


def test_short_lived_closures_leave_nothing():
    def make(n):
        return lambda: n if n > 0 else -n

    def memory_after(count):
        jax.make_jaxpr(lambda: sum(stagelift.convert(make(n))() for n in range(count)))()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(100)
        assert memory_after(10_000) - before < 100_000
    finally:
        tracemalloc.stop()


def test_import_loads_no_framework():
    code = "import sys, stagelift; stagelift.convert(abs)(1); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"jax", "torch", "tensorflow"}.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize(
    "data",
    [
        "def größe(x):\n    return x if x > 0 else 'é'\n".encode("utf-8-sig"),
        "def größe(x):\r\n\treturn x if x > 0 else 'é'\r\n".encode(),
        "# coding: latin-1\ndef größe(x):\n    return x if x > 0 else 'é'\n".encode("latin-1"),
    ],
)
def test_show(tmp_path, data):
    (path := tmp_path / "modèle.py").write_bytes(data)
    result = CliRunner().invoke(app, ["show", f"{path}:größe"])
    assert "sl.if_(x > 0, lambda: x, lambda: 'é')" in result.output


def test_demo(monkeypatch):
    monkeypatch.setattr("stagelift.cli.demonstration.PIXELS", 100)
    output = CliRunner().invoke(app, ["demo"], catch_exceptions=False).output
    assert output.count("jax.jit rejects it") == output.count("agrees with eager") == 2


def test_any_module_can_be_imported_first():
    script = """
import importlib, pkgutil, sys, stagelift.runtime as a, stagelift.staging as b
for name in [m.name for p in (a, b) for m in pkgutil.iter_modules(p.__path__, p.__name__ + ".")]:
    for loaded in [n for n in sys.modules if n.startswith((a.__name__, b.__name__))]:
        del sys.modules[loaded]
    importlib.import_module(name)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_converted_code_can_be_hashed_as_debuggers_do():
    def program(x, items):
        x += items[0]
        hash(sys._getframe().f_code)
        return x

    assert jax.jit(lambda x: stagelift.convert(program)(x, [1]))(1) == 2


def test_where_every_path_raises_the_error_is_the_users():
    def program(n):
        raise KeyError(int(n) ** 2)

    with pytest.raises(KeyError):
        jax.jit(stagelift.convert(program))(3)
