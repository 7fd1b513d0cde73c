"""Insert fake quantisation into a model with a data-dependent loop, then export it."""

import torch
from torch import nn

import stagelift
from stagelift.editing import SymbolTree


class Refiner(nn.Module):
    """Refines a state until it settles. `torch.fx` cannot trace this."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.update = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        drive = self.embed(x)
        state = torch.zeros_like(drive)
        for _ in range(20):
            new = torch.tanh(0.5 * self.update(state) + drive)
            change = (new - state).abs().max()
            state = new
            if change < 0.05:  # settled
                break
        return self.head(state)


def fake_quantise(x: torch.Tensor, scale: float) -> torch.Tensor:
    """Round to 8 bits, and let the gradient pass straight through."""
    rounded = torch.clamp(torch.round(x / scale), -128, 127) * scale
    return x + (rounded - x).detach()


def quantise_linear_layers(model: nn.Module, scale: float = 1 / 32) -> SymbolTree:
    tree = stagelift.edit(model)
    for node in tree.find(nn.Linear):
        tree.apply(node, fake_quantise, scale=scale)
    return tree


def export(model: nn.Module, example: torch.Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(stagelift.convert(model), (example,))


def main() -> None:
    tree = quantise_linear_layers(Refiner().eval())
    print(tree.diff())
    quantised = tree.build()
    program = export(quantised, torch.randn(3, 4))
    x = torch.randn(3, 4)
    print("largest difference:", (program.module()(x) - quantised(x)).abs().max().item())


if __name__ == "__main__":
    main()
