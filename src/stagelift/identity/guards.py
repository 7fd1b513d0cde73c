"""A quick test that every place which a digest was read from still holds the same object."""

import keyword
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

MISSING: Any = object()


def _read(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty cell raises ValueError.
        return MISSING


def _same(items: Collection[object], saved: tuple[object, ...]) -> bool:
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


class Guards:
    def __init__(self) -> None:
        self.complete = True  # False once a value was read that can change unseen, like an array
        self._tests: dict[tuple[object, ...], tuple[str, tuple[object, ...]]] = {}

    def item(self, mapping: Mapping[str, Any], key: str) -> Any:
        """Read `mapping[key]`, or MISSING, and watch it."""
        value = mapping.get(key, MISSING)
        test = "{1} not in {0}" if value is MISSING else "{0}[{1}] is {2}"
        self._tests[id(mapping), "item", key] = test, (mapping, key, value)
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Read an attribute that runs no code, or MISSING, and watch it."""
        value = _read(owner, name)
        plain = name.isidentifier() and not keyword.iskeyword(name) and value is not MISSING
        test = f"{{0}}.{name} is {{1}}" if plain else "read({0}, {2}) is {1}"
        self._tests[id(owner), "attribute", name] = test, (owner, value, name)
        return value

    def contents(self, items: Collection[Any]) -> tuple[Any, ...]:
        """Read the items of a collection or a live view of one, and watch them."""
        saved = tuple(items)
        self._tests[id(items), "contents"] = (
            "same({0}, {1})" if saved else "not {0}",
            (items, saved),
        )
        return saved

    def mapping(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        keys = self.contents(mapping)
        return dict(zip(keys, self.contents(mapping.values()), strict=True)) if keys else {}

    def compile(self) -> Callable[[], bool]:
        """All the tests as one expression, which runs several times faster than a loop would."""
        if not self.complete:
            return lambda: False
        namespace: dict[str, Any] = {"same": _same, "read": _read}
        clauses = ["True"]
        for number, (test, operands) in enumerate(self._tests.values()):
            names = [f"_{number}_{position}" for position in range(len(operands))]
            namespace.update(zip(names, operands, strict=True))
            clauses.append(test.format(*names))
        exec(_TEMPLATE.format(" and ".join(clauses)), namespace)
        hold: Callable[[], bool] = namespace["hold"]
        return hold


_TEMPLATE = """
def hold():
    try:
        return {}
    except (LookupError, AttributeError, ValueError, RuntimeError):
        return False
"""
