"""Entries by key, in a folder that any number of processes use at once."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Iterable, Iterator

from stagelift.caching.entries import (
    Entry,
    Header,
    UnusableEntry,
    pack,
    read_header,
    signing_key,
    unpack,
)
from stagelift.caching.folders import File, LocalFolder, RemoteFolder
from stagelift.caching.locks import Claim
from stagelift.errors import StageliftError

_OWN_FILE = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}\.(entry|lock|entry\.[0-9a-f]{16}\.part)")
_ABANDONED_SECONDS = 3600
_SLACK = 0.1  # of a size limit: this much is written between two counts of the folder

Location = str | os.PathLike[str]


def resolve(directory: Location) -> str:
    name = os.fspath(directory)
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))


@functools.cache
def _user_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("stagelift")


def open_store(directory: Location | None = None, secret: str | bytes | None = None) -> "Store":
    """The store in `directory`, else in `STAGELIFT_CACHE_DIR`, else in the user's cache folder."""
    directory = directory or os.environ.get("STAGELIFT_CACHE_DIR") or _user_folder()
    return _open(os.fspath(directory), secret or os.environ.get("STAGELIFT_CACHE_SECRET"))


@functools.lru_cache(maxsize=64)
def _open(directory: str, secret: str | bytes | None) -> "Store":
    return Store(resolve(directory), secret)


def _name(slot: str, suffix: str = "entry") -> str:
    return f"{slot[:2]}/{slot}.{suffix}"


class Store:
    """An entry lies in the slot named by its key, until `move` sets it aside in another."""

    def __init__(self, location: str, secret: str | bytes | None = None) -> None:
        self._key = signing_key(secret) if secret else None
        self.folder: LocalFolder | RemoteFolder
        if "://" in location:
            self.folder, self._locks = RemoteFolder(location), LocalFolder(_user_folder())
        else:
            self.folder = self._locks = LocalFolder(location, shared=bool(secret))
        self._room: dict[int, float] = {}  # by size limit: the bytes to write before a new count

    def require_trust(self) -> None:
        if self._key is None and isinstance(self.folder, RemoteFolder):
            raise StageliftError(
                "a remote store needs a secret, or whoever can write to it could run code here.\n"
                "Remedy: pass `secret=` or set STAGELIFT_CACHE_SECRET."
            )

    def get(self, key: str, slot: str | None = None) -> Entry | None:
        """The entry, or None if there is none. Raises `UnusableEntry` for a bad one."""
        self.require_trust()
        try:
            data = self.folder.read(_name(slot or key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UnusableEntry:
            raise
        except Exception as error:  # Each remote file system has errors of its own.
            raise UnusableEntry(f"could not be read ({type(error).__name__})") from error
        entry = unpack(data, self._key)
        if entry.header.key != key:
            raise UnusableEntry("belongs to another call")
        return entry

    def put(self, header: Header, value: object, max_size: int | None = None) -> None:
        """Raises whatever pickling or writing raises, and then leaves no entry half written."""
        self.require_trust()
        pieces = pack(header, value, self._key)
        if max_size is not None:
            self._make_room(sum(map(len, pieces)), max_size)
        self.folder.write(_name(header.key), pieces)

    def _make_room(self, size: int, limit: int) -> None:
        if size > limit:
            raise ValueError(f"it takes {size} bytes, and `max_size` is {limit}")
        if self._room.get(limit, 0) < size:
            files = list(self.files())
            total = sum(file.size for file in files)
            if total + size > limit:
                excess = _beyond(files, limit * (1 - _SLACK) - size)
                total -= sum(file.size for file in self._remove(excess))
            self._room[limit] = min(limit - total, limit * _SLACK)
        self._room[limit] -= size

    def move(self, slot: str, new_slot: str) -> None:
        with contextlib.suppress(OSError):
            self.folder.move(_name(slot), _name(new_slot))

    def discard(self, slot: str) -> None:
        with contextlib.suppress(OSError):
            self.folder.remove(_name(slot))

    def claim(self, key: str) -> Claim:
        return Claim(self._locks, _name(key, "lock"))

    def files(self, suffix: str = ".entry") -> Iterator[File]:
        own = (file for file in self.folder.files() if _OWN_FILE.fullmatch(file.name))
        return (file for file in own if file.name.endswith(suffix))

    def headers(self) -> Iterator[tuple[File, Header | None]]:
        """Each entry with its header, or with None if that is damaged. Nothing is unpickled."""
        for file in self.files():
            try:
                header = read_header(functools.partial(self.folder.start, file.name))
            except UnusableEntry:
                header = None
            except (FileNotFoundError, PermissionError):
                continue
            yield file, header

    def prune(self, unused_for: float = math.inf, max_size: float = math.inf) -> list[File]:
        """Delete expired, damaged and long unused entries, then the least recently used."""
        now, doomed, kept = time.time(), list[File](), list[File]()
        for file, header in self.headers():
            dead = header is None or (header.expires or math.inf) <= now
            (doomed if dead or now - file.used > unused_for else kept).append(file)
        self._sweep(now - _ABANDONED_SECONDS)
        return self._remove([*doomed, *_beyond(kept, max_size)])

    def clear(self, function: str | None = None) -> list[File]:
        if function is None:
            self._sweep(math.inf)
            return self._remove(self.files())
        return self._remove(f for f, h in self.headers() if h and is_named(h, function))

    def _sweep(self, before: float) -> None:
        """Delete what killed processes left behind."""
        for file in self.files(""):
            if file.name.endswith(".part") and file.used < before:
                self._remove([file])
            elif file.name.endswith(".lock"):
                with Claim(self._locks, file.name) as claim:
                    claim.try_acquire()

    def _remove(self, files: Iterable[File]) -> list[File]:
        removed = []
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                self.folder.remove(file.name)
                removed.append(file)
        return removed


def is_named(header: Header, function: str) -> bool:
    return f".{header.function}".endswith(f".{function}")


def _beyond(files: list[File], budget: float) -> Iterator[File]:
    """The files that do not fit in `budget` bytes, when the latest used come first."""
    for file in sorted(files, key=lambda file: -file.used):
        if (budget := budget - file.size) < 0:
            yield file
