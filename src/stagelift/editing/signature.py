"""Edits of what a function takes and returns."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from stagelift.analysis.scopes import defaults, parameters
from stagelift.editing.names import is_variable
from stagelift.editing.nodes import Node
from stagelift.editing.objects import UNKNOWN
from stagelift.editing.program import Program
from stagelift.editing.references import refer
from stagelift.editing.shapes import NORMAL
from stagelift.editing.structure import Block, Line
from stagelift.editing.text import Text, bracketed
from stagelift.editing.values import prepare, text_for
from stagelift.errors import EditError

_SKIP = r"(?:[\s)]|#.*)*?"
_COMMA = re.compile(_SKIP + r",[ ]*")
_OPENING = re.compile(r"^[ \t]*(?:async\s+)?def\s+\w+\s*(?:\[.*?\]\s*)?\(", re.MULTILINE)
_SLASH = re.compile(_SKIP + r",(?:\s|#.*)*/")


def _check_no_callers(program: Program, change: str) -> None:
    if program.tree.parent is not None:
        raise EditError(f"{change} would break {program.tree.parent}, which calls this function")


def _end_of(program: Program, parameter: ast.arg) -> int:
    """Where a parameter ends, with its default."""
    header = program.header
    last = defaults(header.syntax).get(parameter) or parameter
    (start, _), end = header.span(parameter), header.span(last)[1]
    opened = header.source.count("(", start, header.span(last)[0]) if last is not parameter else 0
    opened -= header.source.count(")", start, header.span(last)[0]) if opened else 0
    for _ in range(opened):
        end = header.source.index(")", end) + 1
    return end


def add_input(program: Program, name: str, default: Any) -> Node:
    if not is_variable(name) or program.mentions(name):
        raise EditError(f"{program.location}: {name!r} is in use, or is not a variable's name")
    text, header = name, program.header
    if default is UNKNOWN:
        _check_no_callers(program, f"an input `{name}` with no default")
    else:
        text += f"={refer(program, default)}"
        program.history.put(program.defaults, name, default)
    arguments = header.syntax.args
    by_name = arguments.vararg or arguments.kwonlyargs
    if not by_name and default is UNKNOWN and arguments.defaults:
        text = f"*, {text}"
    if others := [p for p in parameters(header.syntax) if p is not arguments.kwarg]:
        position, text = _end_of(program, others[-1]), f", {text}"
        if others[-1] in arguments.posonlyargs and (slash := _SLASH.match(header.source, position)):
            position = slash.end()
    else:
        position = _OPENING.search(header.source).end()  # type: ignore[union-attr]
        text += ", " * bool(arguments.kwarg)
    return program.retext(header, header.text().splice(position, position, text))[0]


def erase_input(program: Program, node: Node) -> None:
    _check_no_callers(program, f"erasing {node}")
    header, parameter = program.header, node._syntax
    source, end = header.source, _end_of(program, parameter)
    start = len(source[: header.span(parameter)[0]].rstrip("*"))
    keeps_star = parameter is header.syntax.args.vararg and header.syntax.args.kwonlyargs
    if keeps_star:
        start += 1
    elif source[:start].rstrip(" ").endswith(",") and source[end] == ")":
        start = len(source[:start].rstrip(" ").removesuffix(",").removesuffix(", *"))
    elif comma := _COMMA.match(source, end):
        end = comma.end() if ")" not in comma[0] else end
    program.retext(header, header.text().splice(start, end, ""))


def _returns(block: Block) -> Iterator[Line]:
    for line in block.jumps.get("return", ()):
        if not line.clauses:
            yield line
        for clause in line.clauses:
            yield from _returns(clause.body) if clause.body else ()


def add_output(program: Program, value: object) -> None:
    _check_no_callers(program, "another output")
    prepare(program, value)
    root = program.root
    if NORMAL in root.exits():
        last = root.lines[-1].node.line if root.lines else program.location.line
        program.insert(root, len(root.lines), Text(f"{root.indent}return None\n"), last)
    returns = list(_returns(root))
    text = text_for(program, value, list(returns))
    tuples = all(getattr(line.syntax.value, "elts", None) for line in returns) and all(
        isinstance(line.syntax.value, ast.Tuple) for line in returns
    )
    for line in returns:
        old = line.syntax.value
        if old is None:
            program.retext(line, Text(f"return None, {text}"))
            continue
        parts = [line.text(part) for part in old.elts] if tuples else [line.text(old)]
        last = old.elts[-1] if tuples else old
        extended = parts[-1] if isinstance(last, ast.Starred) else bracketed(parts[-1], tight=False)
        start, end = line.span(last)
        if tuples and line.source[:start].rstrip().endswith("(") and len(parts) > 1:
            end = line.source.index(")", end) + 1  # The last element's own brackets.
            start, extended = end, Text("")
        program.retext(line, line.text().splice(start, end, Text.join(extended, f", {text}")))
