"""Modules by their names and by their files."""

from pathlib import Path


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def import_root(file: Path) -> Path:
    """The folder from which `file` is imported: the one above its outermost package."""
    folder = file.absolute().parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder
