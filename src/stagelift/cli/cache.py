"""`stagelift cache`."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from stagelift.caching.quantities import parse_duration, parse_size
from stagelift.errors import StageliftError

if TYPE_CHECKING:
    from stagelift.caching.entries import Header
    from stagelift.caching.folders import File
    from stagelift.caching.store import Store

cache = click.Group("cache", help="Inspect and trim the stored results.")

_directory = click.option(
    "--directory", "--dir", "-d", help="The store's folder or URL, if not the default."
)
_function = click.argument("function", required=False)


@contextmanager
def _opened(directory: str | None) -> Iterator["Store"]:
    from stagelift.caching.store import open_store

    try:
        yield open_store(directory)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StageliftError(f"cannot use the store: {error}") from error


def _entries(store: "Store", function: str | None) -> list[tuple["File", "Header"]]:
    """The latest first."""
    from stagelift.caching.store import is_named

    found = [(f, h) for f, h in store.headers() if h and (not function or is_named(h, function))]
    return sorted(found, key=lambda entry: -entry[1].created)


def _say(text: str) -> None:
    """Names come from files, so control characters in them must not reach the terminal."""
    print(text if text.isprintable() else ascii(text)[1:-1])


def _size(files: Iterable["File"]) -> str:
    from rich.filesize import decimal

    return decimal(sum(file.size for file in files))


def _count(files: list["File"]) -> str:
    return f"{len(files)} {'entry' if len(files) == 1 else 'entries'}, {_size(files)}"


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


@cache.command("list")
@_function
@_directory
def list_entries(function: str | None, directory: str | None) -> None:
    """List the entries, the latest first. FUNCTION is such as `fit` or `model.fit`."""
    with _opened(directory) as store:
        entries = _entries(store, function)
    print(
        f"{'KEY':14}{'CREATED':19}{'SIZE':>12}{'TOOK':>12}  FUNCTION" if entries else "No entries."
    )
    for file, header in entries:
        amounts = f"{_size([file]):>12}{header.seconds:>10.2f} s"
        _say(f"{header.key[:12]}  {_when(header.created)}{amounts}  {header.function}")


@cache.command()
@_directory
def stats(directory: str | None) -> None:
    """Count the entries and their size, by function."""
    groups: defaultdict[str, list[File]] = defaultdict(list)
    with _opened(directory) as store:
        for file, header in store.headers():
            groups[header.function if header else "(damaged)"].append(file)
    _say(f"{store.folder.root}: {_count([file for files in groups.values() for file in files])}")
    for function, files in sorted(groups.items()):
        _say(f"  {function}: {_count(files)}")


@cache.command()
@click.argument("target", required=False)
@_directory
def why(target: str | None, directory: str | None) -> None:
    """Say why the latest call was computed: what changed since the nearest entry.

    TARGET is a function's name, a key, or FILE.py:FUNCTION to check it as it is now.
    """
    from stagelift.caching.misses import explain_latest, explain_next
    from stagelift.cli.targets import import_target

    with _opened(directory) as store:
        headers = [header for _, header in _entries(store, None)]
    if target and ":" in target:
        title, reasons = explain_next(import_target(target), headers)
    else:
        title, reasons = explain_latest(target, headers)
    _say(title)
    for reason in reasons:
        _say(f"  {reason}")


@cache.command()
@click.option("--older-than", help="Also delete entries unused for this long, such as 30d.")
@click.option("--max-size", help="Then delete the least recently used, down to such as 2GB.")
@_directory
def prune(older_than: str | None, max_size: str | None, directory: str | None) -> None:
    """Delete expired and damaged entries, and what killed processes left behind."""
    try:
        age = math.inf if older_than is None else parse_duration(older_than)
        size = math.inf if max_size is None else parse_size(max_size)
    except ValueError as error:
        raise StageliftError(str(error)) from error
    with _opened(directory) as store:
        print(f"Deleted {_count(store.prune(age, size))}.")


@cache.command()
@_function
@_directory
def clear(function: str | None, directory: str | None) -> None:
    """Delete every entry, or those of one function. Other files are left alone."""
    with _opened(directory) as store:
        print(f"Deleted {_count(store.clear(function))}.")
