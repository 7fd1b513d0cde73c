"""PyTorch: converted models against the same ones written by hand, and against plain export."""

import gc
import time
import warnings
from collections.abc import Iterator

import onnxruntime
import torch
import transformers
from torch import nn

import stagelift
from benchmarks.harness import Row, race
from benchmarks.jit_programs.for_torch import conjugate_gradients

HAND = "torch.cond and torch.while_loop by hand"


class Refiner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.update, self.damp = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        state, change = torch.zeros_like(x), x.abs().max()
        while change > 1e-4:
            new = 0.9 * state + 0.1 * torch.tanh(self.update(state) + x)
            if new.mean() > 0:
                new = new - 0.01 * torch.sigmoid(self.damp(new))
            change, state = (new - state).abs().max(), new
        return state


class RefinerByHand(Refiner):
    def forward(self, x):
        def trip(state, change):
            new = 0.9 * state + 0.1 * torch.tanh(self.update(state) + x)
            new = torch.cond(
                new.mean() > 0,
                lambda new: new - 0.01 * torch.sigmoid(self.damp(new)),
                lambda new: new.clone(),
                (new,),
            )
            return new, (new - state).abs().max()

        first = torch.zeros_like(x), x.abs().max()
        return torch.while_loop(lambda state, change: change > 1e-4, trip, first)[0]


class Solver(nn.Module):
    def forward(self, matrix, b):
        return conjugate_gradients(matrix, b, 1e-9)


class SolverByHand(nn.Module):
    def forward(self, matrix, b):
        def trip(x, r, p, size):
            q = matrix @ p
            alpha = size / (p @ q)
            x, r = x + alpha * p, r - alpha * q
            new = r @ r
            return x, r, r + new / size * p, new

        first = torch.zeros_like(b), b.clone(), b.clone(), b @ b
        return torch.while_loop(lambda x, r, p, size: size > 1e-9, trip, first)[0]


def export_times(models: list[nn.Module], example: tuple, rounds: int = 10) -> list[float]:
    """The best processor time of each, after one export that fills the caches."""
    best = [float("inf")] * len(models)
    for _ in range(rounds + 1):
        for i, model in enumerate(models):
            gc.collect()
            start = time.process_time()
            torch.export.export(model, example)
            best[i] = min(best[i], time.process_time() - start)
    return best


def in_onnxruntime(model: nn.Module, example: tuple):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    file = torch.onnx.export(model, example, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(file, options)
    feed = {given.name: t.numpy() for given, t in zip(session.get_inputs(), example, strict=True)}
    return lambda: session.run(None, feed)


def compare(name: str, plain: nn.Module, by_hand: nn.Module, example: tuple) -> Iterator[Row]:
    by_hand.load_state_dict(plain.state_dict())
    models = [stagelift.convert(plain).eval(), by_hand.eval()]
    yield Row(f"{name}: torch.export", HAND, *export_times(models, example), must_reach=1)
    graphs = [torch.export.export(model, example).module() for model in models]
    with torch.no_grad():
        for graph in graphs:
            torch.testing.assert_close(graph(*example), plain(*example))
        times = race(*(lambda graph=graph: graph(*example) for graph in graphs), rounds=40)
    yield Row(f"{name}: the exported graph", HAND, *times, must_reach=0.9)


def run() -> Iterator[Row]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.freeze()  # PyTorch's own objects would be scanned before every timing.
    yield from compare("Refiner", Refiner(), RefinerByHand(), (torch.randn(8, 64) + 0.2,))
    root = torch.randn(64, 64)
    system = root @ root.T + torch.eye(64), torch.randn(64)
    solvers = stagelift.convert(Solver()).eval(), SolverByHand().eval()
    yield from compare("Solver", *solvers, system)
    # The exporter rejects the hand-written Refiner: it has a branch inside a loop.
    times = race(*(in_onnxruntime(solver, system) for solver in solvers), rounds=40)
    yield Row("Solver: in onnxruntime", HAND, *times, must_reach=0.9)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], return_dict=False
    )
    resnet = transformers.ResNetModel(config).eval()
    times = export_times([stagelift.convert(resnet), resnet], (torch.randn(1, 3, 64, 64),))
    yield Row("ResNet-18: torch.export", "the unconverted model", *times, must_reach=1 / 1.2)
