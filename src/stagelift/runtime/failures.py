"""Exceptions that happen on some paths only.

One that a handler can catch becomes state (`Session.raised`) that guards the code after it.
Any other becomes an error code, which is checked once, when the converted function returns.
Until then the graph runs on, with its effects masked and its loops stopped. A back end that can
stop a graph on the spot does that instead.
"""

from __future__ import annotations

import dis
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from stagelift.errors import Location, StagingError
from stagelift.runtime import branching, choices, containers, host, regions, text
from stagelift.runtime.backend import Tensors
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import (
    NoValue,
    Region,
    both,
    callers,
    current,
    here,
    is_framework,
    is_own,
    is_staged,
    locate,
    negate,
    refuse,
    unfailed,
)

_STAND_IN = re.compile(r"\b(Choice|Segment)\b|'Number'")


def record(code: Any) -> None:
    """Fail with `code` unless it is 0, or an earlier failure has happened."""
    session = current()
    region = session.regions[-1]
    if type(region.failure) is not int:
        code = session.scalar(code) if type(code) is int else code
        code = session.backend.apply("where", unfailed(region.failure), code, region.failure)
    elif region.failure:
        return
    region.failure = code


def fail_if(test: Any, error: BaseException, location: Location | None = None) -> None:
    """A run-time error that no handler sees, on the paths that have not raised already."""
    fail(both(test, negate(branching.any_of(t for t, _ in in_flight()))), error, location)


def fail(test: Any, error: BaseException, location: Location | None) -> None:
    session = current()
    if (known := session.known(test)) is False:
        return
    raised = containers.Raised(error, location or here(), is_check=not known)
    session.failures.append(raised)
    if session.backend.stops_at_failure:
        failing = both(session.active(), known or test)
        return session.backend.stop_if(failing, _worded(raised, _said(error)))
    code = len(session.failures)
    if host.holds_staged(raised):
        session.regions[-1].shown[code] = raised
    if known:
        return record(code)
    return record(session.backend.apply("where", test, session.scalar(code), session.scalar(0)))


def raise_if(test: Any, error: BaseException) -> None:
    """`if test: raise error`, for an operation that Python would reject."""
    if test is True:
        raise error
    if test is not False and is_caught(error):
        location = here()
        arm = branching.Inert(lambda: throw(containers.Raised(error, location)))
        branching.branch(test, arm, branching.constant(None))
    else:
        fail_if(test, error)


def is_caught(error: BaseException) -> bool:
    session = current()
    if any(catches(error) for catches in reversed(session.catchers)):
        return True
    if session.native_catcher(error):
        raise refuse(
            f"a {type(error).__name__} that depends on a traced value would be caught by a `try` "
            "that began with no traced value in sight",
            "name the traced value inside the `try` block, or test the condition with an `if`.",
        )
    return False


def throw(raised: containers.Raised) -> NoReturn:
    """End the current path with an exception."""
    if current().raised.get() is not None:  # An earlier part of the statement raised on some.
        unless_raised(lambda: throw(raised))
    elif is_caught(raised.error):
        current().thrown.append((type(raised.error), raised.location))
        regions.write(current().raised, raised)
    elif isinstance(raised.error, StopIteration):
        raise refuse(
            "whether an iterator is at its end depends on a traced value",
            "write a `while` loop, or index an array with a counter.",
            [raised.location] if raised.location else None,
        )
    else:
        fail_if(True, raised.error, raised.location)
    raise NoValue


def stack_of(error: BaseException) -> list[Location]:
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return list(locate(iter([*frames, *callers()])))[:12]


def translate(error: BaseException) -> BaseException:
    """The framework's complaint about a traced value, as a refusal at the user's line."""
    if type(error) is choices.Probed:
        return choices.unconverted_use(error.obj, stack_of(error))
    names_stand_in = (
        type(error) is TypeError and current().has_staged and _STAND_IN.search(text.words_of(error))
    )
    if not (names_stand_in or current().backend.tracing_fault(error)):
        return error
    stack = stack_of(error)
    complaint = next(iter(text.words_of(error).strip().splitlines()), "")
    cause = f"a traced value reached code that needs its content ({complaint})"
    remedy = (
        "use the framework's own operation, keep shapes and slice bounds independent of data, or "
        "run the code through `stagelift.host_call`. If this line is in a function that was not "
        "converted (it has no source, is excluded, or was called by native code or an operator), "
        "give it a source file and decorate it with `stagelift.convert`."
    )
    refusal = StagingError(cause, remedy, stack)
    refusal.__cause__ = error
    return refusal


