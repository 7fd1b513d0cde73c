"""The `stagelift` command. Each command is a thin module that imports its work when it runs."""

import sys

import typer

from stagelift.cli import cache, check, demo, explain, fingerprint, graph, show
from stagelift.errors import StageliftError

app = typer.Typer(
    help="Stage, explain, edit and fingerprint Python array programs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(show.show)
app.command()(explain.explain)
app.command()(check.check)
app.command()(graph.graph)
app.command()(fingerprint.fingerprint)
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app()
    except StageliftError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
