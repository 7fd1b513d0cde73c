"""The Python state that a traced call can reach: how to get to it, and whether it has changed.

`torch.compile` cannot see inside a converted function. So this notes the objects behind its
arguments, closure and globals before the code runs, and which names that code mentions.
"""

import contextlib
import functools
import operator
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from stagelift.backends.torch import private
from stagelift.runtime.journal import IMMUTABLE, UNBOUND, CellSlot, attributes, members
from stagelift.source.collector import collector_paused
from stagelift.source.modules import package_of

# Code that uses one of these may read attributes that it does not name.
_REFLECTIVE = frozenset({"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict"})
_REFLECTIVE |= {"astuple", "copy", "deepcopy", "replace"}
_OPAQUE_PACKAGES = frozenset({"stagelift", "numpy", "sympy", "logging", "threading", "typing"})
_OPAQUE_PACKAGES |= {"jax", "jaxlib", "tensorflow"}  # asked only whether they are tracing
# What runs under these adds no operation. A test against an abstract class asks every subclass.
_INCIDENTAL = {"_find_and_load", "callHandlers", "tracing_backend", "__subclasscheck__"}
PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    **dict.fromkeys((staticmethod, classmethod), ("__func__",)),
    property: ("fget", "fset"),
}


def attributes_of(value: Any) -> Any:
    """The attributes that code can read from `value`, by name; None if it has none to watch."""
    kind = type(value)
    if kind in PARTS:
        return {name: getattr(value, name) for name in PARTS[kind]}
    if kind is CellType:
        return {"cell_contents": CellSlot(value, None, "").get()}
    if isinstance(value, ModuleType | type | torch.Tensor):
        return None
    if package_of(kind.__module__) in _OPAQUE_PACKAGES and not isinstance(value, torch.nn.Module):
        return None
    found = attributes(value)
    if hasattr(kind, "__slots__") and (slots := members(value)):
        return {slot.key.__name__: slot.get() for slot in slots} | (found or {})
    return found


