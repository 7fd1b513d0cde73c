"""Real models, rebuilt with no edit and with a harmless edit in every subtree."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from stagelift import edit
from stagelift.source import source_of
from tests.editing.support import small_distilbert, small_resnet


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=1))


def floats(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def tokens():
    return [torch.randint(2, 50, (2, 7))]


MODELS = {
    "transformer": (
        lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True),
        floats((2, 5, 8), (2, 4, 8)),
    ),
    "rnn": (lambda: nn.RNN(4, 6, 2, dropout=0.3), floats((5, 2, 4))),
    "lstm": (lambda: nn.LSTM(4, 6, 2, bidirectional=True), floats((5, 2, 4))),
    "gru": (lambda: nn.GRU(4, 6), floats((5, 2, 4))),
    "lstm_cell": (lambda: nn.LSTMCell(4, 6), floats((2, 4))),
    "batch_norm": (lambda: nn.BatchNorm2d(4, momentum=None), floats((3, 4, 5, 5))),
    "instance_norm": (
        lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        floats((3, 4, 5)),
    ),
    "layer_norm": (lambda: nn.LayerNorm(4), floats((3, 4))),
    "group_norm": (lambda: nn.GroupNorm(2, 4), floats((3, 4, 5))),
    "rms_norm": (lambda: nn.RMSNorm(4), floats((3, 4))),
    "resnet": (small_resnet, floats((2, 3, 32, 32))),
    "distilbert": (small_distilbert, tokens),
    "gpt2": (gpt2, tokens),
}
VISITS = []


def visit(path):
    VISITS.append(path)


def run(model, inputs):
    torch.manual_seed(0)
    model.zero_grad()
    outputs = [leaf for leaf in tree_leaves(model(*inputs)) if isinstance(leaf, torch.Tensor)]
    sum(output.square().sum() for output in outputs).backward()
    return outputs, [p.grad for p in model.parameters()], model.state_dict()


def assert_matches(built, model, inputs):
    assert list(built.state_dict()) == list(model.state_dict())
    for training in (True, False):
        got, want = run(built.train(training), inputs), run(model.train(training), inputs)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_rebuilt_model_matches_the_original(name):
    make, make_inputs = MODELS[name]
    model, inputs = make(), make_inputs()
    classes = [type(module) for module in model.modules()]
    tree = edit(model)
    assert tree.source() == source_of(tree.function).text
    assert tree.diff() == ""
    assert_matches(tree.build(), model, inputs)

    trees = [tree, *tree.subtrees()]
    for subtree in trees:
        first = next(node for node in subtree.nodes() if node.kind != "input")
        while first.parent is not None:
            first = first.parent
        subtree.insert(visit, subtree.path, before=first)
    built = tree.build()
    assert_matches(built, model, inputs)
    assert [type(module) for module in model.modules()] == classes

    # Every module that runs must have been reached, and must run its edited code.
    ran, copied = set(), copy.deepcopy(built).train()
    for module in copied.modules():
        module.register_forward_hook(lambda module, *_: ran.add(module))
    VISITS.clear()
    copied(*inputs)
    assert all(type(module) not in classes for module in ran)
    assert len(set(VISITS)) >= len(ran)
    assert_matches(pickle.loads(pickle.dumps(built)), model, inputs)
