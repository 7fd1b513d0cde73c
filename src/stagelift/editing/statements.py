"""Edits that add, remove and regroup statements."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from stagelift.editing.calls import call_text, check_call
from stagelift.editing.flow import reads_seeing
from stagelift.editing.layout import deeper, pieces
from stagelift.editing.names import is_variable
from stagelift.editing.nodes import Code, Node
from stagelift.editing.program import Program
from stagelift.editing.shapes import NORMAL
from stagelift.editing.signature import erase_input
from stagelift.editing.structure import STOP, Block, Line, place, previous
from stagelift.editing.text import Text
from stagelift.editing.values import (
    after,
    check_member,
    evaluated_before,
    prepare,
    text_at,
    text_for,
    to_statement,
)
from stagelift.errors import EditError


def insert(
    program: Program,
    what: object,
    arguments: dict[int | str, object],
    anchor: Node,
    before: bool,
    target: str | Sequence[str] | None,
) -> Node:
    check_member(program, anchor)
    if isinstance(what, str) and (arguments or target):
        raise EditError("source text takes no arguments or target; write them in the text")
    for argument in arguments.values():
        prepare(program, argument)
    line = anchor._line
    first = line.nodes[0] is anchor and evaluated_before(line, anchor._syntax) == []
    if not (before and first):
        to_statement(program, anchor)
    block, position = _position(program, anchor, before)
    if block.jumps and previous(block.jumps, STOP, block.order_at(position)):
        raise EditError(f"a statement next to {anchor} on that side would never run")
    if isinstance(what, str):
        return insert_source(program, block, position, what, anchor.line)[-1].node
    texts = {}
    for key, argument in arguments.items():
        texts[key], position = text_at(program, argument, block, position)
    call, label = call_text(program, what, texts)
    names = [target] if isinstance(target, str) else target or [program.fresh_variable(label)]
    if not all(map(is_variable, names)):
        raise EditError(f"{target!r} cannot be the name of a variable")
    text = Text.join(block.indent, ", ".join(names), " = ", call, "\n")
    [new] = program.insert(block, position, text, anchor.line)
    return check_call(new.node)


def _position(program: Program, anchor: Node, before: bool) -> tuple[Block, int]:
    line = anchor._line
    if anchor.kind == "input" and not before:
        return after(program, anchor)
    if anchor.kind == "input" or (before and line.head is not line):
        raise EditError(f"no statement can come directly before {anchor}")
    if line.head is not line and line.body is not None:
        return line.body, 0
    return line.block, line.block.position(line) + (not before)


def insert_source(
    program: Program, block: Block, position: int, source: str, line_number: int
) -> list[Line]:
    if all(line.strip()[:1] in ("", "#") for line in source.split("\n")):
        raise EditError(f"{source!r} has no statement")
    declared = set(program.declared)
    program.history.set(program, "declared", set(declared))
    text = Text(source).dedented().indented(block.indent)
    lines = program.insert(block, position, text, line_number)
    if program.declared != declared:
        raise EditError(f"`{source.strip()}` would change which variable a name means everywhere")
    return lines


def erase(program: Program, nodes: Sequence[Node]) -> None:
    for node in nodes:
        check_member(program, node)
    gone = {inner for node in nodes for inner in _nodes_under(node)}
    for node in sorted(gone, key=lambda node: place(node._line)):
        if users := [user for user in node.users if user not in gone]:
            raise EditError(
                f"cannot erase {node}: it is used by {', '.join(map(str, users[:5]))}"
                + (f" and {len(users) - 5} more" if len(users) > 5 else "")
                + "; `bypass`, `replace` or `redirect` it"
            )
        if isinstance(node._syntax, ast.Global | ast.Nonlocal):
            raise EditError(f"erasing {node} would change which variable a name means")
    returned = NORMAL not in program.root.exits()
    for node in sorted(nodes, key=lambda node: (place(node._line), not node._outer), reverse=True):
        if node.erased or node._outer:
            continue
        line = node._line
        if node.kind == "input":
            erase_input(program, node)
        elif line.head is line:
            program.remove(line)
        else:
            kept = (clause for clause in line.clauses if clause is not line)
            restate(program, [line.head], Text.join(*pieces(kept, Line.text)))
    if returned and NORMAL in program.root.exits():
        raise EditError(f"without {nodes[-1]} the function could end with no output; `replace` it")


def _nodes_under(node: Node) -> list[Node]:
    line = node._line
    if node._outer or node.kind == "input":
        return [node]
    lines = line.walk() if line.head is line else line.with_body()
    return [inner for part in lines for inner in part.nodes]


def restate(program: Program, lines: list[Line], text: Text) -> list[Line]:
    """Put text, comments and all, in the place of consecutive statements."""
    block, number = lines[0].block, lines[0].node.line
    position = block.position(lines[0])
    for line in lines:
        program.remove(line, leave_comments=False)
    return program.insert(block, position, text, number)


def replace_statement(program: Program, node: Node, source: str) -> Node:
    line = node._line
    if line.head is not line or node.kind == "input":
        raise EditError(f"{node} is not a statement")
    inside = set(_nodes_under(node))
    needed = [
        read
        for inner in inside
        for write in inner._writes
        if write.kind == "bind"
        for read in reads_seeing(write)
        if read.node not in inside
    ]
    block = line.block
    lines = insert_source(program, block, block.position(line) + 1, source, node.line)
    program.dissolve(line)
    written = {name for new in lines for name in new.keys()[1]}
    for read in needed:
        if read.name not in written:
            raise EditError(f"`{source}` does not bind `{read.name}`, which {read.node} uses")
    return lines[-1].node


def wrap(program: Program, nodes: Sequence[Node], condition: Any, otherwise: str | None) -> Node:
    prepare(program, condition)
    for node in nodes:
        check_member(program, node)
        if node.kind == "input" or node._line.head is not node._line:
            raise EditError(f"{node} is not a statement")
        if node._line.node not in nodes:
            to_statement(program, node)
    lines = sorted({node._line for node in nodes}, key=place)
    lines = [line for line in lines if not any(h.head in lines for h in line.enclosers())]
    block = lines[0].block
    if isinstance(condition, str) and re.match(r"(if|with|while|for)\b", condition):
        header = condition.rstrip().removesuffix(":")
    else:
        test = Code(condition) if isinstance(condition, str) else condition
        header = f"if {text_for(program, test, [(block, lines[0].order)])}"
    start = block.position(lines[0])
    if block.lines[start : start + len(lines)] != lines:
        listed = ", ".join(str(line.node) for line in lines)
        raise EditError(f"only consecutive statements can be wrapped, not {listed}")
    program.unpack(block)
    step = deeper(block.indent).removeprefix(block.indent)
    body = Text.join(*pieces((c for line in lines for c in line.clauses or (line,)), Line.text))
    blank = len(body.string) - len(body.string.lstrip("\n"))
    parts = ["\n" * blank, f"{block.indent}{header}:\n", body.splice(0, blank, "").indented(step)]
    if otherwise is not None:
        fallback = Text(otherwise).dedented().indented(block.indent + step)
        parts += [f"{block.indent}else:\n", fallback]
    return restate(program, lines, Text.join(*parts))[0].node  # type: ignore[arg-type]
