"""Nothing wrong and nothing lost when processes race or die and files are damaged."""

import os
import pickle
import resource
import shutil
import signal
import stat
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

from stagelift import CacheWarning, checkpoint
from stagelift.caching.entries import Header, UnusableEntry, pack
from stagelift.caching.store import Store

KEY = "ab" * 32
HEADER = Header(KEY, "model.fit", 1.0, 2.0, {"argument `x`": "0"}, {"file data.csv": "1"})


def square(x):
    print("ran")
    return np.arange(x) ** 2


def start(body, prelude=""):
    script = (
        f"import os, sys, time, stagelift\n{prelude}\n"
        f"@stagelift.checkpoint\ndef f():\n    print('ran', flush=True)\n    {body}\n"
        "    return bytes(range(256)) * 4000\n"
        "print(f() == bytes(range(256)) * 4000)\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], text=True, **pipes)


def output(process):
    return process.communicate(timeout=120)[0].split()


def test_of_sixteen_racing_processes_one_computes(cache):
    ready = "stagelift.checkpoint; print(flush=True); sys.stdin.readline()"
    processes = [start("time.sleep(1)", ready) for _ in range(16)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(map(output, processes)) == [["True"]] * 15 + [["ran", "True"]]
    assert [file.suffix for file in cache.glob("*/*/*")] == [".entry"]


def test_a_process_killed_while_computing_blocks_nobody():
    holder = start("sys.stdin.readline()")
    assert holder.stdout.readline() == "ran\n"
    waiter = start("sys.stdin.readline()")
    with pytest.raises(subprocess.TimeoutExpired):
        waiter.communicate(timeout=1)
    holder.kill()
    assert (output(holder), output(waiter)) == ([], ["ran", "True"])


def test_a_kill_in_mid_write_leaves_no_entry(cache):
    # The system kills the process once it has written this much of a file.
    limit = (
        "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))"
    )
    killed = start("pass", limit)
    assert (output(killed), killed.returncode) == (["ran"], -signal.SIGXFSZ)
    assert [file.stat().st_size for file in cache.rglob("*.part")] == [500_000]
    assert (output(start("pass")), output(start("pass"))) == (["ran", "True"], ["True"])
    Store(str(cache)).clear()
    assert not list(cache.glob("*/*/*"))


def test_every_flipped_bit_and_every_truncation_is_caught(cache):
    store = Store(str(cache))
    store.put(HEADER, np.arange(3))
    (file,) = cache.rglob("*.entry")
    whole = file.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(UnusableEntry):
                store.get(KEY)
            assert len(list(store.headers())) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1] + b"\x01", lambda b: b[:-9], lambda b: b"", lambda b: b + b"\0"]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, runs, damage):
    cached = checkpoint(square)
    cached(3)
    (file,) = cache.rglob("*.entry")
    file.write_bytes(damage(file.read_bytes()))
    assert (cached(3).tolist(), cached(3).tolist(), runs()) == ([0, 1, 4], [0, 1, 4], 2)


def test_a_failed_write_loses_neither_the_value_nor_the_earlier_entry(cache, runs):
    checkpoint(square)(100_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.warns(CacheWarning, match="File too large"):
            assert checkpoint(square, refresh=True)(100_000)[-1] == 99_999**2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (checkpoint(square)(100_000)[-1], runs()) == (99_999**2, 2)
    assert [file.suffix for file in cache.glob("*/*/*")] == [".entry"]


@pytest.mark.skipif(os.geteuid() == 0, reason="no folder is read-only to root")
def test_a_read_only_store_serves_hits_and_returns_misses(cache, runs):
    cached = checkpoint(square)
    cached(2)
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    with pytest.warns(CacheWarning, match="PermissionError"):
        assert (cached(2).tolist(), cached(3).tolist(), runs()) == ([0, 1], [0, 1, 4], 2)
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)


