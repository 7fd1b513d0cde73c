"""Calls to code that is not converted: what it may be given, and what it may change."""

import dis
import inspect
import operator
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from stagelift.runtime import (
    blurring,
    boundary,
    branching,
    choices,
    containers,
    draws,
    effects,
    forms,
    host,
    host_arrays,
    mathematics,
    numbers,
    numpy_calls,
    sequences,
    text,
)
from stagelift.runtime.journal import IMMUTABLE, CellSlot, EntrySlot
from stagelift.runtime.session import Staged, current, is_staged, local
from stagelift.staging import api, calls, generators, methods, policy, protocols
from stagelift.staging.policy import Owner

_COLLECTIONS = list, tuple, dict, str, deque
_ARRAY_TESTS = frozenset({"is_tensor", "isscalar", "is_array", "is_inexact_array"})
_ONLY_KEEP = frozenset({"append", "__init__"})  # these neither call nor advance their arguments


def as_is(function: Any, owner: Owner, unused: bool) -> Any:
    session = current()
    session.sees_tensors |= owner is Owner.FRAMEWORK
    if owner is Owner.WORLD:
        local.world_calls.add(getattr(function, "__name__", ""))
    if owner is Owner.OURS or (not session.sees_tensors and owner is not Owner.NUMPY):
        return function
    return partial(call_as_is, function, owner, unused)


def call_as_is(
    function: Any, owner: Owner, unused: bool, /, *arguments: Any, **options: Any
) -> Any:
    session, receiver = current(), getattr(function, "__self__", None)
    given = (*arguments, *options.values())
    if owner is Owner.WORLD:
        return effects.untraceable(function, arguments, options, unused)
    if type(receiver) is choices.Choice and type(function) is MethodType:

        def on_option(option: Any) -> Any:
            method = MethodType(function.__func__, option)
            return call_as_is(method, owner, unused, *arguments, **options)

        return choices.dispatch(receiver, on_option)
    if owner is not Owner.EXCLUDED and (choice := _choice_in(given)) is not None:

        def with_option(option: Any) -> Any:
            chosen, named = _mapped((arguments, options), lambda v: option if v is choice else v)
            return call_as_is(function, owner, unused, *chosen, **named)

        return choices.dispatch(choice, with_option)
    if type(function) is BuiltinFunctionType and isinstance(receiver, _COLLECTIONS):
        result = methods.container_method(function, *arguments, **options)
        if result is not NotImplemented:
            return result
    if type(receiver) is re.Pattern:
        text.check_known(*given)
    if (twin := policy.python_twin(function)) and host.holds_staged(given, calls.NEARBY):
        return calls.converted(twin)(*arguments, **options)
    if owner is Owner.EXCLUDED and session.interpret_all and _reads_lists(function):
        if any(map(sequences.has_segment, given)):
            forms.used_whole()
    if session.journal is not None:
        _prepare_for_writes(function, (receiver, *given), owner)
    if getattr(function, "__name__", "") in _ARRAY_TESTS and len(given) == 1:
        return _is_array(function, given[0])
    if owner is Owner.FRAMEWORK and function in session.backend.tree_functions:
        return _walk_tree(function, *arguments, **options)
    if owner is Owner.FRAMEWORK:
        if arguments and _is_callable_object(arguments[0]) and session.backend.transforms(function):
            arguments = api.wrap(arguments[0], True), *arguments[1:]
        if type(function) is FunctionType and "__wrapped__" in vars(function):
            arguments, options = _mapped((arguments, options), _handed_on)
        arguments, options = _mapped((arguments, options), _for_framework)
        result = session.backend.call(adapted(function), arguments, options)
        return host_arrays.note_method(result, function) if session.numpy_arrays else result
    if owner is Owner.NUMPY and host.holds_staged(given, calls.NEARBY):
        return numpy_calls.call(function, *_mapped((arguments, options), _for_framework))
    if (
        session.has_staged
        and getattr(function, "__module__", None) == "math"
        and any(map(is_staged, given))
    ):
        raise mathematics.unmapped(f"math.{function.__name__}")
    result = function(*arguments, **options)
    if getattr(function, "__name__", "") == "default_rng" and result is not (*given, None)[0]:
        draws.note_seeded(result)
    return result


def _is_array(question: Callable[[Any], bool], value: Any) -> Any:
    if type(value := blurring.distinguished(value)) is choices.Choice:
        return choices.dispatch(value, partial(_is_array, question))
    return question(value.types[0]() if type(value) is numbers.Number else value)