def items_of(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(dict.items(value))
    return dict(enumerate(value)) if isinstance(value, list | tuple | deque) else None


def same(old: Any, new: Any) -> bool:
    if type(old) in IMMUTABLE and old is not new:
        return type(old) is type(new) and repr(old) == repr(new)
    return old is new


@dataclass(eq=False)
class Place:
    """An object as it was before the trace, and the first way to it that was found."""

    value: Any
    parent: "Place | None" = None
    key: Any = None
    is_attribute: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    items: dict[Any, Any] | None = None
    content: Any = None  # a copy of an array or a set
    is_namespace: bool = False  # a module or class, of which only some attributes are noted


class Reach:
    def __init__(self) -> None:
        self.places: dict[int, Place] = {}
        self.namespaces: list[Place] = []
        self.names: set[str] = set(private.MODULE_STATE)
        self.is_reflective = False
        self._codes: dict[int, CodeType] = {}

    def add(self, value: Any, parent: Any = None, key: Any = None, named: bool = False) -> None:
        pending = deque([Place(value, parent, key, named)])
        while pending:
            place = pending.popleft()
            value = place.value
            if type(value) in IMMUTABLE or id(value) in self.places:
                continue
            self.places[id(value)] = place
            if isinstance(value, ModuleType | type):
                self._add_namespace(place)
                continue
            place.attributes, place.items = dict(attributes_of(value) or {}), items_of(value)
            if isinstance(value, np.ndarray | set | bytearray):
                place.content = value.copy()
            pending += (Place(v, place, k, True) for k, v in place.attributes.items())
            pending += (Place(v, place, k) for k, v in (place.items or {}).items())
            pending.append(Place(type(value)))

    def _add_namespace(self, place: Place) -> None:
        value = place.value
        package = package_of(value.__module__ if isinstance(value, type) else value.__name__)
        if package not in (*_OPAQUE_PACKAGES, "torch", *sys.stdlib_module_names):
            place.is_namespace, place.parent = True, None
            self.namespaces.append(place)
            self._note_names(place, set(self.names))
            for base in getattr(value, "__bases__", ()):
                self.add(base)

    def _note_names(self, place: Place, names: set[str]) -> None:
        namespace = place.value if type(place.value) is dict else vars(place.value)
        for name in names - place.attributes.keys():
            found = place.attributes[name] = namespace.get(name, UNBOUND)
            if not name.startswith("__") or callable(found):
                self.add(found, place, name, type(place.value) is not dict)

    def _on_call(self, frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if id(code) in self._codes:
            return
        self._codes[id(code)] = code
        module = str(frame.f_globals.get("__name__"))
        package = package_of(module)
        if package in _OPAQUE_PACKAGES or package in sys.stdlib_module_names:
            return
        if package == "torch" and not module.startswith(("torch.nn.", "torch.ao.nn.")):
            return
        if code.co_filename.startswith("<eval_with_key>"):
            return
        callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
        if callers & _INCIDENTAL or code.co_name in _INCIDENTAL:
            del self._codes[id(code)]
            return
        names = {
            *code.co_names,
            *(c for c in code.co_consts if type(c) is str and c.isidentifier()),
        }
        new = names - self.names
        self.names |= new
        for place in list(self.namespaces):
            self._note_names(place, new if type(place.value) is not dict else set())
        if package != "torch":
            self.is_reflective |= not _REFLECTIVE.isdisjoint(names)
            if id(frame.f_globals) not in self.places:
                place = self.places[id(frame.f_globals)] = Place(frame.f_globals, is_namespace=True)
                self.namespaces.append(place)
            self._note_names(self.places[id(frame.f_globals)], set(code.co_names))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note the globals of each function before it runs."""
        earlier = sys.gettrace()
        with collector_paused():  # Finalizers and the collector's callbacks are not the call's.
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(earlier)

    def now(self, place: Place) -> tuple[dict[str, Any], dict[Any, Any] | None]:
        """The present attributes and items of an object."""
        if not place.is_namespace:
            return dict(attributes_of(place.value) or {}), items_of(place.value)
        namespace = place.value if type(place.value) is dict else vars(place.value)
        return {name: namespace.get(name, UNBOUND) for name in place.attributes}, None

    def is_read(self, name: str) -> bool:
        return self.is_reflective or name in self.names or name.startswith(("__", "cell_"))


def has_changed_content(place: Place, value: Any) -> bool:
    if isinstance(place.content, np.ndarray):
        return (place.content.shape, place.content.tobytes()) != (value.shape, value.tobytes())
    return place.content is not None and bool(place.content != value)


class Guard:
    """Says whether an object is like the one that was traced, in all that the code may read.

    Objects are compared by structure, so that two like modules share a graph. PyTorch itself
    guards the tensors that the graph takes.
    """

    def __init__(self, reach: Reach, root: Place) -> None:
        self.reach, self.root = reach, root
        self.steps: list[tuple[int, Callable[[Any], Any]]] = []  # each adds objects to check
        self.order = [root]
        self.positions = {id(root.value): 0}
        self.twins: list[tuple[int, int]] = []
        for position, place in enumerate(self.order):
            if self.positions[id(place.value)] == position:
                self.steps.append((position, self._step(place)))

    def __call__(self, value: Any) -> bool:
        found = [value]
        for position, step in self.steps:
            if (children := step(found[position])) is None:
                return False
            found += children
        return all(found[first] is found[second] for first, second in self.twins)

    def _is_walked(self, value: Any) -> bool:
        """Whether `value` is compared by structure. Another root's objects must be the same."""
        place = top = self.reach.places.get(id(value))
        while top is not None and top.parent is not None:
            top = top.parent
        if place is None or top is not self.root or isinstance(value, ModuleType | type):
            return False
        is_open = attributes_of(value) is not None or place.items is not None
        return is_open or place.content is not None or isinstance(value, torch.Tensor)

    def _step(self, place: Place) -> Callable[[Any], Any]:
        traced, kind = place.value, type(place.value)
        if not (place.is_namespace or self._is_walked(traced)):
            return lambda value: [] if value is traced else None
        if isinstance(traced, torch.Tensor):
            return lambda value: [] if isinstance(value, torch.Tensor) else None
        every = place.is_namespace or kind in PARTS
        names = [name for name in place.attributes if every or self.reach.is_read(name)]
        olds = [*map(place.attributes.get, names), *(place.items or {}).values()]
        keys = None if place.items is None else list(place.items)
        walked = [i for i, old in enumerate(olds) if self._is_walked(old)]
        fixed = [i for i in range(len(olds)) if not self._is_walked(olds[i])]
        expected = [olds[i] for i in fixed]
        for i in walked:
            first = self.positions.setdefault(id(olds[i]), len(self.order))
            if first != len(self.order) and type(olds[i]) is not tuple:
                self.twins.append((first, len(self.order)))
            self.order.append(self.reach.places[id(olds[i])])
        known, is_read, is_namespace = set(place.attributes), self.reach.is_read, place.is_namespace
        fingerprint = Place(None, content=place.content)

        def step(value: Any) -> Any:
            if type(value) is not kind or has_changed_content(fingerprint, value):
                return None
            if is_namespace:
                namespace = value if kind is dict else vars(value)
            else:
                namespace = (attributes_of(value) if known or kind.__dictoffset__ else None) or {}
                if not known.issuperset(namespace) and any(map(is_read, namespace.keys() - known)):
                    return None
            news = [namespace.get(name, UNBOUND) for name in names]
            if keys is not None:
                is_dict = isinstance(value, dict)
                if len(value) != len(keys) or (is_dict and keys and list(value) != keys):
                    return None
                news += dict.values(value) if is_dict else value
            now = [news[i] for i in fixed]
            if all(map(operator.is_, expected, now)) or all(map(same, expected, now)):
                return [news[i] for i in walked]
            return None

        return step
