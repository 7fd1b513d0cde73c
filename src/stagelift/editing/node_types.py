"""The inferred type of each node, for the program as it stands after the edits."""

import ast
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from stagelift.analysis.types import Type, infer
from stagelift.analysis.types.lattice import ANYTHING, union
from stagelift.editing.nodes import Node

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree


def infer_types(
    tree: "SymbolTree", twin: "SymbolTree", built: Any, arguments: Any, keywords: Any
) -> dict[Node, Type]:
    """`twin` is `built` opened anew. Its nodes have the positions that inference reports."""
    inference = infer(built, *arguments, **keywords)
    syntax: Any
    found: dict[tuple[object, ...], list[Type]] = defaultdict(list)
    for frame in inference.frames:
        if frame.code is inference.root.code:
            for syntax, type_ in frame.types.items():
                found[_position(syntax)].append(type_)
    types = defaultdict[Node, Type](lambda: ANYTHING)
    for node, same in zip(_written(tree), _written(twin), strict=True):
        syntax = same._syntax
        fields = ("target", "value", "test") if isinstance(syntax, ast.stmt) else ()
        syntax = next((getattr(syntax, name) for name in fields if hasattr(syntax, name)), syntax)
        if known := found.get(_position(syntax)):
            types[node] = union(known)
    return types


def _written(tree: "SymbolTree") -> list[Node]:
    """The nodes, without the kinds that building can add."""
    return [node for node in tree.nodes() if node.text != "pass" and node.name[:7] != "__get__"]


def _position(syntax: Any) -> tuple[object, ...]:
    return type(syntax), *(getattr(syntax, name, None) for name in ast.expr._attributes)
