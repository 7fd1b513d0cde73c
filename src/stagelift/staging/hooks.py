"""What the native form of a function calls, to see whether it must hand over."""

import ast
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from stagelift.runtime import choices, failures, host, operators, plain, sequences, streams
from stagelift.runtime.journal import IMMUTABLE, CellSlot, EntrySlot, Slot
from stagelift.runtime.session import callers, current, is_staged, local, refuse
from stagelift.staging import for_loops, generators, handlers, interpreter, protocols
from stagelift.staging.plan import Handover, Plan, Site

_LISTED = frozenset({range, list, tuple, dict, str, enumerate, zip})
_GLANCE = 64  # how many objects a quick look for traced values takes in
_PATIENCE = 16  # after this many fruitless looks, a `try` is taken to be plain Python


def _hand_over(site: Site, value: Any = None) -> Handover:
    session = current()
    session.handover, session.sees_tensors = Handover(site, value), True
    return session.handover  # type: ignore[no-any-return]


def test(value: Any, site: Site) -> Any:
    if value is True or value is False or type(value) in IMMUTABLE or local.session is None:
        return value
    value = protocols.tested(value)
    if operators.is_undecided(value):
        raise _hand_over(site, value)
    return value


def decided(value: Any) -> Any:
    value = protocols.tested(value)
    if type(value) in IMMUTABLE or not operators.is_undecided(value):
        return value
    if type(known := protocols.truth(value)) is bool:
        return known
    raise refuse(
        "a traced condition decides what a generator yields, or what a set or dict holds",
        "build a list, or draw from a new generator in one `for` loop or one call such as `sum`, "
        "with its `yield` outside `try` and `with`.",
    )


def subject(value: Any, site: Site) -> Any:
    if type(value) not in IMMUTABLE and host.holds_staged(value, _GLANCE):
        raise _hand_over(site, value)
    return value


def iterate(value: Any, site: Site, holder: Any) -> Any:
    session, kind = local.session, type(value)
    if session is None or not (session.sees_tensors or (kind not in _LISTED and is_staged(value))):
        return iter(value)
    roll_from = session.backend.roll_from
    if kind in (range, tuple) and not value[roll_from - 1 :]:
        return iter(value)
    iterator = for_loops.iterator_for(site.node, value)
    cursor = sequences.describe(iterator)
    if type(iterator) is generators.Visitor:
        raise _hand_over(site, iterator)
    if streams.feed(iterator) or (cursor and cursor.wants_graph):
        raise _hand_over(site, iterator)
    if cursor is None or cursor.length is None:
        return iterator
    if is_staged(cursor.length) or (
        site.has_exit and cursor.has_rows and cursor.length >= roll_from
    ):
        raise _hand_over(site, iterator)
    if site.has_exit or cursor.length < roll_from or not (cursor.has_rows or _sees(holder)):
        return iterator
    frame = interpreter.Interpreter(site.plan, holder)
    frame.node, frame.loops = site.node, [site.node]
    return iter(()) if for_loops.For(frame, site.node).roll(iterator, cursor) else iterator


def _sees(holder: Any) -> bool:
    return host.holds_staged(list(host.inside(holder)), _GLANCE)


def before_loop(site: Site) -> None:
    if local.session is not None and local.session.sees_tensors:
        raise _hand_over(site)


def after_statement(site: Site) -> None:
    if local.session is not None and local.session.interpret_all:
        raise _hand_over(site)


def before_try(site: Site, holder: Any) -> None:
    """Only the interpreter can catch what a callee raises on a traced path."""
    session = local.session
    if session is not None and session.sees_tensors and session.sightings[site] < _PATIENCE:
        if _sees(holder):
            raise _hand_over(site)
        session.sightings[site] += 1


def staged(site: Site, holder: Any) -> tuple[Any] | None:
    """The value of a comprehension, unless its native form will do."""
    session = local.session
    if session is None or not session.sees_tensors or not _sees(holder):
        return None
    frame = interpreter.Interpreter(site.plan, holder)
    return (frame.value(site.node),)


def ours() -> Any:
    """The type for a first `except` clause, which passes on what tracing raised."""
    return BaseException if handlers.is_ours(sys.exception()) else ()


def is_finishing() -> bool:
    return local.session is None or local.session.handover is None


def _slot(holder: Any) -> Slot:
    code = holder.__code__
    if holder.__closure__:
        return CellSlot(holder.__closure__[0], None, f"`{code.co_freevars[0]}`")
    return EntrySlot(holder.__globals__, code.co_names[0], f"`{code.co_names[0]}`")


def assign(holder: Any, value: Any) -> Any:
    if local.session is None or local.session.raised.get() is None:
        _slot(holder).set(watch(value, holder))
    else:
        failures.unless_raised(lambda: assign(holder, value))
    return value


def watch(value: Any, holder: Any) -> Any:
    if local.session is not None and local.session.journal is not None:
        local.session.journal.watch(_slot(holder))
    return value


def spread_out(value: Any) -> Any:
    """`*value` in native code, which would take a list's segment for one element."""
    return protocols.iterable(value) if plain.is_wary or type(value) is choices.Choice else value


def delegated(source: Any) -> Any:
    """What `yield from` draws from. An iterator stays itself, for `send` and `throw`."""
    found = protocols.iterable(source)
    return source if hasattr(source, "send") else found


def without_ours(function: Any, found: Any, frame: Any) -> Any:
    """The result of `locals()`, `vars()` or `dir()`, as the original function would see it."""
    if function not in (locals, vars, dir):
        return found
    names = frame.locals() if frame else found
    ours = [name for name in names if str(name).startswith("sl_") and name.endswith("__")]
    if function is dir:
        return sorted(set(names) - set(ours))
    for name in ours:
        del names[name]
    return names


def outside_regions(function: Any) -> Any:
    if function is exec and local.session is not None and local.session.journal is not None:
        raise refuse(
            "`exec` in a staged region may write to anything, and has no source to convert",
            "call it before the staged code, or through `stagelift.host_call`.",
        )
    return function


def namespaces(frame: Any) -> tuple[Any, Any]:
    return frame.globals, frame.locals()


def _native_statements() -> Iterator[tuple[FrameType, Any, int]]:
    """Each statement that a native frame is inside of, with the line that it is at."""
    for frame, line in callers():
        plan = frame.f_code.co_consts[-1] if frame.f_code.co_consts else None
        if type(plan) is Plan and line != plan.node.lineno:
            for node in plan.parents.values():
                if isinstance(node, ast.Try | ast.TryStar | ast.For | ast.While):
                    if node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0):
                        yield frame, node, line


def native_catcher(error: BaseException) -> bool:
    if any(managed.swallows(error) for managed in current().managers):
        return True
    for frame, node, _ in _native_statements():
        for handler in getattr(node, "handlers", ()):
            if handler.type is None:
                return True
            code = compile(ast.Expression(handler.type), frame.f_code.co_filename, "eval")
            if isinstance(error, eval(code, frame.f_globals, frame.f_locals)):
                return True
    return False


def in_loop() -> bool:
    """Whether a loop that may yet be staged is making a trip in Python."""
    nodes = [node for _, node, _ in _native_statements()]
    for frame, _ in callers():
        if frame.f_code is interpreter.Interpreter.execute.__code__:
            nodes.append(frame.f_locals["node"])
    return any(
        type(node) is ast.While or (type(node) is ast.For and handlers.has_exit(node))
        for node in nodes
    )
