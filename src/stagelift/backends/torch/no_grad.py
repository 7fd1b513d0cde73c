"""Rewrites a `no_grad` block that has staged code in it, so that it needs no gradient mode.

Export drops the mode around a branch or loop. And a tensor that a region only hands on keeps its
gradient in eager code, which the mode would stop.
"""

from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import Editor, aten
from stagelift.backends.torch.gradients import detached

_EDGES = markers.branch, markers.otherwise, markers.loop, markers.end


def dissolve(editor: Editor) -> list[fx.Node]:
    """Erase the switches of such blocks, and give the user's operations in them."""
    found, block = list[fx.Node](), list[fx.Node]()
    for node in list(editor.graph.nodes):
        is_switch = node.target is private.SET_GRAD
        if block or (is_switch and not node.args[0] and node not in editor.without_grad):
            block.append(node)
        if is_switch and node.args[0]:
            if any(step.target in _EDGES for step in block):
                found += filter(_is_users, block)
                editor.without_grad.difference_update(n for n in block if not _is_users(n))
                editor.erase([step for step in block if step.target is private.SET_GRAD])
            block = []
    return found


def _is_users(node: fx.Node) -> bool:
    is_marker = node.target in (*_EDGES, *markers.JOINS, private.SET_GRAD)
    return not is_marker and markers.HOLDS not in node.meta


def detach_inputs(editor: Editor, nodes: list[fx.Node]) -> None:
    for node in nodes:
        for read in editor.may_need_grad.intersection(node.all_input_nodes):
            editor.at(node)
            is_written = editor.home(read) in editor.written_homes
            cut = editor.call(aten.detach.default, read) if is_written else detached(editor, read)
            node.replace_input_with(read, cut)
