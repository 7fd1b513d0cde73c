"""`stagelift check`."""

import json
import sys
from pathlib import Path

import click

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--select", metavar="CODES", default="", help="Such as SL1,SL301.")
@click.option("--ignore", metavar="CODES", default="", help="Codes to leave out.")
@click.option("--output-format", type=click.Choice(["text", "json"]), default="text")
@click.option("--config", type=_PATH, help="In place of the nearest pyproject.toml.")
@click.option("--exit-zero", is_flag=True, help="Exit with 0 on findings too.")
def check(
    paths: tuple[Path, ...],
    select: str,
    ignore: str,
    output_format: str,
    config: Path | None,
    exit_zero: bool,
) -> None:
    """Find code that tracing or staging will reject. Imports nothing that it reads.

    PATHS are files and folders; by default, the current folder.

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
    sys.exit(1 if findings and not exit_zero else 0)
