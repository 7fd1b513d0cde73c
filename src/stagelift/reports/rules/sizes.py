"""SL204: shapes that would depend on traced values."""

import ast
from collections.abc import Iterator

from stagelift.analysis.accesses import only_iterated
from stagelift.analysis.types import catalog
from stagelift.analysis.types.flow import COUNTS
from stagelift.analysis.types.lattice import STAGED
from stagelift.reports.rules.facts import Facts, Fault


def faults(facts: Facts, nodes: list[ast.AST]) -> Iterator[Fault]:
    for node in nodes:
        if not isinstance(node, (ast.Subscript, ast.Call)):
            continue
        if _selects_by_value(facts, node):
            yield node, "SL204", f"the size of {facts.show(node)} depends on traced values"
        elif size := next((s for s in _sizes(facts, node) if _is_traced(facts, s)), None):
            if _is_only_iterated(facts, node):
                continue
            yield size, "SL204", f"{facts.show(size)} is traced, and is used as a size"


def _is_only_iterated(facts: Facts, node: ast.AST) -> bool:
    """Converted code loops over the rows of a slice, and never makes the slice."""
    if facts.frame.mode != "converted" or type(getattr(node, "slice", None)) is not ast.Slice:
        return False
    return any(node in only_iterated(user) for user in ast.walk(facts.code.node))


def _is_traced(facts: Facts, size: ast.expr) -> bool:
    type_ = facts.type(size)
    if type_.level < STAGED:
        return facts.is_traced(size)
    unrolls = type_.why and any(link.text.endswith(COUNTS) for link in type_.why.chain())
    return not unrolls and getattr(type_.only, "constant", None) is None


def _indices(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def _sizes(facts: Facts, node: ast.Subscript | ast.Call) -> list[ast.expr]:
    if isinstance(node, ast.Subscript):
        if not any(tensor.framework in ("jax", "") for tensor in facts.type(node.value).tensors):
            return []
        slices = [index for index in _indices(node) if isinstance(index, ast.Slice)]
        return [bound for part in slices for bound in _bounds(facts, node, part) if bound]
    module, _, name = facts.callee(node).rpartition(".")
    if module == "jax.numpy" and (name in catalog.CREATORS or name in ("arange", "eye")):
        shape = node.args[:1]
    elif name == "reshape" and (module == "jax.numpy" or facts.is_traced(node, "jax")):
        shape = node.args[1:2] if module else node.args
    else:
        return []
    return [size for part in shape for size in getattr(part, "elts", [part])]


def _bounds(facts: Facts, node: ast.Subscript, part: ast.Slice) -> list[ast.expr | None]:
    """What decides the size of a slice. Converted code reads `x[i : i + size]` at any `i`."""
    match part:
        case ast.Slice(ast.Name(start), ast.BinOp(ast.Name(same), ast.Add(), size), None):
            updates = getattr(node.value, "attr", "") == "at"
            if start == same and facts.frame.mode == "converted" and not updates:
                return [size]
    return [part.lower, part.upper]


def _selects_by_value(facts: Facts, node: ast.Subscript | ast.Call) -> bool:
    if isinstance(node, ast.Subscript):
        return any(facts.is_traced(i, "jax") and _is_mask(facts, i) for i in _indices(node))
    if not node.args or not facts.is_traced(node.args[0]):
        return False
    module, _, name = facts.callee(node).rpartition(".")
    selects = name in catalog.DATA_DEPENDENT_SHAPE or (name == "where" and len(node.args) == 1)
    sized = any(keyword.arg in ("size", "x", None) for keyword in node.keywords)
    return module == "jax.numpy" and selects and not sized


def _is_mask(facts: Facts, node: ast.AST, depth: int = 0) -> bool:
    match node:
        case ast.UnaryOp(ast.Invert(), operand):
            return _is_mask(facts, operand, depth)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            return _is_mask(facts, left, depth) and _is_mask(facts, right, depth)
        case ast.Name(name) if depth < 2 and len(facts.code.scope.bindings.get(name, ())) == 1:
            [target] = facts.code.scope.bindings[name]
            statements = (step.statement for step in facts.code.graph.steps)
            values = (s.value for s in statements if type(s) is ast.Assign and target in s.targets)
            return any(_is_mask(facts, value, depth + 1) for value in values)
    return isinstance(node, ast.Compare)
