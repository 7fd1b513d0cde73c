"""How deep and how long a function may be, and the stack that a deep one needs."""

import ast
import sys
from typing import Any

from stagelift.errors import SourceError

MAX_DEPTH = 1200  # Each term of a sum, and each arm of an `elif` chain, is a level.
MAX_LINES = 20_000
_FRAMES_PER_LEVEL = 12
_SHALLOW = 25  # levels that Python's usual recursion limit has room for
_SHORT = 60  # columns, in which nothing can nest deep


class TooLarge(SourceError):
    """A function is past a limit."""

    remedy = "split it into smaller functions, or use a loop, `sum` or a table."


def depth_of(tree: ast.AST) -> int:
    """The levels of a tree, less those within short pieces of a line."""
    depth, level = 0, [tree]
    while level := [c for node in level for c in ast.iter_child_nodes(node) if _is_long(c)]:
        depth += 1
    return depth


def _is_long(node: Any) -> bool:
    if hasattr(node, "lineno"):
        width: int = node.end_col_offset - node.col_offset
        return width > _SHORT or node.end_lineno != node.lineno
    return bool(node._fields)


def make_room(tree: ast.AST) -> None:
    """Let recursive passes get through `tree`. The limit is the process's, and so never falls."""
    if (depth := min(depth_of(tree), MAX_DEPTH)) > _SHALLOW:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_LEVEL * depth))


def check_size(node: ast.stmt | ast.expr, qualname: str) -> None:
    lines = (node.end_lineno or 0) - node.lineno + 1
    if lines > MAX_LINES:
        raise TooLarge(f"`{qualname}` has {lines:,} lines, and the limit is {MAX_LINES:,}")
    if (depth := depth_of(node)) > MAX_DEPTH:
        raise TooLarge(
            f"`{qualname}` nests about {depth:,} levels deep, and the limit is {MAX_DEPTH:,}"
        )
