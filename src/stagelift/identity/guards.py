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


def same(items: Collection[object], saved: tuple[object, ...]) -> bool:
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


class Guards:
    def __init__(self) -> None:
        self.complete = True  # False once something was read that can change unseen
        self.volatile: list[Any] = []  # values whose own content can, like arrays
        self.reads: list[Read] = []
        self._tests: dict[tuple[object, ...], tuple[str, tuple[object, ...]]] = {}

    def item(self, mapping: Mapping[str, Any], key: str) -> Any:
        """Read `mapping[key]`, or MISSING, and watch it."""
        value = mapping.get(key, MISSING)
        test = "{1} not in {0}" if value is MISSING else "{0}[{1}] is {2}"
        self._tests[id(mapping), "item", key] = test, (mapping, key, value)
        self.reads.append(Read("item", mapping, key, value))
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Read an attribute that runs no code, or MISSING, and watch it."""
        value = read(owner, name)
        plain = name.isidentifier() and not keyword.iskeyword(name) and value is not MISSING
        test = f"{{0}}.{name} is {{1}}" if plain else "read({0}, {2}) is {1}"
        self._tests[id(owner), "attribute", name] = test, (owner, value, name)
        self.reads.append(Read("attribute", owner, name, value))
        return value

    def contents(self, items: Collection[Any]) -> tuple[Any, ...]:
        """Read the items of a list or a set, and watch them."""
        self.reads.append(Read("contents", items, None, saved := self._watch(items)))
        return saved

    def entries(self, holder: Any, base: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Read the keys and values that a mapping, or a class, holds as a `base`."""
        mapping = vars(holder) if isinstance(holder, type) else holder
        keys = self._watch(mapping if type(mapping) is base else base.keys(mapping))
        values = self._watch(base.values(mapping)) if keys else ()
        self.reads.append(Read("entries", holder, base, (keys, values)))
        return keys, values

    def _watch(self, items: Collection[Any]) -> tuple[Any, ...]:
        saved = tuple(items)
        self._tests[id(items), "contents"] = (
            "same({0}, {1})" if saved else "not {0}",
            (items, saved),
        )
        return saved

    def mapping(self, holder: Mapping[Any, Any] | type) -> dict[Any, Any]:
        base = MappingProxyType if isinstance(holder, type) else type(holder)
        return dict(zip(*self.entries(holder, base), strict=True))

    def compile(self) -> Callable[[], bool]:
        """All the tests as one expression, which runs several times faster than a loop would."""
        if self.volatile or not self.complete:
            return lambda: False
        namespace: dict[str, Any] = {"same": same, "read": read}
        clauses = ["True"]
        for number, (test, operands) in enumerate(self._tests.values()):
            names = [f"_{number}_{position}" for position in range(len(operands))]
            namespace.update(zip(names, operands, strict=True))
            clauses.append(test.format(*names))
        return define("hold", _TEMPLATE.format(" and ".join(clauses)), namespace)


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
