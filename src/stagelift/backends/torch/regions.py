"""One marked branch or loop, and its move into sub-graphs behind PyTorch's operator."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import Editor, aten, is_symbol, is_tensor, value


@dataclass
class Arm:
    """An arm of a branch, or the body of a loop."""

    first: fx.Node
    last: fx.Node
    joined_at: fx.Node  # the marker that the joins with its results follow
    position: int  # of its result among a join's arguments

    def start(self) -> fx.Node:
        return markers.after(self.first)

    def nodes(self) -> list[fx.Node]:
        return markers.between(self.start().prev, self.last)

    def joins(self) -> list[fx.Node]:
        return markers.following(self.joined_at)

    def reads(self, outer: fx.Node) -> bool:
        return outer in self.results() or not outer.users.keys().isdisjoint(self.nodes())

    def results(self) -> list[Any]:
        return [join.args[self.position] for join in self.joins()]


class Region:
    """A region with no marked region left inside it."""

    def __init__(self, first: fx.Node, middle: fx.Node | None, end: fx.Node) -> None:
        self.first, self.end, self.is_loop = first, end, middle is None
        if middle is None:
            self.arms = [Arm(first, end, first, 2)]
            self.test: tuple[Any, Any] = aten.clone.default, end.args  # an operator and operands
        else:
            self.arms = [Arm(first, middle, end, 1), Arm(middle, end, end, 2)]

    def nodes(self) -> list[fx.Node]:
        return [node for arm in self.arms for node in arm.nodes()]

    def carried(self) -> list[Any]:
        return markers.following(self.first) if self.is_loop else []

    def captured(self) -> list[fx.Node]:
        """The outer nodes that the region reads."""
        nodes = self.nodes()
        reads = [read for node in nodes for read in node.all_input_nodes]
        reads += [result for arm in self.arms for result in arm.results()]
        if self.is_loop:
            fx.node.map_arg(self.test[1], reads.append)
        inside = {*nodes, *self.carried()}
        return [read for read in dict.fromkeys(reads) if read not in inside]

    def substitute(self, old: fx.Node, new: fx.Node, arms: list[Arm] | None = None) -> None:
        for arm in arms or self.arms:
            for node in arm.nodes():
                if node is not new and old in node.all_input_nodes:
                    node.replace_input_with(old, new)
            for join in arm.joins():
                if join.args[arm.position] is old:
                    join.update_arg(arm.position, new)


def outline(editor: Editor, region: Region) -> fx.Node:
    """Replace the region by a call of `cond` or `while_loop`, and give that call."""
    _own_symbols(editor, region)
    if not region.arms[0].joins():  # PyTorch drops a branch that has no output.
        like: Any = region.first.args[0]
        zeros = [editor.at(arm.last).full([], 0, torch.float32, like) for arm in region.arms]
        editor.at(markers.after(region.end)).join(markers.merged, region.end, *zeros, like=zeros[0])
    for arm in region.arms:
        _own_results(editor, arm)
    carried, captured = region.carried(), region.captured()
    editor.at(region.first)
    operands = _distinct(editor, [node.args[1] for node in carried] + captured, len(carried))
    inputs, joins = carried + captured, markers.following(region.end)
    results = tuple(value(join) for join in region.arms[0].joins())
    bodies = [(arm.nodes(), tuple(arm.results())) for arm in region.arms]
    if region.is_loop:
        names = "while_loop_cond_graph", "while_loop_body_graph"
        test = editor.call(region.test[0], *region.test[1])
        graphs = _subgraphs(editor, names, inputs, [([test], test), *bodies])
        editor.erase([test])
        arguments = *graphs, tuple(operands[: len(carried)]), tuple(operands[len(carried) :])
        call = editor.node(private.while_loop_op, arguments, results)
        positions = [carried.index(join.args[1]) for join in joins]
    else:
        graphs = _subgraphs(editor, ("true_graph", "false_graph"), inputs, bodies)
        (test,) = _distinct(editor, [region.first.args[0]], 0)
        call = editor.node(private.cond_op, (test, *graphs, tuple(operands)), results)
        positions = list(range(len(joins)))
    for join, position in zip(joins, positions, strict=True):
        # The join stays the same node, since export looks up by name those that buffers get.
        private.retarget(join, operator.getitem, (call, position))
        if join in editor.written_homes:  # Autograd would take it for a view.
            users = list(join.users)
            copy = editor.homes[join] = editor.at(joins[-1].next).copy(join)
            editor.written_homes.add(copy)
            for user in users:
                user.replace_input_with(join, copy)
    editor.erase([region.first, *markers.between(region.first, region.end), region.end])
    return call


def _own_symbols(editor: Editor, region: Region) -> None:
    """Of Python's types only ints can be operands, so the others are worked out again inside."""
    while shared := [
        node
        for node in region.captured()
        if not is_tensor(node) and not isinstance(value(node), torch.SymInt)
    ]:
        for arm in region.arms:
            for node in shared:
                editor.at(arm.start())
                again = editor.node(node.target, node.args, value(node), **node.kwargs)
                region.substitute(node, again, [arm])
    sizes: dict[str, fx.Node] = {}  # PyTorch names an operand after its symbol.
    for node in filter(is_symbol, region.captured()):
        if (first := sizes.setdefault(str(value(node)), node)) is not node:
            region.substitute(node, first)


