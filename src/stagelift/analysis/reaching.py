"""Which writes a read can see."""

import operator

from stagelift.analysis.accesses import Accesses, Write
from stagelift.analysis.cfg import Step
from stagelift.analysis.dataflow import solve


class ReachingDefinitions:
    def __init__(self, accesses: Accesses) -> None:
        self._writes = [write for access in accesses.by_step for write in access.writes]
        self._of_name: dict[str, int] = {}
        bits = {write: 1 << i for i, write in enumerate(self._writes)}
        for write, bit in bits.items():
            self._of_name[write.name] = self._of_name.get(write.name, 0) | bit

        def transfer(step: Step, reaching: int) -> int:
            for write in accesses.by_step[step.index].writes:
                if write.kind != "maybe":
                    reaching &= ~self._of_name[write.name]
                reaching |= bits[write]
            return reaching

        self._solution = solve(accesses.graph, 0, operator.or_, transfer)

    def reaching(self, step: Step, name: str) -> list[Write]:
        """The writes of `name` that can be the latest when `step` starts, in source order."""
        mask = self._solution.before[step.index] & self._of_name.get(name, 0)
        found = []
        while mask:
            found.append(self._writes[mask.bit_length() - 1])
            mask ^= 1 << mask.bit_length() - 1
        return found[::-1]
