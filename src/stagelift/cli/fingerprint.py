"""`stagelift fingerprint`."""

from typing import Annotated

import typer

from stagelift.cli.targets import Target, import_target
from stagelift.errors import SourceError


def fingerprint(
    target: Target,
    explain: Annotated[bool, typer.Option("--explain", help="Show what went into it.")] = False,
) -> None:
    """Print a digest of what a function means. The file is imported."""
    from stagelift import identity
    from stagelift.identity.explanation import explanation

    function = import_target(target)
    if not callable(function):
        raise SourceError(f"{target} is a {type(function).__name__}, not a function")
    print(identity.fingerprint(function))
    if explain:
        print(f"\n{explanation(function)}")