def test_a_file_in_place_of_the_folder_loses_nothing(cache):
    cache.write_text("mine")
    with pytest.warns(CacheWarning):
        assert checkpoint(square)(2).tolist() == [0, 1]
    assert cache.read_text() == "mine"


def test_an_unpicklable_result_is_returned_even_where_warnings_are_errors(caplog):
    with warnings.catch_warnings(action="error"):
        assert not checkpoint(lambda: threading.Lock())().locked()
    assert "cannot pickle" in caplog.text


def test_the_folder_is_private_and_an_entry_that_others_can_write_is_not_used(cache, runs):
    cached = checkpoint(square)
    cached(2)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.rglob("*"))} == {
        0o600,
        0o700,
    }
    next(cache.rglob("*.entry")).chmod(0o666)
    with pytest.warns(CacheWarning, match="another user"):
        cached(2)
    assert runs() == 2


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_shared_store_unpickles_only_what_its_secret_signed(tmp_path, runs, scheme, monkeypatch):
    monkeypatch.setattr("stagelift.caching.store._user_folder", lambda: str(tmp_path / "locks"))
    folder = tmp_path / "shared"
    cached = checkpoint(square, directory=f"{scheme}{folder}", secret="right")
    assert (cached(3).tolist(), cached(3).tolist(), runs()) == ([0, 1, 4], [0, 1, 4], 1)
    (file,) = folder.rglob("*.entry")
    signed = file.read_bytes()
    assert b"right" not in signed
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("unpickled"))
    for key in (None, b"another secret".ljust(32)):
        file.write_bytes(b"".join(pack(HEADER._replace(key=file.stem, reads={}), (1, {}), key)))
        assert (cached(3).tolist(), runs()) == ([0, 1, 4], 1)
    cached(2)
    (other,) = set(folder.rglob("*.entry")) - {file}
    other.write_bytes(signed)
    assert cached(2).tolist() == [0, 1]


def test_a_remote_store_is_listed_pruned_and_cleared(tmp_path):
    store = Store(f"memory://{tmp_path.name}", "secret")
    store.put(HEADER._replace(expires=2.0), 1)
    store.put(HEADER._replace(key="cd" * 32), np.arange(3))
    store.get("cd" * 32).value()[0] = 7
    assert store.get("cd" * 32).value().tolist() == [0, 1, 2]
    assert (len(store.prune()), len(store.clear("fit")), list(store.files())) == (1, 1, [])


def test_an_entry_written_by_format_1_still_opens(cache):
    (cache / "stagelift-store/ab").mkdir(parents=True)
    copy = cache / f"stagelift-store/ab/{KEY}.entry"
    shutil.copyfile(Path(__file__).with_name("format-1.entry"), copy)
    copy.chmod(0o600)
    entry = Store(str(cache)).get(KEY)
    result, draws = entry.value()
    assert (entry.header, draws) == (HEADER, {})
    assert (result["loss"], bytes(result["buffer"])) == (0.25, b"out of band")


def test_a_forked_worker_does_not_keep_its_killed_parents_lock(cache):
    holder = start(r"os.fork(); os.write(1, b'forked\n'); sys.stdin.readline(); os._exit(0)")
    assert sorted(holder.stdout.readline() for _ in range(3)) == ["forked\n"] * 2 + ["ran\n"]
    holder.kill()
    (lock,) = cache.rglob("*.lock")
    holder.wait()
    with Store(str(cache)).claim(lock.stem) as mine:
        assert mine.try_acquire()
    holder.communicate(timeout=120)


def test_a_large_entry_and_a_long_header_are_read_whole(cache):
    store, values = Store(str(cache)), np.arange(2_000_001)
    header = HEADER._replace(parts={f"global `{n}`": "0" for n in range(1000)})
    store.put(header, values)
    assert np.array_equal(store.get(KEY).value(), values)
    assert [found for _, found in store.headers()] == [header]
