"""Values that code can tell apart have different digests, and rebuilt ones the same."""

import collections
import dataclasses
import datetime
import decimal
import fractions
import io
import itertools
import os
import socket
import subprocess
import sys
import threading
import tracemalloc
import uuid
from pathlib import Path

import numpy as np
import pytest

from stagelift import FingerprintError, fingerprint, register_digest


def digest(value):
    return fingerprint(lambda: value)


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0


class Text(str):
    pass


def plain():
    cycle = []
    cycle.append(cycle)
    row = [1]
    utc = datetime.UTC
    return [
        *(None, 0, False, 0.0, -0.0, 0j, 1, True, 1.0, float("nan"), 10**5000, ...),
        *(
            "",
            b"",
            "a",
            b"a",
            bytearray(b"a"),
            memoryview(b"a"),
            Text("a"),
            "\udc80",
            "é",
            "e\u0301",
        ),
        *((), [], {}, set(), frozenset(), [[]], [()], ([],), cycle, [row, row], [[1], [1]]),
        *(("a", "b"), ("ab",), ("ab", ""), [1, [2]], [[1], 2], {1}, {1.0}, {"a", "b"}, {"ab"}),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}, {1: 0}, {True: 0}),
        *(collections.OrderedDict(a=1, b=2), collections.Counter(a=1, b=2)),
        *(collections.defaultdict(int), collections.defaultdict(list)),
        *(collections.deque([1]), collections.deque([1], 3), collections.ChainMap({"a": 1})),
        *(range(3), range(0, 3, 2), slice(3), Point(1), Point(0, 1), Point(1.0)),
        *(decimal.Decimal("1"), decimal.Decimal("1.0"), fractions.Fraction(1, 2), uuid.UUID(int=1)),
        *(datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=utc)),
        *(datetime.datetime(2020, 1, 1, fold=1), datetime.date(2020, 1, 1), datetime.timedelta(1)),
        *(io.StringIO("a"), io.StringIO("b"), io.BytesIO(b"a"), iter([1]), itertools.count(1)),
        *(int, float, len, abs, str.upper, str.lower, "a".upper, "b".upper, os, sys),
        *(list[int], list[str], int | None, ValueError(1), ValueError(2), Path("a"), Path("b")),
    ]


def arrays():
    square = np.arange(4).reshape(2, 2)
    return [
        *(square, square.T.copy(), square.ravel(), square.astype("u8"), square.astype(">i8")),
        *(square[:, 0], square[::-1], square.astype(object), np.matrix(square)),
        *(np.ma.array(square, mask=False), np.ma.array(square, mask=[[0, 1], [0, 0]])),
        *(np.zeros(0), np.zeros((0, 2)), np.zeros(()), np.float64(0), np.float32(0), np.zeros(1)),
        *(np.zeros(1, "M8[s]"), np.zeros(1, "M8[ms]"), np.zeros(1, "m8[s]")),
        *(np.zeros(1, [("a", "i8")]), np.zeros(1, [("b", "i8")]), np.array(["a"]), np.array(["b"])),
        *(np.array(["a" * 40], "T"), np.array(["b" * 40], "T"), np.broadcast_to(1, (3, 2))),
        *(np.random.default_rng(0), np.random.default_rng(1), np.random.RandomState(0)),
        *(np.dtype("f4"), np.dtype("f8"), np.sin, np.cos, np.add.reduce, np.sum, np.linalg.norm),
    ]


def frames():
    import pandas as pd
    import polars as pl

    table = {"a": [1, 2], "b": ["x", None]}
    times = pd.date_range("2020", periods=2)
    return [
        *(pd.DataFrame(table), pd.DataFrame(table, index=[1, 2]), pd.DataFrame(table)[["b", "a"]]),
        *(pd.DataFrame(table).astype({"a": kind}) for kind in ("f8", "Int64", "category", object)),
        *(pd.DataFrame(table).rename_axis("i"), pd.DataFrame(table).set_index(["a", "b"])),
        *(pd.Series([1, "1"]), pd.Series(["1", 1]), pd.Series([1, 2]), pd.Series([1, 2], name="a")),
        *(pd.Series(times), pd.Series(times.tz_localize("UTC")), times, times.to_period("D")),
        *(pd.Timestamp(1), pd.Timestamp(2), pd.NA, pd.NaT, pd.Categorical("a b".split())),
        *(pd.DataFrame(table).groupby(name) for name in "ab"),
        *(
            pl.DataFrame(table),
            pl.DataFrame(table).reverse(),
            pl.Series([1, 2]),
            pl.Series([1, None]),
        ),
        *(pl.Series([1, 2], dtype=pl.Int32), pl.Series([[1], [2]]), pl.Series([{"a": 1}])),
        *(pl.Series([n, None]).cast(pl.Datetime("ns")) for n in (1, 2)),
        *(pl.col("a") + n for n in (1, 2)),
    ]


