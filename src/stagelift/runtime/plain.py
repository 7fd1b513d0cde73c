"""What native code may use without asking the runtime, which is shared by every thread.

Native code would take a list's segment for one element, and would not check a `+=`. While any trace
has such values, `is_wary` holds and `KEYS` and `CONTAINERS` are empty. `callees` spares each call
a thread-local lookup, and so is empty unless one trace runs alone.
"""

import threading
from typing import Any

SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
HASHED = frozenset({dict, set, frozenset, str, range})
KEYS: set[type] = set()
CONTAINERS: set[type] = set()
callees: dict[int, Any] = {}
is_wary = False
_running: set[object] = set()
_wary: set[object] = set()
_lock = threading.Lock()


def offer(trace: object, known: dict[int, Any]) -> None:
    """Call before `trace` runs native code, with the callees that it may take as they are."""
    global callees
    with _lock:
        _running.add(trace)
        callees = known if len(_running) == 1 else {}


def suspend(trace: object) -> None:
    global is_wary
    with _lock:
        _wary.add(trace)
        is_wary = True
        KEYS.clear()
        CONTAINERS.clear()


def restore(trace: object) -> None:
    """Call when `trace` has ended."""
    global callees, is_wary
    with _lock:
        _wary.discard(trace)
        _running.discard(trace)
        callees, is_wary = {}, bool(_wary)
        if not _wary:
            KEYS.update((int, str))
            CONTAINERS.update((list, tuple, dict, set, str))


restore(None)
