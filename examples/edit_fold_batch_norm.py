"""Fold each BatchNorm of a ResNet into the convolution before it."""

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import stagelift
from stagelift.editing import SymbolTree


def fold_batch_norm(model: nn.Module) -> SymbolTree:
    """`model` must be in evaluation mode, since the running statistics become constants."""
    tree = stagelift.edit(model)
    for norm in tree.find(nn.BatchNorm2d):
        match norm.providers:
            # Folding changes the convolution's output, so nothing else may read it.
            case [conv] if isinstance(conv.callee, nn.Conv2d) and conv.users == [norm]:
                with tree.transaction():
                    tree.set_module(conv, fuse_conv_bn_eval(conv.callee, norm.callee))
                    tree.set_module(norm, nn.Identity())  # Its weights leave the state_dict.
                    tree.bypass(norm)
    return tree


def main() -> None:
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model = ResNetModel(config).eval()
    tree = fold_batch_norm(model)
    print(tree.diff())
    images = torch.randn(1, 3, 64, 64)
    folded, original = (net(images).last_hidden_state for net in (tree.build(), model))
    print("largest difference:", (folded - original).abs().max().item())


if __name__ == "__main__":
    main()