def _walk_tree(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Promoted numbers stay what they are, on their way to the user's function and back."""
    _mapped(arguments, lambda leaf: forms.used_whole() if type(leaf) is forms.Segment else leaf)
    if arguments and ("map" in function.__name__ or "reduce" in function.__name__):
        arguments = calls.lazily(arguments[0]), *arguments[1:]
    return function(*arguments, **options)


def _reads_lists(function: Any) -> bool:
    """Whether code that is not converted would look at the items of a list that it is given."""
    if isinstance(function, type):
        return function.__module__ in ("builtins", "itertools", "collections", "array")
    name = getattr(function, "__name__", "")
    return name not in (
        *_ONLY_KEEP,
        "__new__",
        "__setattr__",
        "setdefault",
        "get",
        "id",
        "copy",
        "deepcopy",
    )


def _choice_in(values: Any) -> Any:
    if not current().has_staged:
        return None
    found: list[Any] = []
    _mapped(values, lambda value: found.append(value) if type(value) is choices.Choice else value)
    return found[0] if found else None


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to its leaves. A container that stays alike stays itself."""
    if not isinstance(value, tuple | list | dict) or not (parts := containers.split(value)):
        return function(value)
    inside = [_mapped(child, function) for child in parts.children]
    same = all(new is old for new, old in zip(inside, parts.children, strict=True))
    return value if same else parts.rebuild(inside)


def _for_framework(value: Any) -> Any:
    kind = type(value)
    if kind is numbers.Number:
        return value.operand()
    if kind is forms.Segment and not (value.grows or current().backend.takes_segments):
        forms.used_whole()
    if kind is generators.Visitor:
        return list(value)
    if is_users_function(value):
        return api.convert(value)
    return adapted(value) if callable(value) and not isinstance(value, type) else value


def _handed_on(value: Any) -> Any:
    """`grad` and `vmap` give the arguments that they do not trace to the function as they are."""
    if type(value) is not numbers.Number:
        return value
    tensor = current().backend.distinct(value.operand())
    current().handed_on[id(tensor)] = tensor, value
    return tensor


def taken_back(values: Any) -> Any:
    """The arguments of a converted function that a transformation calls, with their numbers."""
    known = current().handed_on
    return _mapped(values, lambda value: known.get(id(value), (value,))[-1]) if known else values


def _is_callable_object(value: Any) -> bool:
    call = protocols.class_attribute(type(value), "__call__")
    return type(call) is FunctionType and (is_users_function(call) or "__wrapped__" in vars(call))


def is_users_function(value: Any) -> bool:
    while type(value) in (partial, MethodType):
        value = value.func if type(value) is partial else value.__func__
    return type(value) is FunctionType and policy.owner_of_function(value) is Owner.USER


def adapted(function: Any) -> Any:
    """One of the framework's callables, made to convert the user's code that it wraps."""
    if type(function) is MethodType and type(function.__func__) is FunctionType:
        inner = rewrapped(function.__func__)
        function = function if inner is function.__func__ else MethodType(inner, function.__self__)
    elif type(function) is FunctionType:
        function = rewrapped(function)
    return current().backend.adapt(function, _for_framework)


def rewrapped(wrapper: FunctionType) -> FunctionType:
    """A decorator's wrapper, around the converted form of the function that it wraps."""
    if "__wrapped__" not in vars(wrapper) or current().backend.excludes(wrapper):
        return wrapper
    root = inspect.unwrap(wrapper)
    if type(root) is FunctionType and calls.is_framework(root):  # as with Flax's `nnx.grad`
        held = (CellSlot(cell, None, "").get() for cell in root.__closure__ or ())
        root = next(filter(is_users_function, held), root)
    result: FunctionType = _leading_to(root, wrapper, depth=10)
    return result


def _leading_to(root: Any, value: Any, depth: int) -> Any:
    """`value`, rebuilt so that the closures that lead from it to `root` convert that."""
    if not callable(value) or api.is_wrapper(value):
        return value
    if value is root or is_users_function(value) or type(value) is not FunctionType:
        return _for_framework(value) if inspect.unwrap(value) is root else value
    cells = value.__closure__ if depth and value.__closure__ else ()
    held = [CellSlot(cell, None, "").get() for cell in cells]
    inner = [_leading_to(root, old, depth - 1) for old in held]
    if all(map(operator.is_, held, inner)):
        return value
    parts = zip(cells, held, inner, strict=True)
    closure = tuple(cell if new is old else CellType(new) for cell, old, new in parts)
    result = calls.with_code(value, value.__code__, closure)
    vars(result).update(vars(value))
    return result


def touch_state(value: Any) -> None:
    """Call before code that is not converted may change `value`, or the state that it owns."""
    if current().journal is not None:
        for part in (value, *current().backend.state_of(value)):
            branching.touch(part)


def _watch_variables(function: Any) -> list[Any]:
    """Watch the variables that an unconverted function can assign, and give what it can reach."""
    if type(function) is not FunctionType:
        parts = list(host.inside(function))
        inner = [v for part in parts if is_users_function(part) for v in _watch_variables(part)]
        return parts + inner
    journal, code = current().journal, function.__code__
    assert journal is not None
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        journal.watch(CellSlot(cell, None, f"`{name}`"))
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            name = instruction.argval
            journal.watch(EntrySlot(function.__globals__, name, f"`{name}`"))
    return [*host.inside(function), *map(function.__globals__.get, code.co_names)]


def _prepare_for_writes(function: Any, given: tuple[Any, ...], owner: Owner) -> None:
    """Code that is not converted announces no writes, so all that it is given is watched."""
    session = current()
    assert session.journal is not None
    python = getattr(function, "__func__", function)
    if type(python) is FunctionType and session.backend.excludes(python):
        python = inspect.unwrap(python)
    if owner in (Owner.EXCLUDED, Owner.NUMPY):
        is_python = type(python) is FunctionType and owner is Owner.EXCLUDED
        called = [value for value in given if is_users_function(value)]
        if getattr(function, "__name__", "") in _ONLY_KEEP:
            called = []
        if is_python and not policy.is_standard(python):
            called.append(python)
        given += tuple(value for one in called for value in _watch_variables(one))
        if is_python or called:
            # What a traced tensor holds is the framework's, which changes it while tracing.
            holders = (v for v in given if not (callable(v) or boundary.is_tensor(v)))
            given += tuple(child for holder in holders for child in host.inside(holder))
    for value in given:
        if type(value) in IMMUTABLE or isinstance(value, Staged | type | type(np) | FunctionType):
            continue
        if owner is Owner.FRAMEWORK and session.backend.manages(value):
            continue
        if (
            hasattr(type(value), "__next__")
            and owner is Owner.EXCLUDED
            and type(python) is not FunctionType
        ):
            if getattr(function, "__name__", "") not in _ONLY_KEEP:
                sequences.iterable(value)
        touch_state(value)
