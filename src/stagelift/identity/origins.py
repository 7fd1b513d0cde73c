"""Whether code is the user's, which counts by content, or installed, which counts by version."""

import functools
import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeGuard

from blake3 import blake3

from stagelift.source import is_edited
from stagelift.source.modules import SITE_FOLDERS, is_installed_file, package_of


class Package(NamedTuple):
    name: str
    version: str


PYTHON = Package("python", f"{sys.implementation.name} {sys.version.split()[0]}")
STAGELIFT = Package("stagelift", sys.modules["stagelift"].__version__)


def named(module: str, qualname: str) -> Any:
    """What `pickle` would find under these names, or None."""
    steps, home = qualname.split("."), sys.modules.get(module)
    return functools.reduce(lambda owner, step: getattr(owner, step, None), steps, home)


def is_users(function: object) -> TypeGuard[FunctionType]:
    return type(function) is FunctionType and not package_of_callable(function)


def package_of_namespace(namespace: Mapping[str, Any]) -> Package | None:
    """The installed package that has these globals, or None if they are the user's."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or name == "__main__":
        return None
    if isinstance(file, str):
        return _package_at(package_of(name), file)
    if spec := namespace.get("__spec__"):
        return package_of_spec(spec)
    # Extensions make submodules that have no file, and `namedtuple` makes up its globals.
    parent = name.rpartition(".")[0]
    return package_of_module(parent) if parent else PYTHON if name[:11] == "namedtuple_" else None


def package_of_module(name: object) -> Package | None:
    if not isinstance(name, str) or not name:
        return None
    if name not in sys.modules:
        return package_of_module(name.rpartition(".")[0])
    return package_of_namespace(getattr(sys.modules[name], "__dict__", {}))


def package_of_callable(function: object) -> Package | None:
    """Who wrote the code that runs first, whatever names `functools.wraps` has copied onto it."""
    if type(function) is FunctionType:
        return None if is_edited(function) else package_of_namespace(function.__globals__)
    return package_of_module(type(function).__module__)


def package_of_spec(spec: ModuleSpec) -> Package | None:
    if spec.origin in ("built-in", "frozen"):
        return PYTHON
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return _package_at(package_of(spec.name), place) if place else None


@functools.cache
def _package_at(top: str, file: str) -> Package | None:
    if top == "stagelift":
        return STAGELIFT
    parts = os.path.normpath(file).split(os.sep)
    if is_installed_file(os.sep.join(parts)) and SITE_FOLDERS.isdisjoint(parts):
        return PYTHON
    for depth, entry in reversed(list(enumerate(parts))[1:]):
        is_top = parts[depth - 1] in SITE_FOLDERS or entry.partition(".")[0] == top
        if is_top and (package := _installed(Path(os.sep.join([*parts[:depth], ""])), entry)):
            return package
    return None


@functools.cache
def _installed(folder: Path, entry: str) -> Package | None:
    """The distributions that put `entry` in `folder`. An editable one puts only a pointer.

    `importlib.metadata` takes most of a second to say the same in a large environment.
    """
    names, top = _record_names(folder), entry.partition(".")[0]
    records = (folder / name for name in names)
    namesakes = [folder / name for name in names if name.lower().startswith(f"{top.lower()}-")]
    owners = [record for record in namesakes if _lists(record, entry)]
    if not owners and folder.name in SITE_FOLDERS:
        unlisted = [record for record in namesakes if not (record / "RECORD").exists()]
        owners = unlisted or [record for record in records if _lists(record, entry)]
    elif not owners:
        owners = [record for record in records if _lists(record, entry)]
    return Package(top, " ".join(map(_version, owners))) if owners else None


def _record_names(folder: Path) -> list[str]:
    try:
        return sorted(n for n in os.listdir(folder) if n.endswith((".dist-info", ".egg-info")))
    except OSError:
        return []


def _version(record: Path) -> str:
    """An install from a folder or a repository can change and keep its version number."""
    if not (record / "direct_url.json").exists():
        return record.stem
    files = [
        line for line in (record / "RECORD").read_bytes().splitlines() if b"-info/" not in line
    ]
    return f"{record.stem}+{blake3(b''.join(files)).hexdigest(8)}"


def _lists(record: Path, entry: str) -> bool:
    try:
        files = b"\n" + (record / "RECORD").read_bytes()
    except OSError:
        return False
    return any(b"\n" + os.fsencode(entry) + end in files for end in (b"/", b","))
