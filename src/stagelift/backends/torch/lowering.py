"""Turns a graph with marked regions into one of PyTorch's own operators."""

from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import (
    aliases,
    cleaning,
    gradients,
    isolating,
    markers,
    no_grad,
    private,
    selecting,
    tuning,
)
from stagelift.backends.torch.editor import Editor, aten, is_tensor, refusal, value
from stagelift.backends.torch.regions import Region, outline
from stagelift.backends.torch.writes import fold_copies, write_back


def lower(
    editor: Editor, dropped: set[fx.Node], implied: set[Any], stands_alone: bool, is_jitted: bool
) -> None:
    """A graph that stands alone may be differentiated later, by any input but its buffers."""
    cleaning.hoist_constants(editor, dropped)
    cleaning.restore_scopes(editor, dropped)
    cleaning.lift_literals(editor)
    cleaning.survey(editor, stands_alone or torch.is_grad_enabled())
    cleaning.uncarry(editor)
    cleaning.remove_dead_code(editor)
    aliases.synchronise(editor)
    cleaning.remove_copies(editor)
    if not editor.for_onnx:
        untracked = no_grad.dissolve(editor)
        gradients.find_dependents(editor, stands_alone)
        no_grad.detach_inputs(editor, untracked)
        gradients.check_custom_functions(editor)
        if stands_alone:
            gradients.cut_at_numbers(editor)
    has_loop = bool(editor.graph.find_nodes(op="call_function", target=markers.loop))
    opened: list[list[Any]] = []
    for node in list(editor.graph.nodes):
        if node.target in (markers.branch, markers.loop):
            opened.append([node, None])
        elif node.target is markers.otherwise:
            opened[-1][1] = node
        elif node.target is markers.end:
            first, middle = opened.pop()
            region = Region(first, middle, node)
            if stands_alone:
                gradients.avoid_copy(editor, region.nodes())
            if is_jitted and region.is_loop:
                tuning.store_by_columns(editor, region)
            if _is_kept(editor, region):
                isolating.isolate(editor, region, implied)
                if editor.for_onnx:
                    _outline_for_onnx(editor, region, bool(opened), has_loop)
                else:
                    _outline_for_autograd(editor, region, stands_alone)
    if stands_alone:
        gradients.avoid_copy(editor, list(editor.graph.nodes))
    for node in editor.graph.nodes:
        for key in markers.KEYS:
            node.meta.pop(key, None)


def _is_kept(editor: Editor, region: Region) -> bool:
    """Make the region pure, and replace it by a select where that is better."""
    for node in region.carried():
        if str(value(node.args[1]).shape) != str(value(node.args[2]).shape):
            raise refusal(
                region.first,
                "a tensor whose size depends on data is made in this loop and used after it",
                "make it again after the loop, or give it a fixed size and a mask.",
            )
    write_back(editor, region)
    fold_copies(editor, region.nodes())
    if not region.is_loop:
        gradients.sink_singular(editor, region)
    if editor.is_batched:
        selecting.check_batchable(region)
    if editor.is_batched or selecting.pays(region):
        selecting.select(editor, region)
        return False
    return True


def _outline_for_autograd(editor: Editor, region: Region, stands_alone: bool) -> None:
    if region.is_loop:
        test: Any = region.end.args[0].args[1]  # type: ignore[union-attr]
        tuning.sink_test(editor, region)
        if stands_alone:
            tuning.hoist_numbers(editor, region)
    if gradients.is_differentiable(editor, region):
        gradients.check_random(editor, region)
        if region.is_loop:
            gradients.tie_state(editor, region)
            gradients.detach_constant_results(editor, region)
            call = outline(editor, region)
            if test.target is aten.full.default and test.args[1]:
                return
            region = gradients.guard_loop(editor, call, test)
        gradients.detach_constant_results(editor, region)
        gradients.float_results(editor, region)
    outline(editor, region)


def _outline_for_onnx(editor: Editor, region: Region, is_nested: bool, has_loop: bool) -> None:
    if region.is_loop:
        tuning.sink_test(editor, region)
    elif is_nested and has_loop:
        _add_idle_loop(editor, region)
    if not is_nested:  # With a gradient, the exporter fails on a size that depends on data.
        gradients.detach_operands(editor, region)
    outline(editor, region)


def _add_idle_loop(editor: Editor, region: Region) -> None:
    """The ONNX exporter fails on a sub-graph with a branch but no loop, if the model has a loop.

    This one makes no trip, and the exporter removes it once it has dropped its empty result.
    """
    test: Any = region.first.args[0]
    editor.at(region.first)
    starts = editor.full([], False, torch.bool, test), editor.full([0], False, torch.bool, test)
    first = editor.node(markers.loop, (), None)
    carried = [editor.join(markers.carried, first, node, node, like=node) for node in starts]
    for node in carried:
        node.update_arg(2, node)
    end = editor.node(markers.end, carried[:1], None)
    nothing = editor.join(markers.final, end, carried[1], like=carried[1])
    both = editor.call(aten.cat.default, [editor.call(aten.view.default, test, [1]), nothing])
    region.first.args = (editor.call(aten.view.default, both, []),)
    outline(editor, Region(first, None, end))


def add_checks(editor: Editor, output: fx.Node, codes: list[fx.Node]) -> None:
    """ONNX has no assertion, so an output is also read at an index that a failure puts too far."""
    results: list[fx.Node] = []
    fx.node.map_arg(output.args, results.append)
    tensors = [node for node in results if is_tensor(node) and not private.is_empty(value(node))]
    if not tensors:
        return
    result = checked = min(tensors, key=lambda node: value(node).dim())
    editor.at(output)
    for code in codes:
        rows, index = (editor.call(aten.unsqueeze.default, node, 0) for node in (checked, code))
        rows = editor.call(aten.index_select.default, rows, 0, index)
        checked = editor.call(aten.squeeze.dim, rows, 0)
    output.replace_input_with(result, checked)
