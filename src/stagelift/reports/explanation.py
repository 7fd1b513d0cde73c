"""`explain`: which branches, loops and calls of a function will be staged, and why."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stagelift.analysis.types import Inference, Type, infer
from stagelift.reports.rules import findings_in
from stagelift.reports.sites import Site, Solved, group


@dataclass(frozen=True)
class Listing:
    """A function's source, with its sites and types, and those of the functions inside it."""

    name: str
    filename: str
    lines: dict[int, str]
    sites: list[Site]
    scopes: dict[str, dict[str, Type]]


class Report:
    """Print it for a terminal, or leave it as the last value of a notebook cell.

    `sites` has those of the function, of its inner functions and of the functions of its file
    that it calls. `listings` adds other files' functions, where these have staged control flow.
    """

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.name, self.filename = inference.root.code.name, inference.root.code.unit.filename
        functions = group([inference.root, *inference.frames])
        self.listings = _listings(functions, inference)
        home = [listing for listing in self.listings if listing.filename == self.filename]
        self.sites = [site for listing in home for site in listing.sites]
        self.scopes = {name: types for listing in home for name, types in listing.scopes.items()}
        self.findings = findings_in(inference.frames)

    def type_of(self, text: str, line: int) -> Type:
        """The type of a name or an expression on a line. An assigned name has its new type."""
        return self.inference.type_of(text, line)

    def to_json(self) -> str:
        listings = [
            {
                "name": listing.name,
                "filename": listing.filename,
                "sites": [dataclasses.asdict(site) for site in listing.sites],
                "scopes": {
                    scope: {name: str(type_) for name, type_ in types.items()}
                    for scope, types in listing.scopes.items()
                },
            }
            for listing in self.listings
        ]
        findings = [finding.to_dict() for finding in self.findings]
        document = {"name": self.name, "filename": self.filename}
        return json.dumps(document | {"functions": listings, "findings": findings}, indent=2)

    def to_html(self) -> str:
        from stagelift.reports.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from stagelift.reports.page import fragment

        return fragment(self)

    def __rich__(self) -> object:
        from stagelift.reports.terminal import render

        return render(self)

    def __repr__(self) -> str:
        from stagelift.reports.terminal import render

        return render(self).plain


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Report:
    """Say what `convert` will stage in `function`, without running it.

    Arrays among the example arguments are taken to be traced, NumPy's too. With no examples,
    parameters have the type of their annotation or default, and are otherwise taken as traced.
    """
    return Report(infer(function, *arguments, **keywords))


def _listings(functions: list[Solved], inference: Inference) -> list[Listing]:
    root, scopes, listings = functions[0], inference.scopes(), []
    by_scope = {function.code.scope: function for function in functions}
    inner = {s for function in functions for s in list(function.code.scope.walk())[1:]}
    for function in functions:
        code, filename = function.code, function.code.unit.filename
        if code.scope in inner and function is not root:
            continue
        members = [by_scope[scope] for scope in code.scope.walk() if scope in by_scope]
        sites = sorted(
            (s for m in members for s in m.sites.values()), key=lambda s: (s.line, s.column)
        )
        stages = any(site.kind != "call" and site.verdict == "staged" for site in sites)
        if filename == root.code.unit.filename or stages:
            lines = {number: code.unit.lines[number - 1].rstrip() for number in code.span}
            types = {
                name: table
                for (file, name), table in scopes.items()
                if file == filename and f"{name}.".startswith(f"{code.name}.")
            }
            listings.append(Listing(code.name, filename, lines, sites, types))
    return listings
