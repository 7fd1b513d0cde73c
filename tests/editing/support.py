import itertools
import linecache
import sys
import textwrap
from importlib.util import find_spec
from unittest.mock import MagicMock

from stagelift import edit

_FILES = itertools.count()


def load(source, name="f", **names):
    """Run source as a module that has a file, and return one of its names."""
    source = textwrap.dedent(source).lstrip("\n")
    filename = f"<program {next(_FILES)}>"
    lines = [line + "\n" for line in source.removesuffix("\n").split("\n")]
    linecache.cache[filename] = (len(source), None, lines, filename)
    namespace = {"__name__": "program", **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def tree_of(source, **names):
    return edit(load(source, **names))


def small_resnet():
    """timm's ResNet. timm imports torchvision, which its models do not need."""
    parts = ["", ".ops", ".ops.misc", ".datasets", ".transforms", ".transforms.functional"]
    absent = [] if find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    for name in absent:
        sys.modules[name] = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
    try:
        import timm
    finally:
        for name in absent:
            del sys.modules[name]
    return timm.create_model("resnet18", num_classes=5, channels=(8, 8, 16, 16), drop_rate=0.2)


def small_distilbert():
    from transformers import DistilBertConfig, DistilBertModel

    return DistilBertModel(
        DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    )


def names(nodes):
    return [node.name for node in nodes]


def text(source):
    return textwrap.dedent(source).lstrip("\n")
