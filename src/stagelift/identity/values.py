"""Digest data by type and content."""

import enum
import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from blake3 import blake3

from stagelift.errors import FingerprintError
from stagelift.identity.forms import encode
from stagelift.identity.guards import Guards
from stagelift.identity.known_types import recipe_for
from stagelift.identity.origins import package_of_module

_NUMBERS = frozenset({int, float, bool, complex})
SCALARS = _NUMBERS | {str, bytes, type(None), type(...)}
_CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset)
CODE = (FunctionType, type, ModuleType, BuiltinFunctionType)
# Their `__getstate__` only copies the attributes, which can be watched where they are.
_PLAIN_STATE = (
    *("builtins", "dataclasses", "torch.nn.modules.module"),
    *("flax.nnx.pytreelib", "flax.nnx.variablelib", "attr._make", "pydantic.main"),
)
_UNCHANGING = (
    *("datetime", "fractions", "uuid", "zoneinfo", "operator", "inspect"),
    *("jaxlib._jax.pytree", "jax", "jax.sharding", "jax._src.mesh"),
)
_LAYOUT = ("__dict__", "__weakref__", "offset__")
_SKETCH_STEPS = 64

# Describes a value that is to count by that description alone, or returns None.
Describe = Callable[[Any], object]


class ValueWalker(ABC):
    """Writes a value as a sequence of tokens from which its structure could be read back."""

    def __init__(self, describe_input: Describe | None = None) -> None:
        self.describe_input = describe_input
        self.inputs: list[object] = []
        self.guards = Guards()
        self.strings: set[str] = set()
        self.paths: set[str] = set()
        self.keywords: set[str] = set()
        self.hasher = blake3()
        self.label = ""
        self.parts: dict[str, str] = {}  # label -> short digest, to explain a difference
        self.seen: dict[int, tuple[int, object]] = {}  # Holding the object keeps its id unique.
        self.seen_before: dict[int, tuple[int, object]] = {}
        self.opened: list[object] = []  # all but plain containers, each time that one was met
        self.repeats: list[int] = []  # the id of a value, each time that it was met again
        self.plain: set[int] = set()  # ids of objects that hold only what the guards have read

    @abstractmethod
    def code(self, value: Any, handed_out: bool = True) -> None:
        """Write a function, a class or a module."""

    @abstractmethod
    def stands_for_code(self, value: object) -> bool:
        """Write `value` and return True if it is a library's own object, known by its name."""

    def emit(self, *tokens: object) -> None:
        self.hasher.update(encode(tokens))

    def part(self, label: str, value: object, lenient: bool = False) -> None:
        """Digest `value` under a name that errors and explanations use."""
        outer = self.hasher, self.label
        self.hasher, self.label = blake3(), label
        self.value(value, lenient)
        digest = self.hasher.digest()
        self.hasher, self.label = outer
        self.hasher.update(digest)
        if label.startswith("argument") or not issubclass(type(value), CODE):
            self.note(label, digest)

    def note(self, label: str, digest: bytes) -> None:
        short = digest[:6].hex()
        while self.parts.setdefault(label, short) != short:  # such as two lambdas
            label += "'"

    def is_repeat(self, value: object) -> bool:
        """Number `value`, or write its number if it has one. This records aliasing and cycles."""
        key = id(value)
        if known := self.seen_before.get(key) or self.seen.get(key):
            self.emit("again", known[0])
            self.repeats.append(key)
            return True
        self.seen[key] = len(self.seen_before) + len(self.seen), value
        return False

    def value(self, root: object, lenient: bool = False) -> None:
        """With `lenient`, a part that cannot be digested counts by its type."""
        pending = [root]
        while pending:
            value = pending.pop()
            cls = type(value)
            if cls in SCALARS:
                self.hasher.update(encode(value))
                if cls is str:
                    self.strings.add(value)  # type: ignore[arg-type]
                continue
            try:
                pending += reversed(self._open(value, cls))
            except FingerprintError:
                raise
            except Exception as error:
                if not lenient:
                    raise self._refusal(cls, value is root, error) from error
                self.emit("opaque", cls.__qualname__)

    def _refusal(self, cls: type, is_root: bool, error: Exception) -> FingerprintError:
        name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
        if self.label.startswith("argument"):
            other = "leave it out with `checkpoint(ignore=[...])`"
        else:
            other = "create it inside the function, or pass it as an ignored argument"
        return FingerprintError(
            f"cannot digest {self.label}: it {'is' if is_root else 'holds'} a `{name}` ({error}).\n"
            f"Remedy: say what identifies it with `stagelift.register_digest(cls, function)`, "
            f"or {other}."
        )

    def _open(self, value: Any, cls: Any) -> list[Any] | tuple[Any, ...]:
        """Write what is known of `value` now, and return the parts that are to follow it."""
        if cls is tuple or cls is frozenset:
            return self._items(value, cls)
        if cls is list or cls is dict or cls is set:
            return () if self.is_repeat(value) else self._items(value, cls)
        self.opened.append(value)
        if issubclass(cls, CODE):
            self.code(value)
            return ()
        if self.describe_input and (description := self.describe_input(value)) is not None:
            if self.is_repeat(value):
                return ()
            self.inputs.append(value)
            self.emit("input")
            return (description,)
        if value is os.environ:  # `checkpoint` records the variables that a call reads.
            self.emit("environment")
            return ()
        recipe = recipe_for(cls)
        if recipe and recipe.frozen:
            self.emit("frozen")
            return cls, recipe.content(value)
        if recipe is None and issubclass(cls, PurePath):
            self.emit("path", os.fspath(value))
            self.paths.add(os.fspath(value))
            return (cls,)
        if (recipe is None and self.stands_for_code(value)) or self.is_repeat(value):
            return ()
        self.emit("object")
        self.code(cls)
        if recipe:
            self.guards.volatile.append(value)
            own = not recipe.whole and not package_of_module(cls.__module__)
            return recipe.content(value), self._attributes(value, cls) if own else None
        return self._state(value, cls)

    def _items(self, value: Any, cls: Any) -> tuple[Any, ...]:
        """The items that `value` holds as a `cls`, however a subclass may present them."""
        if issubclass(cls, dict):
            self.emit("dict")
            return tuple(self.guards.entries(value, cls))
        if cls is tuple or cls is frozenset or type(value).__iter__ is not cls.__iter__:
            items = tuple(cls.__iter__(value))
            self.guards.complete &= cls is tuple or cls is frozenset
        else:
            items = self.guards.contents(value)
        types = set(map(type, items))
        # Numbers lie in a set in the same order in every process, and code can see that order.
        if cls in (set, frozenset) and not types <= _NUMBERS:
            items = tuple(sorted(items, key=encode if types <= SCALARS else _sketch))
        leaves = items
        if types == {tuple}:  # Rows of scalars are written in one step too.
            leaves = tuple(itertools.chain.from_iterable(items))
            types = set(map(type, leaves))
        if not types <= SCALARS:
            self.emit(cls.__name__, len(items))
            return items
        self.emit(cls.__name__, items)
        if str in types:
            self.strings.update(leaf for leaf in leaves if type(leaf) is str)
        return ()

    def _attributes(self, value: object, cls: type) -> tuple[Any, ...]:
        slots = [(slot.__name__, self._slot(value, slot)) for slot in _slots(cls)]
        if not cls.__dictoffset__:
            return (*slots,)
        attributes = self.guards.mapping(self.guards.attribute(value, "__dict__"))
        # What `functools.wraps` copied counts as the wrapped function's own.
        if (wrapped := attributes.get("__wrapped__")) is not None:
            for name in functools.WRAPPER_ASSIGNMENTS:
                if name in attributes and attributes[name] == getattr(wrapped, name, None):
                    del attributes[name]
        if type(cls).__name__ == "_ModuleMeta":  # Each update of an Equinox module reorders them.
            attributes = dict(sorted(attributes.items()))
        # As bytes, the names are not taken for strings that might name a file or a detail.
        return ascii(list(attributes)).encode(), tuple(attributes.values()), *slots

    def _slot(self, value: object, slot: MemberDescriptorType) -> tuple[object, ...]:
        self.guards.attribute(value, slot.__name__)
        try:
            return (slot.__get__(value),)
        except AttributeError:
            return ()

    def _state(self, value: Any, cls: Any) -> tuple[Any, ...]:
        self.guards.attribute(value, "__class__")
        if isinstance(value, enum.Enum):
            own = {k: v for k, v in vars(value).items() if not (k[0] == k[-1] == "_")}
            return value._name_, value._value_, tuple(own.items())
        if isinstance(value, functools.partial | functools.partialmethod):
            self.keywords.update(value.keywords)
            return value.func, value.args, value.keywords, self._attributes(value, cls)
        if base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
            self.plain.add(id(value))
            return *self._items(value, base), self._attributes(value, cls)
        if cls is SimpleNamespace or _is_frozen_dict(cls):
            self.plain.add(id(value))
            return self._attributes(value, cls)
        home = getattr(cls.__getstate__, "__module__", "builtins")
        if package_of_module(home) is None:
            # The class leaves something out when it is pickled, which may still affect a result.
            self.value(self._attributes(value, cls), lenient=True)
            return ()
        # Raises for an object with native state that it cannot give, such as an open file.
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced, self._attributes(value, cls)
        maker, arguments, *more = reduced
        state, items, pairs = (*more, None, None, None)[:3]
        plain = home in _PLAIN_STATE and cls.__reduce__ is object.__reduce__
        if plain and len(arguments) == 1 and items is None and pairs is None:
            self.plain.add(id(value))
            return self._attributes(value, cls)
        self.guards.complete &= cls.__module__ in _UNCHANGING
        if package_of_module(cls.__module__) is None:
            self.value(self._attributes(value, cls), lenient=True)
        return maker, arguments, state, tuple(items or ()), tuple(pairs or ())


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[MemberDescriptorType]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    slots = (member for member in members if isinstance(member, MemberDescriptorType))
    unread = (*_LAYOUT, "_hash") if _is_frozen_dict(cls) else _LAYOUT
    return [slot for slot in slots if not slot.__name__.endswith(unread)]


