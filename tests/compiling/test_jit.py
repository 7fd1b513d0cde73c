"""What `jit` does on any framework, shown on JAX, which compiles fastest."""

import collections
import dataclasses
import functools
import io
import os
import pickle
import pkgutil
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagelift
from stagelift import CacheWarning, StagingError, jit
from stagelift.caching.misses import explain_latest
from stagelift.caching.store import open_store
from stagelift.compiling import progress

X = jnp.arange(1.0, 4.0)
RATE = 2
WEIGHTS = {"w": X, "pair": (X + 1, "name")}
TOTAL = None
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    value: object
    label: str = "box"


def bump(v):
    return v + 1


def halve(x):
    steps = 0
    while x.sum() > 1:
        x, steps = x / 2, steps + 1
    return bump(x) * RATE, steps


@jit
def decorated(x):
    return -x if x.sum() > 0 else x


def same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        np.testing.assert_allclose(a, b, rtol=1e-6)


def why():
    headers = sorted((h for _, h in open_store().headers()), key=lambda h: -h.created)
    return explain_latest(None, headers)[1]


def test_one_executable_serves_every_input_and_every_wrapper(builds, looks):
    jitted = jit(halve)
    for x in (X, X * 50, -X):
        same(jitted(x), halve(x))
    assert len(looks) == 1
    same(jit(halve)(x=X * 9), halve(X * 9))
    assert len(builds) == 1


def test_each_type_of_argument_has_its_own():
    jitted, whole = jit(lambda x, k=1: x * k), X.astype(int)
    for x, k in [(X, 0.0), (X, -0.0), (X[:2], 0.0), (whole, 1), (whole, 1.0), (X, 0.0)]:
        assert repr(jitted(x, k)) == repr(x * k)
    jitted = jit(lambda x: x * jnp.ones((), jnp.float16))
    assert [jitted(x).dtype for x in (jnp.asarray(1.0), jnp.float32(1))] == ["float16", "float32"]


def test_a_changed_global_or_helper_compiles_again_and_says_why(monkeypatch):
    jitted = jit(halve)
    jitted(X)
    monkeypatch.setitem(globals(), "RATE", 3)
    same(jitted(X), halve(X))
    assert why() == [f"global `{__name__}.RATE` changed"]
    monkeypatch.setattr(bump, "__code__", (lambda v: v + 2).__code__)
    same(jitted(X), halve(X))
    monkeypatch.setitem(globals(), "RATE", 2)
    same(jitted(X), halve(X))


def test_changes_inside_objects_are_seen():
    class Settings:
        scale = 2

        def apply(self, x):
            return x * self.scale

    settings, table, items, offsets = Settings(), {"a": 1}, [1], np.array([1, 2, 3])

    def function(x):
        return settings.apply(x) + table["a"] + sum(items) + offsets

    jitted = jit(function)
    for change in (
        lambda: None,
        lambda: setattr(Settings, "scale", 3),
        lambda: setattr(settings, "scale", 4),
        lambda: table.update(a=5),
        lambda: items.append(6),
        lambda: offsets.fill(7),
        lambda: setattr(Settings, "apply", lambda self, x: -x),
    ):
        change()
        same(jitted(X), function(X))


def test_a_constant_array_counts_by_its_content(builds, looks):
    jitted = jit(lambda x: x * table)
    for table in (np.ones(3), np.ones(3), np.zeros(3), np.ones(3)):
        same(jitted(X), X * table)
    assert len(builds) == len(looks) == 2


def test_an_attribute_of_a_jitted_helper_counts():
    helper = jit(bump)
    jitted = jit(lambda x: helper(x) * helper.scale)
    for helper.scale in (2, 3):
        same(jitted(X), bump(X) * helper.scale)


def test_captured_arrays_are_inputs(builds, looks, monkeypatch):
    holder, rows = Box(X * 1), np.ones(3, np.float32)

    def function(x):
        scale = WEIGHTS["w"] if holder.value[0] > 2 else WEIGHTS["pair"][0]
        return x * scale + rows

    jitted = jit(function)
    for step in range(4):
        monkeypatch.setitem(globals(), "WEIGHTS", {"w": X * step, "pair": (X - step, "name")})
        holder, rows[0] = Box(X * step), step
        same(jitted(X), function(X))
    assert len(builds) == len(looks) == 1


