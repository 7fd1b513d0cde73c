import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagelift
from stagelift import EditError, edit
from tests.editing.support import names


def gate(x):
    return x * torch.sigmoid(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.linear(x)
        self.relu(y)
        return gate(self.mix(x, y))

    def mix(self, x, y):
        total = x + y
        return F.relu(total)


class Scaled(Block):
    def forward(self, x):
        self.__last = x.detach()
        return super().forward(x) * self.__last.numel()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.blocks = nn.ModuleList([Block(), Block(), Scaled()])
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 2), "b": nn.Linear(4, 3)})

    def forward(self, x):
        x = self.stem(x)
        for i, block in enumerate(self.blocks):
            x = block(x)
        if self.training:
            x = F.dropout(x, 0.0)
        return torch.cat([head(x) for head in self.heads.values()], -1)

    def describe(self):
        return f"{len(self.blocks)} blocks"


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


X = torch.linspace(-2, 2, 12).reshape(3, 4)


def test_find_reaches_containers_methods_helpers_and_base_classes(net):
    tree = edit(net)
    assert [node.path for node in tree.find(nn.Linear)] == [
        *("stem.0", "block[0].linear", "block[1].linear", "block[2].forward.linear", "head")
    ]
    assert tree["block"].callees == list(net.blocks)
    assert len(tree.find(torch.sigmoid)) == 3
    assert names(tree.inputs) == ["x"]
    assert names(tree["block[0].mix"].providers) == ["x", "relu"]


def test_editing_one_instance_leaves_the_others(net):
    tree, before = edit(net), net(X)
    tree.replace(tree["block[1].gate.sigmoid"], torch.tanh)
    built = tree.build()
    same = [torch.equal(new(X), old(X)) for new, old in zip(built.blocks, net.blocks, strict=True)]
    assert same == [True, False, True]
    assert torch.equal(net(X), before)
    assert not torch.equal(built(X), before)


def test_rewrite_reaches_every_subtree(net):
    tree = edit(net)
    assert tree.rewrite(lambda a, b: F.relu(input=a + b), lambda a, b: F.gelu(a + b)) == 3
    assert tree.rewrite(lambda v: v * torch.sigmoid(v), F.silu) == 3
    built = tree.build()
    for block in net.blocks:
        block.mix = lambda x, y: F.gelu(x + y)
    torch.testing.assert_close(built(X), net(X))


def test_a_pattern_can_ask_for_a_class_of_layer(net):
    def pattern(x, linear: nn.Linear, norm: nn.BatchNorm1d):
        return norm(linear(x))

    tree = edit(net)
    assert tree.rewrite(pattern, lambda x, linear, norm: linear(x)) == 1
    assert torch.equal(tree.build().stem(X), net.stem[0](X).tanh())


def test_a_built_module_is_a_whole_and_separate_module(net):
    calls = []
    net.stem.register_forward_hook(Recorder(calls).hook)
    tree = edit(net)
    tree.apply(tree["stem"], nn.Dropout(0.5))
    tree.apply(tree["cat"], torch.add, nn.Parameter(torch.zeros(5)))
    tree.apply(tree["cat"], torch.mul, torch.ones(5))
    built = tree.build()
    assert isinstance(built, Net) and built.describe() == "3 blocks"
    assert set(built.state_dict()) ^ set(net.state_dict()) == {"parameter"}
    assert torch.equal(built(X), net(X))
    assert len(calls) == 2
    state = copy.deepcopy(net.state_dict())
    assert not torch.equal(built.train()(X), built(X))
    assert not net.training and not net.stem.training
    torch.testing.assert_close(net.state_dict(), state)
    assert built.double().eval()(X.double()).dtype == torch.float64
    assert tree.build(share_weights=True).stem[0].weight is net.stem[0].weight


class Recorder:
    def __init__(self, calls):
        self.calls = calls

    def hook(self, module, inputs, output):
        self.calls.append(output)


def test_a_module_edited_twice_pickles(net):
    tree = edit(net)
    tree.replace(tree["block[2].forward.gate.sigmoid"], torch.cos)
    tree.replace(tree.find(nn.Tanh)[0], nn.Softsign())
    tree = edit(tree.build())
    [node] = tree.find(torch.cos)
    tree.apply(node, torch.abs)
    tree.bypass(tree.find(nn.BatchNorm1d)[0])
    built, file = tree.build(), io.BytesIO()
    torch.save(built, file)
    file.seek(0)
    for twin in (
        torch.load(file, weights_only=False),
        pickle.loads(pickle.dumps(built)),
        copy.deepcopy(built),
    ):
        assert torch.equal(twin(X), built(X))
        assert torch.equal(twin.stem(X), F.softsign(net.stem[0](X)))
        assert len(edit(twin).find(torch.abs)) == 1
    assert [type(layer) for layer in built.stem] == [type(layer) for layer in net.stem]
    with pytest.raises(EditError, match="cannot be sliced"):
        built.stem[:2]


def test_a_helper_cannot_hide_a_module_from_its_model(net):
    tree = edit(net)
    with pytest.raises(EditError, match="could not hold the Linear"):
        tree.replace(tree["block[0].gate.sigmoid"], nn.Linear(4, 4))
    with pytest.raises(EditError, match="would break"):
        tree["stem"].subtree.add_input("extra")


def test_a_function_that_calls_an_outside_module(net):
    def run(x):
        return net(x).sum()

    tree = edit(run)
    tree.bypass(tree.find(nn.Tanh)[0])
    expected = copy.deepcopy(net)
    expected.stem[2] = nn.Identity()
    assert tree.build()(X) == expected(X).sum() != run(X)


def test_dead_code_knows_torch():
    class Wasteful(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            with torch.no_grad():
                a = torch.relu(self.linear(x))
            b = self.norm(x)
            c = torch.randn(3)
            d = F.dropout(x)
            e = F.relu(x, inplace=True)
            f = F.relu(x, True)
            g = F.leaky_relu(x, **self.options)
            return x

    tree = edit(Wasteful())
    assert tree.remove_dead_code() == 1
    assert "a = " not in tree.source()


@pytest.mark.parametrize("model", [Block(), nn.LayerNorm(4), F.relu])
def test_a_fingerprint_sees_the_edit(model):
    def digest(factor):
        tree = edit(model)
        tree.apply(tree.outputs[0], torch.mul, factor)
        built = tree.build()
        return stagelift.fingerprint(built), stagelift.fingerprint(lambda x: built(x))

    assert digest(2) == digest(2)
    assert not set(digest(2)) & set(digest(3))