def _is_frozen_dict(cls: type) -> bool:
    """Flax's holds a plain dictionary, of which `__reduce__` would give only a copy."""
    return cls.__module__ == "flax.core.frozen_dict"


def _sketch(root: object) -> bytes:
    """A sort key for a set's members that does not depend on addresses or the hash seed.

    Members with equal keys come in any order, which can cost a miss but never a wrong hit.
    """
    tokens: list[object] = []
    pending = [root]
    for value in pending:
        if len(tokens) > _SKETCH_STEPS:
            break
        parts: Iterable[object] = ()
        if type(value) in SCALARS:
            tokens.append(value)
        elif isinstance(value, CODE):
            line = value.__code__.co_firstlineno if isinstance(value, FunctionType) else 0
            tokens.append((value.__name__, line))
        elif isinstance(value, set | frozenset):
            tokens.append(sorted(encode(item) for item in value if type(item) in SCALARS))
        else:
            tokens.append(type(value).__name__)
            parts = _sketch_parts(value)
        pending += parts
    return encode(tokens)


def _sketch_parts(value: Any) -> Collection[object]:
    if isinstance(value, tuple | list):
        return value[:_SKETCH_STEPS]
    if attributes := getattr(value, "__dict__", None):
        return list(attributes.values())
    if package_of_module(type(value).__module__):
        return [repr(value)]
    return [getattr(value, slot.__name__, None) for slot in _slots(value.__class__)]
