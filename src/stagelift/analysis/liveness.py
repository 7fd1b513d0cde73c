"""Which variables may still be read."""

import operator

from stagelift.analysis.accesses import Accesses
from stagelift.analysis.cfg import Step
from stagelift.analysis.dataflow import solve


class Liveness:
    """Liveness by direct reads. What closures may read later is in `Accesses.captured`."""

    def __init__(self, accesses: Accesses) -> None:
        self._bits = {name: 1 << i for i, name in enumerate(accesses.scope.bindings)}
        read, killed = [], []
        for access in accesses.by_step:
            read.append(self._mask({name.id for name in access.reads}))
            killed.append(self._mask({w.name for w in access.writes if w.kind != "maybe"}))

        # A step that raises has not written. So what its handler reads goes past it, in high bits.
        width = len(self._bits)
        low = (1 << width) - 1

        def along(target: Step, step: Step, live: int) -> int:
            return live << width if target is step.on_error else live

        def transfer(step: Step, live: int) -> int:
            return live & low & ~killed[step.index] | live >> width | read[step.index]

        graph = accesses.graph
        self._before = solve(graph, 0, operator.or_, transfer, backward=True, along=along).before

    def _mask(self, names: set[str]) -> int:
        return sum(self._bits.get(name, 0) for name in names)

    def is_live_before(self, step: Step, name: str) -> bool:
        return bool(self._before[step.index] & self._bits.get(name, 0))
