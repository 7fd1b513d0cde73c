"""Of the threads and processes that want one entry, let one compute it."""

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Self

from stagelift.caching.folders import LocalFolder

if TYPE_CHECKING:
    from filelock import BaseFileLock

POLL_SECONDS = 0.02
# Each lock is an open file, and the user's code must not run out of those.
_spare_files = threading.Semaphore(128)


class Claim:
    """The operating system releases the lock of a killed process.

    A lock only saves work, so where none can be had the caller goes ahead without.
    """

    def __init__(self, folder: LocalFolder, name: str) -> None:
        self._folder, self._name = folder, name
        self._held: BaseFileLock | None = None

    def try_acquire(self) -> bool:
        """False while another caller holds the claim."""
        import filelock  # It is slow to import, and a hit does not need it.

        try:
            path = self._folder.prepare(self._name)
            # A mode that lets no one else write spares the library a probe of the folder.
            own: dict[str, Any] = {} if self._folder.shared else {"mode": self._folder.file_mode}
            lock = filelock.FileLock(path, thread_local=False, **own)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):
            return True
        if _spare_files.acquire(blocking=False):
            self._held = lock
        else:
            _release(lock)
        return True

    def acquire(self) -> None:
        while not self.try_acquire():
            time.sleep(POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held is not None:
            _spare_files.release()
            _release(self._held)


def _release(lock: "BaseFileLock") -> None:
    # A waiter that locks the deleted file looks for the entry next, like any other.
    with contextlib.suppress(OSError):
        os.unlink(lock.lock_file)
    with contextlib.suppress(OSError):
        lock.release()
