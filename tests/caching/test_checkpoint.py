"""`checkpoint` as its users call it."""

import asyncio
import inspect
import os
import pickle
import random
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from stagelift import CacheWarning, FingerprintError, StageliftError, checkpoint

pytestmark = pytest.mark.filterwarnings("error::stagelift.CacheWarning")
RATE = 2
TOTAL = 0


def helper(v):
    return v + 1


@checkpoint
def scale(x, by=1, *rest, **options):
    """Scale."""
    print("ran")
    return helper(x) * RATE * by


def test_the_ways_to_spell_a_call_agree(runs):
    assert [scale(3), scale(x=3), scale(3, 1), scale(by=1, x=3)] == [8] * 4
    assert runs() == 1
    scale(3, 1, 2), scale(3, a=2), scale(3.0)
    assert runs() == 3


def test_the_wrapper_stands_in_for_the_function():
    assert (scale.__name__, scale.__doc__) == ("scale", "Scale.")
    assert str(inspect.signature(scale)) == "(x, by=1, *rest, **options)"
    assert pickle.loads(pickle.dumps(scale)) is scale
    with pytest.raises(TypeError, match=r"scale\(\) missing 1 required"):
        scale()


def test_a_helper_or_global_changed_in_a_running_process_is_noticed(monkeypatch, runs):
    assert scale(3) == 8
    monkeypatch.setitem(globals(), "RATE", 3)
    assert scale(3) == 12
    monkeypatch.setitem(globals(), "helper", lambda v: v + 2)
    assert scale(3) == 15
    monkeypatch.setitem(globals(), "RATE", 2)
    monkeypatch.setattr(scale.__wrapped__, "__defaults__", (10,))
    assert scale(3) == 100


def test_an_array_changed_in_place_is_noticed():
    weights = np.zeros(3)
    total = checkpoint(lambda x: (weights + x).sum())
    x = np.zeros(3)
    assert total(x) == 0
    weights[1] = 1
    assert total(x) == 1
    x[2] = 1
    assert total(x) == 2


class Model:
    def __init__(self, rate):
        self.rate = rate

    @checkpoint
    def apply(self, x):
        print("ran")
        return x * self.rate

    @checkpoint
    @classmethod
    def named(cls, x):
        print("ran")
        return cls.__name__, x

    @property
    @checkpoint
    def double(self):
        print("ran")
        return 2 * self.rate


def test_methods_count_their_object(runs):
    model = Model(2)
    assert [model.apply(3), Model(2).apply(x=3), Model.apply(model, 3)] == [6, 6, 6]
    assert (Model.named(1), model.named(1), model.double, model.double) == (
        *[("Model", 1)] * 2,
        *[4] * 2,
    )
    assert runs() == 3
    model.rate = 5
    assert model.apply(3) == 15


def test_tasks_that_want_one_result_share_it_and_keep_their_own_reads(runs):
    @checkpoint
    async def read(n):
        print("ran")
        await asyncio.sleep(0.01)
        return Path("part" + str(n)).read_text()

    async def main():
        return await asyncio.gather(*(read(n) for n in (1, 2, 1, 2)))

    Path("part1").write_text("a"), Path("part2").write_text("b")
    assert inspect.iscoroutinefunction(read)
    assert (asyncio.run(main()), runs()) == (list("abab"), 2)
    Path("part2").write_text("c")
    assert (asyncio.run(main()), runs()) == (list("acac"), 1)


def test_of_many_threads_one_computes(runs):
    @checkpoint
    def slow(x):
        print("ran")
        time.sleep(0.1)
        return [x]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(slow, [1] * 8))
    assert (results, runs(), len(set(map(id, results)))) == ([[1]] * 8, 1, 8)


def test_a_call_inherits_the_reads_of_cached_calls_in_its_threads():
    inner = checkpoint(lambda n: Path("part" + str(n)).read_text())

    @checkpoint
    def outer():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(inner, [1]))

    for text in "ab":
        Path("part1").write_text(text)
        assert (inner(1), outer()) == (text, [text])


