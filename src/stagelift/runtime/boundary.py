"""Where converted code meets code that is not: stand-ins become plain tensors there."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from stagelift.errors import Location, StagingError
from stagelift.runtime import (
    aliasing,
    containers,
    failures,
    host,
    plain,
    settling,
    text,
)
from stagelift.runtime.backend import Backend
from stagelift.runtime.journal import (
    IMMUTABLE,
    UNBOUND,
    CellSlot,
    ContentSlot,
    EntrySlot,
    Slot,
    attributes,
    members,
    same_value,
)
from stagelift.runtime.session import (
    NO_CALLEES,
    NoValue,
    Region,
    Session,
    Staged,
    current,
    is_own,
    local,
)
from stagelift.source.modules import package_of

_EXPECTED = StagingError, LookupError, ArithmeticError, ValueError  # of a user's operation
_TABLES = dict, OrderedDict
_SEARCH = 2000  # how many objects are searched for tensors before taking some to be there


def run(
    backend: Backend,
    frame: FrameType,
    call: Callable[[Session], Any],
    given: Any,
    location: Callable[[], Location],
    native_catcher: Callable[[BaseException], bool],
    in_loop: Callable[[], bool],
) -> Any:
    """Call a converted function for a framework. `given` leads to all that the caller can see."""
    outer = local.session
    nested = outer is not None and outer.backend is backend
    session = local.session = outer if outer and nested else Session(backend, frame)
    reachable = _reachable(given, backend)
    session.sees_tensors |= len(reachable) >= _SEARCH or any(map(is_tensor, reachable))
    before = _Before([] if nested else reachable)
    if not nested:
        session.native_catcher, session.in_loop = native_catcher, in_loop
        session.given = reachable
    # An exception cannot cross the framework's code as state, so no outer handler can have it.
    catchers, native = session.catchers, session.native_catcher
    session.catchers = []
    session.native_catcher = lambda error: native(error) or any(c(error) for c in catchers)
    try:
        with session.enter(Region(session.journal)) as region:
            result = _finished(session, call, given if not nested else None, location)
        if type(region.failure) is not int or region.failure:
            result = _checked(region, result)
        return result
    except BaseException as error:
        before.restore()
        fault = session.refusal or failures.translate(error)
        if isinstance(error, RecursionError) and session.has_staged and not session.refusal:
            fault = StagingError(
                "recursion that depends on a traced value never ends while tracing",
                "bound the recursion with a Python depth argument, or write it as a loop.",
                failures.stack_of(error),
            )
        if not nested and any(map(text.is_deferred, fault.args)):
            fault.args = tuple(
                text.without_values(a) if type(a) in (str, text.Text) else a for a in fault.args
            )
        if not nested:
            _hide_own_frames(fault)
        if fault is error:
            raise
        raise fault from fault.__cause__
    finally:
        session.catchers, session.native_catcher, local.session = catchers, native, outer
        local.callees = NO_CALLEES
        if not nested:
            plain.restore(session)
        if outer is not None:
            outer.show_callees()


class _Before:
    """What the caller's objects held, so that a failed trace leaves no traced value in them.

    A model has thousands of them and few traces fail, so they are copied, not journalled.
    """

    def __init__(self, reachable: list[Any]) -> None:
        self.slots: list[tuple[Slot, Any]] = []
        self.namespaces: list[tuple[dict[str, Any], dict[str, Any]]] = []
        named = [EntrySlot(*pair, "") for value in reachable for pair in _globals(value)]
        self.slots += ((slot, slot.get()) for slot in named)
        for value in (*reachable, *(slot.get() for slot in named)):
            if type(value) in _TABLES:
                self.namespaces.append((value, dict(value)))
                continue
            slots = closure_slots(value)
            if is_users(value):
                if isinstance(value, list | dict | deque):
                    slots.append(ContentSlot(value, None, ""))
                if hasattr(type(value), "__slots__"):
                    slots += members(value)
                if type(namespace := attributes(value)) is dict:
                    self.namespaces.append((namespace, namespace.copy()))
            self.slots += ((slot, slot.get()) for slot in slots)

    def restore(self) -> None:
        entries = [
            (EntrySlot(namespace, name, ""), old.get(name, UNBOUND))
            for namespace, old in self.namespaces
            for name in namespace
        ]
        for slot, old in self.slots + entries:
            if not same_value(old, new := slot.get()):
                if host.holds_staged(new.values if type(slot) is ContentSlot else new):
                    slot.set(old)


def _hide_own_frames(error: BaseException) -> None:
    """Leave the user's lines in the traceback. A fault of stagelift's own keeps all of it."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if not entries or isinstance(error, _EXPECTED) or not is_own(entries[-1].tb_frame):
        error.__traceback__ = None
        for entry in reversed(entries):
            if not is_own(entry.tb_frame):
                entry.tb_next, error.__traceback__ = error.__traceback__, entry


