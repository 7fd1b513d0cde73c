"""What a call in converted code goes to."""

import copy
import inspect
import logging
import warnings
import weakref
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from stagelift.errors import SourceError
from stagelift.runtime import branching, choices, draws, effects, failures, host, numbers, text
from stagelift.runtime.session import current, local
from stagelift.source.collector import collector_paused
from stagelift.source.limits import TooLarge
from stagelift.staging import (
    api,
    constructors,
    generators,
    inspections,  # noqa: F401 (registers its stand-ins)
    iterators,  # noqa: F401 (likewise)
    linking,
    overloading,
    overrides,
    policy,
    prelude,
    protocols,
    unconverted,
)
from stagelift.staging.inlining import InlinedForm
from stagelift.staging.plan import conversion_of
from stagelift.staging.policy import Owner

_CONTAINERS = frozenset({list, dict, set, tuple, str})
_LAZY = frozenset({range, enumerate, zip, reversed, map, filter})
_MAY_TAKE_TRACED = frozenset(
    {"insert", "pop", "format", "join", "get", "sort", "extend", "index", "count"}
)
_QUIET_MODULES = frozenset({"builtins", "math", "_operator", "itertools", "_heapq", "_bisect"})
_GIVE_TEXT = frozenset({"json.dumps", "posixpath.join", "ntpath.join"})
_CACHED = type(cache(abs))
NEARBY = 300  # how many objects around a library call's arguments are searched


def code_for(function: FunctionType, interpreted: bool) -> CodeType:
    conversion = conversion_of(function)
    plan = conversion.plan
    if interpreted not in conversion.codes:
        form = InlinedForm(plan)
        try:
            with collector_paused():
                find = partial(linking.find, sites=form.sites)
                code = plan.compile(form.function(interpreted), plan.free, find)
        except SyntaxError as error:
            if "nested blocks" not in error.msg:
                raise
            if plan.suspends or interpreted:
                raise TooLarge(f"`{plan.source.qualname}` has {error.msg} to convert") from None
            code = code_for(function, True)  # The native form adds a block; this one has none.
            conversion.codes[interpreted] = code
            return code
        conversion.codes[interpreted] = code.replace(
            co_name=function.__code__.co_name,
            co_flags=code.co_flags | plan.flags & inspect.CO_ITERABLE_COROUTINE,
            co_consts=(*code.co_consts, plan),  # so that a frame leads to its plan
        )
    return conversion.codes[interpreted]


