"""The inferred type of each node, for the program as it stands after the edits."""

import ast
from collections import defaultdict
from typing import TYPE_CHECKING

from stagelift.analysis.types import Inference, Type
from stagelift.analysis.types.lattice import ANYTHING
from stagelift.editing.nodes import Node

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree


def node_types(tree: "SymbolTree", twin: "SymbolTree", inference: Inference) -> dict[Node, Type]:
    """`twin` is what `tree` builds, opened anew. It has the positions that `inference` knows."""
    types = defaultdict[Node, Type](lambda: ANYTHING)
    for node, same in zip(_written(tree), _written(twin), strict=True):
        syntax = same._syntax
        fields = ("target", "value", "test") if isinstance(syntax, ast.stmt) else ()
        syntax = next((getattr(syntax, name) for name in fields if hasattr(syntax, name)), syntax)
        if (known := inference.type_at(syntax)).atoms:
            types[node] = known
    return types


def _written(tree: "SymbolTree") -> list[Node]:
    """The nodes, without the kinds that building can add."""
    return [node for node in tree.nodes() if node.text != "pass" and node.name[:7] != "__get__"]
