"""Find the tree of a running function, and prove that it is that function's tree."""

import ast
import functools
import inspect
import itertools
import linecache
import operator
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from stagelift.errors import Location, SourceError
from stagelift.source import shipping
from stagelift.source.files import parse, quietly
from stagelift.source.limits import check_size
from stagelift.source.nesting import FUTURE_FLAGS, compile_nested, enclosing_class, nested_code

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IMPORT = re.compile(r"^(?:from \S+ )?import (\([^)]*\)|.*)", re.MULTILINE)


@dataclass(frozen=True)
class FunctionSource:
    """A function's tree, with the positions that it has in its file. Never change the tree."""

    node: FunctionNode
    filename: str
    qualname: str
    lines: list[str]  # of the whole file

    @property
    def class_name(self) -> str | None:
        return enclosing_class(self.qualname)

    @property
    def text(self) -> str:
        """The lines that the function covers, decorators included."""
        return "".join(self.lines[_first_line(self.node) - 1 : self.node.end_lineno])

    def locate(self, node: ast.AST) -> Location:
        return Location(self.filename, getattr(node, "lineno", self.node.lineno), self.qualname)


def source_of(function: FunctionType) -> FunctionSource:
    """The source of `function` itself, not of what it wraps.

    The text is compiled and compared with the running code, so a file that was edited after
    it was imported raises `SourceError`.
    """
    code = function.__code__
    named = code.co_filename
    if named.startswith("<frozen "):
        named = function.__globals__.get("__file__", named)
    shipped = shipping.received[::-1] if named == shipping.NO_FILE else []
    for filename in (*shipped, named, named):
        lines = linecache.getlines(filename, function.__globals__) or _typed_in(function)
        if node := lines and (_from_own_lines(code, lines) or _from_whole_file(code, lines)):
            return FunctionSource(node, filename, code.co_qualname, lines)
        linecache.checkcache(filename)  # The cached text may predate a reload.
    if not lines or filename == "<string>":  # Its lines are those of `python -c`, not of `eval`.
        raise SourceError(f"`{code.co_qualname}` has no source: {filename} cannot be read")
    raise SourceError(
        f"the text of `{code.co_qualname}` in {filename} is not the code that is running; "
        "the file changed after it was imported"
    )


def _typed_in(function: FunctionType) -> list[str]:
    """From 3.13, Python keeps what was typed at its prompt, and not by the name of a file."""
    try:
        return inspect.findsource(function)[0] if function.__code__.co_filename[:1] == "<" else []
    except OSError:
        return []


def _first_line(node: FunctionNode) -> int:
    return min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _from_own_lines(code: CodeType, lines: list[str]) -> FunctionNode | None:
    """The quick way, which parses the function alone and not its file."""
    start = code.co_firstlineno - 1
    if code.co_name == "<lambda>" or not 0 <= start < len(lines):
        return None
    rows = itertools.chain.from_iterable(part.co_lines() for part in (code, *nested_code(code)))
    end: int = max(filter(None, map(operator.itemgetter(2), rows)), default=0)
    indent = _indent(lines[start])
    while end < len(lines) and (
        _indent(lines[end]) > indent or lines[end].lstrip()[:1] in ("", "#", ")", "]", "}")
    ):
        end += 1
    padding = "\n" * (start - 1) + "if 1:\n" if indent else "\n" * start
    try:
        statements = parse(padding + "".join(lines[start:end]), code.co_filename).body
    except (SyntaxError, ValueError):
        return None
    node = statements[0] if statements else None
    if isinstance(node, ast.If):
        node = node.body[0]
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    imported = _imported_names("".join(lines))
    return node if _compiles_to(node, code, imported) or _compiles_to(node, code, set()) else None


@functools.lru_cache(maxsize=16)
def _imported_names(text: str) -> set[str]:
    """A guess at what the module imports. A wrong one only costs the slow way."""
    clauses = ",".join(_IMPORT.findall(text))
    names = (clause.split() for clause in re.sub(r"#.*|[()]", "", clauses).split(","))
    return {words[-1].partition(".")[0] for words in names if words}


def _compiles_to(node: FunctionNode, code: CodeType, imported: set[str]) -> bool:
    check_size(node, code.co_qualname)
    mentioned = {n for c in (code, *nested_code(code)) for n in c.co_names + c.co_varnames}
    try:
        compiled = compile_nested(
            node,
            code.co_qualname,
            code.co_filename,
            code.co_freevars,
            code.co_flags,
            imported & mentioned,
        )
    except SyntaxError:
        return False
    return _same_code(compiled, code)


def _same_code(compiled: CodeType, running: CodeType) -> bool:
    incidental = inspect.CO_NESTED | inspect.CO_ITERABLE_COROUTINE
    flags = compiled.co_flags & ~incidental | running.co_flags & incidental
    return compiled.replace(co_flags=flags) == running


def _from_whole_file(code: CodeType, lines: list[str]) -> FunctionNode | None:
    text = "".join(lines)
    rewritten = any("@pytest_ar" in part.co_names for part in (code, *nested_code(code)))
    try:
        tree, compiled = _compile_file(
            text, code.co_filename, code.co_flags & FUTURE_FLAGS, rewritten
        )
    except (SyntaxError, ValueError):
        return None
    candidates = list(_candidates(tree, code))
    for node in candidates:
        check_size(node, code.co_qualname)
    if any(_same_code(other, code) for other in compiled.get(code.co_firstlineno, ())):
        return candidates[0] if candidates else None
    # A notebook compiles each statement of a cell alone.
    return next((node for node in candidates if _compiles_to(node, code, set())), None)


@functools.lru_cache(maxsize=8)
def _compile_file(
    text: str, filename: str, flags: int, asserts_rewritten: bool
) -> tuple[ast.Module, dict[int, list[CodeType]]]:
    tree = parse(text, filename)
    to_compile: str | ast.Module = text  # Python compiles deeper text than it does trees.
    if asserts_rewritten:
        to_compile = parse(text, filename)
        pytest_rewriter: Any = sys.modules["_pytest.assertion.rewrite"]
        pytest_rewriter.rewrite_asserts(to_compile, text.encode(), filename)
    with quietly():
        module = compile(to_compile, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    by_line: dict[int, list[CodeType]] = {}
    for code in nested_code(module):
        by_line.setdefault(code.co_firstlineno, []).append(code)
    return tree, by_line


def _candidates(tree: ast.Module, code: CodeType) -> Iterator[FunctionNode]:
    """The definitions that `code` can have come from, the likeliest first."""
    line, found = code.co_firstlineno, list[FunctionNode]()
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if (
            isinstance(node, FunctionNode)
            and _first_line(node) == line
            and getattr(node, "name", "<lambda>") == code.co_name
        ):
            found.append(node)
        pending += (c for c in ast.iter_child_nodes(node) if getattr(c, "end_lineno", line) >= line)
    if len(found) > 1:
        # Lambdas on one line: ours is the innermost whose body holds every instruction.
        spans = [
            ((first, column), (last, end_column))
            for first, last, column, end_column in code.co_positions()
            if first and last and column is not None and end_column
        ]
        found = [node for node in reversed(found) if _holds(node, spans)]
        found.sort(key=lambda node: not _compiles_to(node, code, set()))
    yield from found


def _holds(node: FunctionNode, spans: list[tuple[tuple[int, int], tuple[int, int]]]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return all(start < first and last <= end for first, last in spans)
