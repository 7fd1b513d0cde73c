"""`stagelift explain`."""

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stagelift.cli.targets import Target, split_target
from stagelift.errors import StageliftError
from stagelift.source import read_file

if TYPE_CHECKING:
    from stagelift.analysis.types import Inference

Types = Annotated[
    list[str] | None,
    typer.Option(
        "--arg", metavar="NAME=TYPE", help="A parameter's type, such as n=int or x=tensor."
    ),
]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")]


def explain(
    target: Target,
    types: Types = None,
    format: Annotated[
        Literal["text", "json", "html"] | None,
        typer.Option(help="By default, the suffix of --output, or text."),
    ] = None,
    output: Output = None,
) -> None:
    """Show which branches, loops and calls will be staged, and why. Runs nothing.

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


def infer_target(target: str, types: list[str] | None, output: Path | None) -> "Inference":
    from stagelift.analysis.types import infer_source

    path, name = split_target(target)
    if output and output.suffix == ".py":
        raise StageliftError(f"{output} is Python source, and will not be written over")
    annotations = {}
    for given in types or ():
        parameter, _, annotation = given.partition("=")
        try:
            annotations[parameter.strip()] = ast.parse(annotation.strip(), mode="eval").body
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
