"""Passes that repair what tracing in line leaves behind, and remove what nothing needs."""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import (
    Editor,
    aten,
    is_symbol,
    is_tensor,
    layout,
    refusal,
    tags,
    value,
    written,
)


@dataclass(eq=False)
class Block:
    """An arm of a branch, the body of a loop, or the whole graph."""

    parent: "Block | None"
    first: Any = None  # the `branch` or `loop` marker
    last: Any = None  # the marker that follows the block's nodes
    end: Any = None  # the marker that follows the whole region

    def encloses(self, other: "Block | None") -> bool:
        while other is not None and other is not self:
            other = other.parent
        return other is self


class Blocks:
    """The block that each node is in. Markers belong to the block around their region."""

    def __init__(self, nodes: Any) -> None:
        self.of: dict[fx.Node, Block] = {}
        self.arms: dict[fx.Node, list[Block]] = {}  # by the markers of a region
        block: Any = Block(None)
        for node in nodes:
            if node.target in (markers.otherwise, markers.end):
                block.last, arms, block = node, self.arms[block.first], block.parent
                self.arms[node] = arms
                for arm in arms:
                    arm.end = node
            self.of[node] = block
            if node.target in (markers.branch, markers.loop, markers.otherwise):
                arms = self.arms.setdefault(node, [])
                block = Block(block, arms[0].first if arms else node)
                arms.append(block)

    def reads(self, node: Any) -> list[tuple[int | None, Any, Block, fx.Node]]:
        """Each (argument's position, node read, block, node at which the read happens)."""
        if node.target is markers.merged:
            arms = enumerate(self.arms[node.args[0]], 1)
            return [(i, node.args[i], arm, arm.last) for i, arm in arms]
        if node.target is markers.carried:
            start, body = node.args[0], self.of[node]
            return [(1, node.args[1], self.of[start], start), (2, node.args[2], body, body.last)]
        if node.target in (markers.final, markers.end):
            return []
        return [(None, read, self.of[node], node) for read in node.all_input_nodes]


def _repoint(node: fx.Node, position: int | None, old: fx.Node, new: fx.Node) -> None:
    if position is None:
        node.replace_input_with(old, new)
    else:
        node.update_arg(position, new)


def hoist_constants(editor: Editor, dropped: set[fx.Node]) -> None:
    """Sub-graphs cannot hold constants, and one tensor must have one node."""
    known: dict[int, fx.Node] = {}
    place = next(node for node in editor.graph.nodes if node.op != "placeholder").prev
    for node in editor.graph.find_nodes(op="get_attr"):
        constant = operator.attrgetter(str(node.target))(editor.root)
        if isinstance(constant, torch.Tensor):
            dropped.discard(node)
            if (first := known.setdefault(id(constant), node)) is node:
                place.append(node)
                place = node
            else:
                editor.replace(node, first)


def restore_scopes(editor: Editor, dropped: set[fx.Node]) -> None:
    """Point each use at a node that it can see, and erase the traces that were not used.

    The tracer maps a tensor to the last node that returned it, and computes a size where it is
    first asked for; either may be inside a region that has ended.
    """
    kept = [node for node in editor.graph.nodes if node not in dropped]
    blocks = Blocks(kept)

    def is_visible(node: fx.Node, block: Block, place: fx.Node) -> bool:
        return node in blocks.of and blocks.of[node].encloses(block) and node < place

    def size_at(node: fx.Node, block: Block, place: fx.Node) -> Any:
        """The size of a tensor that is out of sight, from the symbols that it is made of."""
        sources: dict[Any, Any] = {}
        for other in kept:
            if other.op == "placeholder" and is_tensor(other):
                for axis, size in enumerate(value(other).shape):
                    if type(size) is not int:
                        read = partial(editor.call, aten.sym_size.int, other, axis)
                        sources[private.expression_of(size)] = read
            elif isinstance(value(other), torch.SymInt) and is_visible(other, block, place):
                sources[private.expression_of(value(other))] = partial(lambda n: n, other)
        return private.size_from_inputs(value(node), sources, editor.at(place).call)

    def visible(node: Any, block: Block, place: fx.Node) -> Any:
        if is_visible(node, block, place):
            return node
        if node.target is aten.sym_size.int and (size := size_at(node, block, place)) is not None:
            return size
        if is_symbol(node) and "unbacked_bindings" not in node.meta:
            given, named = fx.node.map_arg(
                (node.args, node.kwargs), lambda n: visible(n, block, place)
            )
            return editor.at(place).node(node.target, given, value(node), **named)
        parent = editor.parent(node)
        if parent is None or layout(parent) != layout(node):
            raise refusal(
                node,
                "a tensor that this staged code makes, or reshapes in place, is used outside it "
                "by a way that cannot be followed",
                "assign it to a variable or attribute in converted code, and reshape out of place.",
            )
        return visible(parent, block, place)

    for node in kept:
        if node.target is aten.sym_size.int and not is_visible(node.args[0], blocks.of[node], node):
            if isinstance(size := size_at(node, blocks.of[node], node), fx.Node):
                private.retarget(node, operator.add, (size, 0))
        for position, read, block, place in blocks.reads(node):
            if (seen := visible(read, block, place)) is not read:
                _repoint(node, position, read, seen)
    editor.erase([node for node in editor.graph.nodes if node in dropped])


