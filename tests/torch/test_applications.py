"""Models as people write them, through each way of staging."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagelift
from tests.torch.support import agrees, assert_agrees, compiled, decomposed, exported, in_onnx

WIDTH = 6


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 3) for _ in range(3))

    def forward(self, x):
        for depth, (block, head) in enumerate(zip(self.blocks, self.heads)):
            x = x + block(x)
            logits = head(x)
            confidence, label = logits.softmax(-1).max(-1)
            if confidence.mean().item() > 0.6:
                return {"depth": depth, "label": label, "logits": logits}
        return {"depth": len(self.blocks), "label": label, "logits": logits}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            mask = choice == i
            if mask.any():
                out[mask] = expert(x[mask]) * weight[mask, None]
        return out


class TopTwoExperts(Experts):
    def forward(self, x):
        weights, chosen = torch.topk(F.softmax(self.gate(x), dim=1), 2, dim=-1)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        out, masks = torch.zeros_like(x), F.one_hot(chosen, 3).permute(2, 1, 0)
        for i in range(len(self.experts)):
            rank, token = torch.where(masks[i])
            if token.numel() == 0:
                continue
            out.index_add_(0, token, self.experts[i](x[token]) * weights[token, rank, None])
        return out


class Router(Experts):
    def forward(self, x):
        scores = self.gate(x.mean(0))
        best = scores.argmax()
        return self.experts[best](x) * scores[best].sigmoid()


class Pondering(nn.Module):
    """Adaptive computation time."""

    def __init__(self):
        super().__init__()
        self.cell, self.halt = nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        h, out = x.new_zeros(x.size(0), WIDTH), 0
        total, steps = x.new_zeros(x.size(0)), 0
        running = torch.ones(x.size(0), dtype=torch.bool)
        while running.any() and steps < 6:
            h = self.cell(x, h)
            p = torch.sigmoid(self.halt(h)).squeeze(-1)
            halts = running & (total + p > 0.99)
            p = torch.where(halts, 1 - total, p) * running
            total += p
            out = out + p.unsqueeze(-1) * h
            running = running & ~halts
            steps += 1
        return out, steps


class Suppression(nn.Module):
    """Non-maximum suppression, with a mask."""

    def forward(self, x):
        low, scores = x[:, :2].tanh(), x[:, 4]
        high = low + 1 + x[:, 2:4].sigmoid()
        area = (high - low).prod(1)
        alive, keep = torch.ones_like(scores, dtype=torch.bool), []
        for i in scores.argsort(descending=True)[:4]:
            if not alive[i]:
                continue
            keep.append(i)
            common = (torch.min(high, high[i]) - torch.max(low, low[i])).clamp(min=0).prod(1)
            alive &= common / (area + area[i] - common) < 0.2
        return scores[torch.stack(keep)]


class ShrinkingSuppression(nn.Module):
    """The same, with a list of candidates that gets shorter."""

    def forward(self, x):
        order, keep = x[:, 0].argsort(descending=True), []
        while order.numel() > 0:
            stagelift.loop_options(max_iterations=16)
            best, rest = order[0], order[1:]
            keep.append(best.item())
            order = rest[(x[rest] - x[best]).abs().mean(1) > 1.0]
        return x[torch.tensor(keep)]


class Speller(nn.Module):
    """A recurrent decoder that stops at its end token."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(5, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, 5, bias=False)

    def forward(self, x):
        state, token, steps = (x[:1], x[1:2]), torch.tensor([1]), []
        for _ in range(5):
            state = self.cell(self.embed(token), state)
            logits = self.out(state[0])
            steps.append(logits)
            token = logits.argmax(dim=-1)
            if token.item() % 2 == 0:
                break
        return torch.cat(steps).log_softmax(-1), len(steps)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        y = self.linear(x)
        if y.std() > 0.5:
            y = self.norm(y)
            if self.training:
                with torch.no_grad():
                    if self.seen == 0:
                        self.average.copy_(x.mean(0))
                    else:
                        self.average.lerp_(x.mean(0), 0.1)
                    self.seen += 1
        return y - self.average


