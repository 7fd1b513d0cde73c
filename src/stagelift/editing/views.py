"""A tree as source, as a diff, as a table and as a drawing."""

import difflib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stagelift.editing.building import Plan
from stagelift.editing.layout import margin
from stagelift.editing.nodes import Node
from stagelift.editing.text import Text

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree

_COLOURS = {"input": "#dbeafe", "output": "#dcfce7", "call": "#ffffff", "operator": "#ffffff"}
_LABEL_WIDTH = 60


def _changed(root: "SymbolTree") -> Iterator[tuple["SymbolTree", str]]:
    plan = Plan(root)
    for tree in plan.calls:
        if tree in plan.dirty and (text := plan.source(tree)[0]) != tree._program.opened_text:
            yield tree, text


def _title(tree: "SymbolTree") -> str:
    return f"{tree.path}: {tree.function.__qualname__}".removeprefix(": ")


def source(root: "SymbolTree") -> str:
    changed = dict(_changed(root))
    own = changed.pop(root, root.original_text)
    indent = margin(root._program.header)
    for tree, text in changed.items():
        moved = Text(text).dedented().indented(indent).string
        own += f"\n{indent}# {_title(tree)}\n{moved}"
    return own


def diff(root: "SymbolTree") -> str:
    lines: list[str] = []
    for owner, name in root.forest.attributes.replaced:
        holder, value = root.forest.attributes.replaced[owner, name]
        lines.append(f"# {type(holder).__name__}.{name} = {type(value).__name__}(...)")
    for tree, text in _changed(root):
        old, title = tree._program.opened_text.split("\n")[:-1], _title(tree)
        lines += difflib.unified_diff(old, text.split("\n")[:-1], title, title, lineterm="")
    return "".join(line + "\n" for line in lines)


def _summary(node: Node) -> str:
    text = " ".join(node.text.split())
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 1] + "…"


def table(tree: "SymbolTree") -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    rows = Table("name", "kind", "line", "code", "providers", "users", box=box.SIMPLE_HEAD)
    rows.show_edge = rows.pad_edge = False
    for node in tree.nodes():
        depth = 0 if node.kind == "input" else len(list(node._line.enclosers()))
        edges = (", ".join(other.name for other in end) for end in (node.providers, node.users))
        rows.add_row(node.name, node.kind, str(node.line), "  " * depth + _summary(node), *edges)
    page = io.StringIO()
    Console(
        file=page, width=160, markup=False, emoji=False, force_jupyter=False, color_system=None
    ).print(rows)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())


def draw(tree: "SymbolTree") -> Any:
    import graphviz  # type: ignore[import-untyped]

    def add(graph: Any, lines: Any) -> None:
        for line in lines:
            for node in line.nodes if line is not tree._program.docstring else ():
                label = graphviz.escape(f"{node.name}\n{_summary(node)}".replace("&", "&amp;"))
                graph.node(node.name, label, fillcolor=_COLOURS.get(node.kind, "#fef3c7"))

    def add_block(graph: Any, block: Any) -> None:
        for line in block.lines:
            if not line.clauses:
                add(graph, [line])
            for clause in line.clauses:
                with graph.subgraph(name=f"cluster_{clause.node.name}") as region:
                    region.attr(style="rounded,dashed", color="#9ca3af")
                    add(region, [clause])
                    if clause.body is not None:
                        add_block(region, clause.body)

    style = {"shape": "box", "style": "rounded,filled", "fontname": "monospace", "fontsize": "10"}
    graph = graphviz.Digraph(node_attr=style)
    add(graph, [tree._program.header])
    add_block(graph, tree._program.root)
    order = {node: i for i, node in enumerate(tree.nodes())}
    for node, position in order.items():
        for provider in node.providers:
            back = {"style": "dashed", "constraint": "false"} if order[provider] >= position else {}
            graph.edge(provider.name, node.name, **back)
    return graph
