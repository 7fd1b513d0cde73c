"""The one worklist solver, on which every dataflow analysis runs."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from stagelift.analysis.cfg import FlowGraph, Step

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Solution(Generic[Fact]):
    """The facts before and after each step, in program order, by `Step.index`."""

    before: list[Fact]
    after: list[Fact]


def solve(
    graph: FlowGraph,
    bottom: Fact,
    join: Callable[[Fact, Fact], Fact],
    transfer: Callable[[Step, Fact], Fact],
    *,
    backward: bool = False,
    along: Callable[[Step, Step, Fact], Fact] | None = None,
) -> Solution[Fact]:
    """The least fixed point. `along(source, target, fact)` refines a fact on one edge.

    Steps are taken in source order (reversed when `backward`), so that code without loops is
    visited once, and a loop settles before what follows it is looked at.
    """
    steps, sign = graph.steps, -1 if backward else 1
    inputs, outputs = [bottom] * len(steps), [bottom] * len(steps)
    pending = sorted(sign * step.index for step in steps)
    queued = [True] * len(steps)
    while pending:
        step = steps[sign * heapq.heappop(pending)]
        queued[step.index] = False
        fact = bottom
        for source in step.targets if backward else step.predecessors:
            arriving = outputs[source.index]
            if along is not None:
                arriving = along(source, step, arriving)
            fact = arriving if fact is bottom else join(fact, arriving)
        inputs[step.index] = fact
        fact = transfer(step, fact)
        if fact != outputs[step.index]:
            outputs[step.index] = fact
            for target in step.predecessors if backward else step.targets:
                if not queued[target.index]:
                    queued[target.index] = True
                    heapq.heappush(pending, sign * target.index)
    return Solution(outputs, inputs) if backward else Solution(inputs, outputs)
