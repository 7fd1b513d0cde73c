"""Takes Python's containers and objects apart, and puts them together again."""

import copy
import dataclasses
from collections import deque
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from stagelift.errors import Location
from stagelift.runtime import sequences, text
from stagelift.runtime.backend import Parts
from stagelift.runtime.journal import (
    IMMUTABLE,
    UNBOUND,
    CellSlot,
    Content,
    ContentSlot,
    Journal,
    attributes,
    members,
    native_base,
)
from stagelift.runtime.session import Staged, current


class Raised(Staged):
    """An exception that is in flight on some path."""

    __slots__ = ("error", "is_check", "location")

    def __init__(
        self, error: BaseException, location: Location | None, is_check: bool = False
    ) -> None:
        self.error, self.location = error, location
        self.is_check = is_check  # It ends only a part of its path.


class Structure(NamedTuple):
    """The key of `Parts`: a class, with the keys or attribute names of this instance."""

    kind: type
    names: tuple[Any, ...] | None = None
    extra: Any = None


_FIXED = tuple, str, slice, range, Content, Raised, MethodType, FunctionType, partial


def is_mutable(value: object) -> bool:
    """Whether a copy of `value` could be told from it by writing to one of them."""
    if isinstance(value, (*_FIXED, sequences.Range)):
        return False
    if issubclass(type(value), current().backend.composites):
        return False
    frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return not frozen


def split(value: Any, finish_text: bool = False) -> Parts | None:
    """One level of `value`, or None if it is not a container that can be rebuilt."""
    kind = type(value)
    if text.is_deferred(value):
        return text.split(value, finish_text)
    if kind is slice:
        return Parts(Structure(slice), (value.start, value.stop, value.step), lambda c: slice(*c))
    if kind is range or kind is sequences.Range:
        return Parts(Structure(range), (value.start, value.stop, value.step), sequences.range_of)
    if kind in IMMUTABLE or isinstance(value, type | ModuleType | FunctionType | Enum):
        return None
    if kind is tuple or kind is list:
        return Parts(Structure(kind), tuple(value), kind)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return Parts(Structure(kind, value._fields), value, partial(tuple.__new__, kind))  # type: ignore[attr-defined]
    if kind is Content:
        key = Structure(value.kind, value.keys, value.limit)
        return Parts(key, value.values, lambda c: dataclasses.replace(value, values=tuple(c)))
    if kind is Raised:
        return _split_raised(value)
    if isinstance(value, Staged):
        return None
    if kind is MethodType:
        key = Structure(kind, None, value.__func__)
        return Parts(key, [value.__self__], lambda c: MethodType(value.__func__, c[0]))
    if kind is partial:
        held = [value.func, value.args, tuple(value.keywords.items())]
        return Parts(Structure(kind), held, lambda c: partial(c[0], *c[1], **dict(c[2])))
    backend = current().backend
    if isinstance(value, dict | list | deque):
        own = kind is not dict and backend.split(value)
        return own or _split_collection(backend.storage(value))
    if native_base(value) in (object, SimpleNamespace) and kind is not object:
        return backend.split(value) or (None if backend.manages(value) else _split_object(value))
    return backend.split(value)


def split_closure(function: FunctionType, journal: Journal) -> Parts:
    """A function's defaults, and its variables from calls that began and ended in the region."""
    code, cells = function.__code__, function.__closure__ or ()
    own = [i for i, cell in enumerate(cells) if id(cell) in journal.born]

    def rebuild(values: list[Any]) -> FunctionType:
        defaults, named, *contents = values
        closure = list(cells)
        for i, content in zip(own, contents, strict=True):
            closure[i] = CellType() if content is UNBOUND else CellType(content)
            if (outer := current().journal) is not None:
                outer.born[id(closure[i])] = closure[i]
        result = FunctionType(code, function.__globals__, None, defaults, tuple(closure))
        result.__kwdefaults__ = dict(named) or None
        return result

    shared = tuple(None if i in own else id(cell) for i, cell in enumerate(cells))
    contents = [CellSlot(cells[i], None, "").get() for i in own]
    held = [function.__defaults__, tuple((function.__kwdefaults__ or {}).items()), *contents]
    return Parts(Structure(FunctionType, None, (code, shared)), held, rebuild)


def _split_collection(value: Any) -> Parts:
    content = Content.of(value)

    def rebuild(values: list[Any]) -> Any:
        result = copy.copy(value)
        ContentSlot(result, None, "").set(Content(content.kind, content.keys, tuple(values)))
        return result

    return Parts(Structure(type(value), content.keys, content.limit), content.values, rebuild)


def _split_object(value: Any) -> Parts:
    kind, state = type(value), dict(attributes(value) or {})
    slots = members(value)
    names = tuple(sorted(state, key=str))

    def rebuild(values: list[Any]) -> Any:
        result = native_base(value).__new__(kind)
        if names:
            by_name = dict(zip(names, values, strict=False))
            attributes(result).update({name: by_name[name] for name in state})
        for slot, item in zip(members(result), values[len(names) :], strict=True):
            if item is not UNBOUND:
                slot.set(item)
        return result

    values = [state[name] for name in names] + [slot.get() for slot in slots]
    return Parts(Structure(kind, names + tuple(s.key.__name__ for s in slots)), values, rebuild)


def _split_raised(raised: Raised) -> Parts:
    error = raised.error
    state = {k: v for k, v in vars(error).items() if k != "__notes__"}

    def rebuild(values: list[Any]) -> Raised:
        arguments, *fields = values
        if len(arguments) == len(error.args) and all(
            new is old
            for new, old in zip([*arguments, *fields], [*error.args, *state.values()], strict=True)
        ):
            return raised
        result = native_base(error).__new__(type(error), *arguments)
        result.args, result.__cause__ = arguments, error.__cause__
        vars(result).update(zip(state, fields, strict=True))
        return Raised(result, raised.location)

    key = Structure(Raised, tuple(state), (type(error), raised.location, len(error.args)))
    return Parts(key, [error.args, *state.values()], rebuild)
