"""Transactions: undo a failed edit, and tell observers about those that stand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagelift.editing.nodes import Node
    from stagelift.editing.tree import SymbolTree


@dataclass(frozen=True)
class Change:
    """What one edit did to one tree."""

    action: str  # the name of the method, such as "insert"
    tree: "SymbolTree"
    added: tuple["Node", ...]
    removed: tuple["Node", ...]
    changed: tuple["Node", ...]  # the other nodes of the statements that were rewritten


class History:
    """Shared by a tree and all its subtrees."""

    def __init__(self, announce: Callable[[Change], None]) -> None:
        self._announce = announce
        self._undo: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._depth = 0
        self.version = 0
        self.changes: list[Change] = []

    @contextmanager
    def transaction(self) -> Iterator[None]:
        steps, changes = len(self._undo), len(self.changes)
        self._depth += 1
        try:
            yield
        except BaseException:
            while len(self._undo) > steps:
                undo, arguments = self._undo.pop()
                undo(*arguments)
            del self.changes[changes:]
            raise
        finally:
            self._depth -= 1
            self.version += 1
        if not self._depth:
            done, self.changes = self.changes, []
            self._undo.clear()
            for change in done:
                self._announce(change)

    def on_undo(self, undo: Callable[..., object], *arguments: Any) -> None:
        self._undo.append((undo, arguments))

    def keep(self, target: object, *attributes: str) -> None:
        """Restore these attributes if the transaction fails."""
        self._undo += [(setattr, (target, name, getattr(target, name))) for name in attributes]

    def set(self, target: object, attribute: str, value: object) -> None:
        self.keep(target, attribute)
        setattr(target, attribute, value)

    def put(self, mapping: dict[Any, Any], key: object, value: object) -> None:
        if key in mapping:
            self.on_undo(mapping.__setitem__, key, mapping[key])
        else:
            self.on_undo(mapping.pop, key)
        mapping[key] = value