def test_a_call_that_waits_for_its_own_key_goes_ahead():
    @checkpoint(ignore="retries")
    def attempt(x, retries):
        return attempt(x, retries - 1) if retries else x

    assert attempt(1, 2) == 1


def test_mutating_a_result_does_not_change_later_hits():
    make = checkpoint(lambda: {"list": [1], "array": np.zeros(300_000)})
    for _ in range(3):
        result = make()
        assert result["list"] == [1] and not result["array"].any()
        result["list"].append(2)
        result["array"] += 1


def test_an_exception_is_not_cached(runs):
    @checkpoint
    def fail():
        print("ran")
        raise KeyError("mine")

    for _ in range(2):
        with pytest.raises(KeyError, match="mine"):
            fail()
    assert runs() == 2


def test_a_call_that_changes_its_argument_always_runs():
    @checkpoint
    def push(items):
        items.append(1)

    with pytest.warns(CacheWarning, match="argument `items` changed while it ran"):
        for items in ([], []):
            push(items)
            assert items == [1]


def test_a_call_that_changes_a_global_or_the_environment_always_runs(monkeypatch):
    @checkpoint
    def count():
        global TOTAL
        TOTAL += 1

    @checkpoint
    def export():
        os.environ["CHECKPOINT_MARK"] = "set"

    with pytest.warns(CacheWarning) as caught:
        for _ in range(2):
            monkeypatch.setitem(globals(), "TOTAL", 0)
            monkeypatch.setenv("CHECKPOINT_MARK", "")
            count(), export()
            assert (TOTAL, os.environ["CHECKPOINT_MARK"]) == (1, "set")
    assert "TOTAL" in str(caught[0].message) and "CHECKPOINT_MARK" in str(caught[1].message)


def test_a_call_that_changes_a_file_it_reads_always_runs():
    @checkpoint
    def count():
        Path("count").write_text(Path("count").read_text() + "1")

    with pytest.warns(CacheWarning, match="the file `count` changed"):
        for _ in range(2):
            Path("count").write_text("")
            count()
            assert Path("count").read_text() == "1"


