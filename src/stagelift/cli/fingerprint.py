"""`stagelift fingerprint`."""

import click

from stagelift.cli.targets import import_target, target_argument


@click.command()
@target_argument
@click.option("--explain", is_flag=True, help="Show what went into it.")
def fingerprint(target: str, explain: bool) -> None:
    """Print a digest of what a function means. The file is imported."""
    from stagelift import identity
    from stagelift.identity.explanation import explanation

    function = import_target(target)
    print(identity.fingerprint(function))
    if explain:
        print(f"\n{explanation(function)}")
