"""Where a store keeps its files: on a local disk, or wherever fsspec reaches."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from stagelift.caching.entries import UnusableEntry
from stagelift.errors import StageliftError
from stagelift.identity.files import CACHE_TAG, STORE_FOLDER

_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Results cached by stagelift.\n"
_BINARY = getattr(os, "O_BINARY", 0)
_LARGE = 1 << 20
_TICK_SECONDS = 0.008  # File times are no finer than this.


class File(NamedTuple):
    name: str  # such as "ab/ab12....entry"
    size: int
    used: float  # when it was last written or, on a local disk, read


class NotPrivate(UnusableEntry):
    pass


def _draft_name(path: str) -> str:
    return f"{path}.{os.urandom(8).hex()}.part"


def _read_large(descriptor: int, size: int) -> memoryview:
    import numpy  # Its memory is not cleared first, and comes in huge pages.

    data = numpy.empty(size, "u1").data
    with open(descriptor, "rb", closefd=False) as file:
        return data[: file.readinto(data)]


class LocalFolder:
    """Unless it is `shared`, only this user can read its files, and only theirs are trusted."""

    def __init__(self, directory: str, shared: bool = False) -> None:
        self.directory, self.shared = directory, shared
        self.root = os.path.join(directory, STORE_FOLDER)
        self._private = os.name == "posix" and not shared
        self.file_mode = 0o666 if shared else 0o600

    def prepare(self, name: str) -> str:
        """The path of `name`, with the folders that lead to it made."""
        path = f"{self.root}/{name}"
        if not os.path.isdir(parent := os.path.dirname(path)):
            os.makedirs(self.directory, 0o700, exist_ok=True)
            for folder in (self.root, parent):
                os.makedirs(folder, 0o777 if self.shared else 0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                self._create(f"{self.root}/{CACHE_TAG}", [_TAG_TEXT.encode()])
        return path

    def _create(self, path: str, pieces: list[Any]) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
        with open(os.open(path, flags, self.file_mode), "wb") as file:
            file.writelines(pieces)

    def read(self, name: str) -> bytes | memoryview:
        path = f"{self.root}/{name}"
        descriptor = os.open(path, os.O_RDONLY | _BINARY)
        try:
            status = os.fstat(descriptor)
            if self._private and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
                raise NotPrivate("can be written by another user; a shared store needs a secret")
            size = status.st_size
            data = os.read(descriptor, size) if size < _LARGE else _read_large(descriptor, size)
        finally:
            os.close(descriptor)
        if time.time() - status.st_mtime > _TICK_SECONDS:
            with contextlib.suppress(OSError):
                os.utime(path)
        return data

    def start(self, name: str, size: int) -> bytes:
        descriptor = os.open(f"{self.root}/{name}", os.O_RDONLY | _BINARY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    def write(self, name: str, pieces: list[Any]) -> None:
        """There is no `fsync`: what a power cut leaves fails its checksum."""
        draft = _draft_name(path := self.prepare(name))
        try:
            self._create(draft, pieces)
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def move(self, name: str, new_name: str) -> None:
        os.replace(f"{self.root}/{name}", self.prepare(new_name))

    def remove(self, name: str) -> None:
        os.unlink(f"{self.root}/{name}")

    def files(self) -> Iterator[File]:
        for shard in _scan(self.root):
            for item in _scan(shard.path) if shard.is_dir(follow_symlinks=False) else ():
                if item.is_file(follow_symlinks=False):
                    try:
                        status = item.stat()
                    except FileNotFoundError:
                        continue
                    yield File(f"{shard.name}/{item.name}", status.st_size, status.st_mtime)


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []


class RemoteFolder:
    def __init__(self, url: str) -> None:
        try:
            import fsspec  # type: ignore[import-untyped]

            self.system, path = fsspec.core.url_to_fs(url)
        except ImportError as error:
            raise StageliftError(f"{error}. A remote store needs `stagelift[remote]`.") from error
        except ValueError as error:
            raise StageliftError(f"cannot open the remote store: {error}") from error
        self.root = f"{path.rstrip('/')}/{STORE_FOLDER}"

    def prepare(self, name: str) -> str:
        self.system.makedirs(f"{self.root}/{name.partition('/')[0]}", exist_ok=True)
        return f"{self.root}/{name}"

    def read(self, name: str) -> bytes:
        return bytes(self.system.cat_file(f"{self.root}/{name}"))

    def start(self, name: str, size: int) -> bytes:
        return bytes(self.system.cat_file(f"{self.root}/{name}", start=0, end=size))

    def write(self, name: str, pieces: list[Any]) -> None:
        draft = _draft_name(path := self.prepare(name))
        with self.system.open(draft, "wb") as file:
            for piece in pieces:
                file.write(piece)
        self.system.mv(draft, path)

    def move(self, name: str, new_name: str) -> None:
        self.system.mv(f"{self.root}/{name}", self.prepare(new_name))

    def remove(self, name: str) -> None:
        self.system.rm_file(f"{self.root}/{name}")

    def files(self) -> Iterator[File]:
        self.system.invalidate_cache()
        for path, details in self.system.find(self.root, maxdepth=2, detail=True).items():
            used = self.system.modified(path).timestamp()
            yield File(path.removeprefix(f"{self.root}/"), details["size"], used)
