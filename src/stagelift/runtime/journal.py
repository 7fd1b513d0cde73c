"""Records what a staged region writes, so that it can be undone and merged."""

import array
import copy
import inspect
import operator
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np


class Marker:
    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


UNBOUND = Marker("no value")  # a name or attribute that Python would fail to read
ABSENT = Marker("nothing")  # a value that no later code reads on this path

IMMUTABLE = frozenset(
    {int, float, bool, complex, str, bytes, type(None), type(...), range, slice, Marker}
)


class Slot:
    """A place that holds one value."""

    __slots__ = ("holder", "key", "label")

    def __init__(self, holder: Any, key: Any, label: str) -> None:
        self.holder, self.key, self.label = holder, key, label

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.holder is other.holder and self.key == other.key

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError


class CellSlot(Slot):
    __slots__ = ()

    def get(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
        if value is UNBOUND:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = value


class Variable(CellSlot):
    """State of the runtime's own, merged like the user's."""

    __slots__ = ()

    def __init__(self, label: str, value: Any) -> None:
        super().__init__(CellType(value), None, label)


class EntrySlot(Slot):
    """A global, or an attribute kept in a `__dict__`."""

    __slots__ = ()

    def get(self) -> Any:
        return self.holder.get(self.key, UNBOUND)

    def set(self, value: Any) -> None:
        if value is UNBOUND:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class ShadowingSlot(EntrySlot):
    """An attribute that has its class's value until it is set."""

    __slots__ = ("default",)
    default: Any

    def get(self) -> Any:
        return self.holder.get(self.key, self.default)


class MemberSlot(Slot):
    """An attribute named in `__slots__`; the key is its descriptor."""

    __slots__ = ()

    def get(self) -> Any:
        try:
            return self.key.__get__(self.holder)
        except AttributeError:
            return UNBOUND

    def set(self, value: Any) -> None:
        if value is not UNBOUND:
            self.key.__set__(self.holder, value)
        elif self.get() is not UNBOUND:
            self.key.__delete__(self.holder)


class ClassSlot(Slot):
    __slots__ = ()

    def get(self) -> Any:
        return vars(self.holder).get(self.key, UNBOUND)

    def set(self, value: Any) -> None:
        if value is not UNBOUND:
            type.__setattr__(self.holder, self.key, value)
        elif self.key in vars(self.holder):
            type.__delattr__(self.holder, self.key)


@dataclass(eq=False, slots=True)
class Content:
    """What a list, deque or dict holds at one moment."""

    kind: type
    keys: tuple[Any, ...] | None
    values: tuple[Any, ...]
    limit: int | None = None  # a deque's `maxlen`

    @classmethod
    def of(cls, holder: Any) -> "Content":
        if isinstance(holder, dict):
            base = native_base(holder)
            return cls(dict, tuple(base.keys(holder)), tuple(base.values(holder)))
        if isinstance(holder, list):
            return cls(list, None, tuple(list.__iter__(holder)))
        return cls(deque, None, tuple(deque.__iter__(holder)), holder.maxlen)

    def same(self, other: "Content") -> bool:
        return (
            len(self.values) == len(other.values)
            and all(map(operator.is_, self.values, other.values))
            and all(map(operator.is_, self.keys or (), other.keys or ()))
        )


def native_base(holder: Any) -> Any:
    """The built-in class of a container, whose methods no subclass has overridden."""
    return next(filter(_is_native, type(holder).__mro__))


def _is_native(kind: type) -> bool:
    new = vars(kind).get("__new__")
    allocates = type(new) is BuiltinFunctionType and new.__self__ is kind
    return allocates or bool(kind.__flags__ & _IMMUTABLE_TYPE)


_IMMUTABLE_TYPE = 1 << 8


class ContentSlot(Slot):
    __slots__ = ()

    def get(self) -> Content:
        return Content.of(self.holder)

    def set(self, value: Content) -> None:
        base = native_base(self.holder)
        base.clear(self.holder)
        if value.keys is None:
            base.extend(self.holder, value.values)
        else:
            for key, item in zip(value.keys, value.values, strict=True):
                base.__setitem__(self.holder, key, item)


def attributes(value: object) -> Any:
    base = threading.local if issubclass(type(value), threading.local) else object
    try:
        return base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None


def members(value: object) -> list[MemberSlot]:
    return [
        MemberSlot(value, member, f"attribute `{name}` of a {type(value).__name__}")
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if type(member) is MemberDescriptorType
    ]


def children(value: Any) -> list[Any]:
    """The objects that `value` holds directly."""
    if type(value) in IMMUTABLE or isinstance(value, type | ModuleType):
        return []
    found = list((attributes(value) or {}).values()) + [slot.get() for slot in members(value)]
    if isinstance(value, dict):
        found += dict.values(value)
    elif isinstance(value, list | tuple | deque | set | frozenset):
        found += value
    elif type(value) in (enumerate, zip, map, filter):
        found += value.__reduce__()[1]
    elif (viewed := _viewed(value)) is not None:
        found.append(viewed)
    return found


def _counted(value: Any) -> Iterator[tuple[Any, int]]:
    """Each child of `value`, and how many other references it has.

    No variable holds a child while it is counted: what one adds depends on the version of Python,
    and on a debugger.
    """
    found = children(value)
    found.append([])  # It lacks only a parent.
    *counts, orphan = map(sys.getrefcount, found)
    return zip(found, [count - orphan - 1 for count in counts], strict=False)


def same_value(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) is Content and first.same(second))


