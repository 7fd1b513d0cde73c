"""Python's operators and iteration, where the user's classes may define them in Python."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

from stagelift.runtime import (
    blurring,
    branching,
    choices,
    failures,
    forms,
    host,
    host_arrays,
    numbers,
    operators,
    sequences,
    text,
)
from stagelift.runtime.journal import IMMUTABLE
from stagelift.runtime.session import Staged, current, is_staged, local
from stagelift.staging import access, calls, iterables

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NATIVE_TRUTH = frozenset({list, tuple, dict, set})


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def special(value: Any, name: str) -> Any:
    """The bound method that Python itself would use for an operator."""
    return bound_to(value, class_attribute(type(value), name))


def bound_to(value: Any, found: Any) -> Any:
    bind = class_attribute(type(found), "__get__")
    return found if bind is None else bind(found, value, type(value))


def in_python(value: Any, name: str) -> Callable[..., Any] | None:
    """A special method of `value`, converted, if it is code that can be."""
    kind = type(value)
    if kind in IMMUTABLE or local.session is None or issubclass(kind, Staged | sequences.Cursor):
        return None
    found = class_attribute(kind, name)
    if type(found) is not FunctionType or calls.is_framework(found):
        return None
    return calls.callee(MethodType(found, value))  # type: ignore[no-any-return]


def truth(value: Any) -> Any:
    if type(value) is bool:
        return value
    return branching.truth(tested(value))


def tested(value: Any) -> Any:
    """What decides the truth of `value`: itself, or the result of its class's Python code."""
    if type(value) in IMMUTABLE or local.session is None or not local.session.sees_tensors:
        return value
    if type(value) is choices.Choice:
        if any(_truth_method(option) for _, option in choices.options_of(value)):
            return choices.dispatch(value, lambda option: operators.as_bool(tested(option)))
    method = _truth_method(value)
    return operators.as_bool(method()) if method else value


def _truth_method(value: Any) -> Callable[[], Any] | None:
    if type(value) in _NATIVE_TRUTH:
        return None
    name = "__len__" if class_attribute(type(value), "__bool__") is None else "__bool__"
    return in_python(value, name)


def not_(value: Any) -> Any:
    return not value if type(value) in IMMUTABLE else operators.not_(tested(value))


def as_bool(value: Any) -> Any:
    return value if type(value) is bool else operators.as_bool(tested(value))


