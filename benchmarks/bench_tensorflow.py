"""`tf.function` with stagelift against AutoGraph, on programs that both can stage."""

import gc
import importlib.util
import itertools
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import stagelift
from benchmarks.harness import Row, once, race

SMALL = """
def program(n):
    steps = tf.constant(0)
    while n != 1:
        if n % 2 == 0:
            n = n // 2
        else:
            n = 3 * n + 1
        steps += 1
    return steps
"""

SOLVER = """
def program(a, b):
    x = tf.zeros_like(b)
    for _ in tf.range(1000):
        residual = b - tf.linalg.matvec(a, x)
        if tf.norm(residual) < 1e-4:
            break
        x += 0.1 * residual
    return x
"""

DATASET = """
def program(batches, weights):
    total = tf.constant(0.0)
    for batch in batches:
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(batch, weights)))
        if loss > 1e6:
            break
        total += loss
    return total
"""

STAGE = """
def stage{i}(x, limit):
    size = tf.norm(x)
    if size > limit:
        x = x * (limit / size)
    elif size < 0.5 and limit > 1.0:
        x = x + 0.25
    for step in tf.range(6):
        if step % 3 == 0:
            continue
        x = tf.tanh(x) * 1.{i}
        if tf.reduce_max(x) < 0.01:
            break
    while tf.reduce_sum(tf.abs(x)) > limit:
        x = x * 0.5
    if tf.reduce_sum(x) > 0:
        return x
    return -x
"""
STAGES = 12
LARGE = "".join(STAGE.format(i=i) for i in range(STAGES)) + "\ndef program(x, limit):\n"
LARGE += "".join(f"    x = stage{i}(x, limit)\n" for i in range(STAGES)) + "    return x\n"

_copies = itertools.count()


def load(source, folder):
    """A new module each time, since both converters remember what they have seen."""
    copy = next(_copies)
    path = Path(folder, f"program{copy}.py")
    # AutoGraph takes equal code objects for one, so each copy starts on a line of its own.
    path.write_text("import tensorflow as tf\n" + "\n" * copy + source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.program


def compare(name, source, arguments, folder, rounds):
    makers = (lambda f: tf.function(stagelift.convert(f), autograph=False), tf.function)
    first, graphs = [np.inf, np.inf], [None, None]
    for _ in range(rounds):
        for i, make in enumerate(makers):
            graphs[i] = make(load(source, folder))
            gc.collect()
            first[i] = min(first[i], once(lambda: graphs[i](*arguments)))
    expected = load(source, folder)(*arguments)
    for graph in graphs:
        np.testing.assert_allclose(graph(*arguments), expected, 1e-4)
    yield Row(f"First call, {name}", "AutoGraph", *first, must_reach=2)
    later = race(*(lambda graph=graph: graph(*arguments) for graph in graphs), rounds=30)
    yield Row(f"Later calls, {name}", "AutoGraph", *later, must_reach=0.95)


def run():
    rng = np.random.default_rng(0)
    vector = tf.constant(rng.normal(size=32), tf.float32)
    matrix = tf.eye(32) + tf.constant(rng.normal(size=(32, 32)) / 50, tf.float32)
    rows = tf.constant(rng.normal(size=(1600, 32)), tf.float32)
    batches = tf.data.Dataset.from_tensor_slices(rows).batch(16)
    gc.freeze()  # TensorFlow's own objects would be scanned before every timing.
    with tempfile.TemporaryDirectory() as folder:
        yield from compare("Collatz (9 lines)", SMALL, [tf.constant(871)], folder, 20)
        yield from compare("solver with `break`", SOLVER, [matrix, vector], folder, 20)
        yield from compare("loop over a dataset", DATASET, [batches, vector], folder, 20)
        lines = len(list(filter(None, LARGE.splitlines())))
        yield from compare(f"{lines} lines", LARGE, [vector, tf.constant(3.0)], folder, 2)
