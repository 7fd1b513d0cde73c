"""`stagelift show`."""

import click

from stagelift.cli.targets import import_target, target_argument


@click.command()
@target_argument
def show(target: str) -> None:
    """Print the converted code of a function. The file is imported."""
    from stagelift.staging.api import to_source

    print(to_source(import_target(target)), end="")
