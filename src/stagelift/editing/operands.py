"""The order in which Python evaluates the parts of an expression."""

import ast
import sys
from typing import Any


def operands_of(syntax: Any) -> list[Any]:
    """The expressions directly inside another, in the order of evaluation."""
    if type(syntax) is ast.Dict:
        return [p for pair in zip(syntax.keys, syntax.values, strict=True) for p in pair if p]
    children = (c.value if type(c) is ast.keyword else c for c in ast.iter_child_nodes(syntax))
    return [child for child in children if isinstance(child, ast.expr)]


def always_evaluated(syntax: Any) -> int:
    """At most how many of an expression's operands run whatever their values are."""
    return {ast.BoolOp: 1, ast.IfExp: 1, ast.Compare: 2, ast.Assert: 1}.get(
        type(syntax), sys.maxsize
    )


def dotted_name(syntax: Any) -> str | None:
    """`a.b.c` as text, or None for any other expression."""
    if isinstance(syntax, ast.Attribute):
        base = dotted_name(syntax.value)
        return base and f"{base}.{syntax.attr}"
    return syntax.id if isinstance(syntax, ast.Name) else None


def is_path(syntax: Any) -> bool:
    """Whether an expression only names a value, as `x`, `self.a` and `self.layers[0]` do."""
    if isinstance(syntax, ast.Subscript):
        return isinstance(syntax.slice, ast.Constant) and is_path(syntax.value)
    return isinstance(syntax, ast.Constant) or dotted_name(syntax) is not None