def is_fault(error: BaseException) -> bool:
    """Whether an exception comes from tracing, or is a bug that no input could avoid."""
    if not isinstance(error, Exception | SystemExit):
        return True
    if isinstance(error, StagingError | RecursionError | choices.Probed):
        return True
    if current().backend.tracing_fault(error):
        return True
    last, caller = error.__traceback__, None
    while last is not None and last.tb_next is not None:
        last, caller = last.tb_next, last.tb_frame
    if last is None:
        return False
    frame = last.tb_frame
    if isinstance(error, TypeError | AttributeError) and "NoneType" in text.words_of(error):
        return False  # A value is None on some paths, which no input may take.
    is_converted = caller is not None and is_own(caller) and caller.f_code.co_name == "leaf"
    if is_framework(frame) and not is_converted:
        return not current().backend.rejects_none(error)
    if dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        return False
    if isinstance(error, NameError):
        return not isinstance(error, UnboundLocalError)
    if isinstance(error, TypeError | AttributeError):
        return True
    # The runtime makes the user's native calls, such as `max([])`, from its own frames.
    ordinary = LookupError | ArithmeticError | ValueError | StopIteration | SystemExit | Warning
    return is_own(frame) and not isinstance(error, ordinary)


@contextmanager
def deferring() -> Iterator[None]:
    """Inside a staged region, an exception happens when the graph takes that path."""
    try:
        yield
    except NoValue:
        raise
    except BaseException as error:
        session = current()
        if type(error) is NameError and "free variable" in text.words_of(error):
            # To the arm of a conditional expression, the function's own variable is a free one.
            error = UnboundLocalError(*error.args).with_traceback(error.__traceback__)
        if is_fault(error):
            fault = translate(error)
            session.refusal = session.refusal or fault
            if fault is error:
                raise
            raise fault from error
        handled = session.being_handled.pop(id(error), None)
        location = handled.location if handled else next(iter(stack_of(error)), None)
        error.__traceback__ = None
        throw(containers.Raised(error, location))


def while_handling(error: BaseException, action: Callable[[], Any]) -> Any:
    trace, context = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = trace, context
        return action()


def in_flight() -> list[tuple[Any, containers.Raised]]:
    """Each exception that a handler has yet to catch, with the test of its path."""
    raised = current().raised.get()
    options = choices.options_of(raised) if type(raised) is choices.Choice else [(True, raised)]
    return [(test, option) for test, option in options if option is not None]


def unless_raised(action: Callable[[], Any]) -> Any:
    """Run the rest of a statement only on the paths where its start has not raised."""
    session = current()
    if session.raised.get() is None:
        return action()

    advanced: list[Any] = []  # Those that the statement made for itself are common.

    def go_on() -> Any:
        if session.journal is not outer and session.journal is not None:
            session.journal.advanced = advanced
        regions.write(session.raised, None)
        return action()

    test, outer = branching.any_of(test for test, _ in in_flight()), session.journal
    result = branching.branch(test, branching.constant(ABSENT), go_on)
    session.on_host |= {id(iterator): (iterator, here()) for iterator in advanced}
    if result is ABSENT:
        raise NoValue
    return result


def raise_unless_raised(error: BaseException) -> NoReturn:
    def action() -> None:
        raise error

    unless_raised(action)
    raise NoValue


@dataclass
class Report:
    """The message of one run-time failure."""

    text: str
    finish: Callable[[list[Any]], containers.Raised] | None
    error: BaseException
    operands: slice
    location: Location | None

    def __call__(self, *operands: Any) -> str:
        return message_of(self.raised(operands)) if self.finish else self.text

    def raised(self, operands: Sequence[Any]) -> containers.Raised:
        if self.finish:
            return self.finish(list(operands[self.operands]))
        return containers.Raised(self.error, self.location)


def message_of(raised: containers.Raised) -> str:
    return _worded(raised, text.words_of(raised.error))


def _said(error: BaseException) -> str:
    if not any(map(is_staged, error.args)):
        return str(error)
    return text.defer(str, error.args if len(error.args) > 1 else error.args[0])


def _worded(raised: containers.Raised, said: str) -> str:
    error, location = raised.error, raised.location
    heading = f"{type(error).__name__}: {said}" if said else type(error).__name__
    return f"{heading} (raised at {location}, line {location.line})" if location else heading


def check(region: Region, outputs: Tensors) -> Tensors:
    """Make the graph fail where `region` has failed."""
    session = current()
    if type(region.failure) is int and not region.failure:
        return outputs
    reports, operands = [], list[Any]()
    for code, raised in enumerate(session.failures, 1):
        tensors, finish = host.to_host(region.shown[code]) if code in region.shown else ([], None)
        span = slice(len(operands), len(operands) + len(tensors))
        reports.append(Report(message_of(raised), finish, raised.error, span, raised.location))
        operands += tensors
    code = session.scalar(region.failure) if type(region.failure) is int else region.failure
    if (active := session.active()) is not True:
        code = session.backend.apply("where", active, code, session.scalar(0))
    return session.backend.check(code, operands, reports, outputs)