def _is_dense(node: fx.Node) -> bool:
    tensor = value(node)
    expected = Editor.blank(node).stride(), 0
    return str((tensor.stride(), tensor.storage_offset())) == str(expected)


def _memory(editor: Editor, node: fx.Node) -> int:
    """The results of one operator may share it, as those of `torch.where(mask)` do."""
    return private.storage_of(value(editor.home(node)))


def _own_results(editor: Editor, arm: Arm) -> None:
    """The operators demand results that share no memory, and that are laid out alike."""
    made, seen = set(arm.nodes()), set[int]()
    for join, result in zip(arm.joins(), arm.results(), strict=True):
        is_own = editor.home(result) in made and _memory(editor, result) not in seen
        if is_own and _is_dense(result) and _is_stable(result):
            seen.add(_memory(editor, result))
        else:
            join.update_arg(arm.position, editor.at(arm.last).copy(result))


def _is_stable(node: fx.Node) -> bool:
    """Whether a compiler will leave the strides alone. It may put an image's channels last."""
    return markers.OWN_COPY in node.meta or value(node).dim() < 3


def _distinct(editor: Editor, operands: list[Any], carried: int) -> list[fx.Node]:
    """Operands that share no memory, and that stay as they are until the backward pass."""
    seen, found = set[int](), []
    for position, node in enumerate(operands):
        if not is_symbol(node):
            home = editor.home(node)
            unlike = position < carried and not _is_dense(node)
            if _memory(editor, node) in seen or home in editor.written_homes or unlike:
                node = editor.copy(node)
            seen.add(_memory(editor, node))
        found.append(node)
    return found


def _subgraphs(editor: Editor, names: Any, inputs: list[fx.Node], bodies: Any) -> list[fx.Node]:
    found = []
    for name, (nodes, results) in zip(names, bodies, strict=True):
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for position, node in enumerate(inputs):
            copies[node] = graph.placeholder(f"operand_{position}")
            copies[node].meta["val"] = value(node)
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            for key in markers.KEYS:
                copies[node].meta.pop(key, None)
        graph.output(fx.node.map_arg(results, copies.__getitem__))
        name = f"{name}_{sum(1 for _ in editor.root.children())}"
        editor.root.register_module(name, fx.GraphModule(editor.root, graph))
        attribute = editor.node(operator.getitem, (), None)
        private.retarget(attribute, name, (), "get_attr")
        del attribute.meta["val"]
        found.append(attribute)
    return found
