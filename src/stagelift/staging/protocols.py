"""Python's operators and attributes, where the user's classes may define them in Python."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from stagelift.runtime import (
    arithmetic,
    blurring,
    branching,
    choices,
    failures,
    forms,
    host,
    host_arrays,
    indexing,
    numbers,
    operators,
    sequences,
)
from stagelift.runtime.journal import IMMUTABLE, UNBOUND, attributes
from stagelift.runtime.session import Staged, is_staged, local, refuse
from stagelift.staging import calls, iterables, policy, prelude, unconverted

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_MISSING = object()
_NATIVE_TRUTH = frozenset({list, tuple, dict, set})


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def special(value: Any, name: str) -> Any:
    """The bound method that Python itself would use for an operator."""
    return _bound_to(value, class_attribute(type(value), name))


def _bound_to(value: Any, found: Any) -> Any:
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
    if local.session is None or not local.session.blurred:
        return python(*operands)
    return blurring.operate(name, python, *operands)


def binary(name: str, left: Any, right: Any) -> Any:
    if type(left) is choices.Choice or type(right) is choices.Choice:
        return choices.spread(partial(binary, name), (left, right))
    mirrored = f"__{_MIRRORED.get(name, 'r' + name)}__"
    if name in _MIRRORED and type(left) not in IMMUTABLE:
        if type(left) is type(right) and any(map(sequences.has_segment, (left, right))):
            forms.used_whole()
        if pair := _as_sequences(f"__{name}__", left, right):
            return _compare_items(name, *pair)
    if type(left) is str and name == "mod":
        return operators.modulo(left, right)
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


def divided(name: str, left: Any, right: Any) -> Any:
    """`/`, `//` or `%` in native code: where Python would divide numbers, zero is an error."""
    if type(left) is str and name == "mod":
        return operators.modulo(left, right)
    return _operate(name, getattr(operator, name), left, right)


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
            first, second = (tuple(attribute(side, n) for n in names) for side in (left, right))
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
    host_arrays.check_update(left)
    if method := in_python(left, f"__i{name}__"):
        result = method(right)
        return binary(name, left, right) if result is NotImplemented else result
    if class_attribute(type(left), f"__i{name}__") is None:
        return binary(name, left, right)
    python = getattr(operator, f"__i{name}__")
    return failures.unless_raised(lambda: _operate(name, python, branching.touch(left), right))


def attribute(value: Any, name: str) -> Any:
    if local.session is None:
        return getattr(value, name)
    if type(value) is choices.Choice:
        return choices.dispatch(value, lambda option: attribute(option, name))
    if local.session.backend.is_traced(value):
        return local.session.backend.attribute(value, name)
    found = class_attribute(type(value), name)
    if type(found) is choices.Choice and name not in (attributes(value) or ()):
        return choices.dispatch(found, partial(_bound_to, value))
    if type(found) is property and type(found.fget) is FunctionType:
        if not calls.is_framework(found.fget):
            try:
                return calls.callee(found.fget)(value)
            except AttributeError:
                if (fallback := special(value, "__getattr__")) is None:
                    raise
            return fallback(name)
    if type(found) is cached_property:
        return _cached(value, name, found.func)
    if hasattr(found, "attrname"):  # Another library's cached property also stores its value.
        branching.touch(value)
    if found is not None and name not in (attributes(value) or ()):
        if getter := _users(found, "__get__"):
            return getter(value, type(value))
    if found is None and (fallback := _users(value, "__getattr__")):
        try:
            return choices.bound(special(value, "__getattribute__")(name))
        except AttributeError:
            pass
        return fallback(name)
    return choices.bound(getattr(value, name))


def _users(value: Any, name: str) -> Callable[..., Any] | None:
    found = class_attribute(type(value), name)
    is_users = type(found) is FunctionType and policy.owner_of_function(found) is policy.Owner.USER
    return in_python(value, name) if is_users else None


def _cached(value: Any, name: str, compute: Callable[[Any], Any]) -> Any:
    def get(stored: Any) -> Any:
        if stored is UNBOUND:
            stored = vars(branching.touch(value))[name] = calls.callee(compute)(value)
        return stored

    stored = vars(value).get(name, UNBOUND)
    return choices.dispatch(stored, get, False) if type(stored) is choices.Choice else get(stored)


def in_(item: Any, container: Any) -> Any:
    if local.session is not None and local.session.sees_tensors and type(container) not in _PLAIN:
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


def set_attribute(value: Any, name: str, new: Any = _MISSING) -> None:
    """Set an attribute, or with no `new` delete it."""
    if type(value) is choices.Choice:
        return choices.dispatch(value, lambda option: set_attribute(option, name, new))  # type: ignore[no-any-return]
    given = () if new is _MISSING else (new,)
    if method := in_python(value, "__setattr__" if given else "__delattr__"):
        return method(name, *given)  # type: ignore[no-any-return]
    found = class_attribute(type(value), name)
    if type(found) is property and (accessor := found.fset if given else found.fdel):
        return calls.callee(accessor)(value, *given)  # type: ignore[no-any-return]
    if found is not None and (setter := _users(found, "__set__" if given else "__delete__")):
        return setter(value, *given)  # type: ignore[no-any-return]
    if type(found) in (GetSetDescriptorType, MemberDescriptorType):
        _check_native_field(value, name, found)
    unconverted.touch_state(value)
    return setattr(value, name, new) if given else delattr(value, name)


def _check_native_field(value: Any, name: str, field: Any) -> None:
    session = local.session
    if session is None or session.journal is None or id(value) in session.journal.born:
        return
    is_slot = type(field) is MemberDescriptorType and "__slots__" in vars(field.__objclass__)
    harmless = isinstance(value, BaseException | FunctionType) or session.backend.is_tensor(value)
    if not (is_slot or harmless):
        raise refuse(
            f"`{name}` of a {type(value).__name__} from outside a staged region is set inside "
            "it, and native code keeps that attribute",
            "set it before the staged code, or through `stagelift.host_call`.",
        )


def getitem(container: Any, key: Any) -> Any:
    kind, session = type(container), local.session
    if session is None or (
        type(key) in _PLAIN_KEYS and kind in _PLAIN and not session.interpret_all
    ):
        return container[key]
    if method := in_python(container, "__getitem__"):
        return method(key)
    if kind is list and type(key) is slice and not _is_whole(key):
        bounds = key.start, key.stop, key.step
        if sequences.has_segment(container) or any(map(is_staged, bounds)):
            return calls.converted(prelude.sliced)(container, *bounds)
    if isinstance(container, dict) and hasattr(kind, "__missing__"):
        branching.touch(container)
    return indexing.getitem(container, key)


def _is_whole(key: slice) -> bool:
    return key.start is None and key.stop is None and key.step is None


_PLAIN, _PLAIN_KEYS = frozenset({list, tuple, str, bytes}), frozenset({int, str})


def rows(container: Any, key: slice) -> Any:
    """`container[key]` for a loop, which needs no array of the slice's shape."""
    session = local.session
    traced = any(map(is_staged, (key.start, key.stop, key.step)))
    if not (session and traced and session.backend.is_tensor(container)):
        return getitem(container, key)
    if session.backend.slices_by_data or arithmetic.distance(key.start, key.stop) is not None:
        return getitem(container, key)
    size = sequences.length(container)
    places = calls.converted(prelude.places)(size, key.start, key.stop, key.step)
    count = sequences.length(places)
    if is_staged(count):
        count = numbers.Number(count.tensor, int, (0, numbers.bounds_of(size)[1]))
    item = sequences.describe(iterate(places)).item  # type: ignore[union-attr]
    return sequences.Cursor(count, lambda i: indexing.row(container, item(i)), has_rows=True)


