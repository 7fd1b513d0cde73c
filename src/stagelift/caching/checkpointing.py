"""`checkpoint`: keep a function's results on disk for as long as they are right."""

import datetime
import functools
import inspect
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypedDict, TypeVar, Unpack, overload

from stagelift.caching import generators, watching
from stagelift.caching.binding import Binder
from stagelift.caching.entries import Entry, Header, UnusableEntry
from stagelift.caching.folders import NotPrivate
from stagelift.caching.locks import POLL_SECONDS
from stagelift.caching.misses import changed_labels, describe, function_name, warn
from stagelift.caching.quantities import parse_duration, parse_size
from stagelift.caching.reads import Recording, current
from stagelift.caching.store import Location, Store, open_store, resolve
from stagelift.caching.wrappers import Wrapper
from stagelift.identity import Snapshot
from stagelift.identity.forms import digest_of
from stagelift.identity.libraries import DECLARED
from stagelift.identity.origins import named
from stagelift.identity.snapshot import CallDigest
from stagelift.source.shipping import Shipment

F = TypeVar("F", bound=Callable[..., Any])


class _Keywords(TypedDict, total=False):
    directory: Location | None
    ignore: str | Iterable[str]
    depends_on: object
    ttl: float | str | datetime.timedelta | None
    refresh: bool
    max_size: int | str | None
    secret: str | bytes | None


@overload
def checkpoint(function: F, /, **options: Unpack[_Keywords]) -> F: ...
@overload
def checkpoint(**options: Unpack[_Keywords]) -> Callable[[F], F]: ...
def checkpoint(
    function: Any = None,
    /,
    *,
    directory: Location | None = None,
    ignore: str | Iterable[str] = (),
    depends_on: object = None,
    ttl: float | str | datetime.timedelta | None = None,
    refresh: bool = False,
    max_size: int | str | None = None,
    secret: str | bytes | None = None,
) -> Any:
    """Reuse a function's results until its code, arguments, globals or files change.

    Applied to a function that is already cached, it changes the options that it is given.

    Args:
        directory: A folder or an fsspec URL. By default `STAGELIFT_CACHE_DIR`, or the user's
            cache folder.
        ignore: Names of arguments that do not affect the result.
        depends_on: What the cache cannot see: a value, a path, a function of no arguments that
            is asked at every call, or a list of these.
        ttl: How long a result may be reused, in seconds or as in "12h".
        refresh: Always compute, and replace the stored result.
        max_size: Keep the whole store under this many bytes, or as in "2GB", by deleting the
            least recently used entries.
        secret: Authenticates the entries of a shared store. By default `STAGELIFT_CACHE_SECRET`.
    """
    options = _Options(
        open_store(resolve(directory), secret) if directory else None,
        (ignore,) if isinstance(ignore, str) else tuple(ignore),
        _as_tuple(depends_on),
        None if ttl is None else parse_duration(ttl),
        refresh,
        None if max_size is None else parse_size(max_size),
        secret,
    )
    if options.store:
        options.store.require_trust()
    return functools.partial(_wrap, options) if function is None else _wrap(options, function)


@dataclass(frozen=True, repr=False)
class _Options:
    store: Store | None  # None for the default, which the environment can change at any time
    ignore: tuple[str, ...]
    depends_on: tuple[object, ...]
    ttl: float | None
    refresh: bool
    max_size: int | None
    secret: str | bytes | None

    def declared(self) -> tuple[object, ...]:
        return tuple(item() if callable(item) else item for item in self.depends_on)

    def over(self, inner: "_Options") -> "_Options":
        given: dict[str, Any] = {k: v for k, v in vars(self).items() if v or type(v) is float}
        return replace(inner, **given)


def _as_tuple(items: object) -> tuple[object, ...]:
    return () if items is None else tuple(items) if isinstance(items, list | tuple) else (items,)


_options_of: weakref.WeakKeyDictionary[object, _Options] = weakref.WeakKeyDictionary()


def _wrap(options: _Options, function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrap(options, function.__func__))
    if not callable(function) or isinstance(function, type):
        hint = "; name a folder as `directory=`" if isinstance(function, str | os.PathLike) else ""
        raise TypeError(f"checkpoint takes a function, not {type(function).__name__}{hint}")
    if isinstance(function, FunctionType | _Portable) and function in _options_of:
        return _wrap(options.over(_options_of[function]), vars(function)["__wrapped__"])
    cached = _Cached(function, options)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__):
        checkpointed = _asynchronous(function, cached)
    else:
        checkpointed = _synchronous(function, cached)
    if _keeps_its_name(function):
        checkpointed = _Portable(functools.update_wrapper(checkpointed, function))
    cached.wrapper = functools.update_wrapper(checkpointed, function)
    _options_of[checkpointed] = options
    if options.depends_on:
        setattr(checkpointed, DECLARED, options.declared)
    return checkpointed


def _keeps_its_name(function: Any) -> bool:
    """False where `checkpoint` is a decorator, and its result is about to take the name."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return True
    found = named(inner.__module__, inner.__qualname__)
    return callable(found) and inspect.unwrap(found) is inner


class _Portable(Wrapper, functools.partial[Any]):
    """A cached function that `pickle` would not find by its name, as in `fast = checkpoint(f)`.

    `inspect` looks through a `partial`, and so still tells whether the function is `async`.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)  # Converted code would refuse a native `__call__`.

    def __repr__(self) -> str:
        return f"stagelift.checkpoint({self.__wrapped__!r})"

    def _maker(self) -> Callable[[Any], Any]:
        return functools.partial(_wrap, _options_of[self])


