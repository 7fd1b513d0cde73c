"""`python -m benchmarks [name ...]` runs each `bench_<name>.py` in a process of its own."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Row


def rows_of(name: str) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.bench_{name}").run())


def amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.3g} {unit}"
    scale, name = next((s for s in ((1, "s"), (1e-3, "ms")) if value >= s[0]), (1e-6, "µs"))
    return f"{value / scale:.3g} {name}"


def main() -> None:
    known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    print("| Work | Against | stagelift | Peer | Speed-up | Must reach |\n" + "|---" * 6 + "|")
    for name in sys.argv[1:] or known:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows = pool.submit(importlib.import_module("benchmarks.__main__").rows_of, name)
            for row in rows.result():
                target = f"{row.must_reach:.2f}" if row.must_reach else ""
                if row.must_reach and row.speedup < row.must_reach:
                    target += " (missed)"
                times = f"{amount(row.ours, row.unit)} | {amount(row.theirs, row.unit)}"
                cells = f"{row.work} | {row.peer} | {times} | {row.speedup:.2f} | {target}"
                print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
