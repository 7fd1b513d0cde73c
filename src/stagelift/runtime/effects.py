"""Calls that reach outside the program: each is staged as a host call, or refused."""

import builtins
import copy
import logging
import pickle
import random
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from stagelift.runtime import host, numbers, regions
from stagelift.runtime.session import current, here, is_own, refuse

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
LEVELS = {
    **{name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error")},
    **{"critical": logging.CRITICAL, "exception": logging.ERROR, "log": None},
}
_STATE_BYTES = 8192  # holds any pickled generator
_STATE_CHANGES = frozenset({"seed", "setstate", "set_state"})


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
        if not _is_deferred(options["file"], values):
            return builtins.print(*values, **options)
        _leave_to_host(options["file"])
    elif not must_stage(values, options):
        return builtins.print(*values, **options)
    to_stderr = file is sys.stderr
    if _is_console(file):
        options.pop("file", None)  # The streams may be redirected by the time the graph runs.

    def emit(*values: Any, **options: Any) -> None:
        options.setdefault("file", sys.stderr if to_stderr else sys.stdout)
        builtins.print(*values, **options)

    host.call(emit, values, options, shown=True)
    return None


def _user_frame(level: int) -> FrameType:
    frame, previous = sys._getframe(1), None
    while frame.f_back is not None:
        code = frame.f_code
        if not is_own(frame) and frame.f_globals["__name__"] != "contextlib":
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

    if must_stage(message):
        host.call(emit, (message,), {}, shown=True)
    else:
        emit(message)


def log(logger: Any, method: str, /, *arguments: Any, **options: Any) -> None:
    level = LEVELS[method]
    if level is None:
        level, arguments = arguments[0], arguments[1:]
    frame = _user_frame(options.get("stacklevel", 1))
    path, line, function = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    error = sys.exc_info() if options.get("exc_info", method == "exception") else None

    def emit(message: Any, *values: Any, extra: Any) -> None:
        if logger is logging.root and not logger.handlers:
            logging.basicConfig()
        if logger.isEnabledFor(level):
            fields = logger.name, level, path, line, message, values, error, function, extra
            logger.handle(logger.makeRecord(*fields))

    if must_stage(arguments, options):
        host.call(emit, arguments, {"extra": options.get("extra")}, shown=True)
    else:
        emit(*arguments, extra=options.get("extra"))


def _is_deferred(receiver: Any, arguments: Any) -> bool:
    session = current()
    staged = session.journal is not None or id(receiver) in session.on_host
    return staged or host.holds_staged(arguments)


def _leave_to_host(value: Any) -> None:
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
    if not (ordered or _is_deferred(receiver, (arguments, options))):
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
            _leave_to_host(argument)
    if is_stream:
        stream = "stdout" if receiver is sys.stdout else "stderr"
        method = function.__name__

        def function(*arguments: Any) -> None:
            getattr(getattr(sys, stream), method)(*arguments)

    else:
        _leave_to_host(untraceable if receiver is None else receiver)
    return host.call(function, arguments, options)


def note_seeded(generator: Any) -> Any:
    """Each run of the graph must start this generator from the state that it has now."""
    current().generators[id(generator)] = generator, regions.variable("a generator's state", None)
    return generator


def of_global_generator(function: Any) -> Any:
    """The method behind one of `np.random`'s functions that is not itself a method."""
    for name, method in (("seed", "seed"), ("sample", "random_sample"), ("ranf", "random_sample")):
        if function is getattr(np.random, name):
            return getattr(np.random.rand.__self__, method)  # type: ignore[attr-defined]
    return None


def draw(method: Any, /, *arguments: Any, **options: Any) -> Any:
    """A call of a method of a random number generator."""
    session, generator, name = current(), method.__self__, method.__name__
    if not _is_deferred(generator, (arguments, options)):
        if name in _STATE_CHANGES:
            note_seeded(generator)
        if not (session.sees_tensors and session.backend.calls_host and session.in_loop()):
            return method(*arguments, **options)
    try:
        like = None if name in _STATE_CHANGES else _trial(generator, name, arguments, options)
    except LookupError:
        if not _is_deferred(generator, (arguments, options)):
            return method(*arguments, **options)
        raise refuse(
            f"the result of `{name}` on a random generator has no type that a graph can hold",
            "draw numbers, use the framework's own random numbers, or `stagelift.host_call`.",
        ) from None
    _leave_to_host(generator)
    if id(generator) not in session.generators:
        return host.call(method, arguments, options, like)
    state = session.generators[id(generator)][1]
    if state.get() is None:
        state.set(_packed(generator))

    def step(packed: Any, /, *arguments: Any, **options: Any) -> Any:
        running = pickle.loads(packed.tobytes())
        return getattr(running, name)(*arguments, **options), _packed(running)

    likes = like, np.zeros(_STATE_BYTES, np.uint8)
    result, packed = host.call(step, (state.get(), *arguments), options, likes, pure=True)
    regions.write(state, packed)
    return result


def _packed(generator: Any) -> Any:
    return np.frombuffer(pickle.dumps(generator).ljust(_STATE_BYTES, b"\0"), np.uint8)


def _trial(generator: Any, name: str, arguments: Any, options: Any) -> Any:
    """A result of the right type, from a copy of the generator and made-up arguments."""
    backend = current().backend
    tensors, finish = host.to_host((arguments, options), shown=False)
    specs = [backend.spec(tensor) for tensor in tensors]

    def attempt(fill: Callable[[int], float]) -> Any:
        given, named = finish([np.full(s.shape, fill(i), s.dtype) for i, s in enumerate(specs)])
        return getattr(copy.deepcopy(generator), name)(*given, **named)

    try:
        first, second = attempt(lambda i: 1), attempt(lambda i: 2 if "int" in specs[i].dtype else 1)
    except ValueError as error:
        raise LookupError from error
    numeric = numbers.kind_of(first) or getattr(first, "dtype", np.dtype(object)).kind in "biuf"
    mixed = (
        name == "choice"
        and len({type(item) for item in np.ravel(np.array(arguments[0], object))}) > 1
    )
    if not numeric or mixed or np.shape(first) != np.shape(second):
        raise LookupError
    return first