def with_code(function: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    result = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
    return result


def converted(function: Any) -> Any:
    """Raises SourceError if `function` has no source."""
    session = current()
    if session.sees_tensors and not session.interpret_all:
        session.interpret_all = overloading.uses_overloading(function)
    inside = session.journal is not None or bool(session.catchers) or session.interpret_all
    # These compare the tuples and lists that they build, which native code cannot do.
    inside |= session.sees_tensors and function.__module__ in ("heapq", "bisect")
    plan = conversion_of(function).plan
    code = code_for(function, inside and not plan.suspends)
    result = with_code(function, code, function.__closure__)
    return partial(generators.start, plan, result, function) if plan.can_be_visited else result


def is_framework(function: FunctionType) -> bool:
    return policy.owner_of_function(function) in (Owner.FRAMEWORK, Owner.OURS, Owner.NUMPY)


def callee(function: Any, unused: bool = False) -> Any:
    """What to call in place of `function`. The user's frame makes the call."""
    if (known := local.callees.get(id(function))) is not None:
        return known
    session, kind = local.session, type(function)
    if session is None:
        return function
    if local.callees is session.callees:
        if kind is BuiltinFunctionType and type(function.__self__) in _CONTAINERS:
            if not session.sees_tensors or function.__name__ not in _MAY_TAKE_TRACED:
                return function
    elif _is_lazy(function):
        pass  # These have no effect to guard, and what they give cannot leave a region.
    elif session.catchers or session.raised.get() is not None:
        # The arguments are evaluated after this, and may raise on some paths.
        return lambda *a, **k: failures.unless_raised(
            lambda: branching.made(_callee(function, unused)(*a, **k))
        )
    return _callee(function, unused)


def _is_lazy(function: Any) -> bool:
    if type(function) is FunctionType:
        return bool(function.__code__.co_flags & inspect.CO_GENERATOR)
    return type(function) is type and (function in _LAZY or function.__module__ == "itertools")


def _callee(function: Any, unused: bool) -> Any:
    session, kind = current(), type(function)
    if kind is BuiltinFunctionType or kind is type:
        if stand_in := overrides.OVERRIDES.get(function):
            session.callees[id(function)] = stand_in
            return stand_in
        if not session.sees_tensors and getattr(function, "__module__", None) in _QUIET_MODULES:
            return function
    return _resolve(function, unused)


def redefined(value: Any) -> Any:
    """Call before the code or the defaults of a function may be replaced."""
    if local.session is not None:
        local.session.callees.pop(id(value), None)
    return value


def callee_for_effect(function: Any) -> Any:
    return callee(function, True)


def lazily(function: Any) -> Any:
    """For native code that calls `function`, and keeps its results as they are."""
    return lambda *arguments, **options: callee(function)(*arguments, **options)


def _resolve(function: Any, unused: bool) -> Any:
    kind = type(function)
    if kind is FunctionType:
        return _function(function, unused)
    if (found := current().backend.callee(function, callee)) is not None:
        return found
    if kind is MethodType:
        if type(function.__func__) is FunctionType and id(function.__func__) in current().callees:
            return MethodType(callee(function.__func__), function.__self__)
        return _by_receiver(function) or _method(function, unused)
    if kind is partial:
        return partial(callee(function.func, unused), *function.args, **function.keywords)
    if kind is choices.Choice:
        return lambda *a, **k: choices.dispatch(function, lambda f: callee(f, unused)(*a, **k))
    if issubclass(kind, type):
        return constructors.of_class(function)
    if type(protocols.class_attribute(kind, "__call__")) is FunctionType:
        return _method(protocols.special(function, "__call__"), unused)
    if kind is _CACHED and current().sees_tensors:
        return partial(_call_cached, function)
    if function is warnings.warn:
        return effects.warn if current().sees_tensors else function
    if not callable(function):
        return function
    if method := draws.of_global_generator(function):
        return partial(draws.draw, method)
    special = kind is BuiltinFunctionType and _by_receiver(function)
    return special or unconverted.as_is(function, policy.owner_of_native(function), unused)


def _call_cached(cached: Any, /, *arguments: Any, **options: Any) -> Any:
    """A traced value is no key, and a region's tensors must not outlive it in the cache."""
    in_region = current().journal is not None
    if host.holds_staged((arguments, options, in_region and cached.__wrapped__), NEARBY):
        return callee(cached.__wrapped__)(*arguments, **options)
    misses, result = cached.cache_info().misses, cached(*arguments, **options)
    if in_region and cached.cache_info().misses > misses and host.holds_staged(result, NEARBY):
        cached.cache_clear()
    return result


def _by_receiver(method: Any) -> Any:
    session, receiver, name = current(), method.__self__, getattr(method, "__name__", "")
    kind = type(receiver)
    if issubclass(kind, draws.GENERATORS):
        if type(method) is not MethodType or not has_own_source(kind):
            return partial(draws.draw, method)
    if session.sees_tensors and issubclass(kind, logging.Logger) and name in effects.LEVELS:
        return partial(effects.log, receiver, name)
    for name in ("item", "tolist") if session.backend.is_traced(receiver) else ():
        if method == getattr(receiver, name, None):  # Its `__name__` may be a wrapper's.
            return partial(_python_values, receiver, name)
    return None


def has_own_source(generator: type) -> bool:
    """Whether a subclass of `random.Random` makes its bits in the user's code, as from a key."""
    return any(
        unconverted.is_users_function(getattr(generator, n, None))
        for n in ("random", "getrandbits")
    )


def _python_values(tensor: Any, method: str, *index: Any) -> Any:
    tensor = tensor[index] if index else tensor
    if method == "tolist" and current().backend.spec(tensor).shape:
        return [_python_values(row, method) for row in protocols.iterable(tensor)]
    return numbers.scalar_of(tensor, by_item=True)


def _method(method: MethodType, unused: bool) -> Any:
    function = method.__func__
    if type(function) is FunctionType and not api.is_wrapper(function):
        owner = policy.owner_of_function(function)
        if owner not in (Owner.USER, Owner.LIBRARY):
            return unconverted.as_is(method, owner, unused)
    return MethodType(callee(function, unused), method.__self__)


def _function(function: FunctionType, unused: bool) -> Any:
    session = current()
    if api.is_wrapper(function):
        return api.inner_callee(function)
    owner = policy.owner_of_function(function)
    if owner is Owner.USER:
        return _converted_if_possible(function, keep=True)
    if owner is not Owner.LIBRARY:
        return unconverted.as_is(function, owner, unused)
    if not session.sees_tensors:
        return unconverted.rewrapped(function) if "__wrapped__" in vars(function) else function
    if function.__module__ == "logging" and function.__qualname__ in effects.LEVELS:
        return partial(effects.log, logging.root, function.__name__)
    return partial(_call_library, function)


def _converted_if_possible(function: FunctionType, keep: bool = False) -> Any:
    session = current()
    try:
        result = converted(function)
    except SourceError:
        return unconverted.as_is(function, Owner.EXCLUDED, False)
    if keep and local.callees is session.callees:
        key, known = id(function), session.callees
        known[key] = result
        vars(result)["original"] = weakref.ref(function, lambda _: known.pop(key, None))
    return result


def _call_library(function: FunctionType, /, *arguments: Any, **options: Any) -> Any:
    given = (*arguments, *options.values())
    reached = host.holds_staged((*given, function), NEARBY)
    reached |= current().has_staged and "ExitStack." in function.__qualname__  # It holds callbacks.
    if not reached and current().journal is not None:
        reached = not policy.is_standard(function) or any(map(unconverted.is_users_function, given))
        # Its containers keep their items deeper down than a call as it is would be watched.
        reached |= function.__module__ == "collections" and "." in function.__qualname__
    if f"{function.__module__}.{function.__name__}" in _GIVE_TEXT and host.holds_staged(given):
        return text.defer(lambda a, k: function(*a, **k), arguments, options)
    if function is copy.deepcopy and len(given) == 1:
        return _deep_copy(*given)
    if reached and function.__module__ == "statistics" and function.__qualname__ in prelude.EXACT:
        if host.holds_staged(given, NEARBY):
            return converted(getattr(prelude, function.__name__))(*arguments, **options)
    if reached and function.__module__ != "copy":
        return _converted_if_possible(function)(*arguments, **options)
    return unconverted.call_as_is(
        unconverted.rewrapped(function), Owner.EXCLUDED, False, *arguments, **options
    )


def _deep_copy(value: Any) -> Any:
    made: dict[int, Any] = {}
    result = copy.deepcopy(value, made)
    for original in made.pop(id(made), ()):
        effects.check_not_on_host(original)
    if (journal := current().journal) is not None:
        for part in made.values():
            journal.adopt(part)
    return result
