"""Python state that a host call reads when the graph runs, and that tracing goes on changing.

After `for k in range(3): host_call(lambda: k)`, `k` is 2, and yet each call must see its own.
"""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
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
from stagelift.source.modules import is_installed_file, package_of

_SEARCH, _WIDTH = 500, 50  # how many objects are searched for what a call reads; of one container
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


def _places_in(value: Any, names: set[str]) -> tuple[list[Slot], list[Any]]:
    """The places that `value` leads to in one step, and the parts of it that cannot change.

    `names` gathers the attributes that the code names. A library's own state is left alone.
    """
    kind = type(value)
    if kind is FunctionType:
        code = value.__code__
        names.update(code.co_names)
        cells = zip(value.__closure__ or (), code.co_freevars, strict=True)
        slots: list[Slot] = [CellSlot(cell, None, f"`{name}`") for cell, name in cells]
        known = value.__globals__.keys() & code.co_names if _is_users(value) else ()
        return slots + [EntrySlot(value.__globals__, name, f"`{name}`") for name in known], []
    if kind in (tuple, partial, MethodType):
        return [], sorted(host.inside(value), key=lambda part: type(part) is not FunctionType)
    if isinstance(value, list | dict | deque):
        return [ContentSlot(value, None, f"a {kind.__name__}")], []
    if type(namespace := attributes(value)) is not dict:
        return [], []
    if kind is ModuleType and is_installed_file(namespace.get("__file__") or "<frozen "):
        return [], []
    methods = [m for name in ("__call__", *names) if _is_users(m := vars(kind).get(name))]
    names.update(*(method.__code__.co_names for method in methods))
    return [EntrySlot(namespace, n, f"attribute `{n}`") for n in namespace.keys() & names], methods


def _is_users(function: Any) -> bool:
    if type(function) is not FunctionType or package_of(function.__module__) == "stagelift":
        return False
    return not is_installed_file(function.__code__.co_filename)


def _places(roots: Sequence[Any]) -> list[Slot]:
    pending, found, names, seen = list(roots), list[Slot](), set[str](), set[int]()
    for value in pending:
        if type(value) in IMMUTABLE or id(value) in seen or is_staged(value):
            continue
        seen.add(id(value))
        slots, parts = _places_in(value, names)
        found += slots
        if len(pending) < _SEARCH:
            pending += parts
            for slot in slots:
                pending += held.values[:_WIDTH] if type(held := slot.get()) is Content else [held]
    return list(dict.fromkeys(found))


class Lent:
    """All that one host call may read. `tensors` are those among it."""

    def __init__(self, *roots: Any) -> None:
        self.loans, traced = dict[Slot, Loan](), dict[Slot, Any]()
        for slot in _places(roots):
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