def _finished(
    session: Session, call: Callable[[Session], Any], given: Any, location: Callable[[], Location]
) -> Any:
    first_failure = len(session.failures)
    try:
        result = call(session)
        if session.refusal is not None:
            raise session.refusal
        if given is not None:
            for action in session.at_end.values():
                action()
        if session.has_staged:
            aliasing.check_copies()
            result = settling.Settler(location).settle(result, "the result")
            if given is not None:
                settler = settling.Settler(location, strict=False)
                settler.settle(given, "an argument")
                for slot in list(session.written):
                    settler.settle_slot(slot)
    except NoValue:
        # A check, as for overflow, is not why every path raises.
        raised = min(session.failures[first_failure:], key=lambda r: r.is_check)
        raised.error.add_note(f"Raised at {raised.location}; every other path raises too.")
        raise raised.error from None
    return result


def _reachable(value: Any, backend: Backend) -> list[Any]:
    found, seen = [value], {id(value)}
    closed = Staged, *backend.references, *backend.streams
    for item in found:
        if type(item) in _TABLES and not item:  # A torch module has a dozen.
            continue
        if len(found) < _SEARCH and not backend.is_tensor(item) and not isinstance(item, closed):
            for child in itertools.islice(host.inside(item), _SEARCH):
                if type(child) not in IMMUTABLE and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
    return found


def is_tensor(value: Any) -> bool:
    return isinstance(value, Staged) or current().backend.is_tensor(value)


def is_users(value: Any) -> bool:
    kind = type(value)
    package = package_of(kind.__module__)
    backend = current().backend
    has_state = kind in (list, dict) or package not in ("builtins", "numpy")
    closed = issubclass(kind, (type, *backend.references, *backend.streams))
    return has_state and not (closed or is_tensor(value)) and backend.storage(value) is value


def closure_slots(value: Any) -> list[Slot]:
    cells = value.__closure__ if type(value) is type(closure_slots) else None
    return [CellSlot(cell, None, "a variable") for cell in cells or ()]


def _globals(value: Any) -> list[tuple[dict[str, Any], str]]:
    names = value.__code__.co_names if type(value) is type(_globals) else ()
    return [(value.__globals__, name) for name in names if name in value.__globals__]


def _checked(region: Region, result: Any) -> Any:
    """`result`, made to wait for the check that no run-time failure has happened."""
    backend = current().backend

    def rebuilt(value: Any, replace: Callable[[Any], Any]) -> Any:
        if backend.is_traced(value):
            return replace(value)
        if not isinstance(value, tuple | list | dict) or not (parts := containers.split(value)):
            return value
        inside = [rebuilt(child, replace) for child in parts.children]
        same = all(new is old for new, old in zip(inside, parts.children, strict=True))
        return value if same else parts.rebuild(inside)

    outputs: list[Any] = []
    rebuilt(result, lambda tensor: outputs.append(tensor) or tensor)  # type: ignore[func-returns-value]
    checked: Iterator[Any] = iter(failures.check(region, outputs))
    return rebuilt(result, lambda _: next(checked))