def lift_literals(editor: Editor) -> None:
    """A region copies a literal that is made outside: only a constant can be lifted."""
    literals = editor.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default)
    blocks = Blocks(editor.graph.nodes if literals else ())
    for node in literals:
        if blocks.of[node].parent is not None:
            lifted = editor.at(node.args[0].next).node(node.target, node.args, editor.blank(node))
            private.retarget(node, aten.clone.default, [lifted])


def survey(editor: Editor, grad_enabled: bool) -> None:
    """Note each node's home and gradient mode, while the fake tensors still show them."""
    for node in editor.graph.nodes:
        if torch.Tag.inplace_view in tags(node) and (plain := private.out_of_place(node.target)):
            private.retarget(node, plain, node.args)
        if not grad_enabled:
            editor.without_grad.add(node)
        if node.target is private.SET_GRAD:
            grad_enabled = node.args[0]
        editor.home(node)
        editor.written_homes.update(map(editor.home, written(node)))


def uncarry(editor: Editor) -> None:
    """A loop need not carry a tensor that each trip hands on itself, changed in place or not."""

    def itself(node: Any) -> Any:
        return next(n for n in editor.lineage(node) if editor.source(n) not in written(n))

    for last in editor.graph.find_nodes(op="call_function", target=markers.end):
        for final in markers.following(last):
            carried: Any = final.args[1]
            if final.target is markers.final and carried is not last.args[0]:
                if itself(carried.args[2]) is carried:
                    first = carried.args[1]
                    editor.rehome(final, first)
                    editor.rehome(carried, first)


def has_effect(node: fx.Node) -> bool:
    if markers.KEPT in node.meta:
        return True
    if node.op != "call_function" or node.target in markers.JOINS:
        return node.op in ("placeholder", "output")
    if isinstance(node.target, private.OpOverload):
        return bool(written(node)) or node.is_impure()
    is_marker = node.target in (markers.branch, markers.otherwise, markers.loop, markers.end)
    return not (is_marker or is_symbol(node) or node.target is operator.getitem)


def remove_dead_code(editor: Editor) -> None:
    """Erase the regions, joins and nodes in regions that no output or effect depends on."""
    nodes = list(editor.graph.nodes)
    blocks = Blocks(nodes)
    pending = [
        node
        for node in nodes
        if has_effect(node) or (blocks.of[node].parent is None and "unbacked_bindings" in node.meta)
    ]
    live = set(pending)
    for node in pending:
        needed = [*node.all_input_nodes, blocks.of[node].first]
        for arm in blocks.arms.get(node, ()):
            needed += [arm.first, arm.last]
        for other in needed:
            if other is not None and other not in live:
                live.add(other)
                pending.append(other)
    editor.erase([node for node in nodes if node not in live])


def remove_copies(editor: Editor) -> None:
    """Drop copies that guard against writes where there are none."""
    for node in editor.graph.find_nodes(op="call_function", target=aten.clone.default):
        source: Any = node.args[0]
        if markers.OWN_COPY in node.meta and is_tensor(source):
            if editor.written_homes.isdisjoint((node, editor.home(source))):
                editor.rehome(node, source)