class Target:
    """Stands for the object in `x.a = ...`, `x[i] += ...` and `del x[i]`."""

    __slots__ = ("value",)

    def __getattribute__(self, name: str) -> Any:
        return branching.touch(attribute(_unwrap(self), name))

    def __setattr__(self, name: str, new: Any) -> None:
        failures.unless_raised(lambda: set_attribute(_unwrap(self), name, new))

    def __delattr__(self, name: str) -> None:
        failures.unless_raised(lambda: set_attribute(_unwrap(self), name))

    def __getitem__(self, key: Any) -> Any:
        return branching.touch(getitem(_unwrap(self), key))

    def __setitem__(self, key: Any, new: Any) -> None:
        value = _unwrap(self)
        if method := in_python(value, "__setitem__"):
            method(key, new)
        else:
            failures.unless_raised(lambda: indexing.setitem(value, key, new))

    def __delitem__(self, key: Any) -> None:
        value = _unwrap(self)
        if method := in_python(value, "__delitem__"):
            method(key)
        elif sequences.has_segment(value) and type(key) is not slice:
            calls.callee(value.pop)(key)
        else:
            calls.callee(operator.delitem)(value, key)


_unwrap, _wrap = Target.value.__get__, Target.value.__set__  # type: ignore[attr-defined]


def target(value: Any) -> Any:
    session = local.session
    return value if session is None or not session.sees_tensors else subscripted(value)


def subscripted(value: Any) -> Any:
    if local.session is None:
        return value
    proxy = Target()
    _wrap(proxy, value)
    return proxy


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
        value = made(method())
        if in_python(value, "__next__"):
            return Stepped(value)
    return sequences.iterable(value)


def iterate(value: Any) -> Iterator[Any]:
    return iter(iterable(value))  # type: ignore[no-any-return]


def made(value: Any) -> Any:
    """Note an object that nothing else refers to as new, so that it is not carried as state."""
    session = local.session
    if session is not None and session.journal is not None and type(value) not in IMMUTABLE:
        if sys.getrefcount(value) <= _references(object()):
            session.journal.adopt(value)
    return value


def _references(argument: object) -> int:
    """A debugger, Dynamo's hook on frames or another Python adds as much here as in `made`."""
    return sys.getrefcount(argument)
