"""Verdicts on tests of what the frameworks' wider libraries give. A comment marks each one."""

import re

import numpy as np
import pytest

import stagelift
from stagelift.analysis.types import infer_source
from stagelift.reports.explanation import Report
from stagelift.source import read_file
from tests.types.soundness import load

JAX = """
import jax, jax.numpy as jnp, optax, flax.linen as nn
from flax import nnx, struct

class Halting(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        if nn.Dense(1)(x)[0] > 0: x = -x  # staged
        if train: x = 2 * x  # python
        return x

@struct.dataclass
class World:
    position: jax.Array
    size: int
    def step(self, x):
        return self.replace(position=self.position + x)

model, optimiser, count = Halting(), optax.adam(0.1), nnx.Variable(jnp.zeros(()))

def f(x, world: World):
    if model.apply({}, x).sum() > 0: pass  # staged
    updates, _ = optimiser.update(x, optimiser.init(x))
    if updates[0] > 0: pass  # staged
    if optax.global_norm(x) > 1: pass  # staged
    if jnp.linalg.eigh(jnp.diag(x)).eigenvalues[0] < 0: pass  # staged
    if count.value > 3: pass  # staged
    if world.step(x).position[0] > 0: pass  # staged
    if world.size > 2: pass  # python
    if jax.tree.structure(x) == jax.tree.structure(1): pass  # unknown

examples = jnp.ones(3), World(jnp.ones(3), 3)
"""

TORCH = """
import torch
from torch import nn
from torch.distributions import Categorical

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.norm = nn.ModuleDict({"a": nn.Linear(2, 1)}), nn.BatchNorm1d(2)
    def forward(self, x):
        if self.heads["a"](x) > 0: pass  # staged
        if self.norm.running_mean.sum() > 0: pass  # staged
        for weight in self.parameters():  # python
            if weight.norm() > 1: pass  # staged
        if Categorical(logits=x).sample() == 0: pass  # staged

net, examples = Net(), (torch.ones(2),)
def f(x):
    net(x)
"""

UNREAD = """
import keras, tensorflow as tf
from elsewhere import Base

class Gate(keras.Layer):
    def __init__(self):
        self.bias = self.add_weight(shape=())
    def call(self, x):
        if self.bias > 0: pass  # staged
        return x

class Options(Base):
    pass

def f(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(Gate()(x))
    if tape.gradient(loss, x) > 0: pass  # staged
    if Options().inherited: pass  # unknown
"""


def assert_verdicts(source, report):
    lines = enumerate(source.splitlines(), 1)
    marks = {number: mark for number, line in lines for mark in re.findall(r"# (\w+)", line)}
    assert {site.line: site.verdict for site in report.sites if site.kind != "call"} == marks


@pytest.mark.parametrize("source", [JAX, TORCH, UNREAD], ids=["jax", "torch", "tensorflow"])
def test_from_a_file(source, tmp_path):
    (path := tmp_path / "m.py").write_text(source)
    assert_verdicts(source, Report(infer_source(read_file(path), "f")))


@pytest.mark.parametrize("source", [JAX, TORCH], ids=["jax", "torch"])
def test_from_live_objects(source):
    module = load(source)
    assert_verdicts(source, stagelift.explain(module.f, *module.examples))


def test_a_loop_that_takes_attributes_of_a_library_settles():
    arms = "".join(f"        if n == {i}: part = part.a{i}\n" for i in range(8))
    source = f"import os\ndef f(n):\n    part = os\n    while n:\n{arms}    return part\n"
    report = stagelift.explain(load(source).f, 3)
    assert report.type_of("part", len(source.splitlines())).verdict == "unknown"


FORWARDING = """
import functools

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        options["calls"] = 1
        return function(*args, **options)
    return wrapper

@logged
@logged
def f(x, mask=None, train=False, scale=1, calls=0):
    if mask.any(): pass  # staged
    if train: pass  # python
    if scale > calls: pass  # python
"""


def test_keywords_keep_their_types_through_decorators():
    x = np.ones(3)
    assert_verdicts(FORWARDING, stagelift.explain(load(FORWARDING).f, x, mask=x, train=True))


@pytest.mark.slow
def test_the_options_of_a_hugging_face_model_are_python():
    from tests.editing.support import small_distilbert

    model = small_distilbert()
    report = stagelift.explain(model, np.ones((1, 4), int))
    verdicts = [site.verdict for site in report.listings[0].sites if site.kind == "if"]
    assert verdicts and set(verdicts) == {"python"}
