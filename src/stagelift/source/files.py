"""Source files, read without running them."""

import ast
import difflib
import os
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from stagelift.errors import SourceError
from stagelift.source.limits import make_room

Def = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class SourceFile:
    filename: str
    text: str
    tree: ast.Module

    def functions(self) -> dict[str, Def]:
        """Every `def` by dotted name, such as `Model.forward` or `outer.inner`."""
        return dict(_definitions(self.tree, ""))

    def function(self, name: str) -> Def:
        functions = self.functions()
        if name not in functions:
            near = [known for known in functions if f".{name}." in f".{known}."]
            near = near or difflib.get_close_matches(name, functions, n=5, cutoff=0.5)
            hint = f"; did you mean {', '.join(near)}?" if near else ""
            raise SourceError(f"{self.filename} defines no function {name!r}{hint}")
        return functions[name]


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Def]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Def):
            yield prefix + child.name, child
        if isinstance(child, Def | ast.ClassDef):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


def parse(text: str, filename: str) -> ast.Module:
    """Parse without repeating the warnings that Python gave when it first read the text."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text, filename)
    make_room(tree)
    return tree


def read_file(path: str | os.PathLike[str]) -> SourceFile:
    filename = os.fspath(path)
    try:
        with tokenize.open(filename) as file:
            text = file.read()
        return SourceFile(filename, text, parse(text, filename))
    except SyntaxError as error:
        raise SourceError(f"{filename}:{error.lineno or 1}: {error.msg}") from error
    except OSError as error:
        raise SourceError(f"{filename}: {error.strerror}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise SourceError(f"{filename}: cannot be read as Python: {error}") from error