def test_an_object_that_a_partial_holds_too_is_not_confused_with_its_successor():
    box = Box(X * 2)
    first = functools.partial(lambda old, kept, x: old.value * x + kept.first, box, Pair(X * 5, 1))
    function = lambda x: first(x) + box.value
    jitted = jit(function)
    for box in (box, Box(X * 3), Box(X * 4)):
        same(jitted(X), function(X))


@pytest.mark.parametrize("name", ["jax:jit", "equinox:filter_jit", "jax:checkpoint"])
def test_an_inner_jit_does_not_keep_an_old_global(name):
    scale = 2
    inner = pkgutil.resolve_name(name)(lambda x: x * scale)
    jitted = jit(lambda x: inner(x))
    for scale in (2, 3):
        same(jitted(X), X * scale)


@pytest.mark.parametrize(
    "hold", [types.MappingProxyType, lambda d: d.values(), lambda d: np.array([d])]
)
def test_an_array_that_is_reached_only_through_a_copy_counts_by_its_content(hold):
    def first(held):
        return held["w"] if isinstance(held, types.MappingProxyType) else next(iter(held))

    jitted = jit(lambda x, held: x * jax.tree.leaves(first(held))[0])
    for weights in (X + 1, X + 2):
        same(jitted(X, hold({"w": weights})), X * weights)


def test_equal_constants_take_the_quick_path(looks):
    jitted = jit(lambda x, part, steps, names: x[part] * len(steps) * len(names))
    for stop in (1, 1, 2, 2):
        same(jitted(X, slice(stop), range(3), frozenset("a")), X[:stop] * 3)
    assert len(looks) == 2


def test_a_variable_that_a_memoized_helper_read_earlier(monkeypatch):
    @functools.cache
    def scale():
        return float(os.environ.get("SCALE_OF_TEST", "1"))

    for value in (1, 2, 3):
        if value > 1:
            monkeypatch.setenv("SCALE_OF_TEST", str(value))
        scale.cache_clear()
        scale()
        same(jit(lambda x: x * scale())(X), X * value)


def memoized(weights):
    doubled = functools.cache(lambda: weights * 2)
    return lambda x: x * doubled()


def compiled_object(weights):
    class Scaler:
        def __call__(self, x):
            return x * weights * 2

    return jax.jit(Scaler())


def compiled_out_of_sight(weights):
    inner = jax.checkpoint(lambda x: x * weights * 2)
    return stagelift.do_not_convert(lambda x: inner(x))


@pytest.mark.parametrize("make", [memoized, compiled_object, compiled_out_of_sight])
def test_weights_that_a_helper_has_already_kept_do_not_reach_a_later_process(make):
    for weights in (X + 1, X + 2):
        helper = make(weights)
        helper(X)
        same(jit(lambda x: helper(x))(X), X * weights * 2)


def test_containers_go_in_and_come_out(builds):
    def function(box, pair, *, extra):
        made = [Box(box.value + pair.first, "new"), Pair(extra["b"], None)]
        return {"z": made, "a": made, "box": box, "text": "t", "n": 3, "dtype": X.dtype}

    for _ in range(2):
        jitted = jit(function)
        for x in (X + 1, X + 2):
            box = Box(x)
            got = jitted(box, Pair(x * 2, "s"), extra={"b": x * 3})
            assert repr(got) == repr(function(box, Pair(x * 2, "s"), extra={"b": x * 3}))
            assert got["box"] is box and got["z"] is got["a"]
    assert len(builds) == 1


def test_writes_happen_on_every_call(builds, monkeypatch):
    monkeypatch.setitem(globals(), "TOTAL", X * 0)
    kept = X * 0

    def function(box, items, x):
        global TOTAL
        nonlocal kept
        TOTAL, kept, items[0] = TOTAL + x, kept - x, items[0] * 2
        if x.sum() > 0:
            box.value = box.value + 1

    box, items = Box(X * 1), [X * 1]
    for jitted in (jit(function), jit(function)):
        jitted(box, items, X)
        jitted(box, items, -2 * X)
    same((TOTAL, kept, items[0], box.value), (-2 * X, 2 * X, 16 * X, X + 2))
    assert len(builds) == 1


