"""What `stagelift demo` runs."""

import colorsys
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stagelift.errors import StageliftError
from stagelift.staging.api import convert

PIXELS = 1_000_000


def solve(total: Any, matrix: Any, target: Any) -> Any:
    x = target * 0
    for step in range(10_000):  # noqa: B007
        residual = target - matrix @ x
        if total(residual**2) < 1e-6:
            break
        x = x + 0.01 * residual
    return x, step


class Framework(NamedTuple):
    tracer: str
    tensor: Callable[[Any], Any]
    trace: Callable[[Any, tuple[Any, ...]], Any]
    over_pixels: Callable[[Any], Any]
    total: Callable[[Any], Any]


def _jax() -> Framework:
    import jax

    return Framework("jax.jit", jax.numpy.asarray, lambda f, _: jax.jit(f), jax.vmap, jax.numpy.sum)


def _torch() -> Framework:
    import torch

    def export(function: Any, example: tuple[Any, ...]) -> Any:
        module = type("Demo", (torch.nn.Module,), {"forward": lambda _, *given: function(*given)})
        return torch.export.export(module(), example).module()

    return Framework("torch.export", torch.tensor, export, torch.vmap, torch.sum)


def _tensorflow() -> Framework:
    import tensorflow as tf

    def over_pixels(function: Any) -> Any:
        return lambda *channels: tf.vectorized_map(lambda pixel: function(*pixel), channels)

    def trace(function: Any, _: Any) -> Any:
        return tf.function(function, autograph=False)

    return Framework("tf.function", tf.constant, trace, over_pixels, tf.reduce_sum)


def _timed(function: Any, *arguments: Any) -> tuple[list[Any], float]:
    start = time.perf_counter()
    results = [np.asarray(result) for result in function(*arguments)]
    return results, time.perf_counter() - start


def _staged(
    framework: Framework, function: Any, around: Any, *arrays: Any
) -> tuple[list[Any], float]:
    tensors = tuple(map(framework.tensor, arrays))
    try:
        framework.trace(around(function), tensors)(*tensors)
    except Exception as error:
        print(f"  {framework.tracer} rejects it: {type(error).__name__}")
    start = time.perf_counter()
    graph = framework.trace(around(convert(function)), tensors)
    _timed(graph, *tensors)
    print(f"  with stagelift.convert it compiles and runs in {time.perf_counter() - start:.2f} s")
    return min((_timed(graph, *tensors) for _ in range(3)), key=lambda run: run[1])


def _compare(staged: Any, eager: Any, what: str, seconds: float, eager_seconds: float) -> None:
    if not np.allclose(staged, eager, 1e-3, 1e-4):
        raise StageliftError(f"the graph does not agree with eager execution on {what}")
    print(f"  it agrees with eager execution on {what}")
    print(f"  graph {seconds * 1e3:.2f} ms, eager {eager_seconds * 1e3:.0f} ms")


def run(name: str) -> None:
    framework = {"jax": _jax, "torch": _torch, "tensorflow": _tensorflow}[name]()
    random = np.random.default_rng(0)

    print(f"colorsys.rgb_to_hsv, unchanged, over {PIXELS:,} pixels")
    channels = random.random((3, PIXELS), np.float32)
    staged, seconds = _staged(framework, colorsys.rgb_to_hsv, framework.over_pixels, *channels)
    start = time.perf_counter()
    eager = list(map(colorsys.rgb_to_hsv, *channels.tolist()))
    elapsed = time.perf_counter() - start
    _compare(np.stack(staged, 1), eager, "every pixel", seconds, elapsed)

    print("\nAn iterative solver with a `break`")
    matrix = (np.eye(32) + 0.02 * random.standard_normal((32, 32))).astype(np.float32)
    target = random.standard_normal((32, 1)).astype(np.float32)
    solver = functools.partial(solve, framework.total)
    (x, steps), seconds = _staged(framework, solver, lambda function: function, matrix, target)
    (expected, _), elapsed = _timed(solver, *map(framework.tensor, (matrix, target)))
    _compare(x, expected, f"the solution, after {steps} steps", seconds, elapsed)
