"""Python state that a host call reads when the graph runs, and that tracing goes on changing.

After `for k in range(3): host_call(lambda: k)`, `k` is 2, and yet each call must see its own.
"""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from stagelift.runtime import host
from stagelift.runtime.backend import Tensors
from stagelift.runtime.journal import (
    IMMUTABLE,
    CellSlot,
    Content,
    ContentSlot,
    EntrySlot,
    Slot,
    attributes,
    same_value,
)
from stagelift.runtime.session import callers, current, is_staged

_DEPTH, _WIDTH = 4, 50  # of the search for what a function reads
_lock = threading.RLock()


class Loan:
    """What `read` gives at this line."""

    def __init__(self, read: Callable[[], Any], same: Callable[..., Any] = operator.eq) -> None:
        self.value = value = read()
        self.is_stale: Callable[[], bool] = lambda: not same(read(), value)
        current().at_end[self] = self._close

    def _close(self) -> None:
        """Changes after the trace are the caller's, which eager Python would see too."""
        stale = self.is_stale()
        self.is_stale = lambda: stale


def is_callers(value: object) -> bool:
    """Whether `value` is known to outlive the converted call."""
    namespaces = {id(frame.f_globals): frame.f_globals for frame, _ in callers()}
    known = (*current().given, *(v for names in namespaces.values() for v in names.values()))
    return any(value is other for other in known)


def _slots(value: Any, names: set[str], depth: int) -> Iterator[Slot]:
    """The places that `value` may read. Of an object's attributes, only those in `names`."""
    kind, slots, inside = type(value), list[Slot](), list[Any]()
    if kind in IMMUTABLE or is_staged(value) or not depth:
        return
    if kind is FunctionType:
        code = value.__code__
        names.update(code.co_names)
        cells = zip(value.__closure__ or (), code.co_freevars, strict=True)
        slots += (CellSlot(cell, None, f"`{name}`") for cell, name in cells)
        known = value.__globals__.keys() & code.co_names
        slots += (EntrySlot(value.__globals__, name, f"`{name}`") for name in known)
    elif kind is MethodType:
        inside = [value.__func__, value.__self__]
    elif kind in (tuple, partial):
        inside = list(host.inside(value))
    elif isinstance(value, list | dict | deque):
        slots = [ContentSlot(value, None, f"a {kind.__name__}")]
    elif type(namespace := attributes(value)) is dict:
        for name in ("__call__", *names):
            yield from _slots(vars(kind).get(name), names, depth - 1)
        slots = [EntrySlot(namespace, n, f"attribute `{n}`") for n in namespace.keys() & names]
    for slot in slots:
        yield slot
        inside += held.values[:_WIDTH] if type(held := slot.get()) is Content else [held]
    for child in inside:
        yield from _slots(child, names, depth - bool(slots))


class Lent:
    """All that one host call may read. `tensors` are those among it."""

    def __init__(self, *roots: Any) -> None:
        self.loans, traced = dict[Slot, Loan](), dict[Slot, Any]()
        for slot in dict.fromkeys(_slots(roots, set(), _DEPTH)):
            held = slot.get()
            if any(map(_is_traced, held.values if type(held) is Content else [held])):
                traced[slot] = held
            else:
                self.loans[slot] = Loan(slot.get, same_value)
        self.traced = list(traced)
        self.tensors, self.finish = host.to_host(tuple(traced.values()), shown=False)

    @contextmanager
    def restored(self, arrays: Tensors) -> Iterator[None]:
        """Put back, for the time of the call, what each place held at the call's line."""
        wanted = {slot: loan.value for slot, loan in self.loans.items() if loan.is_stale()}
        wanted.update(zip(self.traced, self.finish(arrays), strict=True))
        if not wanted:
            yield
            return
        with _lock:
            latest = {slot: slot.get() for slot in wanted}
            try:
                for slot, value in wanted.items():
                    slot.set(value)
                yield
                for slot, value in wanted.items():
                    if not same_value(slot.get(), value):
                        raise RuntimeError(
                            f"a host call changes {slot.label}, which the converted function "
                            "changes too; return the new value from the call"
                        )
            finally:
                for slot, value in latest.items():
                    slot.set(value)


def _is_traced(value: Any) -> bool:
    """A mutable object is not: its own places are lent. Nor is a variable of the framework."""
    if isinstance(value, current().backend.references):
        return False
    return is_staged(value) or (isinstance(value, tuple | str) and host.holds_staged(value))
