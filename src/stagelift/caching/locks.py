"""Of the threads and processes that want one entry, let one compute it."""

import contextlib
import os
import time
from functools import partial
from typing import Self

from stagelift.caching.folders import LocalFolder

POLL_SECONDS = 0.02
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
_MOST_HELD = 128  # Each lock is an open file, and the user's code must not run out of those.
_held: dict["Claim", int] = {}  # with the descriptor of each


class Claim:
    """The operating system releases the lock of a killed process.

    A lock only saves work, so where none can be had the caller goes ahead without.
    """

    def __init__(self, folder: LocalFolder, name: str) -> None:
        self._folder, self._name, self._path = folder, name, ""

    def try_acquire(self) -> bool:
        """False while another caller holds the claim."""
        import filelock  # It is slow to import, and a hit does not need it.

        try:
            self._path = self._folder.prepare(self._name)
            _held[self] = descriptor = os.open(self._path, _FLAGS, self._folder.file_mode)
            # The last holder deletes the file, so that a lock on that one means nothing.
            is_free = filelock.lock_descriptor(descriptor, blocking=False)
            if not (is_free and os.fstat(descriptor).st_nlink):
                os.close(_held.pop(self))
                return False
        except OSError:
            self._release()
        if len(_held) > _MOST_HELD:
            self._release()
        return True

    def acquire(self) -> None:
        while not self.try_acquire():
            time.sleep(POLL_SECONDS)

    def _release(self) -> None:
        if (descriptor := _held.pop(self, None)) is not None:
            steps = [partial(os.unlink, self._path), partial(os.close, descriptor)]
            for step in steps if os.name == "posix" else steps[::-1]:  # Windows keeps open files.
                with contextlib.suppress(OSError):
                    step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()


def _disown() -> None:
    """A forked worker may outlive its parent, whose locks must not."""
    while _held:
        os.close(_held.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
