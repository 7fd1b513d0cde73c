"""The settings of `check`, from `[tool.stagelift.check]` in the nearest `pyproject.toml`."""

import fnmatch
import functools
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stagelift.errors import StageliftError
from stagelift.reports.findings import RULES

_TABLE = "[tool.stagelift.check]"


@dataclass(frozen=True)
class Settings:
    root: Path  # patterns are relative to it
    select: tuple[str, ...] = ("SL",)
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    per_file_ignores: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def excludes(self, path: Path) -> bool:
        return any(self._matches(path, pattern) for pattern in self.exclude)

    def codes(self, path: Path) -> frozenset[str]:
        """The codes to report for a file. As in Ruff, the longer prefix wins."""

        def longest(prefixes: Iterable[str], code: str) -> int:
            return max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=0)

        ignored = [
            codes for glob, codes in self.per_file_ignores.items() if self._matches(path, glob)
        ]
        return frozenset(
            code
            for code in RULES
            if longest(self.select, code) > longest(self.ignore, code)
            and not any(code.startswith(codes) for codes in ignored)
        ) | {"SL001"}

    def _matches(self, path: Path, pattern: str) -> bool:
        """A pattern matches the path, a folder that holds it, or a name in it."""
        parts = Path(os.path.relpath(path, self.root)).parts
        leading = ["/".join(parts[: count + 1]) for count in range(len(parts))]
        return bool(fnmatch.filter([*leading, *parts], pattern.removeprefix("./").rstrip("/")))


def prefixes(codes: Iterable[str], origin: str) -> tuple[str, ...]:
    checked = tuple("SL" if code == "ALL" else code for code in map(str.strip, codes))
    for prefix in checked:
        if not prefix or not any(code.startswith(prefix) for code in RULES):
            raise StageliftError(
                f"{origin}: no rule has the code {prefix!r}; the codes are {', '.join(RULES)}"
            )
    return checked


def load(file: Path) -> Settings | None:
    """None if the file has no table for `check`."""
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StageliftError(f"{file}: {error}") from error
    for key in ("tool", "stagelift", "check"):
        table = table.get(key) if isinstance(table, dict) else None  # type: ignore[assignment]
    if table is None:
        return None
    known = ("select", "ignore", "exclude", "per-file-ignores")
    if not isinstance(table, dict) or not set(table) <= set(known):
        raise StageliftError(f"{file}: {_TABLE} takes only {', '.join(known)}")

    def strings(
        source: Mapping[str, object], key: str, default: Iterable[str] = ()
    ) -> tuple[str, ...]:
        value = source.get(key, list(default))
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise StageliftError(f"{file}: {key!r} in {_TABLE} must be a list of strings")
        return tuple(value)

    per_file = table.get("per-file-ignores", {})
    if not isinstance(per_file, dict):
        raise StageliftError(f"{file}: 'per-file-ignores' in {_TABLE} must be a table")
    return Settings(
        file.absolute().parent,
        prefixes(strings(table, "select", ["SL"]), str(file)),
        prefixes(strings(table, "ignore"), str(file)),
        strings(table, "exclude"),
        {glob: prefixes(strings(per_file, glob), str(file)) for glob in per_file},
    )


class Finder:
    """Finds the settings of each folder, and reads each file of them once."""

    def __init__(self, config: Path | None = None) -> None:
        self._fixed = config and (load(config) or Settings(config.absolute().parent))
        self.of = functools.cache(self._find)

    def _find(self, folder: Path) -> Settings:
        file = folder / "pyproject.toml"
        found = self._fixed or (load(file) if file.is_file() else None)
        return found or (Settings(folder) if folder.parent == folder else self.of(folder.parent))