def opaque_state(value: Any) -> Any:
    """What a native object holds, for those that can change and that no graph can carry."""
    kind = type(value)
    if issubclass(kind, (np.ndarray, array.array, bytearray)):
        return bytes(value) if issubclass(kind, bytearray) else value.tobytes()
    if issubclass(kind, set):
        return frozenset(value)
    if kind is ContextVar:
        return (value.get(UNBOUND),)
    return value.digest() if kind.__module__ in ("_hashlib", "_blake2") else None


def _viewed(value: Any) -> Any:
    """The object whose memory `value` shows."""
    if issubclass(type(value), (np.ndarray, np.flatiter)):
        return value.base
    return value.obj if type(value) is memoryview else None


class Journal:
    def __init__(
        self, outer: "Journal | None", is_tensor: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self.outer, self._is_tensor = outer, is_tensor
        self.before: dict[Slot, Any] = {}
        self.born: dict[int, object] = {}  # made in this region, so with no past to restore
        self.held: Counter[int] = Counter()  # the references that `before` has added, by id
        self.owned: set[int] = set()  # objects that only a watched slot referred to
        self.touched: dict[int, object] = {}
        self.advanced: list[Any] | None = None  # outer iterators, in a region that may advance them
        self._namespaces: list[tuple[Any, type[Slot], set[str], str, type]] = []
        self._opaque: list[tuple[Any, Any, Any]] = []  # each object, its state and a copy

    def watch(self, slot: Slot) -> None:
        """Call before writing to `slot`."""
        if slot in self.before or id(slot.holder) in self.born:
            return
        if type(slot) is ContentSlot:
            self._note_owned(slot.holder)
        elif isinstance(slot, CellSlot | EntrySlot):
            self._note_owned([slot.get()], 1)
        old = self.before[slot] = slot.get()
        self.held.update(map(id, old.values if type(old) is Content else (old,)))

    def _note_owned(self, holder: Any, extra: int = 0, depth: int = 3) -> None:
        for child, others in _counted(holder):
            if isinstance(child, list | dict | np.ndarray) or attributes(child) is not None:
                ours, journal = extra, self.outer
                while journal is not None:
                    ours, journal = ours + journal.held[id(child)], journal.outer
                if others <= ours:
                    self.owned.add(id(child))
                    if depth and isinstance(child, list | dict):
                        self._note_owned(child, 0, depth - 1)

    def touch(self, value: Any) -> None:
        """Call before anything may change `value` itself."""
        if type(value) in IMMUTABLE or id(value) in self.touched:
            return
        self.touch(_viewed(value))
        if id(value) in self.born:
            return
        self.touched[id(value)] = value
        name = type(value).__name__
        if isinstance(value, list | dict | deque):
            self.watch(ContentSlot(value, None, f"the content of a {name}"))
        elif (state := opaque_state(value)) is not None:
            restorable = isinstance(value, np.ndarray | set | bytearray | array.array)
            self._opaque.append((value, state, copy.copy(value) if restorable else None))
        if isinstance(value, type):
            self._watch_names(value, ClassSlot, f"class {value.__name__}", object)
        elif type(namespace := attributes(value)) is dict:
            self._watch_names(namespace, EntrySlot, f"a {name}", type(value))
        for slot in members(value):
            self.watch(slot)

    def touch_entries(self, table: dict[Any, Any], owner: str) -> None:
        """`touch` for a framework's own dict, whose keys may differ by path."""
        if id(table) not in self.touched and id(table) not in self.born:
            self.touched[id(table)] = table
            self._watch_names(table, EntrySlot, owner, object)

    def _watch_names(self, holder: Any, kind: type[Slot], owner: str, cls: type) -> None:
        names = set(vars(holder) if kind is ClassSlot else holder)
        self._namespaces.append((holder, kind, names, owner, cls))
        for name in vars(holder) if kind is ClassSlot else holder:
            self.watch(kind(holder, name, f"attribute `{name}` of {owner}"))

    def adopt(self, value: Any) -> None:
        """Note that `value`, and all that only it refers to, was made in this region."""
        if not (type(value) in IMMUTABLE or id(value) in self.born or self._is_tensor(value)):
            inside = [child for child, others in _counted(value) if others <= 0]
            self.born[id(value)] = value
            if (namespace := attributes(value)) is not None:
                self.born[id(namespace)] = namespace
            for child in inside:
                self.adopt(child)

    def changes(self) -> Iterator[tuple[Slot, Any, Any]]:
        """The (slot, old value, new value) of each write so far."""
        for holder, kind, names, owner, cls in self._namespaces:
            for name in vars(holder) if kind is ClassSlot else holder:
                if name not in names:
                    slot = kind(holder, name, f"attribute `{name}` of {owner}")
                    default = inspect.getattr_static(cls, str(name), UNBOUND)
                    if default is not UNBOUND and not hasattr(type(default), "__get__"):
                        slot = ShadowingSlot(holder, name, slot.label)
                        slot.default = default
                    self.before.setdefault(slot, UNBOUND)
        for slot, old in self.before.items():
            if not same_value(old, new := slot.get()):
                yield slot, old, new

    def changed_opaque(self) -> Any:
        """A set, array or bytearray that was written, which no graph can carry."""
        return next((value for value, old, _ in self._opaque if opaque_state(value) != old), None)

    def undo(self) -> None:
        for slot, old, _ in list(self.changes()):
            slot.set(old)
        for value, _, old in self._opaque:
            if isinstance(value, set):
                value.intersection_update(old)
                value.update(old)
            elif isinstance(value, bytearray | array.array):
                value[:] = old
            elif old is not None and value.flags.writeable:
                value[...] = old
