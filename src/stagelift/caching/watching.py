"""Notice the files and environment variables that running calls use."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from stagelift.caching.reads import Recording
from stagelift.identity.files import is_system_file
from stagelift.identity.origins import package_of_namespace
from stagelift.source.modules import is_installed_file, package_of

CALLERS = ("checkpointed", "run_program")  # The functions of ours that call the user's.

_EVENTS = frozenset(
    {"open", "os.stat", "os.listdir", "os.scandir", "os.rename", "os.mkdir"}
    | {"os.putenv", "os.unsetenv", "sqlite3.connect", "subprocess.Popen"}
    | {"tempfile.mkstemp", "tempfile.mkdtemp"}
)
_OWN_MODULES = (
    *("stagelift.caching.", "stagelift.identity.", "stagelift.source."),
    *("stagelift.compiling.programs", "stagelift.compiling.calls"),
)
_THIN_MODULES = ("os", "genericpath", "pathlib", "tempfile", "collections")
_IMPORT_STEPS = ("_find_and_load", "_find_spec", "find_spec")

enclosing: ContextVar[tuple[Recording, ...]] = ContextVar("enclosing", default=())
_running: dict[Recording, int] = {}  # with the thread that began each


@contextlib.contextmanager
def watch(recording: Recording) -> Iterator[None]:
    _install()
    token = enclosing.set((*enclosing.get(), recording))
    _running[recording] = threading.get_ident()
    _switch_stat()
    try:
        yield
    finally:
        del _running[recording]
        _switch_stat()
        enclosing.reset(token)


def listeners(callee: object = None) -> list[Recording]:
    """The running calls on whose behalf this thread may be working, now or by calling `callee`."""
    if not _running:
        return []
    inside, me = [r for r in enclosing.get() if r in _running], threading.get_ident()
    if me == threading.main_thread().ident:
        return inside
    # A worker thread does not know who gave it its task, so any call that could have counts.
    owner = inside[0].owner if inside else callee
    others = [r for r, thread in list(_running.items()) if thread != me and r not in inside]
    return inside + [r for r in others if owner is None or r.digest.reaches(owner)]


def _is_the_programs(frame: FrameType | None, path: str = "") -> bool:
    """False for the work of an import, of a traceback's display, and of the cache itself."""
    while frame is not None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if name in CALLERS and module.startswith("stagelift."):
            return True
        if module.startswith(_OWN_MODULES):
            return False
        if module == "asyncio.events":
            return True
        if name in _IMPORT_STEPS and "importlib" in module:
            return False
        if module == "linecache" and path.endswith(".py"):
            return False
        frame = frame.f_back
    return True


def _asker(frame: FrameType | None, stops: tuple[str, ...] = ()) -> dict[str, Any]:
    """The globals of the code that asked, behind the standard library's thin wrappers."""
    while frame is not None and frame.f_code.co_name not in stops:
        if package_of(frame.f_globals.get("__name__")) not in _THIN_MODULES:
            return frame.f_globals
        frame = frame.f_back
    return vars(os)


def _is_by_user(frame: FrameType | None) -> bool:
    """Whether the user's own code asked for this, and not a library in the course of its work."""
    return package_of_namespace(_asker(frame, ("resolve", "makedirs"))) is None


def _audit(event: str, arguments: tuple[Any, ...], depth: int = 0) -> None:
    if not _running or event not in _EVENTS:
        return
    frame = sys._getframe(depth).f_back
    # An error here would fail the user's operation, which is about to report its own.
    with contextlib.suppress(OSError, ValueError, TypeError):
        target = arguments[1 if event in ("os.rename", "subprocess.Popen") else 0]
        if event == "subprocess.Popen":
            words = [word for part in target for word in (part, *os.fsdecode(part).split())]
            paths = [os.fsdecode(word) for word in words if os.path.isfile(word)]
        else:
            paths = [os.fsdecode("." if target is None else target)]
        flags = arguments[2] if event == "open" else 0
        for path in paths:
            for recording in listeners() if _is_the_programs(frame, path) else ():
                _tell(recording, event, path, flags, _is_by_user(frame))


def _tell(recording: Recording, event: str, path: str, flags: int, by_user: bool) -> None:
    if event in ("os.putenv", "os.unsetenv"):
        recording.read(f"variable {path}")  # If it ends up different, the call has an effect.
        if not by_user:
            recording.library_variables.add(f"variable {path}")
        return
    whole = os.path.abspath(path)
    if is_system_file(whole) or is_installed_file(whole):
        return
    if event == "os.stat":
        if not path.endswith((".py", ".pyc")):
            recording.probed(path, by_user)
    elif "__pycache__" in path:
        recording.read_path("file", importlib.util.source_from_cache(path))
    elif event in ("os.listdir", "os.scandir"):
        recording.read_path("listing", path)
    elif event.startswith("tempfile"):
        recording.scratch += () if by_user else (whole,)
    elif event == "os.mkdir":
        recording.new_folders += () if os.path.exists(path) else (whole + os.sep,)
    elif event == "sqlite3.connect":
        path = path.removeprefix("file:").partition("?")[0]
        recording.read_path("file", path)
        if os.path.exists(f"{path}-wal"):
            recording.read_path("file", f"{path}-wal")
    elif flags & os.O_APPEND and flags & os.O_WRONLY:
        recording.logs.add(whole)
    elif event == "os.rename" or flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        recording.wrote(path)
    else:
        recording.read_path("file", path)


def _note(label: str) -> None:
    if _running and (waiting := [r for r in listeners() if label not in r.inputs]):
        frame = sys._getframe(1).f_back
        for recording in waiting if _is_the_programs(frame) else ():
            if package_of(_asker(frame).get("__name__")) not in recording.unheard:
                recording.read(label)


class _Environ(os._Environ[Any]):
    """Reading the environment raises no audit event, so `os.environ` is given this class."""

    def __getitem__(self, key: Any) -> Any:
        if _running and isinstance(key, str | bytes):
            _note(f"variable {os.fsdecode(key)}")
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        _note("environment")
        return super().__iter__()


class _Stat:
    """Stands in for `os.stat`, which raises no audit event either, while a call is running."""

    __wrapped__ = os.stat

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        if options.get("dir_fd") is None:
            _audit("os.stat", (path,), depth=1)
        return _Stat.__wrapped__(path, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(_Stat.__wrapped__, name)


_stat = _Stat()


def _switch_stat() -> None:
    # Another thread may begin or end a call meanwhile, so look again after each change.
    while os.stat is (_Stat.__wrapped__ if (wanted := bool(_running)) else _stat):
        os.stat = _stat if wanted else _Stat.__wrapped__


@functools.cache
def _install() -> None:
    """An audit hook cannot be removed, so both stay, and do nothing between calls."""
    sys.addaudithook(_audit)
    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if _Stat.__wrapped__ in abilities:
            abilities.add(_stat)
    for environment in (os.environ, getattr(os, "environb", None)):
        if type(environment) is os._Environ:
            environment.__class__ = _Environ
