"""The bytes of one stored entry. docs/caching.md describes the layout."""

import functools
import hmac
import importlib
import io
import json
import pickle
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from blake3 import blake3

from stagelift.identity import fingerprint
from stagelift.identity.known_types import hasher_for
from stagelift.identity.origins import is_users, named

MAGIC = b"STAGELIFT\n"
VERSION = 1
_PREFIX = struct.Struct("<10sH32sII")  # magic, version, checksum, header size, section count
_CHECKED_FROM = 44
_ALIGNMENT = 64  # Arrays are used where they lie in the bytes that were read.
_SMALL = 1 << 14
_USUAL_HEADER = 1 << 12
_LONGEST_HEADER = 1 << 28
_FIELD_TYPES = str, str, float, float, dict, dict, float | None, str


class UnusableEntry(Exception):
    """Says what is wrong with an entry, in words that can follow "the entry"."""


class Header(NamedTuple):
    key: str
    function: str
    created: float
    seconds: float  # that the computation took
    parts: dict[str, str]  # what went into the key, by label
    reads: dict[str, str]  # what else has to be unchanged, by label
    expires: float | None = None
    reason: str = ""  # why an entry with this key was not used


class Entry(NamedTuple):
    """An entry that has passed its checksum."""

    header: Header
    sections: list[memoryview]

    def value(self) -> Any:
        data, *buffers = self.sections
        if buffers and data.readonly:  # Arrays must be writable, and the caller's own.
            buffers = [memoryview(bytearray(buffer)) for buffer in buffers]
        try:
            return pickle.loads(data, buffers=buffers)
        except Exception as error:
            raise UnusableEntry(f"could not be unpickled ({type(error).__name__})") from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.grad_fn is not None:
            raise pickle.PicklingError("a stored tensor would lose its gradients; detach it")
        if is_users(value) and named(value.__module__, value.__qualname__) is value:
            return _same_function, (value.__module__, value.__qualname__, fingerprint(value))
        return NotImplemented


def _same_function(module: str, name: str, digest: str) -> Any:
    """A function is stored by its name, which a harmless renaming can give to another."""
    importlib.import_module(module)
    if fingerprint(function := named(module, name)) != digest:
        raise pickle.UnpicklingError(f"`{name}` is now another function")
    return function


def signing_key(secret: str | bytes) -> bytes:
    material = secret.encode() if isinstance(secret, str) else secret
    return blake3(material, derive_key_context="stagelift store 1 entry authentication").digest()


def _checksum(pieces: Iterable[Any], size: int, key: bytes | None) -> bytes:
    hasher = hasher_for(size, key)
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()


def pack(header: Header, value: object, key: bytes | None) -> list[Any]:
    """The entry as buffers to write in order. Arrays in `value` are not copied."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, 5, buffer_callback=buffers.append).dump(value)
    sections = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    text = json.dumps(header._asdict(), separators=(",", ":")).encode()
    sizes = struct.pack(f"<{len(sections)}Q", *map(len, sections))
    pieces: list[Any] = [struct.pack("<II", len(text), len(sections)) + text + sizes]
    end = _CHECKED_FROM + len(pieces[0])
    for section in sections:
        pieces += bytes(-end % _ALIGNMENT), section
        end += -end % _ALIGNMENT + len(section)
    return [MAGIC + struct.pack("<H", VERSION) + _checksum(pieces, end, key), *pieces]


def unpack(data: bytes | memoryview, key: bytes | None) -> Entry:
    is_small = isinstance(data, bytes) and len(data) <= _SMALL
    return _unpack_small(data, key) if is_small else _unpack(memoryview(data), key)


@functools.lru_cache(maxsize=256)
def _unpack_small(data: bytes, key: bytes | None) -> Entry:
    """The same bytes need no second check."""
    return _unpack(memoryview(data), key)


def _unpack(data: memoryview, key: bytes | None) -> Entry:
    checksum, header_size, count = _prefix(data)
    if not hmac.compare_digest(checksum, _checksum([data[_CHECKED_FROM:]], len(data), key)):
        raise UnusableEntry("was damaged, or not signed with this secret" if key else "was damaged")
    end = _PREFIX.size + header_size
    header = _header(bytes(data[_PREFIX.size : end]))
    sizes, sections = struct.unpack_from(f"<{count}Q", data, end), []
    end += 8 * count
    for size in sizes:
        start = end + -end % _ALIGNMENT
        sections.append(data[start : (end := start + size)])
    return Entry(header, sections)


def read_header(start: Callable[[int], bytes]) -> Header:
    """The header alone, from the file's first bytes. It is fit to show but not authenticated."""
    data = start(_USUAL_HEADER)
    end = _PREFIX.size + _prefix(data)[1]
    if end > len(data):
        data = start(min(end, _LONGEST_HEADER))
    header = _header(data[_PREFIX.size : end])
    if not all(map(isinstance, header, _FIELD_TYPES)) or not 0 <= header.created < 1e11:
        raise UnusableEntry("was damaged")
    return header


def _prefix(data: bytes | memoryview) -> tuple[bytes, int, int]:
    if len(data) < _PREFIX.size or data[: len(MAGIC)] != MAGIC:
        raise UnusableEntry("was damaged")
    _, version, checksum, header_size, count = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise UnusableEntry(f"has format {version}")
    return checksum, header_size, count


def _header(text: bytes) -> Header:
    try:
        return Header(**json.loads(text.decode()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UnusableEntry("was damaged") from error
