"""Run by test_scaling.py, once for each rank: `with_ddp.py RANK MEETING_FILE`."""

import sys

import torch
from torch import distributed, nn

import stagelift


class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.rare = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        if x.sum() > 10:
            x = self.rare(x)
        while x.norm() > 1:
            x = x / 2 + self.step(x) / 10
        return x


def main(rank, meeting_file):
    distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, batches = Refiner(), torch.tensor([[[30.0, 4.0]], [[1.0, 2.0]]])
    loss = sum(model(batch).sum() for batch in batches) / 2
    expected = torch.autograd.grad(loss, list(model.parameters()))
    converted = stagelift.convert(model)
    staged = [
        torch.compile(converted, fullgraph=True, backend="aot_eager"),
        torch.export.export(converted, (batches[0],)).module(),
    ]
    for module in staged:
        parallel = nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # DDP finds on the second step that a gradient was missing.
            module.zero_grad()
            parallel(batches[rank]).sum().backward()
            torch.testing.assert_close([p.grad for p in module.parameters()], list(expected))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
