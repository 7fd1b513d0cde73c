"""Compile edited text where the original stood, so that its source can be found again."""

import ast
import linecache
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from blake3 import blake3

from stagelift.errors import EditError
from stagelift.source import compile_nested
from stagelift.source.edited import EDITED_PREFIX
from stagelift.source.files import parse, quietly
from stagelift.source.nesting import define


def parse_function(text: str, filename: str) -> tuple[Any, str]:
    """The tree of a definition at any indentation, and a file that has it from line 2."""
    indented = text[:1].isspace()
    file = ("if True:  # edited\n" if indented else "# edited\n") + text
    statement: Any = parse(file, filename).body[0]
    return statement.body[0] if indented else statement, file


def compile_function(
    text: str, original: FunctionType, added: Iterable[str]
) -> tuple[CodeType, str]:
    """The code of a new version of `original` that can also see the cells `added`; its file."""
    code = original.__code__
    qualname = code.co_qualname.replace("<lambda>", "_lambda")
    digest = blake3(text.encode(errors="surrogatepass")).hexdigest(6)
    filename = f"{EDITED_PREFIX}{qualname} {digest}>"
    try:
        syntax, file = parse_function(text, filename)
        free = dict.fromkeys([*code.co_freevars, *added])
        return compile_nested(syntax, qualname, filename, free, code.co_flags), file
    except SyntaxError as error:
        line = text.split("\n")[(error.lineno or 2) - 2].strip()
        raise EditError(f"`{line}` is not valid in {qualname}: {error.msg}") from None


def publish(code: CodeType, file: str) -> None:
    """Let tracebacks, debuggers and `source_of` read a file that is not on disk."""
    lines = [line + "\n" for line in file.removesuffix("\n").split("\n")]
    linecache.cache[code.co_filename] = (len(file), None, lines, code.co_filename)


def compiles_in_function(statements: list[ast.stmt]) -> bool:
    """A quick check of new statements alone. False leaves the verdict to the whole function."""
    try:
        with quietly():
            compile(ast.Module([define("_", (), statements)], []), "<edit>", "exec")
    except SyntaxError:
        return False
    return True
