"""Reads and writes of attributes and items, where the user's classes may define them in Python."""

import operator
from collections.abc import Callable
from functools import cached_property
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from stagelift.runtime import (
    arithmetic,
    blurring,
    branching,
    choices,
    failures,
    host_arrays,
    indexing,
    numbers,
    sequences,
)
from stagelift.runtime.journal import UNBOUND, attributes
from stagelift.runtime.session import current, is_staged, local, refuse
from stagelift.staging import calls, policy, prelude, protocols, unconverted

_MISSING = object()


def attribute(value: Any, name: str) -> Any:
    if local.session is None:
        return getattr(value, name)
    if type(value) is choices.Choice:
        return choices.dispatch(value, lambda option: attribute(option, name))
    if name == "__class__" and is_staged(value):
        return calls.callee(type)(value)
    if local.session.backend.is_traced(value):
        return _of_tensor(value, name)
    found = protocols.class_attribute(type(value), name)
    if local.session.interpret_all and (layers := _uncertain_layers(value, name)):
        return _first_bound(value, name, layers)
    if type(found) is property and type(found.fget) is FunctionType:
        if not calls.is_framework(found.fget):
            try:
                return calls.callee(found.fget)(value)
            except AttributeError:
                if (fallback := protocols.special(value, "__getattr__")) is None:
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
            return choices.bound(protocols.special(value, "__getattribute__")(name))
        except AttributeError:
            pass
        return fallback(name)
    return choices.bound(getattr(value, name))


def _uncertain_layers(value: Any, name: str) -> list[tuple[Any, bool]]:
    """What each namespace has for an attribute, and whether it is a class's, if that depends on
    the path. Where one has nothing, Python looks in the next."""
    is_class = isinstance(value, type)
    classes = (value if is_class else type(value)).__mro__
    layers = [(vars(base)[name], True) for base in classes if name in vars(base)]
    has_default = layers or hasattr(type(value), "__getattr__")
    if not is_class and has_default and name in (namespace := attributes(value) or {}):
        layers.insert(0, (namespace[name], False))
    is_cached = layers and type(layers[-1][0]) is cached_property
    return layers if layers and type(layers[0][0]) is choices.Choice and not is_cached else []


def _first_bound(value: Any, name: str, layers: list[tuple[Any, bool]]) -> Any:
    if not layers:
        if fallback := protocols.special(value, "__getattr__"):
            return calls.callee(fallback)(name)
        raise AttributeError(f"{type(value).__name__!r} object has no attribute {name!r}")
    (stored, of_class), *rest = layers

    def read(found: Any) -> Any:
        if found is UNBOUND:
            return _first_bound(value, name, rest)
        bind = protocols.class_attribute(type(found), "__get__") if of_class else None
        owner = (None, value) if isinstance(value, type) else (value, type(value))
        return bind(found, *owner) if bind else found

    return choices.dispatch(stored, read, False) if type(stored) is choices.Choice else read(stored)


def _of_tensor(tensor: Any, name: str) -> Any:
    if (blur := blurring.blur_of(tensor)) and not any(hasattr(t, name) for t in blur.form.types):
        message = f"{blur.form.kind.__name__!r} object has no attribute {name!r}"
        failures.raise_if(branching.truth(numbers.from_test(blur.test)), AttributeError(message))
    if name in ("sort", "fill", "partition", "put", "resize") and host_arrays.is_stand_in(tensor):
        host_arrays.refuse_update()
    found = current().backend.attribute(tensor, name)
    return host_arrays.note_view(found, tensor) if name == "T" else found


def _users(value: Any, name: str) -> Callable[..., Any] | None:
    found = protocols.class_attribute(type(value), name)
    is_users = type(found) is FunctionType and policy.owner_of_function(found) is policy.Owner.USER
    return protocols.in_python(value, name) if is_users else None


def _cached(value: Any, name: str, compute: Callable[[Any], Any]) -> Any:
    def get(stored: Any) -> Any:
        if stored is UNBOUND:
            stored = vars(branching.touch(value))[name] = calls.callee(compute)(value)
        return stored

    stored = vars(value).get(name, UNBOUND)
    return choices.dispatch(stored, get, False) if type(stored) is choices.Choice else get(stored)


def set_attribute(value: Any, name: str, new: Any = _MISSING) -> None:
    """Set an attribute, or with no `new` delete it."""
    if type(value) is choices.Choice:
        return choices.dispatch(value, lambda option: set_attribute(option, name, new))  # type: ignore[no-any-return]
    given = () if new is _MISSING else (new,)
    if method := protocols.in_python(value, "__setattr__" if given else "__delattr__"):
        return method(name, *given)  # type: ignore[no-any-return]
    found = protocols.class_attribute(type(value), name)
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
    is_flag = session.backend.is_tensor(value) and name != "data"
    harmless = isinstance(value, BaseException | FunctionType) or is_flag
    if not (is_slot or harmless):
        raise refuse(
            f"`{name}` of a {type(value).__name__} from outside a staged region is set inside "
            "it, and native code keeps that attribute",
            "set it before the staged code, or through `stagelift.host_call`.",
        )


def getitem(container: Any, key: Any) -> Any:
    kind, session = type(container), local.session
    if session is None or (
        type(key) in protocols.PLAIN_KEYS and kind in protocols.PLAIN and not session.interpret_all
    ):
        return container[key]
    if method := protocols.in_python(container, "__getitem__"):
        return method(key)
    if kind is list and type(key) is slice and not _is_whole(key):
        bounds = key.start, key.stop, key.step
        if sequences.has_segment(container) or any(map(is_staged, bounds)):
            return calls.converted(prelude.sliced)(container, *bounds)
    if isinstance(container, dict) and hasattr(kind, "__missing__"):
        branching.touch(container)
    item = indexing.getitem(container, key)
    return host_arrays.note_view(item, container) if session.numpy_arrays else item


def _is_whole(key: slice) -> bool:
    return key.start is None and key.stop is None and key.step is None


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
    item = sequences.describe(protocols.iterate(places)).item  # type: ignore[union-attr]
    return sequences.Cursor(count, lambda i: indexing.row(container, item(i)), has_rows=True)


def _updated(value: Any) -> Any:
    host_arrays.check_update(value, can_rebind=True)
    return branching.touch(value)


class Target:
    """Stands for the object in `x.a = ...`, `x[i] += ...` and `del x[i]`."""

    __slots__ = ("value",)

    def __getattribute__(self, name: str) -> Any:
        return _updated(attribute(_unwrap(self), name))

    def __setattr__(self, name: str, new: Any) -> None:
        failures.unless_raised(lambda: set_attribute(_unwrap(self), name, new))

    def __delattr__(self, name: str) -> None:
        failures.unless_raised(lambda: set_attribute(_unwrap(self), name))

    def __getitem__(self, key: Any) -> Any:
        return _updated(getitem(_unwrap(self), key))

    def __setitem__(self, key: Any, new: Any) -> None:
        value = _unwrap(self)
        if method := protocols.in_python(value, "__setitem__"):
            method(key, new)
        else:
            failures.unless_raised(lambda: indexing.setitem(value, key, new))

    def __delitem__(self, key: Any) -> None:
        value = _unwrap(self)
        if method := protocols.in_python(value, "__delitem__"):
            method(key)
        elif type(key) is not slice and (
            sequences.has_segment(value) or (type(value) is list and is_staged(key))
        ):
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
