"""`stagelift graph`."""

from collections.abc import Sequence
from pathlib import Path

import click

from stagelift.cli.explain import emit, infer_target, output_option, types_option
from stagelift.cli.targets import target_argument
from stagelift.errors import StageliftError


@click.command()
@target_argument
@click.option(
    "--kind", type=click.Choice(["control-flow", "def-use", "calls"]), default="control-flow"
)
@types_option
@click.option(
    "--format",
    type=click.Choice(["dot", "svg"]),
    help="By default, the suffix of --output, or dot.",
)
@output_option
def graph(
    target: str, kind: str, types: Sequence[str], format: str | None, output: Path | None
) -> None:
    """Draw a function's control-flow, def-use or call graph, coloured by verdict. Runs nothing."""
    from stagelift.reports.drawings import draw

    chosen = format or (output.suffix[1:].lower() if output else "dot")
    if chosen not in ("dot", "gv", "svg"):
        raise StageliftError(f"{output} ends in neither .dot nor .svg; say which with --format")
    emit(draw(infer_target(target, types, output), kind, svg=chosen == "svg"), output)