def jax_values():
    import equinox as eqx
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    from flax import nnx

    return [
        *(jnp.zeros(2), jnp.ones(2), jnp.zeros(2, "int32"), jnp.zeros(2, "bfloat16")),
        *(jnp.zeros(2, "float16"), jnp.asarray(0.0), jnp.float32(0), np.zeros(2, "f4")),
        *(jax.random.key(0), jax.random.key(1), jax.random.PRNGKey(0), jnp.float32, jnp.int32),
        *(jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 2), jnp.sin, jnp.cos, jnp.add),
        *(jax.grad(lambda x: x + 1), jax.grad(lambda x: x + 2), jax.nn.relu, jax.nn.gelu),
        *(jax.vmap(jnp.sum, axis) for axis in (0, 1)),
        *(jax.custom_vjp(lambda x: x + 1), jax.custom_vjp(lambda x: x + 2)),
        *(eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(seed)) for seed in (0, 1)),
        *(nn.Dense(2), nn.Dense(3), *(nnx.Linear(1, 1, rngs=nnx.Rngs(seed)) for seed in (0, 1))),
    ]


def torch_values():
    import torch

    def net(seed, activation=torch.nn.ReLU):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(2, 2), activation(), torch.nn.BatchNorm1d(2))

    square = torch.arange(4.0).reshape(2, 2)
    hooked = net(0)
    hooked.forward = lambda x: x
    return [
        *(square, square.T, square.double(), square.bfloat16(), square.to_sparse(), square[0, 0]),
        *(square.clone().requires_grad_(), torch.nn.Parameter(square), square.bool(), square[:0]),
        *(net(0), net(1), net(0).eval(), net(0, torch.nn.Tanh), hooked, net(0).state_dict()),
        *(torch.optim.SGD(net(0).parameters(), rate) for rate in (0.1, 0.2)),
        *(torch.float32, torch.float64, torch.sin, torch.cos, torch.nn.functional.gelu),
        *(torch.linalg.norm, torch.Tensor.sin, torch.Size([1]), torch.Generator().manual_seed(1)),
    ]


def tensorflow_values():
    import keras
    import tensorflow as tf

    def model(seed, activation="relu"):
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation)])

    return [
        *(tf.zeros(2), tf.ones(2), tf.zeros(2, "int32"), tf.constant("a"), tf.constant("b")),
        *(tf.Variable([0.0, 0.0]), tf.Variable([0.0, 1.0]), tf.float32, tf.sin, tf.cos),
        *(tf.ragged.constant([[1], [2, 3]]), tf.ragged.constant([[1, 2], [3]])),
        *(tf.function(lambda x: x + 1), tf.function(lambda x: x + 2)),
        *(model(0), model(1), model(0, "tanh")),
    ]


FAMILIES = [plain, arrays, frames, jax_values, torch_values, tensorflow_values]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "build", [*FAMILIES[:-1], pytest.param(FAMILIES[-1], marks=pytest.mark.slow)]
)
def test_digests_tell_values_apart_and_repeat(build):
    values = build()
    digests = [digest(value) for value in values]
    assert [v for v, d in zip(values, digests) if digests.count(d) > 1] == []
    assert [v for v, d in zip(build(), digests) if digest(v) != d] == []


@pytest.mark.parametrize(
    "build", [*FAMILIES[:2], *(pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES[2:])]
)
def test_digests_do_not_depend_on_the_hash_seed_or_folder(build, tmp_path):
    script = f"import test_values as t; print(*map(t.digest, t.{build.__name__}()))"

    def digests(seed):
        (tmp_path / seed).mkdir()
        copy = tmp_path / seed / "test_values.py"
        copy.write_bytes(Path(__file__).read_bytes())
        environment = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-Wignore", "-c", script]
        return subprocess.check_output(command, cwd=copy.parent, env=environment).split()

    assert digests("1") == digests("2")


def test_every_element_of_an_array_counts_and_none_is_copied():
    array = np.zeros((1024, 2048))
    digest(array[:2])
    for view in (array, array.T, array[:, ::2]):
        tracemalloc.start()
        before = digest(view)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < array.nbytes / 8
        view[517, 333] += 1
        assert digest(view) != before


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_sparse_matrix_counts_by_its_elements_and_not_by_its_use(layout):
    import scipy.sparse

    def digest_of(matrix):
        return fingerprint(lambda: matrix)

    matrix = scipy.sparse.csr_array(np.eye(3)).asformat(layout)
    before = digest_of(matrix)
    matrix.sum()
    assert digest_of(matrix) == before != digest_of(matrix * 2)
    assert before != digest_of(scipy.sparse.csr_array(np.eye(3)[::-1]).asformat(layout))


def test_a_path_counts_by_its_content(tmp_path):
    file = tmp_path / "data.bin"
    seen = set()
    for content in (b"one", b"two", b"one"):
        file.write_bytes(content)
        seen.add((digest(file), digest(str(file)), digest(tmp_path)))
    assert [len(set(column)) for column in zip(*seen)] == [2, 2, 2]


def test_deep_values_are_digested():
    def nested(leaf):
        for _ in range(5000):
            leaf = [leaf]
        return leaf

    assert digest(nested(1)) != digest(nested(2))


@pytest.mark.parametrize(
    "make", [threading.Lock, socket.socket, lambda: (x for x in [1]), lambda: open(__file__)]
)
def test_what_cannot_be_digested_is_named_with_the_remedy(make):
    resource = make()
    with pytest.raises(FingerprintError, match=r"(?s)variable `value`: it holds .*register_digest"):
        digest({"a": Point(resource)})
    getattr(resource, "close", str)()


def test_a_registered_type_counts_by_what_its_function_returns():
    class Connection:
        def __init__(self, address):
            self.address, self.lock = address, threading.Lock()

    register_digest(Connection, lambda connection: connection.address)
    assert digest(Connection("a")) == digest(Connection("a")) != digest(Connection("b"))
