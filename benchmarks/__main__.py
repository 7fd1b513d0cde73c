"""`python -m benchmarks [name ...]` runs each `bench_<name>.py` in a process of its own.

It prints one table, and puts that table and a chart of it on the performance page.
"""

import importlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Row

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"  # so that running one benchmark keeps the rows of the others


def rows_of(name: str) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.bench_{name}").run())


def main() -> None:
    known = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results = {name: [Row(*row) for row in stored.get(name, ())] for name in known}
    print(report.HEADER)
    for name in sys.argv[1:] or known:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measure = importlib.import_module("benchmarks.__main__").rows_of
            results[name] = pool.submit(measure, name).result()
        print("\n".join(map(report.line, results[name])), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    report.publish(results, HERE.parent / "docs")


if __name__ == "__main__":
    main()
