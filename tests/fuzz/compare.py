"""Runs a program eagerly and staged, and says how the two differ."""

import contextlib
import importlib.util
import io
import math
import re
import signal
import sys
import tempfile
import traceback
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from types import NoneType

import numpy as np

import stagelift
from tests.fuzz import support
from tests.targets import as_array, outcome

INPUTS = [
    (1.5, -0.5, 3, [0.5, 2.0, -1.0]),
    (-1.0, 2.0, 0, [1.0, -1.5, 3.0]),
    (0.0, 0.5, 1, [0.0, 0.5, 0.5]),
    (3.0, 3.0, 2, [-2.0, 0.0, 1.5]),
    (0.5, -2.0, 4, [2.5, 1.0, -0.5]),
    (-2.5, 0.0, -1, [-1.0, -3.0, -0.5]),
]
# The product of two numbers within these limits is exact in float32.
_LARGEST, _FINEST = 128, 8
_MAX_LINES = 400
_INTENDED = ValueError, LookupError, ZeroDivisionError, AssertionError, NameError, support.Failure
# The refusals that are right for programs of the grammar. They try them because they guard values.
_LIMITS = "has another name on some paths only", "does not fit"
_ENDINGS = StopIteration, GeneratorExit


@dataclass(frozen=True)
class Verdict:
    """`agrees`, `raises` (on every input, and so while tracing), `unfit`, `limit`, or a fault."""

    kind: str
    detail: str = ""

    @property
    def is_fault(self):
        return self.kind not in ("agrees", "raises", "unfit", "limit")

    @property
    def signature(self):
        """What faults with one cause are likely to share."""
        said = re.sub(r"`.*?`|\S*\.py\S*|\d+", "", self.detail.strip().partition("\n")[0])
        return self.kind, said[:70] if self.kind in ("refused", "crash") else ""


class Unfit(BaseException):
    """The eager run on this input is no oracle: it may round, or it runs too long."""


class IllTyped(BaseException):
    """The program mixes types in a way that Python or the framework rejects."""


class Hangs(BaseException):
    """The check has used up its processor time."""


@contextlib.contextmanager
def time_limit(seconds):
    """Native code that never returns to Python is beyond it."""

    def stop(*_):
        raise Hangs

    earlier = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)  # Again, in case the first is swallowed.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


@contextlib.contextmanager
def loaded(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated.py")
        path.write_text(source)
        module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("generated", path)
        )
        exec(compile(source, str(path), "exec"), vars(module))
        yield module.program


def observed(target, program):
    """A function of tensors that gives the program's result, and what it wrote for its caller."""

    def function(*tensors):
        state = support.State()
        first, second, third = program(target.xp, state, *tensors)
        return first, second, third, state.count, state.total

    return function


class Referee:
    """Watches an eager run, and ends it if it stops being exact or is too long."""

    def __init__(self, target, program):
        self.target, self.file = target, program.__code__.co_filename
        self.lines, self.seen = 0, {id(target.xp): target.xp}

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename != self.file:
            return None
        self.lines += 1
        if self.lines > _MAX_LINES or not all(map(self.fits, frame.f_locals.values())):
            raise Unfit
        if event == "exception" and not isinstance(argument[1], (*_INTENDED, *_ENDINGS)):
            raise IllTyped
        return self

    def fits(self, value):
        if id(value) in self.seen:
            return True
        if isinstance(value, int | float):
            return value == math.inf or (abs(value) <= _LARGEST and value * _FINEST % 1 == 0)
        if isinstance(value, support.State | support.Box):
            value = vars(value)
        if isinstance(value, tuple | list | dict | deque):
            return all(map(self.fits, value.values() if type(value) is dict else value))
        if not hasattr(type(value), "shape"):
            return True
        self.seen[id(value)] = value
        return all(map(self.fits, self.target.numpy(value).ravel().tolist()))


def eager_outcomes(target, program):
    """Each input on which the eager run is an oracle, with what that run gave."""
    found = []
    for arguments in INPUTS:
        earlier = sys.gettrace()
        sys.settrace(Referee(target, program))
        try:
            found.append((arguments, outcome(target, observed(target, program), arguments)))
        except Unfit:
            continue
        except IllTyped:
            return []
        finally:
            sys.settrace(earlier)
    return found if all(isinstance(o.error, (*_INTENDED, NoneType)) for _, o in found) else []


def check(target, source, gradient=False, seconds=60):
    """Compare values, writes, prints and errors, or with `gradient` the derivatives."""
    try:
        with time_limit(seconds):
            return _check(target, source, gradient)
    except Hangs as error:
        names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        return Verdict("hang", f"still in {' > '.join(names[2:14])} after {seconds} s")


