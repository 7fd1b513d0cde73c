"""Keeps a write visible through every name, where the graph holds copies in place of aliases.

After `y = a if test else b`, eager `y` is `a` or `b`, but the graph's is a new tensor. The same
goes for a loop's state, a row at a traced index and a stacked list. Where one such tensor is
written to while another may yet be read, the graph also works out the address that each element
would have in eager memory, and copies the written values to the elements at the same address.
Programs that make no such write pay nothing.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import markers
from stagelift.backends.torch.cleaning import Block, Blocks
from stagelift.backends.torch.editor import (
    Editor,
    aten,
    is_tensor,
    layout,
    name_of,
    refusal,
    value,
    written,
)

_SPAN = 1 << 32  # addresses set aside for each tensor
_MAX_PAIRS = 1 << 24  # of elements, where every address must be compared with every other


def held_by(node: Any) -> list[fx.Node]:
    """The nodes that `node` is an alias of in eager code."""
    found: list[fx.Node] = []
    joined = range(1, len(node.args)) if node.target in markers.JOINS else ()
    fx.node.map_arg([node.args[i] for i in node.meta.get(markers.HOLDS, joined)], found.append)
    return found


def _keeps_places(node: fx.Node) -> bool:
    return node.target in (*markers.JOINS, aten.where.self) or markers.UNSHARED in node.meta


class Aliases:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.nodes = editor, list(editor.graph.nodes)
        self.blocks = Blocks(self.nodes)
        # copy -> the tensors whose elements it may have -> whether always all, each in its place
        self.origins: dict[fx.Node, dict[fx.Node, bool]] = {}
        self.reads: dict[fx.Node, list[tuple[Block, fx.Node]]] = defaultdict(list)
        self.addresses: dict[fx.Node, fx.Node] = {}
        self.bases: dict[fx.Node, fx.Node] = {}
        self.clock: fx.Node | None = None

    def synchronise(self) -> None:
        editor = self.editor
        self._find_origins()
        self._check_deep_copies()
        holders = defaultdict(list)
        for copy, origins in self.origins.items():
            for origin in origins:
                holders[origin].append(copy)
        for node in self.nodes:
            for _, read, block, place in self.blocks.reads(node):
                self.reads[editor.home(read)].append((block, place))
        work = []
        for node in self.nodes:
            for view in written(node):
                home = editor.home(view)
                related = [n for o in self._origins(home) for n in (o, *holders.get(o, ()))]
                for other in dict.fromkeys(related):
                    if self._may_share(home, other) and self._is_needed(other, node):
                        work.append((node, view, other))
        for write, view, other in work:
            self._copy_over(write, view, other)

    def _check_deep_copies(self) -> None:
        """One `copy.deepcopy` keeps the overlaps of the tensors that it copies; clones do not."""
        changed = {origin for home in self.editor.written_homes for origin in self._origins(home)}
        copies = defaultdict(list)
        for node in self.nodes:
            if markers.DEEP_COPY in node.meta:
                for origin in self._origins(self.editor.home(node.all_input_nodes[0])):
                    copies[id(node.meta[markers.DEEP_COPY]), origin].append(node)
        for overlapping in copies.values():
            if len(overlapping) > 1 and not changed.isdisjoint(overlapping):
                raise refusal(
                    overlapping[0],
                    "this deep copy has tensors that may share memory, and one of them is then "
                    "changed in place",
                    "copy the whole tensor and take the views of the copy, or `.clone()` each.",
                )

    def _origins(self, home: fx.Node) -> dict[fx.Node, bool]:
        return self.origins.get(home, {home: True})

    def _find_origins(self) -> None:
        editor = self.editor
        copies = [node for node in self.nodes if held_by(node) and editor.home(node) is node]
        self.origins = {n: {n: True} if markers.UNSHARED in n.meta else {} for n in copies}
        changed = True
        while changed:
            changed = False
            for copy in copies:
                known = self.origins[copy]
                for held in held_by(copy):
                    aligned = _keeps_places(copy) and editor.is_whole(held)
                    for origin, whole in list(self._origins(editor.home(held)).items()):
                        whole = whole and aligned and known.get(origin, True)
                        if markers.NUMBER not in origin.meta and known.get(origin) is not whole:
                            known[origin], changed = whole, True

    def _may_share(self, first: fx.Node, second: fx.Node) -> bool:
        """A tensor that is new cannot share memory with one that was there before it."""
        return first is not second and max(first, second) in self.origins

    def _is_needed(self, home: fx.Node, write: fx.Node) -> bool:
        """Whether `home` exists when `write` runs, and may be read afterwards."""
        if home.op in ("placeholder", "get_attr"):
            return True
        own, block = self.blocks.of[home], self.blocks.of[write]
        if not (home < write and own.encloses(block)):
            return False
        around: list[Any] = [block]
        while around[-1] is not own:
            around.append(around[-1].parent)
        loops = [b for b in around[:-1] if b.first.target is markers.loop]
        siblings = [arm for b in around[:-1] for arm in self.blocks.arms[b.first] if arm is not b]
        return any(
            any(loop.encloses(where) for loop in loops)
            or (write < place and not any(arm.encloses(where) for arm in siblings))
            for where, place in self.reads[home]
        )

    def _address(self, node: fx.Node) -> fx.Node:
        """A tensor with the address of each element of `node`. A Python number's is negative."""
        if node not in self.addresses:
            self.addresses[node] = self._new_address(node)
        return self.addresses[node]

    def _new_address(self, node: Any) -> fx.Node:
        editor = self.editor
        if (source := editor.source(node)) is not None:
            address = self._address(source)
            if layout(node) == layout(source):
                return address
            if name_of(node) == "as_strided" or value(node).dtype != value(source).dtype:
                raise self._refusal(node)
            return editor.at(markers.after(node)).again(node, address)
        if node.target in markers.JOINS:
            blank = torch.empty_like(value(node), dtype=torch.int64)
            join = self.addresses[node] = editor.at(node).node(node.target, (), blank)
            join.args = node.args[0], *map(self._address, node.args[1:])
            return join
        held = {n: self._address(n) for n in held_by(node)}
        if held and markers.UNSHARED not in node.meta:
            given = [
                fx.node.map_arg(argument, held.get) if i in node.meta[markers.HOLDS] else argument
                for i, argument in enumerate(node.args)
            ]
            return editor.at(markers.after(node)).call(node.target, *given, **node.kwargs)
        fresh = self._allocate(node)
        for address in held.values():
            return editor.where(editor.call(aten.lt.Scalar, address, 0), fresh, address)
        return editor.call(aten.neg.default, fresh) if markers.NUMBER in node.meta else fresh

    def _allocate(self, node: fx.Node) -> fx.Node:
        editor, place = self.editor, markers.after(node)
        if self.clock is None:
            start = next(n for n in editor.graph.nodes if n.op != "placeholder")
            self.clock = editor.at(start).full([], 0, torch.int64, node)
        if place <= self.clock:
            place = self.clock.next
        now = editor.at(place).call(aten.add_.Tensor, self.clock, 1)
        base = self.bases[node] = editor.call(aten.mul.Tensor, now, _SPAN)
        (count,) = editor.sizes(self._flat(node))
        places = editor.call(aten.arange.default, count, device=value(node).device)
        places = editor.call(aten.view.default, places, editor.sizes(node))
        return editor.call(aten.add.Tensor, places, base)

    def _flat(self, node: fx.Node) -> fx.Node:
        return self.editor.call(aten.reshape.default, node, [-1])

    def _copy_over(self, write: fx.Node, view: fx.Node, other: fx.Node) -> None:
        """After `write` has changed `view`, update the elements of `other` that are its aliases."""
        editor, call = self.editor, self.editor.call
        home, ours, theirs = (
            editor.home(view),
            self._origins(editor.home(view)),
            self._origins(other),
        )
        aligned = all(ours[origin] and theirs[origin] for origin in ours.keys() & theirs.keys())
        source = home if aligned or home not in self.origins else view
        written_at, wanted = self._address(source), self._address(other)
        editor.at(markers.after(write))
        if aligned:
            new = editor.where(call(aten.eq.Tensor, written_at, wanted), source, other)
        elif home not in self.origins:
            inside, places = self._places(wanted, home)
            new = editor.where(inside, self._pick(self._padded(home), places, other), other)
        elif other not in self.origins:
            places = self._flat(self._places(written_at, other)[1])
            new = call(aten.index_put.default, self._padded(other), [places], self._flat(view))
            new = call(
                aten.view.default, call(aten.slice.Tensor, new, 0, 0, -1), editor.sizes(other)
            )
        else:
            pairs = math.prod([*value(view).shape, *value(other).shape])
            if type(pairs) is not int or pairs > _MAX_PAIRS:
                raise self._refusal(write)
            column = call(aten.unsqueeze.default, wanted, -1)
            matches = editor.cast(call(aten.eq.Tensor, column, self._flat(written_at)), torch.int32)
            inside = call(aten.gt.Scalar, call(aten.sum.dim_IntList, matches, [-1]), 0)
            places = call(aten.argmax.default, matches, -1)
            new = editor.where(inside, self._pick(self._flat(view), places, other), other)
        call(aten.copy_.default, other, new)

    def _places(self, addresses: fx.Node, home: fx.Node) -> tuple[fx.Node, fx.Node]:
        """Which addresses lie in `home`, and their places in it; the others get the padding."""
        editor, call = self.editor, self.editor.call
        (count,) = editor.sizes(self._flat(home))
        places = call(aten.sub.Tensor, addresses, self.bases[home])
        inside = call(aten.ge.Scalar, places, 0), call(aten.lt.Scalar, places, _SPAN)
        both = call(aten.logical_and.default, *inside)
        return both, editor.where(both, places, editor.full([], count, torch.int64, home))

    def _padded(self, node: fx.Node) -> fx.Node:
        padding = self.editor.full([1], 0, value(node).dtype, node)
        return self.editor.call(aten.cat.default, [self._flat(node), padding])

    def _pick(self, flat: fx.Node, places: fx.Node, like: fx.Node) -> fx.Node:
        picked = self.editor.call(aten.index_select.default, flat, 0, self._flat(places))
        return self.editor.call(aten.view.default, picked, self.editor.sizes(like))

    @staticmethod
    def _refusal(node: fx.Node) -> Exception:
        return refusal(
            node,
            "after this staged code, two tensors overlap on some paths only, and one of them is "
            "then changed in place",
            "`.clone()` the view where it is assigned, or write `a = a + b` for `a += b`.",
        )


def synchronise(editor: Editor) -> None:
    if any(map(is_tensor, editor.written_homes)):
        Aliases(editor).synchronise()
