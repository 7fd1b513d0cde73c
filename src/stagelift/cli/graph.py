"""`stagelift graph`."""

from typing import Annotated, Literal

import typer

from stagelift.cli.explain import Output, Types, emit, infer_target
from stagelift.cli.targets import Target
from stagelift.errors import StageliftError


def graph(
    target: Target,
    kind: Annotated[Literal["control-flow", "def-use", "calls"], typer.Option()] = "control-flow",
    types: Types = None,
    format: Annotated[
        Literal["dot", "svg"] | None,
        typer.Option(help="By default, the suffix of --output, or dot."),
    ] = None,
    output: Output = None,
) -> None:
    """Draw a function's control-flow, def-use or call graph, coloured by verdict. Runs nothing."""
    from stagelift.reports.drawings import draw

    chosen = format or (output.suffix[1:].lower() if output else "dot")
    if chosen not in ("dot", "gv", "svg"):
        raise StageliftError(f"{output} ends in neither .dot nor .svg; say which with --format")
    emit(draw(infer_target(target, types, output), kind, svg=chosen == "svg"), output)
