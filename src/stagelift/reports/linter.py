"""`check`: find what will fail under tracing, in files that are read and never imported."""

import dataclasses
import functools
import gc
import io
import os
import re
import symtable
import tokenize
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from stagelift.analysis.types import Analysis
from stagelift.analysis.types.context import Arguments
from stagelift.analysis.types.heap import Box, boxes
from stagelift.analysis.types.inference import TRACED
from stagelift.analysis.types.lattice import of
from stagelift.analysis.types.program import Frame
from stagelift.errors import SourceError, StageliftError
from stagelift.reports.candidates import Candidates, may_have_candidates
from stagelift.reports.findings import Finding
from stagelift.reports.rules import findings_in
from stagelift.reports.settings import Finder, Settings
from stagelift.source import SourceFile, read_file
from stagelift.source.files import quietly

_SKIPPED_FOLDERS = frozenset(
    {"__pycache__", "node_modules", "site-packages", "venv", "dist", "_build"}
)
_BYTES_PER_PROCESS = 300_000  # Less is checked sooner than a process starts.
_NOQA = re.compile(
    r"#\s*(stagelift:\s*)?noqa(?::\s*([A-Z]+\d+(?:[,\s]+[A-Z]+\d+)*))?", re.IGNORECASE
)


def check(
    paths: Sequence[Path],
    *,
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
    config: Path | None = None,
) -> list[Finding]:
    """The findings in these files, and in the Python files under these folders."""
    finder, wanted = Finder(config), dict[Path, frozenset[str]]()
    unique = {os.path.abspath(file): file for given in paths for file in _files(given, finder)}
    for path in unique.values():
        settings = _settings(path, finder)
        if select:
            settings = dataclasses.replace(settings, select=tuple(select), ignore=())
        wanted[path] = dataclasses.replace(settings, ignore=(*settings.ignore, *ignore)).codes(path)
    sizes = {path: path.stat().st_size if path.exists() else 0 for path in wanted}
    files = sorted(wanted, key=sizes.__getitem__, reverse=True)
    processes = min(os.cpu_count() or 1, len(files), sum(sizes.values()) // _BYTES_PER_PROCESS)
    if processes > 1:
        with ProcessPoolExecutor(processes, initializer=_collect_rarely) as pool:
            results = list(pool.map(check_file, files, chunksize=4))
    else:
        results = list(map(check_file, files))
    pairs = zip(files, results, strict=True)
    return sorted(
        finding for path, found in pairs for finding in found if finding.code in wanted[path]
    )


def _collect_rarely() -> None:
    """Syntax trees are many small objects, which the collector would scan again and again."""
    gc.freeze()
    gc.set_threshold(200_000)


def _settings(path: Path, finder: Finder) -> Settings:
    return finder.of(Path(os.path.abspath(path)).parent)


def _files(path: Path, finder: Finder) -> Iterator[Path]:
    if not path.exists():
        raise StageliftError(f"{path}: no such file or folder")
    if not path.is_dir():
        yield from () if _settings(path, finder).excludes(path) else (path,)
        return
    for folder, folders, names in os.walk(path):
        folders[:] = [f for f in folders if not f.startswith(".") and f not in _SKIPPED_FOLDERS]
        files = [Path(folder, name) for name in names if name.endswith(".py")]
        yield from (file for file in files if not _settings(file, finder).excludes(file))


def _is_plainly_clean(path: Path) -> bool:
    """Most files need only their syntax checked, which is quicker without a tree."""
    try:
        with tokenize.open(path) as file, quietly():
            text = file.read()
            return not may_have_candidates(text) and bool(
                symtable.symtable(text, str(path), "exec")
            )
    except (SyntaxError, OSError, ValueError, RecursionError, MemoryError):
        return False  # Reading it properly says what is wrong.


def check_file(path: Path) -> list[Finding]:
    if _is_plainly_clean(path):
        return []
    try:
        file = read_file(path)
        found = findings_in(_frames(file))
    except SourceError as error:
        cause = error.__cause__
        line, column = (max(getattr(cause, name, 1) or 1, 1) for name in ("lineno", "offset"))
        reason = getattr(cause, "msg", None) or getattr(cause, "strerror", None) or cause
        return [Finding(str(path), line, column, "SL001", f"{type(cause).__name__}: {reason}")]
    except RecursionError:
        return [Finding(str(path), 1, 1, "SL001", "the code nests too deeply to be analysed")]
    return _not_silenced(file, [f for f in found if f.filename == file.filename])


def _not_silenced(file: SourceFile, findings: list[Finding]) -> list[Finding]:
    if not findings or not _NOQA.search(file.text):
        return findings
    silenced: set[tuple[int | None, str | None]] = set()  # None is every line, or every code
    for token in tokenize.generate_tokens(io.StringIO(file.text).readline):
        for match in _NOQA.finditer(token.string) if token.type == tokenize.COMMENT else ():
            codes = re.split(r"[,\s]+", match[2].upper()) if match[2] else [None]
            silenced.update((None if match[1] else token.start[0], code) for code in codes)
    return [
        finding
        for finding in findings
        if not any(
            (line, code) in silenced
            for line in (None, finding.line)
            for code in (None, finding.code)
        )
    ]


def _frames(file: SourceFile) -> list[Frame]:
    candidates = Candidates(file)
    if not candidates:
        return []
    analysis = Analysis()
    analysis.program.wanted = functools.cache(candidates.__contains__)
    analysis.program.follows = functools.cache(candidates.follows)
    entries, entered, program = [analysis.load(file)], set[Box](), analysis.program
    while True:
        frames = analysis.complete(entries, "eager")
        inner = {box for wrapper in program.wrappers for box in boxes(wrapper.every.type)}
        waiting = [box for box in program.wrappers if box not in entered and box not in inner]
        if not waiting:
            return frames
        entered.update(waiting)
        for box in waiting:
            if box not in program.converted and _decides_mode(box):
                home, arguments = (
                    program.wrappers[box].function,
                    Arguments(assumed=TRACED, cautious=True),
                )
                entries.append(analysis.enter(home, of(box), arguments, "eager"))


def _decides_mode(box: Box) -> bool:
    """Whether a wrapper, or one inside it, traces or converts its function."""
    found = [box]
    for wrapper in found:
        found += [inner for inner in boxes(wrapper.every.type, "transform") if inner not in found]
    return any(
        w.transform and (w.transform.traces or w.transform.mode == "converted") for w in found
    )
