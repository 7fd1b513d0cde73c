"""Calls that reach outside the program: each is staged as a host call, or refused."""

import builtins
import contextlib
import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from stagelift.runtime import failures, host, lending
from stagelift.runtime.journal import opaque_state
from stagelift.runtime.session import current, here, is_own, refuse, warning_shower

LEVELS = {
    **{name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error")},
    **{"critical": logging.CRITICAL, "exception": logging.ERROR, "log": None},
}


def must_stage(*values: Any) -> bool:
    """Whether output that is made now has to wait for the graph, to keep its path and order."""
    session = current()
    if session.journal is not None or session.has_effects or host.holds_staged(values):
        return True
    if not (session.sees_tensors and session.backend.calls_host):
        return False
    # A loop may be staged from its second trip on, and its first must not stand apart.
    return bool(session.failures) or session.active() is not True or session.in_loop()


def _is_console(file: Any) -> bool:
    """Whether `file` is a standard stream that the converted code did not itself redirect."""
    is_standard = file is sys.stdout or file is sys.stderr
    return is_standard and any(file is stream for stream in current().console)


def print_(*values: Any, **options: Any) -> None:
    file = sys.stdout if options.get("file") is None else options["file"]
    if not _is_console(file):
        options["file"] = file
        if not is_deferred(options["file"], values):
            return builtins.print(*values, **options)
        leave_to_host(options["file"])
    elif not must_stage(values, options):
        return builtins.print(*values, **options)
    to_stderr = file is sys.stderr
    if _is_console(file):
        options.pop("file", None)  # The streams may be redirected by the time the graph runs.

    def emit(*values: Any, **options: Any) -> None:
        options.setdefault("file", sys.stderr if to_stderr else sys.stdout)
        builtins.print(*values, **options)

    _show(emit, *values, **options)
    return None


def _show(emit: Callable[..., None], /, *values: Any, **options: Any) -> None:
    """Stage a call that puts values into words, with NumPy's print options of this line."""
    loan = lending.Loan(np.get_printoptions)

    def with_options(*values: Any, **options: Any) -> None:
        with np.printoptions(**loan.value) if loan.is_stale() else contextlib.nullcontext():
            emit(*values, **options)

    host.call(with_options, values, options, shown=True)


def _user_frame(level: int) -> FrameType:
    frame, previous = sys._getframe(1), None
    while frame.f_back is not None:
        code = frame.f_code
        if not is_own(frame) and frame.f_globals["__name__"] not in ("contextlib", "logging"):
            function = code.co_filename, code.co_qualname.partition(".<locals>.<")[0]
            level, previous = level - (function != previous), function
            if level <= 0:
                break
        frame = frame.f_back
    return frame


def warn(
    message: Any, category: Any = None, stacklevel: int = 1, source: Any = None, **_: Any
) -> None:
    frame = _user_frame(stacklevel)
    names, place = frame.f_globals, (frame.f_code.co_filename, frame.f_lineno)

    def emit(message: Any) -> None:
        kind = type(message) if isinstance(message, Warning) else category or UserWarning
        registry = names.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, kind, *place, names.get("__name__"), registry, None, source)

    if not must_stage(message):
        return emit(message)
    if warning_shower() is not current().shows_warnings:
        raise refuse(
            "a warning that depends on a traced value is recorded by the converted code",
            "record warnings around the call of the graph, or set a flag beside the warning.",
        )
    if warnings.filters == current().warning_filters:
        return _show(emit, message)
    # The converted code has set filters, which will be gone when the graph runs.
    with warnings.catch_warnings(record=True) as passed:
        emit(message)  # It raises here if a filter says so.
    return _show(emit, message) if passed else None


def log(logger: Any, method: str, /, *arguments: Any, **options: Any) -> None:
    level = LEVELS[method]
    if level is None:
        level, arguments = arguments[0], arguments[1:]
    frame = _user_frame(options.get("stacklevel", 1))
    path, line, function = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    error = sys.exception() if options.get("exc_info", method == "exception") else None

    def threshold() -> int:
        return int(max(logger.getEffectiveLevel(), logger.manager.disable + 1))

    loan = lending.Loan(threshold)

    def emit(level: int, message: Any, *values: Any, extra: Any, error: Any) -> None:
        if logger is logging.root and not logger.handlers:
            logging.basicConfig()
        if level >= loan.value if loan.is_stale() else logger.isEnabledFor(level):
            info = error and (type(error), error, error.__traceback__)
            fields = logger.name, level, path, line, message, values, info, function, extra
            logger.handle(logger.makeRecord(*fields))

    call = partial(_show, emit) if must_stage(level, arguments, options, error) else emit
    call(level, *arguments, extra=options.get("extra"), error=error)


def is_deferred(receiver: Any, arguments: Any) -> bool:
    session = current()
    staged = session.journal is not None or id(receiver) in session.on_host
    return staged or host.holds_staged(arguments)


def leave_to_host(value: Any) -> None:
    """From here on the graph changes `value`, and so tracing must not look at it."""
    current().on_host[id(value)] = value, here()


def check_not_on_host(value: Any) -> None:
    if entry := current().on_host.get(id(value)):
        raise refuse(
            f"this {type(value).__name__} is changed when the graph runs, by {entry[1]}, but is "
            "used here while tracing",
            "open it outside the converted function, or move both uses into one "
            "`stagelift.host_call`.",
        )


def untraceable(
    function: Any, arguments: tuple[Any, ...], options: dict[str, Any], unused: bool
) -> Any:
    """A call that may read or change the world."""
    session, receiver = current(), getattr(function, "__self__", None)
    receiver = None if isinstance(receiver, type(sys)) else receiver
    name = getattr(function, "__qualname__", type(function).__name__)
    is_stream = _is_console(receiver)
    ordered = must_stage() if is_stream else id(untraceable) in session.on_host
    if not (ordered or is_deferred(receiver, (arguments, options))):
        return function(*arguments, **options)
    if not unused:
        check_not_on_host(receiver)
        raise refuse(
            f"`{name}` cannot be traced, and here it would have to run when the graph does",
            "call it through `stagelift.host_call(function, *args, like=...)`, use the "
            "framework's own way, or move it before the staged code.",
        )
    if name.endswith(("close", "__exit__")):
        check_not_on_host(receiver)
    for argument in (*arguments, *options.values()):
        if hasattr(argument, "write"):
            leave_to_host(argument)
    if is_stream:
        stream = "stdout" if receiver is sys.stdout else "stderr"
        method = function.__name__

        def function(*arguments: Any) -> None:
            getattr(getattr(sys, stream), method)(*arguments)

    else:
        leave_to_host(untraceable if receiver is None else receiver)
    return host.call(_as_at_its_line, (name, sys.exception(), function, *arguments), options)


def _as_at_its_line(
    name: str, handling: BaseException | None, function: Any, /, *arguments: Any, **options: Any
) -> None:
    """Make a deferred call inside its `except` block, and see that it fills none of its arrays."""
    arrays = [v for v in (*arguments, *options.values()) if isinstance(v, np.ndarray)]
    before = list(map(opaque_state, arrays))
    action = partial(function, *arguments, **options)
    failures.while_handling(handling, action) if handling else action()
    if before != list(map(opaque_state, arrays)):
        raise RuntimeError(
            f"`{name}` writes to an array when the graph runs, too late for the traced code; "
            "return that array from a `stagelift.host_call`"
        )
