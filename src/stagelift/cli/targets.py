"""The `file.py:function` arguments that several commands take."""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

import click

from stagelift.errors import SourceError
from stagelift.source import read_file

target_argument = click.argument("target", metavar="FILE.py:FUNCTION")


def split_target(target: str) -> tuple[Path, str]:
    path, _, name = target.rpartition(":")
    if not path or not name:
        raise SourceError(f"expected FILE.py:FUNCTION, got {target!r}")
    return Path(path), name


def import_target(target: str) -> Any:
    """Run the file as a module, with its folder importable, and return the named object."""
    path, name = split_target(target)
    file = read_file(path)
    path = path.resolve()
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    spec = importlib.util.spec_from_file_location(path.stem, path, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    sys.path.insert(0, str(path.parent))
    try:
        loader.exec_module(module)
    except Exception as error:
        raise SourceError(f"importing {path} raised {type(error).__name__}: {error}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        file.function(name)
        raise SourceError(f"{name!r} exists only while the code around it runs") from None