def if_(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if type(test) is bool:
        return then() if test else otherwise()
    return branching.branch(truth(test), then, otherwise)


def and_(value: Any, rest: Callable[[], Any]) -> Any:
    if type(value) in IMMUTABLE or (test := tested(value)) is value:
        return operators.and_(value, rest)
    return branching.branch(branching.truth(test), rest, branching.constant(value))


def or_(value: Any, rest: Callable[[], Any]) -> Any:
    if type(value) in IMMUTABLE or (test := tested(value)) is value:
        return operators.or_(value, rest)
    return branching.branch(branching.truth(test), branching.constant(value), rest)


def unary(name: str, value: Any) -> Any:
    if type(value) is choices.Choice:
        return choices.dispatch(value, partial(unary, name))
    method = in_python(value, f"__{name}__")
    return method() if method else _operate(name, getattr(operator, name), value)


def _operate(name: str, python: Callable[..., Any], *operands: Any) -> Any:
    session = local.session
    if session is not None and session.sees_tensors and name in ("truediv", "pow"):
        left, right = operands
        if isinstance(left, PurePath) and text.is_deferred(right):
            return text.defer(python, left, right)
        is_root = python is operator.pow and type(right) is float
        if is_root or (python is operator.truediv and type(right) not in IMMUTABLE):
            python = partial(session.backend.steep, python)
    if session is None or not (session.blurred or session.numpy_arrays):
        return python(*operands)
    return host_arrays.note_computed(blurring.operate(name, python, *operands), operands)


def binary(name: str, left: Any, right: Any) -> Any:
    if type(left) is choices.Choice or type(right) is choices.Choice:
        return choices.spread(partial(binary, name), (left, right))
    mirrored = f"__{_MIRRORED.get(name, 'r' + name)}__"
    if name in _MIRRORED and type(left) not in IMMUTABLE:
        if type(left) is type(right) and any(map(sequences.has_segment, (left, right))):
            forms.used_whole()
        if pair := _as_sequences(f"__{name}__", left, right):
            return _compare_items(name, *pair)
    if (type(left) is str and name == "mod") or (name == "truediv" and text.is_deferred(right)):
        return watched(name, left, right)
    if name == "pow" and type(right) is numbers.Number and current().backend.is_tensor(left):
        numbers.forbid_rolled_rounding()  # With a traced exponent, derivatives at 0 are NaN.
    if in_python(left, f"__{name}__") or in_python(right, mirrored):
        tries = [(left, f"__{name}__", right), (right, mirrored, left)]
        if type(left) is type(right) and name not in _MIRRORED:
            tries.pop()
        elif type(left) is not type(right) and issubclass(type(right), type(left)):
            own = class_attribute(type(right), mirrored) is not class_attribute(
                type(left), mirrored
            )
            tries = tries[::-1] if own or name in _MIRRORED else tries
        for receiver, method_name, other in tries:
            method = in_python(receiver, method_name)
            if method is None and not isinstance(receiver, list | tuple | str):
                method = special(receiver, method_name)
            if method and (result := method(other)) is not NotImplemented:
                return result
    return _operate(name, getattr(operator, f"__{name}__"), left, right)


def watched(name: str, left: Any, right: Any) -> Any:
    """An operator in native code that may divide by zero, take a root or give a NumPy array."""
    if type(left) is str and name == "mod":
        return operators.modulo(left, right)
    return _operate(name, getattr(operator, f"__{name}__"), left, right)


def _as_sequences(method: str, left: Any, right: Any) -> tuple[Any, Any] | None:
    """The plain sequences that two values compare as, if they do so item by item."""
    mine, theirs = (class_attribute(type(side), method) for side in (left, right))
    if mine is not theirs:
        return None
    for kind in (tuple, list):
        if mine is vars(kind)[method]:
            return (left, right) if type(left) is type(right) is kind else (kind(left), kind(right))
    if type(left) is type(right) and dataclasses.is_dataclass(left):
        written = class_attribute(type(left), "__eq__") if method == "__ne__" else mine
        if type(written) is FunctionType and written.__code__.co_filename == "<string>":
            owner = next(base for base in type(left).__mro__ if written in vars(base).values())
            names = [field.name for field in dataclasses.fields(owner) if field.compare]
            first, second = (
                tuple(access.attribute(side, n) for n in names) for side in (left, right)
            )
            return first, second
    if type(left) is type(right) is dict and method in ("__eq__", "__ne__"):
        if left.keys() == right.keys():
            return tuple(left.values()), tuple(right[key] for key in left)
    return None


def _compare_items(name: str, left: Any, right: Any) -> Any:
    if name in ("eq", "ne"):
        equal = operators.equal(left, right)
        return equal if name == "eq" else operators.not_(equal)

    def from_(start: int) -> Any:
        for i in range(start, min(len(left), len(right))):
            if (same := left[i] is right[i] or truth(binary("eq", left[i], right[i]))) is not True:
                return branching.branch(same, partial(from_, i + 1), partial(decide, i))
        return getattr(operator, name)(len(left), len(right))

    def decide(i: int) -> Any:
        return operators.as_bool(binary(name, left[i], right[i]))

    return from_(0)


def chained(names: str, left: Any, right: Any, *later: Callable[[], Any]) -> Any:
    name, _, rest = names.partition(" ")
    if type(left) in IMMUTABLE and type(right) in IMMUTABLE and name in _MIRRORED:
        result = getattr(operator, name)(left, right)
    else:
        result = binary(name, left, right) if name in _MIRRORED else _RELATIONS[name](left, right)
    if not later:
        return result
    return operators.and_(result, lambda: chained(rest, right, later[0](), *later[1:]))


def in_place(name: str, left: Any, right: Any) -> Any:
    if type(left) is choices.Choice:
        return choices.dispatch(left, lambda option: in_place(name, option, right))
    host_arrays.check_update(left, can_rebind=True)
    if method := in_python(left, f"__i{name}__"):
        result = method(right)
        return binary(name, left, right) if result is NotImplemented else result
    if class_attribute(type(left), f"__i{name}__") is None:
        return binary(name, left, right)
    python = getattr(operator, f"__i{name}__")
    return failures.unless_raised(lambda: _operate(name, python, branching.touch(left), right))


def in_(item: Any, container: Any) -> Any:
    if local.session is not None and local.session.sees_tensors and type(container) not in PLAIN:
        if method := in_python(container, "__contains__"):
            return operators.as_bool(method(item))
        if not hasattr(container, "__contains__") and not is_staged(container):
            container = iterable(container)
            if host.holds_staged(item):
                return iterables.each(container, lambda other: binary("eq", other, item))
    return operators.in_(item, container)


def not_in(item: Any, container: Any) -> Any:
    return operators.not_(in_(item, container))


_RELATIONS = {"in_": in_, "not_in": not_in, "is_": operators.is_, "is_not": operators.is_not}


PLAIN, PLAIN_KEYS = frozenset({list, tuple, str, bytes}), frozenset({int, str})


class Stepped:
    """An iterator whose `__next__` is the user's."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __iter__(self) -> "Stepped":
        return self

    def __next__(self) -> Any:
        return calls.callee(special(self.iterator, "__next__"))()


def iterable(value: Any) -> Any:
    session = local.session
    if session is None or not (session.sees_tensors or type(value) is sequences.Range):
        return value
    if type(value) is not Stepped and (method := in_python(value, "__iter__")):
        value = branching.made(method())
        if in_python(value, "__next__"):
            return Stepped(value)
    return sequences.iterable(value)


def iterate(value: Any) -> Iterator[Any]:
    return iter(iterable(value))  # type: ignore[no-any-return]
