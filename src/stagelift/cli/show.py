"""`stagelift show`."""

from stagelift.cli.targets import Target, import_target


def show(target: Target) -> None:
    """Print the converted code of a function. The file is imported."""
    from stagelift.staging.api import to_source

    print(to_source(import_target(target)), end="")
