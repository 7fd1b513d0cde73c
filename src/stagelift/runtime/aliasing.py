"""Objects that Python shares between names on some paths, but that the graph has to copy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from stagelift.runtime import containers, forms, host_arrays, layout
from stagelift.runtime.journal import IMMUTABLE, Content, Journal, children, same_value
from stagelift.runtime.session import Staged, current, here, refuse

_REMEMBERED = 32  # of the objects that a value may be, so that long chains stay linear


@dataclass
class Copy:
    """An object that is a copy in the graph but an alias in Python, and so must not change."""

    value: Any
    content: list[Any]
    origin: layout.Origin

    def is_changed(self) -> bool:
        if type(self.value) is np.ndarray:
            return bool(self.value.tobytes() != self.content[0].tobytes())
        now = Content(list, None, tuple(children(self.value)))
        return not same_value(now, Content(list, None, tuple(self.content)))


def note_merged(value: Any, sources: list[forms.Form], journals: list[Journal]) -> None:
    """Remember the objects that a merged array or container stands for."""
    session = current()
    if type(value) in IMMUTABLE or isinstance(value, Staged | Content):
        return
    objects = [form.value for form in sources if type(form.value) not in IMMUTABLE]
    sharing = []
    for array in objects:
        if type(array) is np.ndarray and array is not value and array.flags.writeable:
            session.copies.append(Copy(array, [array.copy()], layout.Origin("a value", here())))
            if all(id(array) not in j.owned and id(array) not in j.born for j in journals):
                sharing.append(array)
        elif host_arrays.is_stand_in(array) and array is not value:
            sharing.append(array)
    if sharing:
        host_arrays.note_stand_in(value, *sharing)
    objects = [one for old in objects for one in session.merged.get(id(old), [old])]
    if all(old is not value for old in objects):
        session.merged[id(value)] = [value, *objects[:_REMEMBERED]]


def check_copies() -> None:
    for copy in current().copies:
        if copy.is_changed():
            location = copy.origin.location
            raise refuse(
                f"{copy.origin.label} is a {type(copy.value).__name__} that has another name on "
                "some paths only, and it is changed afterwards",
                "copy it where the second name is given, or build a new one in place of "
                "changing it.",
                [location] if location else None,
            )


def shared_objects(merged: list[tuple[forms.Form, list[forms.Form]]], journal: Journal) -> set[int]:
    """The ids of originals that have other names, and of the nodes that copy an object twice."""
    shared: set[int] = set()
    seen: dict[tuple[int, int], forms.Form] = {}

    def visit(target: forms.Form, source: forms.Form, path: int) -> None:
        if not isinstance(target, forms.Node):
            return
        shared.update(id(o) for o in target.originals if id(o) not in journal.owned)
        source = forms.expand(source)
        if isinstance(source, forms.Node):
            if containers.is_mutable(source.value):
                other = seen.setdefault((path, id(source.value)), target)
                if other is not target:
                    shared.update((id(other), id(target)))
            for child, given in zip(target.children, source.children, strict=False):
                visit(child, given, path)

    for target, sources in merged:
        for path, source in enumerate(sources):
            visit(target, source, path)
    return shared
