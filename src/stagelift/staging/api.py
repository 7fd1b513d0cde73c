"""The public functions of staging."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, overload

from stagelift.errors import Location, SourceError, StagingError
from stagelift.runtime import boundary, host
from stagelift.runtime.backend import Backend, adapt_module, by_name, tracing_backend
from stagelift.runtime.looping import LoopOptions
from stagelift.runtime.session import Session, current, local, refuse
from stagelift.source.collector import collector_paused
from stagelift.source.shipping import Shipment
from stagelift.staging import calls, hooks, native, overloading, policy, unconverted
from stagelift.staging.plan import conversion_of

F = TypeVar("F")


@overload
def convert(function: None = None, *, recursive: bool = True) -> Callable[[F], F]: ...
@overload
def convert(function: F, *, recursive: bool = True) -> F: ...
def convert(function: Any = None, *, recursive: bool = True) -> Any:
    """Make a function, method, callable object or module traceable, whatever it branches on.

    Outside a trace the result calls `function` itself. With `recursive=False`, the functions that
    it calls are called as they are.
    """
    if function is None:
        return functools.partial(convert, recursive=recursive)
    if isinstance(function, classmethod | staticmethod):
        return type(function)(convert(function.__func__, recursive=recursive))
    if not callable(function):
        raise TypeError(f"convert takes a function or a module, not a {type(function).__name__}")
    if type(function) is MethodType:
        return MethodType(convert(function.__func__, recursive=recursive), function.__self__)
    if is_wrapper(function):
        return function
    module = adapt_module(function, functools.partial(convert, recursive=recursive))
    return wrap(function, recursive) if module is None else module


def wrap(function: Any, recursive: bool) -> Callable[..., Any]:
    @functools.wraps(function, updated=("__dict__",) if type(function) is FunctionType else ())
    def converted(*arguments: Any, **options: Any) -> Any:
        backend = tracing_backend()
        if backend is None:
            return function(*arguments, **options)
        return enter(backend, function, recursive, arguments, options)

    vars(converted)["autograph_info__"] = None  # tells TensorFlow's AutoGraph to leave it alone
    vars(converted)["__shipment__"] = Shipment(function)
    # `torch.compile` keeps its graphs and its limit on recompiling by code object and name.
    named: Any = converted
    named.__code__ = named.__code__.replace(co_name=named.__name__)
    return converted


WRAPPER_CODE = wrap(print, True).__code__


def is_wrapper(function: object) -> bool:
    """Whether `convert` made `function`."""
    if type(function) is not FunctionType:
        return False
    is_like = function.__code__.co_qualname == WRAPPER_CODE.co_qualname
    return is_like and function.__globals__.get("__name__") == __name__


def enter(
    framework: str, function: Any, recursive: bool, arguments: Any, options: dict[str, Any]
) -> Any:
    """Call `function`, converted, for a framework that is tracing."""
    backend = by_name[framework]  # Not in the wrapper, whose globals cloudpickle would copy.
    return backend.enter(functools.partial(_run, backend, recursive), function, arguments, options)


def _run(backend: Backend, recursive: bool, function: Any, arguments: Any, options: Any) -> Any:
    def call(session: Session) -> Any:
        if not session.interpret_all and session.sees_tensors:
            given = (*arguments, *options.values())
            nearby = [*given, *(child for value in given for child in host.inside(value))]
            session.interpret_all = any(
                map(overloading.overloads, {type(value) for value in nearby})
            )
        positional, named = unconverted.taken_back((arguments, options))
        return _root(function, recursive)(*positional, **named)

    questions = hooks.native_catcher, hooks.in_loop
    given = function, arguments, options
    return boundary.run(
        backend, sys._getframe(1), call, given, lambda: _place(function), *questions
    )


def _place(function: Any) -> Location:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return Location.of(code) if code else Location("<native>", 0)


def _root(function: Any, recursive: bool) -> Any:
    """A function that the user asked to convert is converted whoever owns it."""
    if isinstance(function, functools.partial):
        return functools.partial(
            _root(function.func, recursive), *function.args, **function.keywords
        )
    if type(function) is MethodType:
        return MethodType(_root(function.__func__, recursive), function.__self__)
    if type(function) is not FunctionType:
        call = type(function).__call__
        is_object = type(call) is FunctionType and not isinstance(function, type)
        return _root(MethodType(call, function), recursive) if is_object else calls.callee(function)
    excluded = function in policy.excluded_functions or current().backend.excludes(function)
    if excluded or calls.is_framework(function):
        return calls.callee(function)
    try:
        result = calls.converted(function)
    except SourceError as error:
        remedy = "define it in a file or a notebook cell, and import it again after an edit."
        raise refuse(str(error), getattr(error, "remedy", remedy), [_place(function)]) from None
    if recursive and current().recursive:
        return result
    return functools.partial(_with_recursion, recursive, result)


def _with_recursion(recursive: bool, function: Any, /, *arguments: Any, **options: Any) -> Any:
    session = current()
    outer = session.recursive, session.callees
    session.recursive, session.callees = recursive, {}
    session.show_callees()
    try:
        return function(*arguments, **options)
    finally:
        session.recursive, session.callees = outer
        session.show_callees()


def inner_callee(wrapper: Any) -> Any:
    """What converted code calls in place of a function that `convert` returned."""
    cells = dict(zip(WRAPPER_CODE.co_freevars, wrapper.__closure__, strict=True))
    return _root(cells["function"].cell_contents, cells["recursive"].cell_contents)


def do_not_convert(target: F) -> F:
    """Mark a function, or a module or package (or its name), to be called as it is."""
    if isinstance(target, str | ModuleType):
        policy.excluded_modules.add(getattr(target, "__name__", str(target)))
    else:
        policy.excluded_functions.add(getattr(target, "__func__", target))
    return target


def to_source(function: Any) -> str:
    """The code that runs in a trace until the first traced condition. `sl` is the runtime."""
    if not callable(function) and not hasattr(function, "__func__"):
        raise TypeError(f"to_source takes a function or a module, not a {type(function).__name__}")
    while type(function) is not FunctionType or is_wrapper(function):
        inner = (getattr(function, n, None) for n in ("__func__", "func", "__wrapped__", "forward"))
        call = (
            vars(function).get("__init__")
            if isinstance(function, type)
            else type(function).__call__
        )
        found = next(filter(callable, inner), call)
        if not callable(found) or type(found) is type(object.__init__):
            raise StagingError(f"{function!r} is not written in Python, and so has no source")
        function = found
    try:
        calls.code_for(function, interpreted=False)
    except SourceError as error:
        remedy = getattr(error, "remedy", "define it in a file.")
        raise StagingError(str(error), remedy, [_place(function)]) from None
    with collector_paused():
        form = native.NativeForm(conversion_of(function).plan)
        return native.readable(form, form.function())


def loop_options(max_iterations: int | None = None, unroll: bool | None = None) -> None:
    """As the first statement of a loop's body, say how to stage it. Does nothing eagerly."""
    if local.session is not None:
        local.session.loop_options = LoopOptions(max_iterations, unroll)


def host_call(function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
    """Call a Python function from inside the graph, in order, and only on the path taken.

    Traced arguments arrive as NumPy arrays. `like` has the shape and dtype of the result.
    """
    backend = tracing_backend()
    if backend is None:
        result = function(*arguments)
        return None if like is None else result
    if local.session is None:
        return enter(backend, host_call, True, (function, *arguments), {"like": like})
    return host.call(function, arguments, {}, like)