def _synchronous(function: Any, cached: "_Cached") -> Any:
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        call = _Call(cached, args, kwargs)
        if not call.load():
            with call.store.claim(call.key) as claim:
                if not call.is_reentrant():
                    claim.acquire()
                if not call.load():
                    with call.computing():
                        call.result = function(*args, **kwargs)
        return call.result

    return checkpointed


def _asynchronous(function: Any, cached: "_Cached") -> Any:
    import asyncio

    async def checkpointed(*args: Any, **kwargs: Any) -> Any:
        call = _Call(cached, args, kwargs)
        if not call.load():
            with call.store.claim(call.key) as claim:
                while not call.is_reentrant() and not claim.try_acquire():
                    await asyncio.sleep(POLL_SECONDS)
                if not call.load():
                    with call.computing():
                        call.result = await function(*args, **kwargs)
        return call.result

    return checkpointed


class _Cached:
    """What the calls of one function share."""

    def __init__(self, function: Any, options: _Options) -> None:
        self.function, self.options, self.name = function, options, function_name(function)
        self.ttl = math.inf if options.ttl is None else options.ttl
        self.wrapper: object = None
        Binder(function, options.ignore)  # Refuse a wrong name where it is written.
        self._known: tuple[Snapshot, Binder] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Process pools send a script's functions by value. What is known here is not theirs."""
        return vars(self) | {"_known": None, "_source": Shipment(self.function)}

    def digest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallDigest:
        known = self._known
        if known is None or not known[0].is_current():
            known = Snapshot(self.function, bound=True), Binder(self.function, self.options.ignore)
            self._known = known
        arguments, keywords = known[1].bind(args, kwargs)
        if self.options.depends_on:
            arguments["`depends_on`"] = self.options.declared()
        return known[0].call(arguments, keywords)

    def warn(self, message: str) -> None:
        warn(self.function, message)


class _Call:
    def __init__(self, cached: _Cached, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.cached, self.options, self.args, self.kwargs = cached, cached.options, args, kwargs
        self.store = cached.options.store or open_store(None, self.options.secret)
        self.digest = cached.digest(args, kwargs)
        self.key = self.digest.key
        self.result: Any = None
        self.named: dict[str, str] = {}
        self.reason = ""
        self.outdated: Header | None = None  # the entry that has our key and other reads

    def is_reentrant(self) -> bool:
        """True if this very call is under way further out, so that waiting would never end."""
        return any(outer.digest.key == self.key for outer in watching.enclosing.get())

    def _slot(self, reads: dict[str, str]) -> str:
        return digest_of((self.key, sorted(reads.items())), 32)

    def _find(self) -> Entry | None:
        entry = self.store.get(self.key)
        if entry is None or not (entry.header.reads or self.named):
            return entry
        if (now := current(entry.header.reads, self.named)) == entry.header.reads:
            return entry
        self.outdated = entry.header
        earlier = self.store.get(self.key, self._slot(now))
        return earlier if earlier and earlier.header.reads == now else None

    def load(self) -> bool:
        """Look for a stored result that is right, and take it as `result`."""
        self.named, self.outdated = self.digest.files(), None
        try:
            if (entry := self._find()) is None:
                return False
            header = entry.header
            expires = min(header.expires or math.inf, header.created + self.cached.ttl)
            if self.options.refresh or expires <= time.time():
                raise UnusableEntry("was refreshed" if self.options.refresh else "had expired")
            self.result, draws = entry.value()
        except UnusableEntry as problem:
            self.reason = f"the entry {problem}"
            if isinstance(problem, NotPrivate):
                self.cached.warn(f"runs again: {self.reason}")
            return False
        generators.restore(draws)
        self._tell_callers(header.reads, expires)
        return True

    def _tell_callers(self, reads: dict[str, str], expires: float) -> None:
        for outer in watching.listeners(self.cached.wrapper):
            outer.adopt(reads, expires)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Watch the body run, then store `result` unless the body raised."""
        if self.outdated and "generator random" in self.outdated.reads:
            self.cached.warn("draws from `random`, so it is reused only after the same seed")
        recording, start = Recording(self.cached.wrapper, self.digest, self.named), time.time()
        for outer in watching.listeners(self.cached.wrapper):  # It may catch our exception.
            outer.named = self.named | outer.named
        with watching.watch(recording):
            yield
        try:
            self._save(recording, time.time() - start)
        except Exception as error:
            self.cached.warn(f"was not cached: {type(error).__name__}: {error}")

    def _save(self, recording: Recording, seconds: float) -> None:
        reads, changed = recording.finish()
        now, parts = time.time(), self.digest.parts()
        expires = min(recording.expires, now + self.cached.ttl)
        self._tell_callers(reads, expires)
        after = self.cached.digest(self.args, self.kwargs)
        if after.key != self.key:
            changed += changed_labels(parts, after.parts()) or ["its state"]
        if changed:
            what = ", ".join(map(describe, changed[:3]))
            self.cached.warn(f"was not cached, because {what} changed while it ran")
            return
        if self.outdated:
            self.store.move(self.key, self._slot(self.outdated.reads))
            self.store.discard(self._slot(reads))
        limit = expires if expires < math.inf else None
        header = Header(self.key, self.cached.name, now, seconds, parts, reads, limit, self.reason)
        self.store.put(header, (self.result, recording.draws), self.options.max_size)
