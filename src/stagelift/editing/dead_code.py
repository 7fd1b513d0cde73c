"""Remove the statements that nothing depends on. What is not known to be pure stays."""

import ast
import math
import sys
from collections.abc import Collection
from typing import Any

from stagelift.analysis.scopes import REFLECTIVE, walk_scope
from stagelift.editing.calls import positional_names
from stagelift.editing.flow import writes_seen_by
from stagelift.editing.layout import header_parts
from stagelift.editing.nodes import Node
from stagelift.editing.objects import UNKNOWN, class_attribute, is_torch
from stagelift.editing.program import Program
from stagelift.editing.resolving import callees_of, values_of
from stagelift.editing.structure import Line, accesses_in
from stagelift.source import is_edited

_BUILTINS = (abs, bool, divmod, float, int, isinstance, len, pow, range, round, slice, str, type)
_LIBRARIES = ("math", "jax.numpy", "jax.nn", "torch.nn.functional", "torch")
# In those libraries, but with an effect: on files, on settings, or on an argument.
_IMPURE = frozenset({"save", "savez", "load", "fromfile", "fromiter", "set_printoptions"})
_DRAWING = (math.fsum, math.prod, math.dist, getattr(math, "sumprod", None))  # from any iterator
_STATEFUL_OPERATORS = ("norm", "embedding", "attention", "fused", "quant", "assert", "lstm", "gru")
_STATELESS_LAYERS = ("linear", "conv", "normalization", "pooling", "flatten", "activation")
_PURE_SYNTAX = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Lambda, ast.NamedExpr),
    *(ast.Tuple, ast.List, ast.Dict, ast.Set, ast.JoinedStr, ast.FormattedValue),
    *(ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass, ast.cmpop),
)


def remove_dead_code(program: Program, pure: Collection[object]) -> int:
    if not REFLECTIVE.isdisjoint(program.root.reads):
        return 0
    lines = [line for line in program.lines() if line is not program.header]
    # A swallowed exception can skip the write that seems to hide an earlier one.
    skippable = {name for line in lines if _may_swallow(line) for name in line.keys()[1]}
    live, pending = set[Line](), [line for line in lines if not _is_removable(program, line, pure)]
    for name in skippable:
        pending += (write.node._line for write in accesses_in(program.root, name, written=True))
    while pending:
        line = pending.pop()
        if line not in live and line is not program.header:
            live.add(line)
            pending += (line.block.header, *line.clauses)
            reads = (access for access in line.accesses if access.kind == "read")
            pending += (write.node._line for read in reads for write in writes_seen_by(read))
    dead = [line for line in lines if line not in live and line.head is line]
    dead = [line for line in dead if line.block.header in live or line.block is program.root]
    dead = [line for line in dead if not isinstance(line.syntax, ast.Pass)]
    for line in reversed(dead):
        program.remove(line)
    return len(dead)


def _is_removable(program: Program, line: Line, pure: Collection[object]) -> bool:
    if isinstance(line.syntax, ast.Expr) and isinstance(line.syntax.value, ast.Constant):
        return False  # A string that serves as a comment.
    # A loop may consume an iterator or never end; code under `try` may be there to raise.
    if line.form and not line.head.form.startswith("if"):
        return False
    if any(header.head.form == "try:" or _may_swallow(header) for header in line.enclosers()):
        return False
    for write in line.accesses:
        if write.kind != "read" and (write.kind != "bind" or not program.is_local(write.name)):
            return False
    for syntax in walk_scope(header_parts(line.syntax) if line.form else [line.syntax]):
        if not isinstance(syntax, _PURE_SYNTAX) or _unpacks(syntax):
            return False
        if isinstance(syntax, ast.Attribute) and _is_computed(line.node, syntax):
            return False
    return all(_is_pure_call(node, pure) for node in line.nodes if node.kind == "call")


def _may_swallow(header: Line) -> bool:
    """Whether this is a `with` of anything but PyTorch's modes, which let exceptions through."""
    if header.form != "with _:":
        return False
    calls = [getattr(item.context_expr, "func", None) for item in header.syntax.items]
    managers = [manager for call in calls for manager in values_of(header.node, call)]
    return not all(getattr(m, "__module__", "").startswith("torch.a") for m in managers)


def _unpacks(syntax: ast.AST) -> bool:
    """Unpacking can consume an iterator, and so can `in`."""
    if isinstance(syntax, ast.Compare):
        pairs = zip(syntax.ops, syntax.comparators, strict=True)
        return any(isinstance(op, ast.In | ast.NotIn) and not hasattr(x, "elts") for op, x in pairs)
    stored = isinstance(getattr(syntax, "ctx", None), ast.Store)
    return stored and isinstance(syntax, ast.Tuple | ast.List)


def _is_computed(node: Node, syntax: ast.Attribute) -> bool:
    owners = values_of(node, syntax.value)
    return any(
        isinstance(class_attribute(type(owner), syntax.attr), property)
        for owner in owners
        if owner is not UNKNOWN
    )


def _is_pure_call(node: Node, pure: Collection[object]) -> bool:
    return all(
        any(callee is known or type(callee) is known for known in pure)
        or (_is_pure(callee) and not _may_write(node, callee))
        for callee in callees_of(node)
    )


def _may_write(node: Node, callee: Any) -> bool:
    """Whether the call may give `out` or `inplace` without spelling it, or use up an iterator."""
    call = node._syntax
    if any(keyword.arg is None for keyword in call.keywords) or any(callee is f for f in _DRAWING):
        return True
    if type(callee).__name__ == "ufunc":
        return bool(len(call.args) > callee.nin)
    return "inplace" in positional_names(node)[: len(call.args)]


def _is_pure(callee: Any) -> bool:
    if callee is UNKNOWN:
        return False
    if is_torch(callee):
        package, _, family = type(callee).__module__.rpartition(".")
        return (
            package == "torch.nn.modules"
            and family in _STATELESS_LAYERS
            and not type(callee).__name__.startswith(("Lazy", "RReLU", "Multihead", "Fractional"))
            and not is_edited(type(callee))
            and not (callee._forward_hooks or callee._forward_pre_hooks)
            and not getattr(callee, "inplace", False)
        )
    name = getattr(callee, "__name__", "")
    if any(callee is builtin for builtin in _BUILTINS) or type(callee).__name__ == "ufunc":
        return True
    library = next((m for m in _LIBRARIES if _member(m, name) is callee), None)
    if library is None or name in _IMPURE:
        return False
    return _is_pure_operator(name) if library.startswith("torch") else True


def _member(module: str, name: str) -> object:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, UNKNOWN)


def _is_pure_operator(name: str) -> bool:
    """Ask PyTorch: an operator is pure if it writes only to `out=` and draws no random number."""
    torch = sys.modules["torch"]
    operator = getattr(torch.ops.aten, name, None)
    if operator is None or name.endswith("_") or any(part in name for part in _STATEFUL_OPERATORS):
        return False
    overloads = [getattr(operator, overload) for overload in operator.overloads()]
    return all(
        torch.Tag.nondeterministic_seeded not in overload.tags
        and overload._schema.returns
        and not any(a.is_write and not a.is_out for a in overload._schema.arguments)
        for overload in overloads
    ) and not name.startswith(("set_", "manual_seed", "_"))
