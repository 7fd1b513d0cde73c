"""Makes a region pure: it changes copies, which are written back once it has ended."""

from typing import Any

from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import (
    Editor,
    aten,
    is_tensor,
    layout,
    name_of,
    refusal,
    statistics_written,
    value,
    written,
)
from stagelift.backends.torch.regions import Arm, Region


def write_back(editor: Editor, region: Region) -> None:
    writes: dict[fx.Node, list[tuple[fx.Node, fx.Node]]] = {}
    for arm in region.arms:
        for node in arm.nodes():
            for view in written(node):
                writes.setdefault(editor.home(view), []).append((node, view))
    made = {node for arm in region.arms for node in arm.nodes()}
    for home, uses in writes.items():
        if home in made:
            continue
        _check_alone(editor, region, home)
        statistics = any(view in statistics_written(node) for node, view in uses)
        if home.target is markers.carried and home.args[0] is region.first:
            _redirect(editor, region.arms[0], home, home, statistics)
            continue
        if region.is_loop:
            carried = editor.at(region.arms[0].start()).join(
                markers.carried, region.first, home, home, like=home
            )
            carried.update_arg(2, _redirect(editor, region.arms[0], home, carried, statistics))
            joined = markers.final, region.end, carried
        else:
            copies = [_redirect(editor, arm, home, home, statistics) for arm in region.arms]
            joined = markers.merged, region.end, *copies  # type: ignore[assignment]
        result = editor.at(markers.after(region.end)).join(*joined, like=home)
        if home in editor.buffers and home not in editor.may_need_grad:
            result = editor.constant(result) if value(home).is_floating_point() else result
        elif all(_is_untracked(editor, node, view) for node, view in uses):
            home, result = (editor.call(aten.detach.default, node) for node in (home, result))
        editor.call(aten.copy_.default, home, result)


def _check_alone(editor: Editor, region: Region, home: fx.Node) -> None:
    """How one input overlaps another is not in the graph, so a copy of one would go unseen."""
    inputs = {editor.home(node) for node in region.captured() if is_tensor(node)}
    storages = [private.storage_of(value(n)) for n in inputs if n.op != "call_function"]
    if home.op != "call_function" and storages.count(private.storage_of(value(home))) > 1:
        raise refusal(
            region.first,
            "this staged code changes an input in place, and reads another that shares its memory",
            "pass one tensor and take the views inside, or `.clone()` one of them.",
        )


def _is_untracked(editor: Editor, write: fx.Node, view: fx.Node) -> bool:
    """Whether autograd is blind to a write, as it is to an update of a parameter."""
    detached = any(name_of(step) == "detach" for step in editor.lineage(view))
    return detached or write in editor.without_grad or view in statistics_written(write)


def _redirect(editor: Editor, arm: Arm, home: fx.Node, start: fx.Node, detach: bool) -> fx.Node:
    """Make `arm` work on a copy of `start` wherever it refers to the memory of `home`."""
    nodes = arm.nodes()
    editor.at(arm.start())
    copy = editor.copy(editor.call(aten.detach.default, start) if detach else start)
    views, inside = {home: copy}, set(nodes)

    def moved(node: Any) -> fx.Node:
        if node in inside or editor.home(node) is not home:
            return node  # type: ignore[no-any-return]
        if node not in views:
            source: Any = editor.source(node)
            same = layout(node) == layout(source) and name_of(node) != "detach"
            views[node] = moved(source) if same else editor.again(node, moved(source))
        return views[node]

    for node in nodes:
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), moved)
    for join in arm.joins():
        join.update_arg(arm.position, moved(join.args[arm.position]))
    editor.homes.update({node: copy for node in nodes if editor.home(node) is home})
    editor.written_homes.add(copy)
    return copy


def fold_copies(editor: Editor, nodes: list[fx.Node]) -> None:
    """`x.clone().add_(y)` is `x.add(y)`, when nothing else has seen the copy."""
    for node in nodes:
        targets = written(node)
        if len(targets) != 1 or markers.OWN_COPY not in targets[0].meta:
            continue
        copy, plain = targets[0], private.out_of_place(node.target)
        source: Any = copy.args[0]
        later = [user for user in copy.users if user is not node]
        if plain is None or node.args[0] is not copy or node in editor.without_grad:
            continue
        if any(u < node and u.target not in markers.JOINS for u in later) or node.kwargs:
            continue
        if any(written(n) for n in markers.between(copy, node)) or copy in node.args[1:]:
            continue
        if name_of(node) not in _SAME_RESULT:
            continue
        arguments = source, *node.args[1:]
        result = plain(*fx.node.map_arg(arguments, value))
        if result.dtype == value(copy).dtype and result.is_contiguous():
            private.retarget(node, plain, arguments)
            editor.homes[node] = editor.homes[copy] = node
            editor.written_homes.add(node)
            editor.replace(copy, node)


_SAME_RESULT = frozenset({"add_", "sub_", "mul_", "div_", "index_put_"})
