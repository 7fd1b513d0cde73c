"""`checkpoint` against joblib's `Memory`, both with their defaults, on one disk."""

import itertools
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import joblib
import numpy as np

import stagelift
from benchmarks.harness import Row, once, race
from stagelift.caching.store import open_store

LARGE = 100_000_000
MANY = 100_000
RATE = 2


def bump(v):
    return v + 1


def small(x):
    return bump(x) * RATE


def first_element(array):
    return array[0]


def length(items):
    return len(items)


def large_result(seed):
    return np.full(LARGE // 8, float(seed))


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run():
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        memory = joblib.Memory(theirs, verbose=0)

        def both(function):
            return stagelift.checkpoint(function, directory=ours), memory.cache(function)

        def compare(work, function, argument, must_reach=None, **timing):
            calls = [lambda f=f: f(argument()) for f in both(function)]
            return Row(work, "joblib", *race(*calls, **timing), must_reach)

        new, array = itertools.count(MANY).__next__, np.random.default_rng(0).random(LARGE // 8)
        rows = [(i, f"row {i}") for i in range(100_000)]
        yield compare("Cache hit, small argument", small, lambda: 3, 2)
        yield compare("Cache hit, 100 MB argument", first_element, lambda: array, 4, rounds=7)
        strided = [peak_megabytes(lambda f=f: f(array[::2])) for f in both(first_element)]
        yield Row("Memory to digest a strided 50 MB argument", "joblib", *strided, unit="MB")
        yield compare("Cache hit, list of 100,000 rows", length, lambda: rows, rounds=3)
        yield compare("Cache miss, small argument", small, new)
        yield compare("Cache miss, 100 MB argument", first_element, lambda: array + new(), rounds=3)
        yield compare("Cache hit, 100 MB result", large_result, lambda: 0, rounds=7)
        yield compare("Cache miss, 100 MB result", large_result, new, rounds=3)
        shutil.rmtree(ours)
        memory.clear(warn=False)

        # In turns, or the store that was filled first would have left the system's file cache.
        cached, batches = both(small), (range(n, n + 1000) for n in range(0, MANY, 1000))
        fills = np.sum([[once(lambda: list(map(f, b))) for f in cached] for b in batches], 0)
        yield Row("Fill a store with 100,000 entries", "joblib", *fills)
        spread = itertools.cycle(range(0, MANY, 7)).__next__
        yield compare("Cache hit among 100,000 entries", small, spread)
        scans = lambda: list(open_store(ours).headers()), memory.store_backend.get_items
        yield Row("List 100,000 entries", "joblib", *map(once, scans))
