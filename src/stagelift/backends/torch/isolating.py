"""Keeps what a region implies of a size that depends on data from being asserted outside it.

`found.max()` implies that `found` has an item. Each later pass of PyTorch's finds that out again,
and checks it where the size is made. So inside the region the size gets a symbol of its own.
"""

from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import private
from stagelift.backends.torch.editor import Editor, aten, is_tensor, value
from stagelift.backends.torch.regions import Arm, Region


def isolate(editor: Editor, region: Region, symbols: set[Any]) -> None:
    inputs = region.carried() + region.captured() if symbols else []
    sizes = {
        str(size): (node, axis)
        for node in filter(is_tensor, inputs)
        for axis, size in enumerate(value(node).shape)
        if symbols & private.symbols_in(size)
    }
    for arm in region.arms if sizes else ():
        _isolate(editor, arm, inputs, sizes)


def _isolate(editor: Editor, arm: Arm, inputs: list[fx.Node], sizes: Any) -> None:
    nodes = arm.nodes()
    editor.at(arm.start())
    outer = {name: editor.call(aten.sym_size.int, *place) for name, place in sizes.items()}
    inner = {}
    for name, size in outer.items():
        held = editor.call(aten.scalar_tensor.default, size, dtype=torch.int64)
        inner[name] = editor.node(aten.item.default, [held], value(size))
    new = {n: _resized(editor, n, inner) for n in inputs if not n.users.keys().isdisjoint(nodes)}
    for node in nodes:
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: new.get(n, n))
    for join, result in zip(arm.joins(), arm.results(), strict=True):
        if result in nodes:
            join.update_arg(arm.position, _resized(editor.at(arm.last), result, outer))


def _resized(editor: Editor, node: fx.Node, sizes: dict[str, fx.Node]) -> fx.Node:
    """The same content, with other nodes for those of its sizes that are in `sizes`."""
    if not is_tensor(node):
        return sizes.get(str(value(node)), node)
    for axis, size in enumerate(value(node).shape):
        if str(size) in sizes:
            places = editor.call(aten.arange.default, sizes[str(size)], device=value(node).device)
            node = editor.call(aten.index_select.default, node, axis, places)
    return node
