"""Runs both arms of a cheap, harmless branch and selects, which is faster than branching."""

import math
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import (
    Editor,
    aten,
    is_float,
    is_tensor,
    name_of,
    refusal,
    tags,
    value,
    written,
)
from stagelift.backends.torch.regions import Region

_MAX_OPERATIONS, _MAX_ELEMENTS = 24, 8192
_LINEAR = frozenset("add sub rsub neg full clone detach _to_copy to where sum mean".split())  # noqa: SIM905
_VIEWS = frozenset({"select", "slice", "squeeze", "unsqueeze", "view", "expand", "permute", "t"})
_DIVISIONS = frozenset({"floor_divide", "remainder", "fmod", "div"})
_HARMLESS = _LINEAR | _DIVISIONS | {"zeros_like", "ones_like", "scalar_tensor", "__and__", "__or__"}
_HARMLESS |= {"max", "min", "any", "all", "dot", "reshape", "_assert_tensor_metadata"}
_MAY_FAIL = _DIVISIONS | {"index", "index_put", "index_put_", "gather", "embedding", "host_call"}


def _is_harmless(node: fx.Node) -> bool:
    """Whether an operation can neither fail nor be noticed, whatever its operands hold."""
    name = name_of(node)
    if written(node) or torch.Tag.nondeterministic_seeded in tags(node):
        return False
    if name in _DIVISIONS and not is_float(node):
        return type(node.args[1]) is int and node.args[1] > 0
    if name in _VIEWS:  # With no size or index that varies, tracing has checked it.
        return len(node.all_input_nodes) == 1 and _elements(node.all_input_nodes[0]) < math.inf
    return torch.Tag.pointwise in tags(node) or name in _HARMLESS


def _elements(node: fx.Node) -> float:
    count = math.prod(value(node).shape) if is_tensor(node) else 0
    return count if type(count) is int else math.inf


def pays(region: Region) -> bool:
    nodes = region.nodes()
    count = sum(name_of(node) != "full" for node in nodes)
    if region.is_loop or count > _MAX_OPERATIONS or not all(map(_is_harmless, nodes)):
        return False
    for join in markers.following(region.end):
        if len({str(value(node).shape) for node in (join, *join.args[1:])}) > 1:
            return False
    work = (max(map(_elements, (node, *node.all_input_nodes))) for node in nodes)
    return sum(work) <= _MAX_ELEMENTS


def check_batchable(region: Region) -> None:
    """Under `vmap` in a graph, every example runs both arms."""
    risky = [n for n in region.nodes() if name_of(n) in _MAY_FAIL and not _is_harmless(n)]
    if region.is_loop or risky:
        what = "loop" if region.is_loop else f"branch, which uses `{name_of(risky[0])}`,"
        raise refusal(
            region.first,
            f"this staged {what} cannot run under `torch.vmap` inside another trace",
            "write it for the whole batch with a mask, or call `torch.vmap` outside the trace.",
        )


def select(editor: Editor, region: Region) -> None:
    test: Any = region.first.args[0]
    if editor.home(test) in editor.written_homes:
        test = editor.at(region.first).copy(test)
    for arm, taken_if in zip(region.arms, (True, False), strict=True):
        # The arm that is not taken may have an infinite derivative, and zero times that is NaN.
        steep = {name_of(n) for n in arm.nodes() if n in editor.may_need_grad} - _LINEAR - _VIEWS
        for node in region.captured() if steep else ():
            if arm.reads(node) and node in editor.may_need_grad:
                sides = node, editor.at(region.first).full([], 1, value(node).dtype, node)
                masked = editor.where(test, *(sides if taken_if else sides[::-1]))
                region.substitute(node, masked, [arm])
    joins = markers.following(region.end)
    for join in joins:
        if value(join).dtype == torch.bool:
            chosen = editor.at(region.end).where(test, *join.args[1:])  # type: ignore[arg-type]
            editor.rehome(join, chosen)
        else:
            private.retarget(join, aten.where.self, (test, *join.args[1:]))
    editor.erase([region.first, region.arms[0].last, region.end])
