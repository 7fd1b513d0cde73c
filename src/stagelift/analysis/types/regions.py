"""Which steps a staged condition governs, exits included."""

import ast
import bisect
from typing import NamedTuple

from stagelift.analysis.cfg import FlowGraph, Step

_JUMPS = ast.Return | ast.Break | ast.Continue | ast.Raise | ast.Assert


class Region(NamedTuple):
    """The steps from `start` up to `end`. What they assign is staged once flow leaves them."""

    start: int
    end: int
    is_loop: bool = False


class Regions:
    def __init__(self, graph: FlowGraph) -> None:
        self.graph = graph
        self._governed: dict[tuple[Region, int], frozenset[Region]] = {}
        self._jumps = [step for step in graph.steps if isinstance(step.statement, _JUMPS)]
        # The loops and the `try`s that a jump or an exception in a step leaves; innermost last.
        self._around: dict[int, list[ast.AST]] = {}
        for statement, after in graph.after.items():
            if statement in graph.head or hasattr(statement, "handlers"):
                clauses = (getattr(statement, n, None) for n in ("finalbody", "orelse", "handlers"))
                end = next((graph.first[clause[0]] for clause in clauses if clause), after)
                for index in range(graph.first[statement].index + 1, end.index):
                    self._around.setdefault(index, []).append(statement)

    def of(self, statement: ast.AST) -> Region:
        end = self.graph.after[statement].index
        if statement in self.graph.head:
            return Region(self.graph.head[statement].index, end, is_loop=True)
        return Region(self.graph.first[statement].index + 1, end)

    def opened_by(self, step: Step) -> frozenset[Region]:
        """The regions that are staged if the decision that `step` makes is."""
        return self._closure(self.of(step.statement), step.index)

    def catching(self, step: Step) -> frozenset[Region]:
        """The regions that are staged if whether `step` raises is."""
        return frozenset().union(*(self._closure(r, step.index) for r in self._left_by(step, True)))

    def _closure(self, region: Region, start: int) -> frozenset[Region]:
        """`region`, and those that jumps in it, from step `start` on, cut short."""
        start = region.start if region.is_loop else start
        if (region, start) not in self._governed:
            found = {region}
            first, last = (
                bisect.bisect_left(self._jumps, index, key=lambda step: step.index)
                for index in (start, region.end)
            )
            for jump in self._jumps[first:last] if region.start else ():
                raises = isinstance(jump.statement, ast.Raise | ast.Assert)
                for left in self._left_by(jump, raises):
                    if left.start < region.start:
                        found |= self._closure(left, start)
            self._governed[region, start] = frozenset(found)
        return self._governed[region, start]

    def _left_by(self, jump: Step, raises: bool) -> list[Region]:
        around = self._around.get(jump.index, [])
        if raises:
            tries = [i for i, statement in enumerate(around) if statement not in self.graph.head]
            return [self.of(statement) for statement in around[tries[0] :]] if tries else []
        loops = [self.of(statement) for statement in around if statement in self.graph.head]
        if isinstance(jump.statement, ast.Return):
            return [*loops, Region(0, self.graph.exit.index)]
        if isinstance(jump.statement, ast.Continue):
            return [Region(loop.start + 1, loop.end) for loop in loops[-1:]]
        return loops[-1:]
