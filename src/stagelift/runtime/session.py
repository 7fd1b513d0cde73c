"""The state of one trace: its back end, its open regions and its refusals."""

import itertools
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from stagelift.errors import Location, StagingError
from stagelift.runtime import plain
from stagelift.runtime.backend import Backend, Spec, Tensor
from stagelift.runtime.journal import Journal, Slot, Variable
from stagelift.source.modules import package_of

MAX_REGION_DEPTH = 120
_FRAMES_PER_REGION = 100
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Staged:
    """The base of the runtime's stand-ins for Python values that depend on traced ones."""

    __slots__ = ()


class NoValue(BaseException):
    """Every path that gets here has raised, so there is nothing to go on with."""


@dataclass(eq=False)
class Region:
    """A branch arm, a loop body, or a converted function that a framework called."""

    journal: Journal | None
    test: Tensor = None
    taken_if: bool = True
    is_loop: bool = False
    is_traced: bool = False  # as a graph of its own
    # The first run-time failure so far: 0 or a tensor, and the values that messages show.
    failure: Any = 0
    shown: dict[int, Any] = field(default_factory=dict)


class Session:
    def __init__(self, backend: Backend, entry: FrameType) -> None:
        self.backend, self.entry = backend, entry
        self.regions: list[Region] = []
        self.journal: Journal | None = None
        self.refusal: BaseException | None = None  # kept, so that no handler can swallow it
        self.raised = Variable("the exception in flight", None)
        self.catchers: list[Callable[[BaseException], bool]] = []
        self.being_handled: dict[int, Any] = {}  # each `Raised`, by the id of its error
        self.thrown: list[tuple[type, Location | None]] = []  # all that were ever in flight
        self.failures: list[Any] = []
        self.texts: list[Any] = []
        self.negations: dict[int, tuple[Tensor, Tensor]] = {}
        self.loop_guesses: dict[Hashable, Any] = {}
        self.copies: list[Any] = []
        self.blurred: dict[int, Any] = {}  # the `Blur` of each tensor that has one, by its id
        self.merged: dict[int, list[Any]] = {}  # a merged value, and the objects that it may be
        self.numpy_arrays: dict[int, list[Any]] = {}  # see `host_arrays`
        self.wrapped: dict[int, object] = {}  # lists that the framework's wrappers read natively
        self.generators: dict[int, Any] = {}
        self.on_host: dict[int, tuple[object, Location | None]] = {}
        self.at_end: dict[Hashable, Callable[[], None]] = {}  # to call when the trace is done
        self.given: list[Any] = []  # the objects that the framework's call leads to
        self.warning_filters, self.shows_warnings = list(warnings.filters), warning_shower()
        self.handed_on: dict[int, Any] = {}  # a number given to a transformation, by its tensor
        self.has_effects = False
        self.console = sys.stdout, sys.stderr
        # Until then, no traced value can reach a callee. A global stream needs no call to do so.
        self.sees_tensors = bool(backend.streams)
        self.has_staged = False
        self.written: dict[Slot, None] = {}  # outside every region, by merging
        self.rolling = 0  # inside a loop that is rolled only for speed
        self.attempts = 0  # inside a staged loop that a refusal would unroll
        self.unrolled: set[Hashable] = set()  # loops that could not be staged
        self.recursive = True
        self._interpret_all = False
        self.callees: dict[int, Any] = {}  # native forms, by the id of the original
        self.sightings: Counter[Hashable] = Counter()
        self.handover: Any = None  # on its way out of a native frame's statements
        self.managers: list[Any] = []  # that native frames have entered
        self.loop_options: Any = None
        self.generator_bodies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.on_yield: Any = None  # for the generator that the interpreter is about to run
        # Questions about frames that run natively, and so keep no state here.
        self.native_catcher: Callable[[BaseException], bool] = lambda error: False
        self.in_loop: Callable[[], bool] = lambda: False

    @property
    def interpret_all(self) -> bool:
        """Whether there are values about that native code would not handle."""
        return self._interpret_all

    @interpret_all.setter
    def interpret_all(self, value: bool) -> None:
        self._interpret_all = value
        if value:
            plain.suspend(self)
        self.show_callees()

    def show_callees(self) -> None:
        """Call after anything changes that decides whether callees may run natively."""
        native = self.journal is None and not self.catchers and not self._interpret_all
        local.callees = self.callees if native else NO_CALLEES
        plain.offer(self, local.callees)

    @contextmanager
    def enter(self, region: Region) -> Iterator[Region]:
        if len(self.regions) >= MAX_REGION_DEPTH:
            raise refuse(
                f"staged control flow is nested more than {MAX_REGION_DEPTH} deep; recursion "
                "that only a traced value stops never ends while tracing",
                "bound the recursion with a Python depth argument, or write it as a loop.",
            )
        outer, self.journal = self.journal, region.journal
        self.regions.append(region)
        if region.journal is not None:
            self.sees_tensors = self.has_staged = True
            # Tracing a region takes many frames that eager Python would not.
            wanted = 1000 + _FRAMES_PER_REGION * (len(self.regions) - 3)
            sys.setrecursionlimit(max(sys.getrecursionlimit(), wanted))
        self.show_callees()
        try:
            yield region
        finally:
            self.regions.pop()
            self.journal = outer
            self.show_callees()

    def new_journal(self) -> Journal:
        return Journal(self.journal, self.backend.is_tensor)

    @contextmanager
    def catching(self, catches: Callable[[BaseException], bool]) -> Iterator[None]:
        self.catchers.append(catches)
        self.show_callees()
        try:
            yield
        finally:
            self.catchers.pop()
            self.show_callees()

    def scalar_spec(self, kind: type) -> Spec:
        return Spec((), self.backend.default_dtypes[kind], kind is not bool)

    def scalar(self, value: bool | int | float) -> Tensor:
        return self.backend.convert(value, self.scalar_spec(type(value)))

    def known(self, test: Any) -> bool | None:
        """The value of a test, if it is Python's or an open region already depends on it."""
        if type(test) is bool:
            return test
        test, wanted = self._without_negation(test)
        for region in self.regions:
            if region.test is not None and not region.is_loop:
                other, sense = self._without_negation(region.test)
                if other is test:
                    return (sense == wanted) == region.taken_if
        return None

    def _without_negation(self, test: Tensor) -> tuple[Tensor, bool]:
        pair = self.negations.get(id(test))
        return (pair[1], False) if pair else (test, True)

    def active(self) -> Any:
        """Whether eager Python would be running this line.

        Under `vmap`, and in a select, a graph runs code whose path was not taken.
        """
        result: Any = True
        for region in reversed(self.regions):
            result = both(result, unfailed(region.failure))
            if region.test is not None and not (region.is_traced and self.backend.skips_untaken):
                result = both(result, region.test if region.taken_if else negate(region.test))
            if region.is_loop:  # Its test includes everything around it.
                break
        return result


