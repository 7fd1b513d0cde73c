"""Edits that move a variable's uses: renaming a target, and redirecting it."""

import ast
from collections.abc import Iterable
from typing import Any

from stagelift.editing.flow import in_order, reads_seeing, writes_seen_by
from stagelift.editing.names import is_variable
from stagelift.editing.nodes import Node, Output
from stagelift.editing.program import Program
from stagelift.editing.structure import FALLS_THROUGH, Access, Line, place
from stagelift.editing.text import Text
from stagelift.editing.values import (
    after,
    prepare,
    put_all,
    text_at,
    text_for,
    to_statement,
    value_writes,
)
from stagelift.errors import EditError


def set_target(program: Program, node: Node, name: str, target: int | str) -> None:
    if not is_variable(name):
        raise EditError(f"{name!r} cannot be the name of a variable")
    if not any(write.kind == "bind" for write in node._writes):
        prepare(program, node)
    bound = [write for write in node._writes if write.kind == "bind"]
    names = list(dict.fromkeys(write.name for write in bound))
    if target not in (*names, *range(len(names))):
        raise EditError(f"{node} binds no target {target!r}; it binds {names}")
    old = names[target] if isinstance(target, int) else target
    if old == name:
        return
    if program.mentions(name):
        raise EditError(f"cannot rename `{old}` in {node}: the name `{name}` is in use")
    web = _web(write for write in bound if write.name == old)
    for access in web:
        if not isinstance(access.syntax, ast.Name) or old in program.declared:
            raise EditError(f"cannot rename `{old}`: {access.node} fixes its name")
    _rename(program, web, name)


def _web(writes: Iterable[Access]) -> list[Access]:
    """The accesses that must keep one name: all that share a value with these writes."""
    web, pending = set[Access](), list(writes)
    while pending:
        access = pending.pop()
        if access not in web:
            web.add(access)
            pending += writes_seen_by(access) if access.kind == "read" else reads_seeing(access)
            pending += _same_word(access)
    return list(web)


def _same_word(access: Access) -> list[Access]:
    """The read and the write that `x += 1` or `x.append(1)` makes of one word."""
    accesses = access.node._line.accesses
    return [other for other in accesses if other.syntax is access.syntax and other is not access]


def _rename(program: Program, accesses: Iterable[Access], text: str) -> None:
    by_line: dict[Line, dict[Any, Text | str]] = {}
    for access in in_order(list(accesses)):
        by_line.setdefault(access.node._line, {})[access.syntax] = text
    for line, changes in by_line.items():
        put_all(program, line, list(changes.items()))


def redirect(program: Program, old: Node | Output, new: object) -> None:
    prepare(program, new)
    origin = old.node if isinstance(old, Output) else old
    to_statement(program, origin)
    source = new.node if isinstance(new, Output) else new
    if source is origin and old == new:
        return
    spared = _computed_between(origin, source) if isinstance(source, Node) else set()

    def uses() -> list[Access]:
        reads = (read for write in value_writes(old) for read in reads_seeing(write))
        return [read for read in reads if read.node not in spared]

    if not value_writes(old) and origin.users:
        raise EditError(f"{origin} has no single target; choose one with `node.output(...)`")
    reads = uses()
    users = {read.node for read in reads}
    if all(len(writes_seen_by(r)) == 1 and not _same_word(r) and not r.deferred for r in reads):
        text = text_for(program, new, list({read.node._line for read in reads}))
        _rename(program, [read for read in uses() if read.node in users], text)
        return
    # Some use also gets the variable from elsewhere, so the variable itself takes the new value.
    later = origin
    if isinstance(source, Node) and place(source._line) > place(origin._line):
        later = source
    block, position = after(program, later)
    text, position = text_at(program, new, block, position)
    names = " = ".join(dict.fromkeys(read.name for read in uses()))
    [copy] = program.insert(block, position, Text(f"{block.indent}{names} = {text}\n"), later.line)
    # Straight-line code can only be left by an exception, when there is no new value yet.
    start, first = after(program, origin)
    between = block.lines[first : block.position(copy)]
    straight = start is block and all(line.exits == FALLS_THROUGH for line in between)
    missed = [r.node for r in uses() if not (straight or r.deferred) and r.node in users]
    if wrong := missed or [user for user in copy.node.users if user not in users | spared]:
        raise EditError(f"cannot redirect {origin}: {wrong[0]} is not on the same paths as {later}")


def _computed_between(origin: Node, source: Node) -> set[Node]:
    """`source`, and the nodes after `origin` from which it is computed: they keep the old value."""
    start, end = place(origin._line), place(source._line)
    found, pending = set[Node](), [source]
    while pending:
        node = pending.pop()
        if node not in found and start < place(node._line) <= end:
            found.add(node)
            pending += node.providers
    return found
