"""The `file.py:function` arguments that several commands take."""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from stagelift.errors import SourceError
from stagelift.source import read_file
from stagelift.source.modules import import_root

target_argument = click.argument("target", metavar="FILE.py:FUNCTION")


def split_target(target: str) -> tuple[Path, str]:
    path, _, name = target.rpartition(":")
    if not path or not name:
        raise SourceError(f"expected FILE.py:FUNCTION, got {target!r}")
    return Path(path), name


def import_target(target: str) -> Any:
    """Import the file, as a part of its package if it is in one, and return the named function."""
    path, name = split_target(target)
    file, path = read_file(path), path.resolve()
    root = import_root(path)
    sys.path[:0], sys.argv[1:] = [str(root)], []  # A script must not parse our arguments.
    sys.path.append(str(path.parent))  # for a script that lies inside a package
    try:
        module = _import(path, root)
    except (Exception, SystemExit) as error:
        raise SourceError(f"importing {path} raised {type(error).__name__}: {error}") from error
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        file.function(name)
        raise SourceError(f"{name!r} exists only while the code around it runs") from None
    if not callable(found):
        raise SourceError(f"{target} is a {type(found).__name__}, not a function")
    return found


def _import(path: Path, root: Path) -> ModuleType:
    if root != path.parent and path.suffix == ".py" and path.stem.isidentifier():
        steps = path.relative_to(root).with_suffix("").parts
        return importlib.import_module(".".join(steps).removesuffix(".__init__"))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    spec = importlib.util.spec_from_file_location(path.stem, path, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    loader.exec_module(module)
    return module
