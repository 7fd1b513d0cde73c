"""`stagelift explain`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stagelift.cli.targets import split_target, target_argument
from stagelift.errors import StageliftError
from stagelift.source import read_file
from stagelift.source.files import parse_expression

if TYPE_CHECKING:
    from stagelift.analysis.types import Inference

types_option = click.option(
    "--arg",
    "types",
    multiple=True,
    metavar="NAME=TYPE",
    help="A parameter's type, such as n=int or x=tensor.",
)
output_option = click.option(
    "--output", "-o", type=click.Path(path_type=Path), help="Write to this file."
)


@click.command()
@target_argument
@types_option
@click.option(
    "--format",
    type=click.Choice(["text", "json", "html"]),
    help="By default, the suffix of --output, or text.",
)
@output_option
def explain(target: str, types: Sequence[str], format: str | None, output: Path | None) -> None:
    """Show which branches, loops and calls will be staged, and why. Runs nothing.

    Name a method as in a.py:Net.forward.
    A parameter with no annotation or default is taken to be traced.
    """
    from rich.console import Console

    from stagelift.reports.explanation import Report

    report = Report(infer_target(target, types, output))
    chosen = format or (output.suffix[1:].lower() if output else "text")
    if chosen in ("json", "html"):
        emit(report.to_json() if chosen == "json" else report.to_html(), output)
    elif output:
        emit(str(report), output)
    else:
        Console(soft_wrap=True).print(report)


def infer_target(target: str, types: Sequence[str], output: Path | None) -> "Inference":
    from stagelift.analysis.types import infer_source

    path, name = split_target(target)
    if output and output.suffix == ".py":
        raise StageliftError(f"{output} is Python source, and will not be written over")
    annotations = {}
    for given in types:
        parameter, _, annotation = given.partition("=")
        try:
            annotations[parameter.strip()] = parse_expression(annotation)
        except SyntaxError:
            raise StageliftError(f"expected NAME=TYPE, such as n=int, got {given!r}") from None
    return infer_source(read_file(path), name, annotations)


def emit(text: str, output: Path | None) -> None:
    if output is None:
        return print(text.rstrip("\n"))
    try:
        output.write_text(text.rstrip("\n") + "\n", encoding="utf-8")
    except OSError as error:
        raise StageliftError(f"{output}: {error.strerror}") from error
