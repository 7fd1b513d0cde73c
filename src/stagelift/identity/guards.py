"""A quick test that every place which a digest was read from still holds the same object."""

import keyword
import operator
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

MISSING: Any = object()


class Read(NamedTuple):
    """One look at a place. For "entries", `value` is a pair: the keys, and their values."""

    kind: str  # "item", "attribute", "contents" or "entries"
    holder: Any
    key: Any  # for "entries", the built-in class of the mapping
    value: Any


def read(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises ValueError.
        return MISSING


def _views(holder: Any, base: Any) -> tuple[Any, Any]:
    mapping = vars(holder) if isinstance(holder, type) else holder
    return base.keys(mapping), base.values(mapping)


def content_of(kind: str, holder: Any, key: Any) -> Any:
    """What a place holds now, in the form of a read's `value`. An empty one holds MISSING."""
    if kind == "entries":
        return tuple(map(tuple, _views(holder, key)))
    if kind == "contents":
        return tuple(holder)
    return holder.get(key, MISSING) if kind == "item" else read(holder, key)


def same(items: Collection[object], saved: tuple[object, ...]) -> bool:
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


class Guards:
    def __init__(self) -> None:
        self.complete = True  # False once something was read that can change unseen
        self.volatile: list[Any] = []  # values whose own content can, like arrays
        self.reads: list[Read] = []

    def _watch(self, kind: str, holder: Any, key: Any = None) -> Any:
        self.reads.append(Read(kind, holder, key, value := content_of(kind, holder, key)))
        return value

    def item(self, mapping: Mapping[str, Any], key: str) -> Any:
        return self._watch("item", mapping, key)

    def attribute(self, owner: object, name: str) -> Any:
        """For one that runs no code."""
        return self._watch("attribute", owner, name)

    def contents(self, items: Collection[Any]) -> Any:
        return self._watch("contents", items)

    def entries(self, holder: Any, base: Any) -> Any:
        """The keys and the values that a mapping, or a class, holds as a `base`."""
        return self._watch("entries", holder, base)

    def mapping(self, holder: Mapping[Any, Any] | type) -> dict[Any, Any]:
        base = MappingProxyType if isinstance(holder, type) else type(holder)
        return dict(zip(*self.entries(holder, base), strict=True))

    def places(self) -> dict[int, Read]:
        """One read of each place, by its position among all the reads."""
        last = {(id(r.holder), r.kind, r.key): n for n, r in enumerate(self.reads)}
        return {n: self.reads[n] for n in last.values()}

    def compile(self) -> Callable[[], bool]:
        """All the tests as one expression, which runs several times faster than a loop would."""
        if self.volatile or not self.complete:
            return lambda: False
        namespace: dict[str, Any] = {"same": same, "read": read}
        clauses = ["True"]
        for place in self.places().values():
            for test, *operands in _tests(*place):
                names = [f"_{len(clauses)}_{position}" for position in range(len(operands))]
                namespace.update(zip(names, operands, strict=True))
                clauses.append(test.format(*names))
        return define("hold", _TEMPLATE.format(" and ".join(clauses)), namespace)


def _tests(kind: str, holder: Any, key: Any, value: Any) -> list[tuple[Any, ...]]:
    """Each is an expression, then what fills it."""
    if kind == "item":
        return [("{1} not in {0}" if value is MISSING else "{0}[{1}] is {2}", holder, key, value)]
    if kind == "attribute":
        return [(f"{attribute_code('{0}', key, value)} is {{1}}", holder, value)]
    pairs = [(holder, value)]
    if kind == "entries":
        pairs = list(zip(_views(holder, key), value, strict=True))[: 2 if value[0] else 1]
    return [("same({0}, {1})" if saved else "not {0}", items, saved) for items, saved in pairs]


def attribute_code(holder: str, name: str, value: Any) -> str:
    plain = name.isidentifier() and not keyword.iskeyword(name) and value is not MISSING
    return f"{holder}.{name}" if plain else f"read({holder}, {name!r})"


def define(name: str, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    exec(compile(source, f"<stagelift {name}>", "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


_TEMPLATE = """
def hold():
    try:
        return {}
    except (LookupError, AttributeError, ValueError, RuntimeError):
        return False
"""
