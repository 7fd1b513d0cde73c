"""`jit`, and the path of a call: a quick match, then this process, the store, and the compiler."""

import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypedDict, TypeVar, Unpack, overload

from stagelift.caching.entries import Header
from stagelift.caching.misses import changed_labels, describe, function_name, warn
from stagelift.caching.wrappers import Wrapper
from stagelift.compiling import modules
from stagelift.compiling.calls import Call, Static
from stagelift.compiling.matching import MISS, Matcher, build_matcher
from stagelift.compiling.programs import Builder, Program
from stagelift.identity.settings import changed_settings
from stagelift.source.versions import signature_of

_KEPT = 64  # programs, and matchers, of one function
_MANY = 8  # compilations of one function, at which the user hears what keeps changing
# A trace puts stand-ins in shared places, where no other call may take its fingerprint.
_looking = threading.RLock()

F = TypeVar("F")


class _Keywords(TypedDict, total=False):
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]


@overload
def jit(function: None = None, /, **static: Unpack[_Keywords]) -> Callable[[F], F]: ...
@overload
def jit(function: F, /, **static: Unpack[_Keywords]) -> F: ...
def jit(
    function: Any = None,
    /,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Any:
    """Convert a function or module, compile it with its arguments' framework, and keep it on disk.

    Arrays are inputs, wherever the function finds them. Every other value is part of the
    executable, and a change to one compiles again. So does a change to an array in a static
    argument, whose content Python can then use while it is traced.
    """
    if function is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    if isinstance(function, classmethod | staticmethod):
        options = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return type(function)(jit(function.__func__, **options))  # type: ignore[arg-type]
    if not callable(function):
        raise TypeError(f"jit takes a function or a module, not a {type(function).__name__}")
    static = _static(function, static_argnums, static_argnames)
    if modules.is_module(function):
        return modules.jitted(function, static, Jitted)
    if isinstance(function, Jitted):
        return Jitted(function.__wrapped__, static | function._static) if static else function
    return Jitted(function, static)


def _static(function: Any, numbers: Any, names: Any) -> Static:
    """Each static parameter by its position and by its name, as a call may use either."""
    wanted: list[Any] = [numbers] if isinstance(numbers, int) else list(numbers)
    wanted += [names] if isinstance(names, str) else names
    if not wanted:
        return frozenset()
    parameters = signature_of(getattr(function, "forward", function)).parameters.values()
    kinds = {parameter.kind.name for parameter in parameters}
    ordered = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    known = {*range(len(ordered)), *(p.name for p in parameters)}
    for place in set(wanted) - known:
        is_extra = "VAR_KEYWORD" if isinstance(place, str) else place >= 0 and "VAR_POSITIONAL"
        if is_extra not in kinds:
            listed = ", ".join(p.name for p in parameters) or "none"
            raise ValueError(f"{place!r} cannot be static: the parameters are {listed}")
    return frozenset(wanted).union(*(p for p in enumerate(ordered) if set(p) & set(wanted)))


def _in_converted_code() -> bool:
    session = sys.modules.get("stagelift.runtime.session")
    return session is not None and session.local.session is not None


def _inlined(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from stagelift.compiling.tracing import converted

    return functools.partial(converted(function), *args, **kwargs)


class Jitted(Wrapper):
    """A function that `jit` has wrapped."""

    # Not in `__dict__`, which a decorator around this one would copy, and pickle with its own.
    __slots__ = ("_compiled", "_matchers", "_programs", "_static")
    autograph_info__ = None  # tells TensorFlow's AutoGraph to leave it alone

    def __init__(self, function: Any, static: Static = frozenset()) -> None:
        is_function = type(function) is FunctionType
        functools.update_wrapper(self, function, updated=("__dict__",) if is_function else ())
        self._static = static
        self._matchers: tuple[Matcher, ...] = ()  # the latest first
        self._programs: OrderedDict[str, Program] = OrderedDict()
        self._compiled: list[dict[str, str]] = []  # the parts of each key

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return sys.modules["torch"].compiler.disable(Jitted.__call__)(self, *args, **kwargs)
        for matcher in self._matchers:
            if (result := matcher(args, kwargs)) is not MISS:
                return result
        return self._look_up(args, kwargs)()

    def __repr__(self) -> str:
        return f"stagelift.jit({self.__wrapped__!r})"

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call, ready to be made once the lock is released."""
        function = self.__wrapped__
        if _in_converted_code():
            return _inlined(function, args, kwargs)
        with _looking:
            call = Call(function, args, kwargs, self._static)
            if call.framework is None:  # With no array in sight, there is nothing to compile.
                return functools.partial(function, *args, **kwargs)
            if call.compiler.steps_aside():
                return _inlined(function, args, kwargs)
            key, parts = call.identify()
            program = self._programs.pop(key, None)
            if program is None or not program.suits(call):
                program = self._obtain(
                    call, Header(key, function_name(call.subject), 0.0, 0.0, parts, {})
                )
            operands = [*call.inputs, *call.resolve(program.handles)]
            new_matcher = program.is_reusable and self._keep(key, call, program, operands)
        return functools.partial(self._start, program, operands, new_matcher)

    def _start(self, program: Program, operands: list[Any], new_matcher: Any) -> Any:
        try:
            return program.finish(*operands)
        finally:
            if new_matcher:  # It is compiled while the device works.
                self._matchers = (new_matcher(), *self._matchers[: _KEPT - 1])

    def _keep(self, key: str, call: Call, program: Program, operands: list[Any]) -> Any:
        self._programs[key] = program
        if len(self._programs) > _KEPT:
            self._programs.popitem(last=False)
        tests: list[Any] = [call.compiler.context]
        tests += [_in_converted_code] * call.compiler.is_transformed()
        if "decimal" in call.digest.libraries:
            tests.append(functools.partial(changed_settings, {"decimal"}, set()))
        tests += [program.is_current] * bool(program.reads or program.remembered)
        if program.remembered:
            call.pinned |= set(map(id, program.remembered.owners.values()))
        return build_matcher(call, program.finish, operands, tests)

    def _obtain(self, call: Call, header: Header) -> Program:
        builder = Builder(call, header)
        if call.compiler.is_transformed():
            return builder.build()
        if program := builder.load():
            return program
        with builder.store.claim(header.key) as claim:
            claim.acquire()
            if program := builder.load():
                return program
            program = builder.build()
        self._count(call, header)
        return program

    def _count(self, call: Call, header: Header) -> None:
        self._compiled += [header.parts] * (len(self._compiled) <= _MANY)
        if len(self._compiled) == _MANY:
            changed = ", ".join(map(describe, changed_labels(*self._compiled[-2:])[:3]))
            warn(
                call.subject,
                f"has been compiled {_MANY} times, last because {changed or 'its state'} changed. "
                "Hold a number that keeps changing in an array, and keep shapes alike.",
            )

    def _maker(self) -> Callable[[Any], Any]:
        return functools.partial(Jitted, static=self._static)
