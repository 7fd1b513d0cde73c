"""SL204: shapes that would depend on traced values, which no conversion can give."""

import ast
from collections.abc import Iterator

from stagelift.analysis.types import catalog
from stagelift.analysis.types.lattice import STAGED
from stagelift.reports.rules.facts import Facts, Fault


def faults(facts: Facts, nodes: list[ast.AST]) -> Iterator[Fault]:
    for node in nodes:
        if _selects_by_value(facts, node):
            yield node, "SL204", f"the size of {facts.show(node)} depends on traced values"
        for size in _sizes(facts, node):
            if facts.is_traced(size) or facts.type(size).level == STAGED:
                yield size, "SL204", f"{facts.show(size)} is traced, and is used as a size"


def _indices(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def _sizes(facts: Facts, node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Subscript):
        if any(tensor.framework in ("jax", "") for tensor in facts.type(node.value).tensors):
            slices = [index for index in _indices(node) if isinstance(index, ast.Slice)]
            return [bound for part in slices for bound in (part.lower, part.upper) if bound]
    elif isinstance(node, ast.Call) and node.args:
        module, _, name = facts.callee(node).rpartition(".")
        if module == "jax.numpy" and (name in catalog.CREATORS or name in ("arange", "eye")):
            return getattr(node.args[0], "elts", node.args[:1])
    return []


def _selects_by_value(facts: Facts, node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        masks = (index for index in _indices(node) if isinstance(index, ast.Compare))
        return any(facts.is_traced(mask, "jax") for mask in masks)
    if not isinstance(node, ast.Call) or not node.args or not facts.is_traced(node.args[0]):
        return False
    module, _, name = facts.callee(node).rpartition(".")
    selects = name in catalog.DATA_DEPENDENT_SHAPE or (name == "where" and len(node.args) == 1)
    return (
        module == "jax.numpy"
        and selects
        and not any(k.arg in ("size", "x", None) for k in node.keywords)
    )
