"""Source files, read without running them."""

import ast
import difflib
import os
import threading
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stagelift.errors import SourceError
from stagelift.source.limits import make_room

Def = ast.FunctionDef | ast.AsyncFunctionDef
_compiler = threading.RLock()
if hasattr(os, "register_at_fork"):
    _release = _compiler.release
    os.register_at_fork(before=_compiler.acquire, after_in_parent=_release, after_in_child=_release)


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


@contextmanager
def quietly() -> Iterator[None]:
    """Parse or compile without repeating the warnings that Python gave when it first did.

    One thread at a time, since neither the warning filters nor `ast.parse` are safe for several.
    """
    with _compiler, warnings.catch_warnings(action="ignore"):
        yield


def parse_expression(text: str) -> ast.expr:
    with quietly():
        return ast.parse(text.strip(), mode="eval").body


def parse(text: str, filename: str) -> ast.Module:
    with quietly():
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
