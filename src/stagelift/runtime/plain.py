"""The types that native code may subscript and call methods on without asking the runtime.

Native code would take a list's segment for one element, and would not check a `+=`. So `KEYS` and
`CONTAINERS` are empty while any trace, in any thread, has made a value that needs either.
"""

import threading

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
HASHED = frozenset({dict, set, frozenset, str, range})
KEYS: set[type] = set()
CONTAINERS: set[type] = set()
_wary: set[object] = set()
_lock = threading.Lock()


def suspend(trace: object) -> None:
    with _lock:
        _wary.add(trace)
        KEYS.clear()
        CONTAINERS.clear()


def restore(trace: object) -> None:
    with _lock:
        _wary.discard(trace)
        if not _wary:
            KEYS.update((int, str))
            CONTAINERS.update((list, tuple, dict, set, str))


restore(None)
