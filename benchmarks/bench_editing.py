"""Opening a long `forward` with all its edges, against `torch.fx`; and how costs grow with size."""

import gc
import importlib.util
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.harness import Row, race
from stagelift import edit

STATEMENTS = ["x = self.linear(x)", "y = torch.relu(x)", "x = x + y"]


def model_of(size: int, folder: str) -> torch.nn.Module:
    body = "".join(f"        {STATEMENTS[i % 3]}\n" for i in range(size))
    path = Path(folder, f"model_{size}.py")
    path.write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.linear = torch.nn.Linear(2, 2)\n"
        f"    def forward(self, x):\n{body}        return x\n"
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model()


def open_with_edges(model: torch.nn.Module) -> object:
    tree = edit(model)
    return tree, [(node.providers, node.users) for node in tree.nodes()]


def processor_time(call: Callable[[], object]) -> float:
    gc.collect()  # No call pays for the garbage of another.
    start = time.process_time()
    call()
    return time.process_time() - start


def best(*calls: Callable[[], object], rounds: int = 7) -> list[float]:
    times = [[processor_time(call) for call in calls] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def peak_bytes(model: torch.nn.Module) -> int:
    tracemalloc.start()
    open_with_edges(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def editor(model: torch.nn.Module) -> Callable[[], None]:
    """Two edits in the middle of the function, which leave it as it was."""
    tree = edit(model)
    nodes = tree.nodes()
    middle = nodes[len(nodes) // 2]
    return lambda: tree.erase(tree.insert(torch.tanh, middle, after=middle))


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        small, model, large = (model_of(size, folder) for size in (500, 5_000, 15_000))
        ours, theirs = best(lambda: open_with_edges(model), lambda: torch.fx.symbolic_trace(model))
        yield Row("Open 5,000 statements, all edges", "`fx.symbolic_trace`", ours, theirs, 2)
        ours, longer = best(
            lambda: open_with_edges(model), lambda: open_with_edges(large), rounds=3
        )
        yield Row("Open, per statement, of 15,000", "of 5,000", longer / 15_000, ours / 5_000, 0.7)
        memory = peak_bytes(large) / 15_000, peak_bytes(model) / 5_000
        yield Row("Peak memory per statement, of 15,000", "of 5,000", *memory, 0.7, "bytes")
        late, early = race(editor(large), editor(small), rounds=60, seconds=0.003)
        yield Row("One edit in 15,000 statements", "in 500", late / 2, early / 2, 0.7)
