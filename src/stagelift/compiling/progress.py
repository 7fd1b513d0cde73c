"""Tell someone at a terminal why a call is taking long."""

import contextlib
import sys
import threading
from collections.abc import Iterator

PATIENCE_SECONDS = 1.0


@contextlib.contextmanager
def showing(name: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    quiet = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    progress = Progress(*columns, console=Console(file=sys.stderr), **quiet)  # type: ignore[arg-type]
    progress.add_task(f"Compiling {name}")
    timer = threading.Timer(PATIENCE_SECONDS, progress.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