def test_a_lost_output_is_written_again_and_a_log_does_not_count(runs, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()

    @checkpoint
    def export(n):
        print("ran")
        (folder / f"{n}.txt").write_text("done")
        with open(folder / "calls.log", "a") as log:
            log.write("called\n")

    export(1), export(2), export(1), export(2)
    assert runs() == 2
    (folder / "2.txt").unlink()
    export(2)
    assert (folder / "2.txt").read_text() == "done"


def test_results_for_earlier_states_of_a_file_are_kept(runs):
    read = checkpoint(lambda name: print("ran") or Path(name).read_text())
    for text in "ababa":
        Path("data").write_text(text)
        assert read("data") == text
    assert runs() == 2


def test_a_file_rewritten_with_its_size_and_time_kept_is_noticed(monkeypatch):
    monkeypatch.setattr("stagelift.identity.files._SETTLED_NS", 0)
    read = checkpoint(lambda path: path.read_text())
    for text in "ab":
        time.sleep(0.02)
        Path("data").write_text(text)
        os.utime("data", ns=(1, 1))
        assert read(Path("data")) == text


@pytest.mark.parametrize(
    "locate",
    [
        lambda name: "runs/1.h5",
        lambda name: f"runs/{name}.h5",
        lambda name: os.path.join("runs", name + ".h5"),
    ],
)
def test_a_file_that_a_native_reader_opens_counts(locate):
    import h5py

    @checkpoint
    def read(name):
        with h5py.File(locate(name)) as file:
            return file["a"][()]

    os.mkdir("runs")
    for value in (1, 2):
        with h5py.File("runs/1.h5", "w") as file:
            file["a"] = value
        assert read("1") == value


def test_an_sqlite_database_counts_with_its_log():
    @checkpoint
    def count(n):
        return sqlite3.connect("db" + str(n)).execute("select count(*) from t").fetchone()[0]

    writer = sqlite3.connect("db1", isolation_level=None)
    writer.executescript("pragma journal_mode=wal; create table t (a)")
    for rows in (1, 2):
        writer.execute("insert into t values (0)")
        assert count(1) == rows
    writer.close()


def test_a_relative_name_means_another_file_in_another_folder(monkeypatch):
    read = checkpoint(lambda n: Path("part" + str(n)).resolve().read_text())
    for name in "ab":
        os.mkdir(name)
        monkeypatch.chdir(name)
        Path("part1").write_text(name)
        assert read(1) == name


def test_a_hit_leaves_the_random_generator_as_the_call_did(runs):
    draw = checkpoint(lambda: print("ran") or np.random.rand())
    sequences = []
    for take in (np.random.rand, draw, draw):
        np.random.seed(5)
        sequences.append((take(), take(), np.random.rand()))
    assert (len(set(sequences)), runs()) == (1, 2)


def test_a_draw_from_an_unseeded_generator_is_kept():
    np.random.set_bit_generator(np.random.MT19937())
    draw = checkpoint(lambda: np.random.rand())
    assert draw() == draw()


def test_a_draw_from_random_says_why_it_is_repeated():
    draw = checkpoint(lambda: random.random())
    with pytest.warns(CacheWarning, match="same seed"):
        assert draw() != draw()


def test_ignored_arguments_need_no_digest(runs):
    @checkpoint(ignore=["lock", "verbose"])
    def work(x, lock=threading.Lock(), **options):
        print("ran")
        return x

    assert (work(1), work(1, threading.Lock(), verbose=True), runs()) == (1, 1, 1)
    with pytest.raises(FingerprintError, match=r"(?s)argument `x`: it is a .*lock.*ignore"):
        work(threading.Lock())


def test_declared_dependencies_count_for_callers_too(tmp_path):
    table = tmp_path / "table"

    def query():  # The cache does not see where a link points.
        return os.readlink("../table")

    inner = checkpoint(query, depends_on=query)
    outer = checkpoint(lambda: inner())
    for version in "ab":
        table.unlink(missing_ok=True)
        table.symlink_to(version)
        assert (outer(), inner()) == (version, version)


def test_a_declared_path_or_value_counts(runs):
    def work():
        print("ran")

    for version, text in [(1, "a"), (1, "a"), (2, "a"), (2, "b")]:
        Path("input").write_text(text)
        checkpoint(work, depends_on=[version, Path("input")])()
    assert runs() == 3


def test_a_result_expires_and_so_do_those_built_on_it(runs, monkeypatch):
    inner = checkpoint(lambda: print("ran"), ttl="1h")
    outer = checkpoint(lambda: inner())
    inner(), outer(), outer()
    assert runs() == 1
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    outer(), inner()
    assert runs() == 1


def test_refresh_replaces_the_result():
    def token():
        return os.urandom(8)

    first = checkpoint(token)()
    second = checkpoint(checkpoint(token), refresh=True)()
    assert first != second == checkpoint(token)()


def test_the_size_limit_drops_the_least_recently_used(cache, runs):
    block = checkpoint(lambda n: print("ran") or bytes(10_000), max_size="45kB")
    for n in (0, 1, 2, 0, 3, 0, 4, 0, 5):
        time.sleep(0.01)
        block(n)
        assert sum(file.stat().st_size for file in cache.rglob("*.entry")) <= 45_000
    assert runs() == 6
    block(0), block(5), block(1)
    assert runs() == 1
    with pytest.warns(CacheWarning, match="max_size"):
        assert len(checkpoint(lambda: bytes(50_000), max_size="45kB")()) == 50_000


@pytest.mark.parametrize(
    "use, error, message",
    [
        (lambda: checkpoint("folder"), TypeError, "directory="),
        (lambda: checkpoint(helper, ignore=["w"]), ValueError, "parameters are v"),
        (lambda: checkpoint(ttl="soon"), ValueError, "a duration"),
        (lambda: checkpoint(max_size=-1), ValueError, "a size"),
        (lambda: checkpoint(directory="memory://store"), StageliftError, "needs a secret"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(use, error, message):
    with pytest.raises(error, match=message):
        use()


def test_a_result_that_would_lose_its_gradients_is_not_stored():
    import torch

    double = checkpoint(lambda x: (x * 2).sum())
    with pytest.warns(CacheWarning, match="gradients"):
        for _ in range(2):
            x = torch.ones(1, requires_grad=True)
            double(x).backward()
            assert x.grad == 2


NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in sys.argv[1:]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_a_notebook_keeps_results_across_restarts_and_notices_edited_cells(tmp_path):
    def session(*cells):
        command = [sys.executable, "-c", NOTEBOOK, "from stagelift import checkpoint", *cells]
        environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
        return subprocess.check_output(command, text=True, env=environment).split()

    bump = "def bump(v):\n    return v + 1"
    f = "@checkpoint\ndef f(x):\n    print('ran')\n    return bump(x)\nprint(f(1))"
    assert session(bump, f) == ["ran", "2"]
    renamed = f.replace("x", "y") + "  # again"
    assert (
        session("a = 1", bump, renamed, bump.replace("1", "2"), "print(f(1))") == "2 ran 3".split()
    )


def test_a_packages_temporary_file_is_no_output(runs, tmp_path):
    package = {"__name__": "numpy.scratch", "__file__": np.__file__}
    exec(
        "import os, tempfile\nscratch = lambda: os.close(tempfile.mkstemp(dir='.')[0])",
        package,
    )
    scratch = package["scratch"]
    work = checkpoint(lambda: print("ran") or scratch())
    work()
    (left,) = Path().iterdir()
    left.unlink()
    assert (work(), runs()) == (None, 1)


def test_a_package_may_set_a_variable_for_itself(runs, monkeypatch):
    package = {"__name__": "numpy.setup", "__file__": np.__file__}
    exec("import os\nprepare = lambda: os.environ.update(CHECKPOINT_MARK='set')", package)
    prepare = package["prepare"]
    work = checkpoint(lambda: print("ran") or prepare())
    for _ in range(2):
        monkeypatch.setenv("CHECKPOINT_MARK", "")
        work()
    assert runs() == 1


def count_in_a_new_file(path):
    count = int(path.read_text()) + 1 if path.exists() else 1
    path.write_text(str(count))
    return count


def count_in_a_log(path):
    with open(path, "a") as log:
        log.write(".")
    return len(path.read_text())


@pytest.mark.parametrize("count", [count_in_a_new_file, count_in_a_log])
def test_a_call_that_acts_on_its_own_output_always_runs(count):
    with pytest.warns(CacheWarning, match="the file `count` changed"):
        assert [checkpoint(count)(Path("count")) for _ in range(3)] == [1, 2, 3]


def test_a_piece_of_an_address_is_not_taken_for_a_folder_of_data(monkeypatch):
    monkeypatch.setattr(os, "walk", lambda folder: pytest.fail(f"walked {folder}"))
    pieces = "//", "/", "/usr/", "..", "./", "~", "/**/*.txt"
    assert checkpoint(lambda: len(pieces))() == 7


def test_a_function_sent_by_value_shares_the_results(runs):
    import cloudpickle

    double = checkpoint(lambda x: print("ran") or 2 * x)
    assert (double(1), pickle.loads(cloudpickle.dumps(double))(1), runs()) == (2, 2, 1)


def test_a_log_of_an_inner_call_does_not_stop_the_outer_from_being_cached(runs):
    @checkpoint
    def inner(x):
        with open("calls.log", "a") as log:
            log.write("called")

    outer = checkpoint(lambda x: print("ran") or inner(x))
    outer(1), outer(2), outer(1), outer(2)
    assert runs() == 2
