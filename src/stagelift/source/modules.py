"""Modules by their names and by their files."""

import os
import sysconfig
from pathlib import Path

SITE_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = f"{Path(sysconfig.get_path('stdlib'))}{os.sep}"


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_installed_file(path: str) -> bool:
    is_standard = path.startswith((_STANDARD_LIBRARY, "<frozen "))
    return is_standard or not SITE_FOLDERS.isdisjoint(path.split(os.sep))


def import_root(file: Path) -> Path:
    """The folder from which `file` is imported: the one above its outermost package."""
    folder = file.absolute().parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder
