"""Compile one function as if it still stood inside its classes and functions."""

import __future__

import ast
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from stagelift.source.files import quietly
from stagelift.source.limits import TooLarge

FUTURE_FLAGS = __future__.annotations.compiler_flag
_HERE: dict[str, Any] = {"lineno": 1, "col_offset": 0}
_UNTYPED: dict[str, Any] = {"type_params": []} if sys.version_info >= (3, 12) else {}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code objects inside `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _enclosers(qualname: str) -> list[tuple[str, bool]]:
    """The (name, is a class) of each scope around a function, outermost first."""
    parts = qualname.split(".")
    return [
        (part, following != "<locals>" and not part.startswith("<"))
        for part, following in zip(parts, parts[1:], strict=False)  # noqa: RUF007
        if part != "<locals>"
    ]


def enclosing_class(qualname: str) -> str | None:
    """The class whose name mangles the private names of the function called `qualname`."""
    return next((name for name, is_class in reversed(_enclosers(qualname)) if is_class), None)


def mangle(name: str, class_name: str | None) -> str:
    if not name.startswith("__") or name.endswith("__") or not (class_name or "").strip("_"):
        return name
    return f"_{(class_name or '').lstrip('_')}{name}"


def define(name: str, parameters: Iterable[str], body: list[ast.stmt]) -> ast.FunctionDef:
    arguments = ast.arguments([], [ast.arg(p, **_HERE) for p in parameters], None, [], [], None, [])
    return ast.FunctionDef(name, arguments, body, [], **_HERE, **_UNTYPED)


def compile_nested(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda,
    qualname: str,
    filename: str,
    free_names: Iterable[str],
    flags: int = 0,
    imported: Iterable[str] = (),
) -> CodeType:
    """The code of `node`. Nothing runs, so decorators and defaults are never evaluated.

    Rebuilding the scopes that `qualname` lists keeps private names, `super()` and the
    qualified names of inner definitions. `imported` names are marked as the module's imports,
    for which the compiler emits other instructions.
    """
    statement: ast.stmt = ast.Expr(node, **_HERE) if isinstance(node, ast.Lambda) else node
    enclosers = _enclosers(qualname)
    unplaced = list(free_names)
    for name, is_class in reversed(enclosers):
        if is_class:
            statement = ast.ClassDef(name, [], [], [statement], [], **_HERE, **_UNTYPED)
        else:
            statement, unplaced = define(name, unplaced, [statement]), []
    body = [statement]
    top_name = getattr(statement, "name", None)
    if top_name and top_name not in unplaced:
        body.insert(0, ast.Global([top_name], **_HERE))
    module: list[ast.stmt] = [ast.Import([ast.alias(n, **_HERE)], **_HERE) for n in imported]
    module.append(define("<scope>", unplaced, body))
    try:
        with quietly():
            code = compile(ast.Module(module, []), filename, "exec", flags & FUTURE_FLAGS, True)
    except RecursionError:
        raise TooLarge(f"`{qualname}` nests too deeply for this Python's compiler") from None
    for _ in range(len(enclosers) + 2 + bool(getattr(node, "type_params", ()))):
        # Lambdas in decorators and defaults come first; the definition itself is last.
        code = [c for c in code.co_consts if isinstance(c, CodeType)][-1]
    function: CodeType = code
    return function.replace(co_qualname=qualname)
