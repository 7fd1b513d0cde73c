"""`stagelift demo`."""

import importlib.util
from typing import Annotated, Literal

import typer

from stagelift.errors import StageliftError

FRAMEWORKS = "jax", "torch", "tensorflow"


def demo(
    framework: Annotated[
        Literal["jax", "torch", "tensorflow"] | None,
        typer.Option(help="By default, the first that is installed."),
    ] = None,
) -> None:
    """Stage two real functions that the framework rejects, check them and time them."""
    wanted = [framework] if framework else list(FRAMEWORKS)
    if (found := next(filter(importlib.util.find_spec, wanted), None)) is None:
        commands = " or ".join(f'pip install "stagelift[{name}]"' for name in wanted)
        raise StageliftError(f"the demo needs a framework to stage into: {commands}")
    from stagelift.cli.demonstration import run

    run(found)
