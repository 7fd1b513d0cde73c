"""Write to the places that a fingerprint has read: globals, cells, attributes and items."""

from collections import OrderedDict
from typing import Any

from stagelift.identity.guards import MISSING, read, same


def is_same(kind: str, first: Any, second: Any) -> bool:
    if kind == "entries":
        return all(map(same, first, second))
    return same(first, second) if kind == "contents" else first is second


def write(kind: str, holder: Any, key: Any, value: Any = MISSING) -> None:
    """The opposite of `guards.content_of`. It runs none of the holder's own methods."""
    if kind == "contents":
        if isinstance(holder, list):
            return list.__setitem__(holder, slice(None), value)
        set.clear(holder)
        return set.update(holder, value)
    if kind == "entries":
        return _write_entries(holder, key, *value)
    if kind == "item":
        mapping: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        if value is MISSING:
            return mapping.pop(holder, key, None)  # type: ignore[no-any-return]
        return mapping.__setitem__(holder, key, value)  # type: ignore[no-any-return]
    base: Any = type if isinstance(holder, type) else object
    if value is not MISSING:
        base.__setattr__(holder, key, value)
    elif read(holder, key) is not MISSING:
        base.__delattr__(holder, key)
    return None


def _write_entries(holder: Any, base: Any, keys: Any, values: Any) -> None:
    wanted = dict(zip(keys, values, strict=True))
    if isinstance(holder, type):
        for key in [*vars(holder), *keys]:
            if (value := wanted.get(key, MISSING)) is not vars(holder).get(key, MISSING):
                write("attribute", holder, key, value)
        return
    for key in [key for key in base.keys(holder) if key not in wanted]:
        base.__delitem__(holder, key)
    # Clearing is left for a new order, as another thread may be reading these globals.
    if list(base.keys(holder)) != list(keys[: len(holder)]):
        base.clear(holder)
    for key, value in wanted.items():
        base.__setitem__(holder, key, value)
