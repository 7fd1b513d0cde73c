"""Say why a call found no result, by comparing it with the nearest entry."""

import functools
import inspect
import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from stagelift.caching.entries import Header
from stagelift.caching.reads import current
from stagelift.caching.store import is_named
from stagelift.errors import CacheWarning, StageliftError
from stagelift.identity import Snapshot
from stagelift.identity.libraries import without_own_wrappers

_UNLABELLED = "a name that code can observe changed, or the way in which values are shared"
_SAFE_TO_CHECK = ("file ", "stamp ", "folder ", "listing ", "variable ")  # They run no code.
_READS = {
    "file": "the file `{}`",
    "stamp": "the file `{}`",
    "folder": "the folder `{}`",
    "listing": "the list of files in `{}`",
    "variable": "the environment variable `{}`",
    "environment": "the list of environment variables",
    "cwd": "the working folder",
    "module": "the module `{}`",
    "generator": "the state of the generator in `{}`",
}


def function_name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{getattr(named, '__qualname__', '')}"


_warned: dict[Any, Any] = {}


def warn(function: Any, message: str) -> None:
    name, code = function_name(function), getattr(inspect.unwrap(function), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else (name, 0)
    try:
        warnings.warn_explicit(f"`{name}` {message}", CacheWarning, file, line, registry=_warned)
    except CacheWarning:  # Where warnings are errors, raising would lose the result.
        logging.getLogger("stagelift").warning("`%s` %s", name, message)


def describe(label: str) -> str:
    kind, _, name = label.partition(" ")
    return _READS[kind].format(name) if kind in _READS else label.rstrip("'")


def changed_labels(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The labels that differ. One that was only renamed, and kept its digest, does not."""
    only_old = {old[label] for label in old.keys() - new.keys()}
    only_new = {new[label] for label in new.keys() - old.keys()}
    edited = [label for label in new if old.get(label, new[label]) != new[label]]
    moved = [(k, new[k] in only_old) for k in new if k not in old]
    moved += [(k, old[k] in only_new) for k in old if k not in new]
    return edited + [k for k, kept in moved if not kept or k.partition(" ")[0] in _READS]


def differences(old: Header, new: Header) -> list[str]:
    before, after = old.parts | old.reads, new.parts | new.reads
    sentences = []
    for label in changed_labels(before, after):
        if label not in before or label not in after:
            verb = "is new" if label in after else "is no longer used"
        elif label.startswith(("the version", "a setting")):
            verb = f"changed from {before[label]} to {after[label]}"
        else:
            verb = "was edited" if label[:1] == "`" and label != "`depends_on`" else "changed"
        sentences.append(f"{describe(label)} {verb}")
    return sentences


def nearest(call: Header, others: Iterable[Header]) -> Header | None:
    """The entry that differs least from `call`, of its function or of one since renamed."""
    mine = call.parts | call.reads
    code = mine.get(f"`{call.function}`")
    related = [
        other
        for other in others
        if other.function == call.function or other.parts.get(f"`{other.function}`", "") == code
    ]

    def distance(other: Header) -> tuple[int, int, float]:
        changed = changed_labels(other.parts | other.reads, mine)
        # After an edit, the entry to compare with is the old one for the same arguments.
        return sum(label.startswith("argument") for label in changed), len(changed), -other.created

    return min(related, key=distance, default=None)


def explain_latest(wanted: str | None, headers: list[Header]) -> tuple[str, list[str]]:
    """Why the latest entry of a function or key was computed. `headers` has the latest first."""
    for position, header in enumerate(headers):
        if not wanted or is_named(header, wanted) or (wanted[3:] and header.key.startswith(wanted)):
            title = f"`{header.function}` was computed, as entry {header.key[:12]}, because:"
            if header.reason:
                return title, [header.reason]
            if other := nearest(header, headers[position + 1 :]):
                return title, differences(other, header) or [_UNLABELLED]
            return title, ["there was no earlier entry for it"]
    if wanted:
        raise StageliftError(f"no entry has the function or key {wanted!r}")
    return "No entries.", []


def explain_next(function: object, headers: list[Header]) -> tuple[str, list[str]]:
    """How a function as it is now differs from its nearest entry, apart from the arguments."""
    function = without_own_wrappers(function)
    name, parts = function_name(function), Snapshot(function, bound=True).call({}).parts()
    home = name.removesuffix(getattr(function, "__qualname__", name))

    def comparable(header: Header) -> Header:
        # A script is `__main__` when it runs, and has its file's name when it is imported.
        script = header.function == f"__main__.{name.removeprefix(home)}"
        own = {
            k.replace("`__main__.", f"`{home}") if script else k: v for k, v in header.parts.items()
        }
        shared = {label: digest for label, digest in own.items() if label in parts}
        return header._replace(function=name if script else header.function, parts=shared, reads={})

    by_key = {header.key: header for header in reversed(headers)}
    now = Header("", name, 0.0, 0.0, parts, {})
    if (other := nearest(now, map(comparable, headers))) is None:
        return f"`{name}` has no entry.", []
    reads = {k: v for k, v in by_key[other.key].reads.items() if k.startswith(_SAFE_TO_CHECK)}
    reasons = differences(other._replace(reads=reads), now._replace(reads=current(reads, {})))
    if reasons:
        return f"`{name}` would be computed again, because since entry {other.key[:12]}:", reasons
    return f"The code, globals and files of `{name}` are as in entry {other.key[:12]}.", []