def _check(target, source, gradient):
    with loaded(source) as program:
        cases = eager_outcomes(target, program)
        if not cases:
            return Verdict("unfit")
        staged = observed(target, stagelift.convert(program))
        if gradient:
            staged, eager = (
                _differentiated(target, f) for f in (staged, observed(target, program))
            )
            cases = [(given, outcome(target, eager, given)) for given, _ in cases[:3]]
        return _compare(target, staged, cases, 1e-4 if gradient else 0)


def _differentiated(target, function):
    def scalar(x, y, n, xs):
        first, second, _, _, total = function(x, y, n, xs)
        first, second, total = map(target.as_float, (first, second, total))
        return first + 2 * second + 3 * total + 0 * (x + y + target.xp.sum(xs))

    return target.gradient(scalar)


def _compare(target, function, cases, tolerance):
    example = tuple(target.tensor(as_array(a)) for a in cases[0][0])
    # What is printed before the first staged region is printed once, while tracing.
    with contextlib.redirect_stdout(io.StringIO()) as traced:
        try:
            graph = target.stage(function, example)
        except Exception as error:
            return _failed_trace(error, cases)
    for arguments, eager in cases:
        staged = outcome(target, graph, arguments)
        staged.printed = traced.getvalue() + staged.printed
        if verdict := _difference(target, eager, staged, tolerance):
            return Verdict(verdict.kind, f"on {arguments}: {verdict.detail}")
    if hasattr(graph, "together"):
        return _compare_lanes(target, graph, cases, traced.getvalue(), tolerance)
    return Verdict("agrees")


def _failed_trace(error, cases):
    if isinstance(error, stagelift.StagingError):
        is_limit = any(words in error.cause for words in _LIMITS)
        return Verdict("limit" if is_limit else "refused", error.cause)
    if isinstance(error, _INTENDED) and all(eager.error is not None for _, eager in cases):
        return Verdict("raises")
    return Verdict("crash", f"{type(error).__name__}: {error}")


def _difference(target, eager, staged, tolerance):
    if (eager.error is None) != (staged.error is None) or not _same_error(target, eager, staged):
        said = str(staged.error).strip().rpartition("\n")[2] if staged.error else None
        return Verdict("error", f"eager raised {eager.error!r}, staged {said}")
    if _lines(eager.printed) != _lines(staged.printed):
        return Verdict("print", f"eager printed {eager.printed!r}, staged {staged.printed!r}")
    if eager.error is None and not _same_values(eager.values, staged.values, tolerance):
        shown = [[value.tolist() for value in side.values] for side in (eager, staged)]
        return Verdict("gradient" if tolerance else "value", "eager {}, staged {}".format(*shown))
    return None


def _lines(printed):
    return printed.replace("-0.0", "0.0").splitlines()  # Compilers take `x + 0` for `x`.


def _same_error(target, eager, staged):
    if eager.error is None or not target.names_errors:
        return True
    # In a closure, an unbound variable gives a NameError; staged, it gives that class's subclass.
    kinds = [type(eager.error), *([UnboundLocalError] if type(eager.error) is NameError else [])]
    said, marks = str(staged.error), re.findall(r"raised \d+", str(eager.error))
    return any(kind.__name__ in said for kind in kinds) and all(mark in said for mark in marks)


def _same_values(eager, staged, tolerance):
    return len(eager) == len(staged) and all(
        a.shape == b.shape and np.allclose(a * 1.0, b * 1.0, tolerance, tolerance)
        for a, b in zip(eager, staged, strict=True)
    )


def _compare_lanes(target, graph, cases, traced, tolerance):
    """Lanes that take different paths must not disturb each other."""
    cases = [(arguments, eager) for arguments, eager in cases if eager.error is None]
    if len(cases) < 2:
        return Verdict("agrees")
    columns = [np.stack(column) for column in zip(*(given for given, _ in cases), strict=True)]
    staged = outcome(target, graph.together, columns)
    if staged.error is not None:
        return Verdict("lanes", f"no lane raises, but the batch gave {staged.error}")
    expected = list(map(np.stack, zip(*(eager.values for _, eager in cases), strict=True)))
    printed = "".join(eager.printed.removeprefix(traced) for _, eager in cases)
    # A line that depends on no lane is printed once for all, as under `vmap` itself.
    wanted, got = Counter(_lines(printed)), Counter(_lines(staged.printed.removeprefix(traced)))
    if got - wanted or wanted.keys() != got.keys():
        return Verdict("lanes", f"eager printed {printed!r}, the batch {staged.printed!r}")
    if not _same_values(expected, staged.values, tolerance):
        return Verdict("lanes", f"eager {expected}, the batch {staged.values}")
    return Verdict("agrees")
