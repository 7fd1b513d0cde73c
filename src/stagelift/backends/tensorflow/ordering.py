"""Keeps failures and host calls in program order with everything else.

TensorFlow orders only the operations on one variable, and apart from them those on no variable.
So an assignment could overtake the `assert` that guards it.
"""

from collections.abc import Sequence
from typing import Any

from stagelift.backends.tensorflow import private

_SEEN_OUTSIDE = frozenset({"Assert", "PrintV2", "PyFunc", "EagerPyFunc"})
_FREE = frozenset({"Const", "Placeholder"})


def add_barrier(operation: Any) -> None:
    """Earlier effects finish before `operation` starts, and nothing later starts until it ends."""
    graph = private.default_graph()
    barriers = private.notes(graph).barriers
    if not barriers:
        private.when_traced(lambda: _order(graph))
    barriers.add(operation)


def note_control_flow(operation: Any, graphs: Sequence[Any]) -> None:
    inside = (effect.type for graph in graphs for effect in graph.control_outputs)
    if any(private.notes(g).barriers for g in graphs) or _SEEN_OUTSIDE.intersection(inside):
        add_barrier(operation)


def _order(graph: Any) -> None:
    operations, barriers = graph.get_operations(), private.notes(graph).barriers
    free = _added_to_earlier(operations)
    last, effects, waiting = list[Any](), list[Any](), set[Any]()
    for operation in operations:
        if operation in barriers:
            private.run_after(operation, last + effects)
            last, effects, waiting = [operation], [], {operation}
        elif operation.type not in _FREE and operation not in free:
            if not any(tensor.op in waiting for tensor in operation.inputs):
                private.run_after(operation, last)
            waiting.add(operation)
            if private.is_stateful(operation):
                effects.append(operation)


def _added_to_earlier(operations: list[Any]) -> set[Any]:
    """A gradient gives new inputs to the loop that it differentiates. Those cannot wait for it."""
    seen, pending = set(), []
    for operation in operations:
        pending += [tensor.op for tensor in operation.inputs if tensor.op not in seen]
        seen.add(operation)
    found = set()
    for operation in pending:
        if operation not in found and not private.is_stateful(operation):
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found
