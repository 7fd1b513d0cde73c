"""Trees are many objects, and none of them garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Building one makes many objects and frees none. With a framework loaded, the collections that
    they would set off take longer than the work itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > 10 * gc.get_threshold()[0]:
                gc.collect(1)  # One pass over the new objects, in place of one per generation.
            gc.enable()
