"""Builds and inspects the nodes of generated code."""

import ast
from collections.abc import Iterable
from typing import Any

from stagelift.staging.plan import MARK

LOAD, STORE = ast.Load(), ast.Store()
VALUE, FRAME = "sl_value__", "sl_frame__"


def at(node: Any) -> dict[str, Any]:
    return {
        "lineno": node.lineno,
        "col_offset": node.col_offset,
        "end_lineno": node.end_lineno,
        "end_col_offset": node.end_col_offset,
    }


def hook(name: str, node: Any, *arguments: ast.expr) -> ast.Call:
    place = at(node)
    return ast.Call(ast.Constant(MARK + name, **place), list(arguments), [], **place)


def changed(node: Any, **fields: Any) -> Any:
    copy = node.__new__(type(node))
    copy.__dict__ = node.__dict__ | fields
    return copy


def function_of(parameters: Iterable[str], body: ast.expr) -> ast.Lambda:
    place = at(body)
    given = [ast.arg(name, **place) for name in parameters]
    return ast.Lambda(ast.arguments([], given, None, [], [], None, []), body, **place)


def returning(value: ast.expr) -> ast.Return:
    return ast.Return(value, **at(value))


def suspends(node: ast.AST) -> bool:
    kinds = ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith
    return any(isinstance(n, kinds) or getattr(n, "is_async", 0) for n in ast.walk(node))


def is_temporary(node: ast.AST) -> bool:
    return isinstance(node, ast.Call | ast.GeneratorExp)


def is_slice(node: ast.AST) -> bool:
    return type(node) is ast.Subscript and type(node.slice) is ast.Slice


def is_named_twice(source: ast.expr, loop: ast.AST) -> bool:
    """Whether a loop may draw from its own source, as in `for a in it: b = next(it)`."""
    if getattr(getattr(source, "func", None), "id", None) == "enumerate":
        source = next(iter(getattr(source, "args", ())), source)
    if not isinstance(source, ast.Name | ast.Attribute):
        return False
    kind, text = type(source), ast.dump(source)
    return sum(type(node) is kind and ast.dump(node) == text for node in ast.walk(loop)) > 1