class Sinkhorn(nn.Module):
    def forward(self, x):
        kernel = torch.exp(-(x.tanh() ** 2))
        u, error, rounds = torch.ones(len(x)), float("inf"), 0
        while error > 1e-2 and rounds < 20:
            v = 1 / (u @ kernel)
            new = WIDTH / len(x) / (kernel @ v)
            error, u = torch.norm(new - u).item(), new
            rounds += 1
        return u[:, None] * kernel * v


class Pruning(nn.Module):
    """Attention over the tokens that matter, in chunks where there are many."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, x):
        if x.abs().max() > 2:
            x = self.layer(x[None])[0]
        elif x.size(0) > 4:
            x = x / x.norm(dim=-1, keepdim=True)
        total = torch.zeros(WIDTH)
        for start in range(0, x.size(0), 2):
            total = total + x[start : start + 2].sum(0) ** 2
        return total


class Detector(nn.Module):
    """What it does with the boxes that it finds would fail where there are none."""

    def forward(self, x):
        boxes = x[x[:, 0] > 0.5]
        if boxes.numel() == 0:
            return x.sum(0), -1
        scores = boxes[:, 0] / boxes[:, 0].max()
        return boxes[0] * scores.sum(), scores.argmax()


MODELS = EarlyExit, Experts, TopTwoExperts, Router, Pondering, Suppression, ShrinkingSuppression
MODELS += Speller, Averaging, Sinkhorn, Pruning, Detector
ROWS = ({0: torch.export.Dim("rows", min=4, max=16)},)
WAYS = {
    "exported": {"stage": exported, "gradients": True},
    "decomposed": {"stage": decomposed, "gradients": True},
    "any_rows": {"stage": exported, "dynamic_shapes": ROWS},
    "in_onnx": {"stage": in_onnx, "dynamic_shapes": ROWS},
    "compiled": {"stage": compiled, "gradients": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", MODELS)
def test_agrees_with_eager(kind, way):
    torch.manual_seed(0)
    model = kind().train(way != "in_onnx")
    rows = (5, 4, 9, 5) if "dynamic_shapes" in WAYS[way] else (5,) * 4
    inputs = [scale * torch.randn(n, WIDTH) for n, scale in zip(rows, (1, 0.1, 4, 0.7))]
    assert_agrees(model, *inputs, **WAYS[way])


def test_a_loop_that_ends_when_nothing_changes():
    @agrees([8.0, 3.0], [0.0, 1.0])
    def _(x):
        for step in range(9):
            last, x = x, (x / 2).ceil()
            if torch.allclose(last, x) and x.equal(last):
                break
        return x, step


def test_a_cache_that_starts_as_none():
    @agrees([8.0, 3.0], [0.0, 1.0], stage=exported)
    def _(x):
        cache = None
        for _ in range(5):
            cache = x[None] if cache is None else torch.cat([cache, x[None]])
            if (x := x / 2).max() < 1:
                break
        return cache


def test_data_cannot_be_replaced_in_a_branch():
    def program(x):
        y = x * 1
        if x.sum() > 0:
            y.data = x * 2
        return y

    with pytest.raises(stagelift.StagingError, match="`data`"):
        assert_agrees(program, [1.0])


def test_distributions_check_their_arguments_when_the_graph_runs():
    def program(x):
        normal = torch.distributions.Normal(x, x[0], validate_args=True)  # Dynamo turns it off.
        return normal.log_prob(x * 2), torch.distributions.Categorical(logits=x).entropy()

    graph = assert_agrees(program, [1.0, 2.0], [3.0, -1.0], stage=exported, gradients=True)
    with pytest.raises(RuntimeError, match="Expected parameter scale"):
        graph(torch.tensor([-1.0, 2.0]))