NO_CALLEES: dict[int, Any] = {}


class _Local(threading.local):
    def __init__(self) -> None:
        self.session: Session | None = None
        self.world_calls: set[str] = set()  # names of functions that reach outside the program
        self.callees = NO_CALLEES  # read on every call, and so one step away


local = _Local()


def warning_shower() -> Any:
    return vars(warnings)["_showwarnmsg_impl"]  # `catch_warnings(record=True)` replaces it.


def current() -> Session:
    if local.session is None:
        raise StagingError(
            "a value that exists only while tracing was used after the trace",
            "return it from the converted function, rather than keeping it in an object.",
        )
    return local.session


def is_staged(value: object) -> bool:
    if isinstance(value, Staged):
        return True
    return local.session is not None and local.session.backend.is_traced(value)


def read(value: Any) -> Any:
    """What a reference, such as a variable of the framework, holds now; otherwise `value`."""
    backend = current().backend
    return backend.snapshot(value) if issubclass(type(value), backend.references) else value


# A test is a Python bool or a 0-d bool tensor.


def negate(test: Any) -> Any:
    if type(test) is bool:
        return not test
    session = current()
    if (pair := session.negations.get(id(test))) and pair[0] is test:
        return pair[1]
    result = session.backend.apply("logical_not", test)
    session.negations[id(result)] = result, test
    return result


def both(first: Any, second: Any) -> Any:
    if first is False or second is True:
        return first
    if first is True or second is False:
        return second
    return current().backend.apply("logical_and", first, second)


def either(first: Any, second: Any) -> Any:
    if first is True or second is False:
        return first
    if first is False or second is True:
        return second
    return current().backend.apply("logical_or", first, second)


def unfailed(code: Any) -> Any:
    if type(code) is int:
        return code == 0
    session = current()
    return session.backend.apply("equal", code, session.scalar(0))


class Positioned:
    """Runs the user's statements, and so stands for one of the user's frames."""

    def location(self) -> Location:
        raise NotImplementedError


def is_framework(frame: FrameType) -> bool:
    package = package_of(frame.f_globals.get("__name__"))
    return local.session is not None and package in local.session.backend.packages


def is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OWN_FOLDER)


def locate(frames: Iterator[tuple[FrameType, int]]) -> Iterator[Location]:
    """The user's lines among `frames`, one for each function."""
    previous: Location | None = None
    for frame, line in frames:
        code = frame.f_code
        if is_own(frame):
            runner = frame.f_locals.get("self") if code.co_name in ("execute", "resume") else None
            if not isinstance(runner, Positioned):
                continue
            here = runner.location()
            if here.filename.startswith(_OWN_FOLDER):
                continue
        elif is_framework(frame) or frame.f_globals.get("__name__") in ("contextlib", "copy"):
            continue
        else:
            here = Location(code.co_filename, line, code.co_qualname)
        # One call of a converted function can have several frames.
        if not previous or (previous[:2] != here[:2] and previous[::2] != here[::2]):
            yield here
        previous = here


def callers() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (local.session is None or frame is not local.session.entry):
        yield frame, frame.f_lineno
        frame = frame.f_back


def here() -> Location | None:
    return next(locate(callers()), None)


def refuse(cause: str, remedy: str, stack: list[Location] | None = None) -> StagingError:
    error = StagingError(cause, remedy, stack or list(itertools.islice(locate(callers()), 12)))
    if local.session is not None and local.session.refusal is None:
        local.session.refusal = error
    return error
