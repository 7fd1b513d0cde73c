"""The `stagelift` command. Each command is a thin module that imports its work when it runs."""

import io
import sys

import click

from stagelift import __version__
from stagelift.cli import cache, check, demo, explain, fingerprint, graph, show
from stagelift.errors import StageliftError

app = click.Group(
    "stagelift",
    [demo.demo, show.show, explain.explain, check.check, graph.graph, fingerprint.fingerprint],
    help="Stage, explain, edit and fingerprint Python array programs.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_command(cache.cache)
click.version_option(__version__, prog_name="stagelift")(app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack the source's characters.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        app()
    except StageliftError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
