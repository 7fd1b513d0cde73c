"""Keep the garbage collector from scanning a large tree over and over while it is new.

Building one makes many objects and frees none. With a framework loaded, the collections that they
would set off take longer than the work itself.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_LARGE = 20_000  # objects
_MOST_UNSCANNED = 2_000_000
_unscanned = 0


@contextmanager
def collector_paused() -> Iterator[None]:
    if was_enabled := gc.isenabled():  # Otherwise another thread may be about to enable it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _promote(gc.get_count()[0])
            gc.enable()


def _promote(count: int) -> None:
    """Move the new objects straight to the oldest generation, unless the user froze some."""
    global _unscanned
    if count < _LARGE or gc.get_freeze_count():
        return
    gc.freeze()
    gc.unfreeze()
    # Python does not count these towards a full collection, so dropped trees would pile up.
    _unscanned += count
    if _unscanned > _MOST_UNSCANNED:
        _unscanned = 0
        gc.collect()
