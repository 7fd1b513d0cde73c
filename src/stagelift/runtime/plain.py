"""The types that native code may subscript and call methods on without asking the runtime.

Native code would take a list's segment for one element, so both sets are empty while any trace,
in any thread, has made one.
"""

import threading

keys: set[type] = set()
containers: set[type] = set()
_wary: set[object] = set()
_lock = threading.Lock()


def suspend(trace: object) -> None:
    with _lock:
        _wary.add(trace)
        keys.clear()
        containers.clear()


def restore(trace: object) -> None:
    with _lock:
        _wary.discard(trace)
        if not _wary:
            keys.update((int, str))
            containers.update((list, tuple, dict, set, str))


restore(None)
