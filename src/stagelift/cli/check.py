"""`stagelift check`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer


def check(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Files and folders; . by default.")
    ] = None,
    select: Annotated[str, typer.Option(metavar="CODES", help="Such as SL1,SL301.")] = "",
    ignore: Annotated[str, typer.Option(metavar="CODES", help="Codes to leave out.")] = "",
    output_format: Annotated[Literal["text", "json"], typer.Option()] = "text",
    config: Annotated[
        Path | None, typer.Option(help="In place of the nearest pyproject.toml.")
    ] = None,
    exit_zero: Annotated[
        bool, typer.Option("--exit-zero", help="Exit with 0 on findings too.")
    ] = False,
) -> None:
    """Find code that tracing or staging will reject. Imports nothing that it reads.

    Exits with 0 if nothing is found, 1 if something is, and 2 on a wrong path or setting.
    """
    from stagelift.reports import linter, settings

    findings = linter.check(
        paths or [Path()],
        select=settings.prefixes(select.split(",") if select else (), "--select"),
        ignore=settings.prefixes(ignore.split(",") if ignore else (), "--ignore"),
        config=config,
    )
    if output_format == "json":
        print(json.dumps([finding.to_dict() for finding in findings], indent=2))
    else:
        count = f"Found {len(findings)} problem{'s' * (len(findings) != 1)}."
        print(*findings, count if findings else "All checks passed!", sep="\n")
    raise typer.Exit(1 if findings and not exit_zero else 0)
