"""Source text that remembers which node each stretch belongs to.

An edit rewrites the text of one statement and parses it again. The marks let the nodes that
survive keep their identity, and everything else in the text stays as the user wrote it.
"""

import ast
import io
import tokenize
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from stagelift.errors import EditError
from stagelift.source.files import parse

if TYPE_CHECKING:
    from stagelift.editing.nodes import Node

Span = tuple[int, int]


class Sheet:
    """The text that a tree was parsed from. Turns the tree's positions into offsets."""

    def __init__(self, text: str, first_line: int = 1) -> None:
        self.text = text
        self._first_line = first_line
        self._starts = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
        self._ascii = text.isascii()

    def offset(self, line: int, column: int) -> int:
        start = self._starts[line - self._first_line]
        if self._ascii:
            return start + column
        # `ast` counts columns in UTF-8 bytes.
        return start + len(self.text[start : start + column].encode()[:column].decode())

    def row(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1 + self._first_line

    def span(self, syntax: Any) -> Span:
        return (
            self.offset(syntax.lineno, syntax.col_offset),
            self.offset(syntax.end_lineno, syntax.end_col_offset),
        )


@dataclass(frozen=True, slots=True)
class Text:
    string: str
    marks: tuple[tuple[int, int, "Node"], ...] = ()

    @staticmethod
    def join(*parts: "Text | str") -> "Text":
        strings, marks, size = [], list[tuple[int, int, "Node"]](), 0
        for part in parts:
            if isinstance(part, Text):
                marks += [(start + size, end + size, node) for start, end, node in part.marks]
                part = part.string
            strings.append(part)
            size += len(part)
        return Text("".join(strings), tuple(marks))

    def cut(self, start: int, end: int) -> "Text":
        inside = [(s - start, e - start, n) for s, e, n in self.marks if start <= s and e <= end]
        return Text(self.string[start:end], tuple(inside))

    def splice(self, start: int, end: int, new: "Text | str") -> "Text":
        """This text with `new` in place of a stretch, whose own marks are dropped."""
        joined = Text.join(self.string[:start], new, self.string[end:])
        growth = len(joined.string) - len(self.string)
        kept = [
            (s + growth * (s >= end), e + growth * (e > start), node)
            for s, e, node in self.marks
            if s < start or e > end
        ]
        return Text(joined.string, (*joined.marks, *kept))

    def without(self, node: "Node") -> "Text":
        return Text(self.string, tuple(mark for mark in self.marks if mark[2] is not node))

    def indented(self, prefix: str) -> "Text":
        """Every line moved right, except blank ones and those that continue a string."""
        lines = self.string.split("\n")
        literal = _continued_strings(self.string) if len(lines) > 2 else set()
        moved = [bool(line) and row not in literal for row, line in enumerate(lines)]
        shifts = [0]
        for line, move in zip(lines, moved, strict=True):
            shifts[-1:] = [shifts[-1] + len(prefix) * move] * (len(line) + 2)
        return Text(
            "\n".join(prefix * move + line for line, move in zip(lines, moved, strict=True)),
            tuple((s + shifts[s], e + shifts[e], node) for s, e, node in self.marks),
        )

    def dedented(self) -> "Text":
        """Unmarked statements, moved left until the first one starts its line."""
        lines = self.string.replace("\r\n", "\n").strip("\n").rstrip().split("\n")
        first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
        margin = first[: len(first) - len(first.lstrip())]
        literal = _continued_strings("\n".join(lines)) if margin else set()
        kept = (s if row in literal else s.removeprefix(margin) for row, s in enumerate(lines))
        return Text("\n".join(kept) + "\n")


def _continued_strings(source: str) -> set[int]:
    """The rows, from 0, that start inside a string literal."""
    rows: set[int] = set()
    try:
        # In brackets, indentation means nothing to the tokenizer.
        for token in tokenize.generate_tokens(io.StringIO(f"({source}\n)").readline):
            rows.update(range(token.start[0], token.end[0]))
    except (tokenize.TokenError, SyntaxError) as error:
        raise EditError(f"`{source.strip()}` is not valid Python: {error.args[0]}") from None
    return rows


def parse_new(source: str, shown: str) -> list[ast.stmt]:
    try:
        return parse(source, "<edit>").body
    except (SyntaxError, ValueError) as error:
        raise EditError(f"`{shown.strip()}` is not valid Python: {error.args[0]}") from None


def parse_expression(source: str) -> ast.expr:
    match parse_new(f"(\n{source}\n)", source):
        case [ast.Expr(value)] if source.strip():
            return value
    raise EditError(f"`{source}` is not one expression")


_ATOMS = (
    *(ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant, ast.List, ast.Dict),
    *(ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp),
)
_LOOSEST = (ast.Tuple, ast.NamedExpr, ast.Yield, ast.YieldFrom)


def bracketed(text: Text, *, tight: bool) -> Text:
    """An expression in the brackets it needs as an operand (`tight`), or else as an argument."""
    if text.string.isidentifier():
        return text
    syntax = parse_expression(text.string)
    if "#" in text.string.rpartition("\n")[2] and not text.string.endswith(("'", '"', ")", "]")):
        return Text.join("(", text, "\n)")
    needed = not isinstance(syntax, _ATOMS) if tight else isinstance(syntax, _LOOSEST)
    if not needed and "\n" in text.string:
        try:
            needed = len(parse(text.string, "<edit>").body) != 1
        except SyntaxError:
            needed = True
    return Text.join("(", text, ")") if needed else text
