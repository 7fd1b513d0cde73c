"""Train a network that answers as soon as it is confident, and export it with its exits."""

import torch
from torch import nn

import stagelift


class EarlyExit(nn.Module):
    def __init__(self, width=16, depth=3, threshold=0.9):
        super().__init__()
        sizes = [2] + [width] * depth
        self.blocks = nn.ModuleList(nn.Linear(size, width) for size in sizes[:-1])
        self.heads = nn.ModuleList(nn.Linear(width, 2) for _ in range(depth))
        self.threshold = threshold

    def forward(self, x):
        answers = []
        for depth, (block, head) in enumerate(zip(self.blocks, self.heads, strict=True), start=1):
            x = block(x).relu()
            logits = head(x)
            if self.training:
                answers.append(logits)
            elif logits.softmax(-1).max() > self.threshold or depth == len(self.blocks):
                return logits, depth
        return answers


def rings(count):
    points = torch.randn(count, 2)
    return points, (points.norm(dim=1) > 1.2).long()


def train(steps=150):
    torch.manual_seed(0)
    model, (points, labels) = EarlyExit(), rings(256)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        sum(nn.functional.cross_entropy(logits, labels) for logits in model(points)).backward()
        optimiser.step()
    return model.eval()


def export(model):
    return torch.export.export(stagelift.convert(model), (torch.zeros(2),)).module()


def main():
    exported = export(train())
    for point in torch.tensor([[0.0, 0.0], [1.15, 0.0], [0.85, 0.85], [3.0, 1.0]]):
        logits, depth = exported(point)
        print(f"{point.tolist()}: class {logits.argmax()} after {depth} blocks")


if __name__ == "__main__":
    main()
