"""Split source into lines and blocks, and join them again without losing a character."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stagelift.editing.shapes import JUMPS
from stagelift.editing.structure import Block, Line
from stagelift.editing.text import Sheet, Text, parse_new

_TRIVIA = re.compile(r"[ \t\f\n]*+(?:(?:#.*|\\\n)[ \t\f\n]*+)*+")
_TAIL = re.compile(r"[ \t\f]*(?:(?:\\\n[ \t\f]*)*;[ \t\f]*)?(?:#.*)?\n?")
_TO_COLON = re.compile(r"(?:[^:#]+|#.*)*+:")
_LEAVING = {ast.Raise: frozenset[str]()} | {
    kind: frozenset({name})
    for kind, name in zip((ast.Break, ast.Continue, ast.Return), JUMPS, strict=True)
}
_REGIONS = frozenset(
    {ast.If, ast.While, ast.For, ast.AsyncFor, ast.With, ast.AsyncWith}
    | {ast.Try, ast.TryStar, ast.Match}
)
# What a header needs before and after it to be parsed alone.
_SURROUNDINGS = {
    "elif": ("if _: pass\n", " pass"),
    "except": ("try: pass\n", " pass"),
    "case": ("match _:\n ", " pass"),
    "match": ("", "\n case _: pass"),
}


def header_parts(syntax: Any) -> list[Any]:
    """The expressions and patterns in a clause's header, in source order."""
    match syntax:
        case ast.If() | ast.While():
            return [syntax.test]
        case ast.For() | ast.AsyncFor():
            return [syntax.target, syntax.iter]
        case ast.With() | ast.AsyncWith():
            return [p for i in syntax.items for p in (i.context_expr, i.optional_vars) if p]
        case ast.Match():
            return [syntax.subject]
        case ast.match_case():
            return [part for part in (syntax.pattern, syntax.guard) if part]
        case ast.ExceptHandler():
            return [syntax.type] if syntax.type else []
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            parts = [*syntax.decorator_list, *getattr(syntax, "type_params", ()), syntax.returns]
            return [part for part in (*parts, *ast.iter_child_nodes(syntax.args)) if part]
    return []


def form_of(syntax: Any, keyword: str) -> str:
    """A header with everything left out that does not bear on control flow."""
    match syntax:
        case ast.While(test=ast.Constant(value)) if value:
            return "while True:"
        case ast.For() | ast.AsyncFor():
            return "for _ in _:"
        case ast.match_case(pattern, guard):
            catches_all = isinstance(pattern, ast.MatchAs) and pattern.pattern is None
            return f"case {'_' if catches_all else 0}{' if _' if guard else ''}:"
    return f"{keyword} _:" if header_parts(syntax) or keyword[0:2] == "ex" else f"{keyword}:"


class Reader:
    """Moves through a sheet, giving each statement the text that belongs to it."""

    def __init__(self, sheet: Sheet, cursor: int, scan: Callable[[Line], None]) -> None:
        self.sheet, self.cursor, self.scan = sheet, cursor, scan

    def function(self, syntax: ast.FunctionDef | ast.AsyncFunctionDef) -> Line:
        header = self._clause(syntax, "def", syntax.body)
        assert header.body is not None
        header.body.rest = self.sheet.text[self.cursor :]
        return header

    def statement(self, syntax: Any) -> Line:
        if type(syntax) not in _REGIONS:
            line = self._line(syntax, self.sheet.offset(syntax.end_lineno, syntax.end_col_offset))
            if type(syntax) in _LEAVING:
                line.exits = _LEAVING[type(syntax)]
            self.scan(line)
            return line
        clauses = [self._clause(*clause) for clause in self._clauses(syntax)]
        head = clauses[0]
        head.clauses = clauses
        for clause in clauses:
            clause.head, clause.clauses = head, clauses
        head.find_exits()
        return head

    def _clauses(self, syntax: Any) -> Iterator[tuple[Any, str, list[ast.stmt] | None]]:
        keyword = type(syntax).__name__.lower().removeprefix("async").removesuffix("star")
        yield syntax, keyword, getattr(syntax, "body", None)
        for case in getattr(syntax, "cases", ()):
            yield case, "case", case.body
        for handler in getattr(syntax, "handlers", ()):
            yield handler, "except*" if type(syntax) is ast.TryStar else "except", handler.body
        while (
            keyword == "if" and syntax.orelse and self.sheet.text.startswith("elif", self._next())
        ):
            syntax = syntax.orelse[0]
            yield syntax, "elif", syntax.body
        for keyword, field in (("else", "orelse"), ("finally", "finalbody")):
            if body := getattr(syntax, field, None):
                yield ast.Pass(), keyword, body

    def _clause(self, syntax: Any, keyword: str, body: list[ast.stmt] | None) -> Line:
        ends = [self.sheet.span(part)[1] for part in header_parts(syntax)]
        colon = _TO_COLON.match(self.sheet.text, max(ends, default=self.cursor))
        assert colon is not None
        header = self._line(syntax, colon.end())
        header.form = "def" if keyword == "def" else form_of(syntax, keyword)
        self.scan(header)
        if body is not None:
            block = header.body = Block(header, "")
            for statement in body:
                if self.sheet.text[self.cursor - 1] != "\n":
                    block.packed = True
                block.append(self.statement(statement))
            block.indent = margin(block.lines[0])
            if not header.tail.endswith("\n"):
                block.indent = deeper(margin(header))
        return header

    def _next(self) -> int:
        return _TRIVIA.match(self.sheet.text, self.cursor).end()  # type: ignore[union-attr]

    def _line(self, syntax: Any, end: int) -> Line:
        text = self.sheet.text
        lead = _TRIVIA.match(text, self.cursor)[0]  # type: ignore[index]
        start = self.cursor + len(lead)
        tail = "\n" if text[end] == "\n" else _TAIL.match(text, end)[0]  # type: ignore[index]
        self.cursor = end + len(tail)
        return Line(self.sheet, syntax, start, end, lead, tail)


def margin(line: Line) -> str:
    return line.lead.rpartition("\n")[2]


def deeper(indent: str) -> str:
    return indent + ("\t" if "\t" in indent else "    ")


def reparse(line: Line, source: str) -> tuple[Sheet, Any, int]:
    """The sheet, tree and start of new text for one line."""
    keyword = line.form.split(" ")[0].rstrip("*")
    before, after = _SURROUNDINGS.get(keyword, ("", " pass" if line.form else ""))
    if line.form == "def" or isinstance(
        line.syntax, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    ):
        indent = margin(line) if line.form else line.block.indent
        before = f"if _:\n{indent}" if indent else ""
    sheet = Sheet(before + source + after)
    syntax: Any = parse_new(sheet.text, source)[0]
    if before:
        inner = {"elif": "orelse", "except": "handlers", "case": "cases"}.get(keyword, "body")
        syntax = getattr(syntax, inner)[0]
    return sheet, syntax, len(before)


def pieces(lines: Iterable[Line], text_of: Callable[[Line], Text | str]) -> Iterator[Text | str]:
    """The text of statements and of clauses with their blocks, in order."""
    for clause in lines:
        yield from (clause.lead, text_of(clause), clause.tail)
        if (block := clause.body) is not None:
            for inner in block.lines:
                yield from pieces(inner.clauses or (inner,), text_of)
            yield block.rest
            if not block.lines:
                yield f"{block.indent}pass\n"
