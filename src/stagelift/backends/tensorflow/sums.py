"""Steers regions and their gradients clear of a fault in TensorFlow's graph optimizer.

It turns `x + x` into `2 * x`. Where `x` is an input of an arm or a loop body, it can tie the
constant to the path that is not taken, and the sum then comes out as an empty tensor:
`tf.cond(test, lambda: 0 + x + x, ...)` shows it. An identity that it may not remove prevents that.
"""

from typing import Any

from stagelift.backends.tensorflow import private

_SUMS = frozenset({"Add", "AddV2", "AddN"})
_CONSTANTS = frozenset({"Const", "Fill", "ZerosLike", "OnesLike"})
_CAPTURED = "a captured tensor"  # Any two of them may turn out to be the same.


def protect(graph: Any) -> None:
    """Called for every graph that becomes a function."""
    if not private.comes_from_region(graph):
        return
    captures = {tensor.op for tensor in graph.internal_captures}
    origin: dict[Any, Any] = {}  # the input that an operation may be simplified to
    pinned = private.notes(graph).pinned
    for node in graph.get_operations():
        if node.type == "Placeholder":
            origin[node] = _CAPTURED if node in captures else node
        elif node.outputs and node.type not in _CONSTANTS and node not in pinned:
            dtype = node.outputs[0].dtype
            sources = {
                i: origin.get(tensor.op)
                for i, tensor in enumerate(node.inputs)
                if tensor.dtype is dtype and tensor.op.type not in _CONSTANTS
            }
            known = list(filter(None, sources.values()))
            if len(sources) == len(known) == 1:
                origin[node] = known[0]
            elif node.type in _SUMS and len(set(known)) < len(known):
                private.pin_operand(node, next(i for i, source in sources.items() if source))
                pinned.add(node)
