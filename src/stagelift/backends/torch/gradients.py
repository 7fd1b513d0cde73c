"""Rewrites that keep PyTorch's derivatives of `cond` and `while_loop` equal to eager's."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import (
    Editor,
    aten,
    is_float,
    name_of,
    refusal,
    statistics_written,
    tags,
    value,
    written,
)
from stagelift.backends.torch.regions import Region

_HALF = 1 << 32
_SINGULAR = frozenset("sqrt rsqrt log log2 log10 log1p div reciprocal pow acos asin exp".split())  # noqa: SIM905
_BLIND = {"detach", "new_zeros", "new_ones", "new_full", "new_empty"}  # to their operand's gradient
_BLIND |= {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty", "rand", "randn")}


def is_differentiable(editor: Editor, region: Region) -> bool:
    """Whether a gradient can pass through the region. If not, autograd is kept out of it."""
    inputs = [node.args[1] for node in region.carried()] + region.captured()
    if editor.may_need_grad.isdisjoint(inputs):
        return False
    if editor.without_grad.issuperset([region.first, *region.nodes()]):
        return False
    if not editor.may_need_grad.isdisjoint(markers.following(region.end)):
        return True
    detach_operands(editor, region)
    return False


def detach_operands(editor: Editor, region: Region) -> None:
    editor.at(region.first)
    for node in filter(is_float, region.captured()):
        if editor.for_onnx or node in editor.may_need_grad:
            region.substitute(node, detached(editor, node))
    for node in filter(is_float, region.carried()):
        node.update_arg(1, detached(editor, node.args[1]))


def detached(editor: Editor, node: fx.Node) -> fx.Node:
    if editor.for_onnx or value(node).is_complex():
        return editor.call(aten.detach.default, node)
    return editor.constant(node)


def is_random(node: Any) -> bool:
    """Whether running `node` again may give another result."""
    if name_of(node) == "host_call":
        return len(node.args[3]) > 1
    if torch.Tag.nondeterministic_seeded not in tags(node):
        return False
    arguments = node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True)
    named: dict[str, Any] = arguments.kwargs if arguments else {}
    if "dropout" in name_of(node):
        return bool(named.get("p", True) and named.get("train", True))
    chance = named.get("dropout_p", named.get("dropout", True))
    return bool(chance and named.get("train", named.get("training", True)))


def check_random(editor: Editor, region: Region) -> None:
    """The backward pass runs a region again, and so would draw other random numbers."""
    drawn = next(filter(is_random, region.nodes()), None)
    if drawn is None:
        return
    if any(node in editor.needs_grad for node in markers.following(region.end)):
        raise refusal(
            region.first,
            f"this staged code draws random numbers (`{name_of(drawn)}`) and is differentiated, "
            "but PyTorch's backward pass would draw them anew",
            "draw them before the staged code, call `.eval()`, or use `torch.no_grad()`.",
        )
    for join in markers.following(region.end):
        if join in editor.may_need_grad:
            _bar(editor, join)


def cut_at_numbers(editor: Editor) -> None:
    """No gradient passes `.item()`, even after decomposition."""

    def reaches_output(start: fx.Node) -> bool:
        found, seen = [start], {start}
        for node in found:
            users = [u for u in node.users if u not in seen and (is_float(u) or u.op == "output")]
            found += users
            seen.update(users)
        return any(node.op == "output" or written(node) for node in found)

    for node in editor.graph.find_nodes(op="call_function", target=aten.detach.default):
        if markers.NUMBER in node.meta and node.args[0] in editor.may_need_grad:
            if reaches_output(node):
                editor.replace(node, editor.at(node).constant(node.args[0]))


def avoid_copy(editor: Editor, nodes: list[fx.Node]) -> None:
    """`copy_` decomposes to an operator with no derivative; adding to minus zero is the same."""
    for node in nodes:
        if node.target in (aten.copy_.default, aten.fill_.Tensor) and node in editor.may_need_grad:
            place: Any = node.args[0]
            new = editor.at(node).cast(node.args[1], value(place).dtype)  # type: ignore[arg-type]
            new = editor.copy(new) if editor.home(new) is editor.home(place) else new
            cleared = editor.call(aten.fill_.Scalar, place, -0.0)
            private.retarget(node, aten.add_.Tensor, (cleared, new))


def _bar(editor: Editor, node: fx.Node) -> None:
    """Make a backward pass through `node` raise: `igamma` has no derivative by its first input."""
    users = list(node.users)
    nothing = editor.cast(_none_of(editor.at(markers.after(node)), node), torch.float32)
    nothing = editor.call(aten.igamma.default, nothing, nothing)
    barred = editor.homes[node] = _less(editor, node, editor.call(aten.sum.default, nothing))
    if node in editor.written_homes:
        editor.written_homes.add(barred)
    for user in users:
        user.replace_input_with(node, barred)


def check_custom_functions(editor: Editor) -> None:
    """The graph has only the forward pass of a `torch.autograd.Function`."""
    for node in [node for node in editor.graph.nodes if markers.NO_BACKWARD in node.meta]:
        if node in editor.needs_grad:
            raise refusal(
                node,
                f"`{node.meta[markers.NO_BACKWARD]}` has a `backward` of its own, which a graph "
                "would lose",
                "use `torch.no_grad()`, make it a `torch.library.custom_op`, or write it with "
                "`.detach()`, as in `x + (x.round() - x).detach()`.",
            )
        if node in editor.may_need_grad:
            _bar(editor, node)


def _none_of(editor: Editor, node: fx.Node) -> fx.Node:
    if not value(node).dim() or type(value(node).shape[0]) is not int:
        node = editor.call(aten.unsqueeze.default, node, 0)
    return editor.call(aten.slice.Tensor, node, 0, 0, 0)


def _less(editor: Editor, node: fx.Node, zero: fx.Node) -> fx.Node:
    return editor.call(aten.sub.Tensor, node, editor.cast(zero, value(node).dtype))


def tie_state(editor: Editor, region: Region) -> None:
    """No gradient flows from trip to trip through state that starts without requiring one.

    Subtracting an empty sum of every operand makes it require one whenever any of them does.
    """
    carried = list(filter(is_float, region.carried()))
    operands = [*(node.args[1] for node in carried), *filter(is_float, region.captured())]
    if any(value(node).is_complex() for node in operands):
        if any(node in editor.needs_grad for node in markers.following(region.end)):
            raise refusal(
                region.first,
                "this staged loop uses complex tensors, whose gradient PyTorch's loop would drop",
                "carry `torch.view_as_real(z)`, or use `torch.no_grad()`.",
            )
        carried, operands = (
            [n for n in s if not value(n).is_complex()] for s in (carried, operands)
        )
    sources = [node for node in dict.fromkeys(operands) if node in editor.may_need_grad]
    editor.at(region.first)
    zero: Any = None
    for source in sources:
        nothing = editor.call(aten.sum.default, _none_of(editor, source))
        zero = nothing if zero is None else _less(editor, zero, nothing)
    for node in carried:
        if node in editor.may_need_grad and sources not in ([], [node.args[1]]):
            node.update_arg(1, _less(editor, node.args[1], zero))


def guard_loop(editor: Editor, call: Any, test: fx.Node) -> Region:
    """A loop that makes no trip is differentiated as if it made one, so it goes in a branch."""
    results = list(call.users)
    first = editor.at(call.args[0]).node(markers.branch, (test,), None)
    editor.at(max(results).next)
    middle, end = (editor.node(marker, (), None) for marker in (markers.otherwise, markers.end))
    for result in results:
        inner = editor.at(middle).node(result.target, result.args, editor.blank(result))
        end.append(result)
        private.retarget(result, markers.merged, (end, inner, call.args[2][inner.args[1]]))
    return Region(first, middle, end)


def float_results(editor: Editor, region: Region) -> None:
    """The derivative of `cond` fails unless all its results are floats, so ints go as floats."""
    joins = [join for join in markers.following(region.end) if not is_float(join)]
    for join in joins:
        sides = [_as_floats(editor.at(arm.last), join.args[arm.position]) for arm in region.arms]
        editor.at(markers.after(region.end))
        parts = [
            editor.join(markers.merged, region.end, *pair, like=pair[0])
            for pair in zip(*sides, strict=True)
        ]
        *high, low = (editor.cast(part, value(join).dtype) for part in parts)
        for part in high:
            low = editor.call(aten.add.Tensor, editor.call(aten.mul.Tensor, part, _HALF), low)
        editor.rehome(join, low)


def _as_floats(editor: Editor, node: Any) -> list[fx.Node]:
    if value(node).dtype != torch.int64:
        return [editor.cast(node, torch.float64 if value(node).itemsize > 2 else torch.float32)]
    low = editor.call(aten.remainder.Scalar, node, _HALF)
    high = editor.call(aten.sub.Tensor, node, low)
    high = editor.call(aten.div.Tensor_mode, high, _HALF, rounding_mode="trunc")
    return [editor.cast(part, torch.float64) for part in (high, low)]


def detach_constant_results(editor: Editor, region: Region) -> None:
    """The operators make every result require a gradient, which a buffer would then keep."""
    for join in markers.following(region.end):
        if is_float(join) and join not in editor.may_need_grad:
            users = list(join.users)
            constant = detached(editor.at(markers.after(join)), join)
            for user in users:
                user.replace_input_with(join, constant)


def sink_singular(editor: Editor, region: Region) -> None:
    """Work out again, in the one arm that uses it, a value whose derivative may be infinite.

    Eager PyTorch does not differentiate `d = squares.sqrt()` if `d` goes unused, as it does after
    `if d > 0:`. A graph would pass it a gradient of zero, and get NaN.
    """

    def is_singular(node: fx.Node, depth: int = 4) -> bool:
        if not depth or node not in editor.may_need_grad or torch.Tag.pointwise not in tags(node):
            return False
        if not editor.written_homes.isdisjoint(map(editor.home, (node, *node.all_input_nodes))):
            return False
        inputs = node.all_input_nodes
        return name_of(node) in _SINGULAR or any(is_singular(n, depth - 1) for n in inputs)

    def again(node: Any) -> Any:
        if not is_singular(node):
            return node
        return editor.call(node.target, *fx.node.map_arg(node.args, again), **node.kwargs)

    for node in filter(is_singular, region.captured()):
        arms = [arm for arm in region.arms if arm.reads(node)]
        if len(arms) == 1 and all(type(option) is not fx.Node for option in node.kwargs.values()):
            editor.at(arms[0].start())
            region.substitute(node, again(node), arms)


def find_dependents(editor: Editor, any_input: bool) -> None:
    """Note the nodes that require a gradient now, and those that may on another input."""
    sources = [n for n in editor.graph.nodes if n.op in ("placeholder", "get_attr") and is_float(n)]
    sharers = defaultdict(list)
    for node in filter(is_float, editor.graph.nodes):
        sharers[editor.home(node)].append(node)
    required = list(filter(private.required_grad, sources))
    possible = [node for node in sources if node.op == "placeholder" and node not in editor.buffers]
    for found, pending in (
        (editor.may_need_grad, [*required, *(possible if any_input else ())]),
        (editor.needs_grad, required if torch.is_grad_enabled() else []),
    ):
        found.update(pending)
        for node in pending:
            for user in node.users:
                if not _stops_gradient(editor, user):
                    views = (v for v in written(user) if v not in statistics_written(user))
                    changed = (n for view in views for n in sharers[editor.home(view)])
                    reached = [user, *changed] if user not in found else []
                    pending += (other for other in reached if other not in found)
                    found.update(reached)


def _stops_gradient(editor: Editor, node: fx.Node) -> bool:
    if node.target in markers.JOINS:
        return not is_float(node)
    is_list = isinstance(value(node), list | tuple)
    return not (is_float(node) or is_list) or name_of(node) in _BLIND or node in editor.without_grad
