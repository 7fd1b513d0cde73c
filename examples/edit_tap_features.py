"""Tap intermediate features of a Hugging Face model, also where no forward hook can reach."""

from collections.abc import Callable

import torch
from torch import nn
from transformers import DistilBertConfig, DistilBertModel

import stagelift

Features = dict[str, torch.Tensor]


def recorder(features: Features) -> Callable[[torch.Tensor, str], torch.Tensor]:
    def record(value: torch.Tensor, name: str) -> torch.Tensor:
        features[name] = value.detach()
        return value

    return record


def tap_residual_sums(model: nn.Module) -> tuple[nn.Module, Features]:
    """A copy of `model` that records each `a + b` that goes into a LayerNorm."""
    features: Features = {}
    record = recorder(features)
    tree = stagelift.edit(model)
    for norm in tree.find(nn.LayerNorm):
        for source in norm.providers:
            if source.kind == "operator":
                tree.apply(source, record, norm.path)
    return tree.build(share_weights=True), features


def main() -> None:
    model = DistilBertModel(DistilBertConfig(n_layers=2)).eval()
    tapped, features = tap_residual_sums(model)
    tapped(torch.tensor([[101, 7592, 2088, 102]]))
    for name, value in features.items():
        print(name, tuple(value.shape))


if __name__ == "__main__":
    main()
