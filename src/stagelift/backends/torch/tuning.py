"""Rewrites that make each trip of a loop cheaper."""

from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import private
from stagelift.backends.torch.editor import Editor, aten, is_tensor, tags, value
from stagelift.backends.torch.regions import Region

_MAX_SIDE = 128
_WITH_TENSOR = {op.Tensor: op.Tensor for op in (aten.add, aten.sub, aten.mul)}
_WITH_TENSOR |= {op.Scalar: op.Tensor for op in (aten.lt, aten.le, aten.gt, aten.ge)}


def sink_test(editor: Editor, region: Region) -> None:
    """Let the loop's test compare the state, where the loop would carry a flag and copy it."""
    flag: Any = region.end.args[0]
    first, later = flag.args[1:]
    if first.target is not later.target or torch.Tag.pointwise not in tags(first):
        return
    if len(flag.users) > 1 or len(first.args) != len(later.args) or first.kwargs or later.kwargs:
        return
    read = first, later, *first.all_input_nodes, *later.all_input_nodes
    if not all(is_tensor(node) and editor.home(node) not in editor.written_homes for node in read):
        return
    state = {node.args[1:]: node for node in region.carried() if node is not flag}
    operands = []
    for pair in zip(first.args, later.args, strict=True):
        if pair not in state and (pair[0] != pair[1] or pair[0] in editor.may_need_grad):
            return
        operands.append(state.get(pair, pair[0]))
    if any(node in operands for node in state.values()):
        region.test, region.end.args = (first.target, operands), ()
        editor.erase([flag])
        if not later.users:
            editor.erase([later])


def hoist_numbers(editor: Editor, region: Region) -> None:
    """Make constants once: run operator by operator, a loop makes a tensor of each every trip."""

    def with_tensor(target: Any, arguments: Any) -> tuple[Any, Any]:
        if target not in _WITH_TENSOR or len(arguments) != 2 or not is_tensor(arguments[0]):
            return target, arguments
        (tensor, number), dtype = arguments, value(arguments[0]).dtype
        if type(number) not in (int, float) or dtype not in (torch.float32, torch.float64):
            return target, arguments
        if not abs(number) <= torch.finfo(dtype).max:
            return target, arguments
        return _WITH_TENSOR[target], (tensor, editor.full([], number, dtype, tensor))

    editor.at(region.first)
    region.test = with_tensor(*region.test)
    results = region.arms[0].results()
    for node in region.nodes():
        if node.target is not aten.full.default:
            private.retarget(node, *with_tensor(node.target, node.args), node.op)
        elif not (node.all_input_nodes or node in editor.written_homes or node in results):
            region.first.prepend(node)


def store_by_columns(editor: Editor, region: Region) -> None:
    """Inductor multiplies a small matrix by a vector several times faster if it is stored so.

    Row by row, most of the time goes to adding up the lanes of a register.
    """
    for matrix in filter(is_tensor, region.captured()):
        shape = value(matrix).shape
        if len(shape) != 2 or any(type(side) is not int or side > _MAX_SIDE for side in shape):
            continue
        uses = [node for node in region.nodes() if matrix in node.all_input_nodes]
        is_fixed = editor.home(matrix) not in editor.written_homes
        if is_fixed and uses and all(map(_multiplies_a_vector, uses)) and value(matrix).is_cpu:
            columns = editor.copy(editor.at(region.first).call(aten.t.default, matrix))
            columns = editor.call(aten.t.default, columns)
            for node in uses:
                node.replace_input_with(matrix, columns)


def _multiplies_a_vector(node: fx.Node) -> bool:
    return node.target in (aten.matmul.default, aten.mv.default) and value(node.args[1]).dim() == 1
