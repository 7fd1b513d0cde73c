"""What went into a fingerprint, for people to read."""

import ast
import inspect
import textwrap
from collections.abc import Callable

from stagelift.identity.forms import Reference
from stagelift.identity.snapshot import Snapshot


def explanation(function: Callable[..., object]) -> str:
    snapshot = Snapshot(function)
    call, walker = snapshot.call({}), snapshot.walker
    sections: dict[str, list[str]] = {}
    innermost = inspect.unwrap(getattr(function, "__func__", function))
    for form in (form for found, form in walker.functions if found is innermost):
        sections["Canonical form"] = _lines(form.tree)
        sections["Arguments and locals"] = [f"{old} -> {new}" for old, new in form.renamed]
        sections["Outer names"] = [f"{_spelt(use)} -> g{n}" for use, n in form.references.items()]
        free = set(innermost.__code__.co_freevars)
        sections["Writes globals"] = sorted(form.writes - free)
        sections["Writes nonlocals"] = sorted(form.writes & free)
    sections["Kept because code can observe them"] = [str(d.name).lower() for d in walker.keep]
    parts = call.parts() | call.surroundings()
    sections["Depends on"] = [f"{label}: {digest}" for label, digest in parts.items()]
    return "\n\n".join(
        f"{title}:\n" + textwrap.indent("\n".join(lines), "    ") if lines else f"{title}: none"
        for title, lines in sections.items()
    )


def _lines(tree: ast.AST | None) -> list[str]:
    if tree is None:
        return ["# No source: the bytecode counts as it is."]
    try:
        return ast.unparse(ast.fix_missing_locations(tree)).splitlines()
    except (ValueError, RecursionError):  # A few f-strings and huge numbers have no text.
        return []


def _spelt(use: Reference) -> str:
    return (
        f"{use}({', '.join(word if word == '**' else f'{word}=' for word in use.keywords)})"
        if use.keywords
        else str(use)
    )
