"""Find a call's executable in the store, or build it and put it there."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stagelift.caching.entries import Header, UnusableEntry
from stagelift.caching.misses import differences, warn
from stagelift.caching.reads import Recording, current
from stagelift.caching.store import Store, open_store
from stagelift.compiling import failures, memos, pickling
from stagelift.compiling.calls import Call, Handle
from stagelift.compiling.frameworks import FRAMEWORKS
from stagelift.compiling.results import Ending


class Program(NamedTuple):
    finish: Callable[..., Any]  # takes the inputs, then the objects of the handles
    handles: list[Handle]
    reads: dict[str, str]  # the files and environment variables that the trace used
    remembered: memos.Remembered | None
    is_reusable: bool = True

    def is_current(self) -> bool:
        if self.remembered and not self.remembered.holds():
            return False
        return not self.reads or _still_hold(self.reads, {})

    def suits(self, call: Call) -> bool:
        """For a call that has its key."""
        return (not self.remembered or self.remembered.suits(call)) and self.is_current()


def _still_hold(reads: dict[str, str], named: dict[str, str]) -> bool:
    from stagelift.caching import watching

    for outer in watching.listeners():  # A `checkpoint` around the call depends on them too.
        outer.adopt(reads, math.inf)
    return current(reads, named) == reads


class Builder:
    def __init__(self, call: Call, header: Header) -> None:
        self.call, self.header = call, header
        self.store: Store = open_store()
        self.named = call.digest.files()

    def load(self) -> Program | None:
        call = self.call
        try:
            if (entry := self.store.get(self.header.key)) is None:
                return None
            reads = entry.header.reads
            if (reads or self.named) and not _still_hold(reads, self.named):
                now = entry.header._replace(reads=current(reads, self.named))
                self.header = self.header._replace(reason=differences(entry.header, now)[0])
                return None
            executable, pickled, reports, places, *used = entry.value()
            remembered = memos.Remembered(call, used) if used else None
            if remembered and not remembered.is_empty:
                raise UnusableEntry("was made with an `lru_cache` empty that no longer is")
            if places:
                executable = executable.reworded(partial(failures.with_current_lines, call, places))
            ending = Ending(*pickling.loads(pickled, pickling.code_of(call)))
            run = call.compiler.load(executable)
        except Exception as error:  # Each framework has its own for what it cannot load.
            problem = error if isinstance(error, UnusableEntry) else f"did not load ({error!r})"
            self.header = self.header._replace(reason=f"the entry {problem}")
            return None
        return self._link(ending, run, reports and failures.Saved(*reports), reads, remembered)

    def build(self) -> Program:
        from stagelift.caching import watching
        from stagelift.compiling import progress, tracing

        call, start = self.call, time.time()
        recording = Recording(call.function, call.digest, self.named)
        recording.unheard = FRAMEWORKS  # Their settings are in the key.
        use = memos.Use(call)
        with progress.showing(self.header.function):
            try:
                with watching.watch(recording):
                    traced, ending, is_fleeting = tracing.trace(call)
            finally:
                use.finish()
            reads, _ = recording.finish()
            is_reusable = not call.has_changed()
            run, executable = traced.compile()
        draws = any(label.startswith("generator") for label in reads)
        reads = {k: v for k, v in reads.items() if not k.startswith("generator")}
        if executable and is_reusable and not (draws or is_fleeting or use.keys):
            header = self.header._replace(created=start, seconds=time.time() - start, reads=reads)
            try:
                reports = traced.reports and tuple(failures.save(call, traced.reports))
                places = failures.places_in(call, traced.messages)
                pickled = pickling.dumps(tuple(ending), call)
                self.store.put(header, (executable, pickled, reports, places, *use.numbers))
            except Exception as error:
                warn(call.subject, f"was compiled but not stored: {type(error).__name__}: {error}")
        remembered = (
            memos.Remembered(call, use.numbers, use.keys) if use.numbers or use.keys else None
        )
        return self._link(ending, run, traced.reports, reads, remembered, is_reusable)

    def _link(self, ending: Ending, run: Any, reports: Any, *conditions: Any) -> Program:
        failure = failures.Failures(self.call, reports) if reports else None
        return Program(ending.link(self.call, run, failure), ending.handles, *conditions)