def test_a_python_counter_stays_right_and_is_reported():
    state = types.SimpleNamespace(calls=0)

    @jit
    def function(x):
        state.calls += 1
        return x * state.calls

    with pytest.warns(CacheWarning, match="compiled 8 times.*`state`"):
        assert [float(function(X)[0]) for _ in range(9)] == list(range(1, 10))


def test_a_generator_of_the_users_draws_anew():
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    jitted = jit(lambda x: x * rng.normal())
    for _ in range(3):
        same(jitted(X), X * twin.normal())


def test_static_arguments_can_give_shapes(builds):
    jitted = jit(lambda x, size: x[: int(size)], static_argnames="size")
    assert [len(jitted(X, jnp.asarray(n))) for n in (1, 2, 1)] == [1, 2, 1]
    assert len(builds) == 2
    with pytest.raises(ValueError, match="'count' cannot be static"):
        jit(bump, static_argnames="count")


def test_methods_see_their_own_instance(builds):
    class Model:
        def __init__(self, w):
            self.w = w

        @jit
        def apply(self, x):
            return x * self.w

    same([Model(X * k).apply(X) for k in (1, 2)], [X * X, X * X * 2])
    assert len(builds) == 1


def test_files_and_variables_count(tmp_path, monkeypatch):
    path, folder, name = tmp_path / "rate", str(tmp_path), lambda: "shift".upper()
    function = lambda x: (
        x * float(Path(folder + "/RATE".lower()).read_text()) + int(os.getenv(name()))
    )
    jitted = jit(functools.partial(function))
    cached = stagelift.checkpoint(lambda: np.asarray(jitted(X)))
    for scale, shift in ("21", "31", "32"):
        path.write_text(scale)
        monkeypatch.setenv("SHIFT", shift)
        same([jitted(X), jit(function)(X), cached()], [function(X)] * 3)


def test_what_the_clock_or_a_draw_gave_is_not_stored():
    jit(lambda x: x * time.time())(X)
    jit(lambda x: x * np.random.rand())(X)
    assert not list(open_store().headers())
    jit(lambda x, timed=False: x * time.time() if timed else -x)(X)
    assert len(list(open_store().headers())) == 1


def test_a_damaged_entry_is_compiled_again(store):
    jit(halve)(X)
    (entry,) = store.rglob("*.entry")
    entry.write_bytes(entry.read_bytes()[:-9])
    same(jit(halve)(X), halve(X))
    assert why() == ["the entry was damaged"]


def test_checkpoint_around_jit(builds, monkeypatch, recwarn):
    cached = stagelift.checkpoint(jit(halve))
    same([cached(X), stagelift.checkpoint(jit(halve))(X)], [halve(X)] * 2)
    assert len(list(open_store().headers())) == 2  # the executable, and the result
    monkeypatch.setitem(globals(), "RATE", 5)
    same(cached(X), halve(X))
    assert len(builds) == 2 and not recwarn


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_pickling(pickler):
    for jitted in (decorated, jit(halve)):
        expected = jitted(X)
        same(pickle.loads(pickler.dumps(jitted))(X), expected)


def test_threads_share_one_compilation(builds):
    jitted = jit(lambda x: x * WEIGHTS["w"])
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(jitted, [X * k for k in range(8)])), [X * X * k for k in range(8)])
    assert len(builds) == 1


def test_a_refusal_leaves_no_stand_in_behind():
    box = Box(X * 2)
    with pytest.raises(StagingError, match="a function that holds traced values"):
        jit(lambda x: lambda: x + box.value)(X)
    same(box.value, X * 2)


def test_calls_with_no_frameworks_array():
    assert jit(bump)(1) == 2
    same(jit(lambda n: jnp.ones(n))(2), jnp.ones(2))
    same(jit(lambda x: jnp.sin(x))(np.ones(2)), jnp.sin(jnp.ones(2)))
    with pytest.raises(StagingError, match="pass a JAX, PyTorch or TensorFlow array"):
        jit(bump)(np.ones(2))


def test_a_long_compilation_shows_progress_on_a_terminal(monkeypatch):
    written = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "Compiling [fit]" in text:
                written.set()
            return len(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    with progress.showing("[fit]"):
        assert written.wait(20)
