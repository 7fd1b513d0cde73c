"""`stagelift demo`."""

import importlib.util

import click

from stagelift.errors import StageliftError

FRAMEWORKS = "jax", "torch", "tensorflow"


@click.command()
@click.option(
    "--framework", type=click.Choice(FRAMEWORKS), help="By default, the first that is installed."
)
def demo(framework: str | None) -> None:
    """Stage two real functions that the framework rejects, check them and time them."""
    wanted = [framework] if framework else list(FRAMEWORKS)
    if (found := next(filter(importlib.util.find_spec, wanted), None)) is None:
        commands = " or ".join(f'pip install "stagelift[{name}]"' for name in wanted)
        raise StageliftError(f"the demo needs a framework to stage into: {commands}")
    from stagelift.cli.demonstration import run

    run(found)
