"""Digests of files and folders, and which of them a program's values name."""

import contextlib
import functools
import glob
import itertools
import os
import re
import stat
import time
from collections.abc import Collection, Iterator

from blake3 import blake3

CACHE_TAG = "CACHEDIR.TAG"
STORE_FOLDER = "stagelift-store"
_SETTLED_NS = 2 * 10**9  # A newer file can change again within one tick of its timestamps.
_LARGEST_FOLDER_READ = 64 << 20
_LONGEST_PATH = 4096
_FEW = 256
_MOST_FILLERS = 64
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_FILLED_BY_TOOLS = {"__pycache__", ".git", ".ipynb_checkpoints", STORE_FOLDER}
_EXTENSION = r"\.[a-zA-Z]\w{1,11}\Z"


def is_system_file(path: str) -> bool:
    return path.startswith(_SYSTEM_FOLDERS) and not path.startswith("/dev/shm/")


def file_digest(path: str) -> str:
    """The digest of a regular file's content, or a word for what else is at `path`."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "folder" if stat.S_ISDIR(status.st_mode) else "special"
        if time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) < _SETTLED_NS:
            return _read(path)
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _read_once(path, status.st_dev, version)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return "missing"
    except OSError:
        return "unreadable"


def _read(path: str) -> str:
    hasher = blake3()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest(16)


@functools.lru_cache(maxsize=1 << 16)
def _read_once(path: str, device: int, version: tuple[int, ...]) -> str:
    return _read(path)


def stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def tree_states(path: str) -> dict[str, str]:
    """A folder's files by their content; a large folder's by their sizes and times."""
    stamps: dict[str, str] = {}
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if _is_data(folder, name))
        data = (os.path.join(folder, name) for name in sorted(names) if not name.endswith(".py"))
        stamps |= {file: found for file in data if (found := stamp(file)) != "missing"}
    if sum(int(found.split()[0]) for found in stamps.values()) > _LARGEST_FOLDER_READ:
        return {f"stamp {file}": found for file, found in stamps.items()}
    return {f"file {file}": file_digest(file) for file in stamps}


def tree_digest(path: str) -> str:
    return blake3(ascii(tree_states(path)).encode()).hexdigest(16)


def listing_digest(folder: str) -> str:
    try:
        names = sorted(set(os.listdir(folder)) - _FILLED_BY_TOOLS)
    except OSError:
        return "missing"
    return blake3(ascii(names).encode()).hexdigest(16)


def _is_data(folder: str, name: str) -> bool:
    if name in _FILLED_BY_TOOLS:
        return False
    tags = (CACHE_TAG, "pyvenv.cfg")
    return not any(os.access(os.path.join(folder, name, tag), os.F_OK) for tag in tags)


def named_files(
    strings: Collection[str], paths: Collection[str], arguments: Collection[object] = ()
) -> dict[str, str]:
    """The digest of what these values name, by labels such as "file data.csv".

    A name may stand alone, lie in a named folder, fill a template or match a pattern.
    """
    found: dict[str, str] = {}
    names = {*strings, *paths}
    plain = [name for name in names if "{" not in name] if len(names) <= _MOST_FILLERS else []
    fillers = list({*arguments, *plain})
    for text in [text for text in strings if "." in text or "~" in text]:
        if _may_be_pattern(text):
            names.update(_expand(text, fillers))
    files: list[str] = []
    for name in _existing("", names):
        if not os.path.isdir(name):
            files += name, *_existing("", [f"{name}-wal"])  # SQLite's newest rows are there.
        elif _is_dataset(name, name in paths):
            found[f"folder {name}"] = tree_digest(name)
        elif name.strip("/."):
            files += (os.path.join(name, leaf) for leaf in _existing(name, names))
    found |= {f"file {name}": file_digest(name) for name in files}
    return {name: digest for name, digest in found.items() if digest not in ("folder", "special")}


def _may_be_pattern(text: str) -> bool:
    marked = text[:1] in ".~" or "*" in text or "{" in text
    return marked and len(text) < _LONGEST_PATH and "\0" not in text and "\n" not in text


def _expand(text: str, fillers: list[object]) -> Iterator[str]:
    if text.startswith("~"):
        yield os.path.expanduser(text)
    if not (extension := re.search(_EXTENSION, text)):
        return
    if "*" in text and not text.startswith("/*"):
        yield from glob.glob(text, recursive=True)
    template = "{}" + text if extension.start() == 0 else re.sub(r"\{\w+", "{", text)
    if 0 < len(fillers) ** (holes := template.count("{")) <= 4 * _FEW:
        for filling in itertools.product(fillers, repeat=holes):
            with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
                yield template.format(*filling)


def _is_dataset(folder: str, is_path: bool) -> bool:
    """Whether to read all of a folder: not a project's, nor one named by an ordinary word."""
    whole = os.path.realpath(folder)
    if os.path.join(os.getcwd(), "").startswith(os.path.join(whole, "")):
        return False
    if whole in (os.path.expanduser("~"), "/tmp") or glob.glob("*.py", root_dir=folder):
        return False
    spelt_as_one = folder.endswith("/") and not os.path.isabs(folder)
    return is_path or spelt_as_one or bool(os.path.splitext(whole)[1])


def _existing(folder: str, names: Collection[str]) -> Iterator[str]:
    if len(names) > _FEW and os.access(folder or ".", os.R_OK):  # One listing spares many probes.
        listed = {*os.listdir(folder or "."), "", ".", ".."}
        nested = [name for name in names if "/" in name or os.sep in name]
        names = listed.intersection(names).union(
            name
            for name in nested
            if name.replace(os.sep, "/").partition("/")[0] in listed or os.path.isabs(name)
        )
    for name in names:
        if not 0 < len(name) < _LONGEST_PATH or "\0" in name or is_system_file(name):
            continue
        try:
            if os.access(os.path.join(folder, name) if folder else name, os.F_OK):
                yield name
        except UnicodeError:
            continue
