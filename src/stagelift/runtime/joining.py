"""Finds the form that covers the values of two paths."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stagelift.runtime import containers, forms, numbers
from stagelift.runtime.journal import ABSENT, Content, attributes
from stagelift.runtime.session import current

MAX_OPTIONS = 256


@dataclass
class Joiner:
    """Joins forms. The result is `first` itself whenever that already covers `second`."""

    written: set[int]  # ids of the older objects, or of their `__dict__`, that were written
    loose: bool = False  # let arrays of different shapes be options
    in_loop: bool = False
    trips: int | None = None
    stacks: bool = False  # the items of a list, which cannot differ in size

    def join(self, first: forms.Form, second: forms.Form) -> forms.Form:
        if second is forms.NOTHING or (type(second) is forms.Same and second.value is ABSENT):
            return first
        if type(first) is forms.Same and first.value is ABSENT:
            return second
        if type(first) is forms.Same and forms.interchangeable(first.value, second.value):
            return first
        if type(second) is forms.Same and second.value is first.value and not self.in_loop:
            return second
        if joined := self._merge(first, second):
            return joined
        return self._options(first, second)

    def open(self, form: forms.Form, other: forms.Form) -> forms.Form:
        """Two older objects stay themselves; one that meets a new object may be copied."""
        opened = forms.expand(form)
        if opened is not form and isinstance(opened, forms.Node) and opened.originals:
            holders = form.value, attributes(form.value), current().backend.storage(form.value)
            if type(other) is forms.Same or not self.written.isdisjoint(map(id, holders)):
                return form
        return opened

    def _merge(self, first: forms.Form, second: forms.Form) -> forms.Form | None:
        """The form that covers both without a choice between them."""
        if type(first) is forms.Same and type(second) is forms.Same:
            if forms.interchangeable(first.value, second.value):
                return first
        a, b = self.open(first, second), self.open(second, first)
        if self.in_loop:
            a, b = forms.as_text(a, b), forms.as_text(b, a)
        if isinstance(a, forms.Scalar) and isinstance(b, forms.Scalar):
            return self._scalars(a, b, first)
        if isinstance(a, forms.Scalar | forms.Array) and isinstance(b, forms.Scalar | forms.Array):
            return self._arrays(a, b, first)
        if isinstance(a, forms.Node) and isinstance(b, forms.Node):
            if forms.is_list(a) and a.parts.key == b.parts.key:
                return self._lists(a, b, first)
            if a.parts.key == b.parts.key and len(a.children) == len(b.children):
                return self._node(a, b, first, self._children(a, b, len(a.children)))
            if _is_reordered(a, b):
                return None
        data = all(
            isinstance(form, forms.Scalar | forms.Array) or forms.is_collection(form)
            for form in (a, b)
        )
        if data and not self.loose:
            raise forms.Mismatch(a, b)
        if type(a.value) is Content or type(b.value) is Content:
            raise forms.Mismatch(a, b)
        return None

    def _scalars(self, a: forms.Scalar, b: forms.Scalar, first: forms.Form) -> forms.Form:
        kind = numbers.wider(a.kind, b.kind)
        types = numbers.in_order(a.types + b.types)
        bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
        if self.in_loop:  # Only the sign is kept, so that the bounds settle.
            bounds = (0 if bounds[0] >= 0 and kind is not float else -np.inf), np.inf
        if a is first and (types, bounds) == (a.types, a.bounds):
            return first
        return forms.Scalar(ABSENT, kind, bounds, types)

    def _arrays(
        self, a: forms.Scalar | forms.Array, b: forms.Scalar | forms.Array, first: forms.Form
    ) -> forms.Form | None:
        session = current()
        specs = [
            f.spec if isinstance(f, forms.Array) else session.scalar_spec(f.kind) for f in (a, b)
        ]
        spec = session.backend.common_spec(*specs)
        promoted = isinstance(a, forms.Scalar) or isinstance(b, forms.Scalar)
        if spec is None and not (promoted or self.loose or self.stacks):
            spec = session.backend.stretched(specs[0], specs[1], self.in_loop, self.trips)
        if spec is None:
            if promoted or self.loose:
                return None
            raise forms.Mismatch(a, b)
        number = self.numbers_in(*(f if isinstance(f, forms.Scalar) else f.number for f in (a, b)))
        if promoted and number and not forms.holds(spec, number):
            return None
        if a is first and isinstance(a, forms.Array) and a.spec == spec and a.number is number:
            return first
        return forms.Array(ABSENT, spec, number)

    def numbers_in(self, a: forms.Scalar | None, b: forms.Scalar | None) -> forms.Scalar | None:
        """For the paths on which an array is a number. A constant stays one, and needs no check."""
        if a is None or b is None or (a.types, a.bounds) == (b.types, b.bounds):
            return a or b
        joined = self._scalars(a, b, a)
        assert isinstance(joined, forms.Scalar)
        return joined

    def _children(self, a: forms.Node, b: forms.Node, count: int) -> list[forms.Form]:
        joined = []
        for i in range(count):
            try:
                joined.append(self.join(a.children[i], b.children[i]))
            except forms.Mismatch as mismatch:
                names = getattr(a.parts.key, "names", None)
                keyed = not names or issubclass(a.parts.key.kind, dict)  # type: ignore[attr-defined]
                name = names[i] if names else i
                mismatch.path = (f"[{name!r}]" if keyed else f".{name}") + mismatch.path
                raise
        return joined

    def _node(
        self, a: forms.Node, b: forms.Node, first: forms.Form, children: list[forms.Form]
    ) -> forms.Form:
        new = tuple(o for o in b.originals if all(o is not known for known in a.originals))
        unchanged = len(children) == len(a.children) and all(
            child is old for child, old in zip(children, a.children, strict=True)
        )
        if unchanged and not new and (a is first or not containers.is_mutable(a.value)):
            return first
        return forms.Node(ABSENT, a.parts, children, a.originals + new)

    def _lists(self, a: forms.Node, b: forms.Node, first: forms.Form) -> forms.Form:
        fixed = min(forms.fixed_length(a), forms.fixed_length(b))
        children = self._children(a, b, fixed)
        (mine, capacity), (theirs, wanted) = forms.split_tail(a, fixed), forms.split_tail(b, fixed)
        if mine or theirs:
            element: forms.Form = forms.NOTHING
            for form in mine + theirs:
                element = replace(self, stacks=True).join(element, form)
            old = a.children[-1] if len(mine) == 1 else None
            growth = old.growth if isinstance(old, forms.Run) else 0
            if forms.has_list_tensors():
                capacity = math.inf
            elif (limit := getattr(a.parts.key, "extra", None)) is not None:
                capacity = limit - fixed
            elif not self.in_loop:
                capacity = max(capacity, wanted)
            elif wanted - capacity > growth:
                if self.trips is None:
                    raise forms.Mismatch(a, b, _UNBOUNDED_LIST)
                capacity, growth = (
                    capacity + (wanted - capacity - growth) * self.trips,
                    wanted - capacity,
                )
            if isinstance(old, forms.Run) and (element, capacity) == (old.element, old.capacity):
                children.append(old)
            else:
                children.append(forms.Run(ABSENT, element, capacity, growth))
        return self._node(a, b, first, children)

    def _with_likes_absorbed(self, options: list[forms.Form], node: forms.Node) -> list[forms.Form]:
        """`layout` takes any option of the right structure to cover `node`, so keep only one."""
        joined: forms.Form = node
        kept = []
        for other in options:
            is_like = isinstance(other, forms.Node) and other.parts.key == node.parts.key
            if is_like and other is not node and (merged := self._merge(joined, other)):
                joined = merged
            else:
                kept.append(other)
        return [joined if other is node else other for other in kept]

    def _options(self, first: forms.Form, second: forms.Form) -> forms.Form:
        known = forms.alternatives(first)
        options = list(known)
        for option in forms.alternatives(second):
            for i, form in enumerate(options):
                if merged := self._merge(form, option):
                    options[i] = merged
                    if isinstance(merged, forms.Node) and merged is not form:
                        options = self._with_likes_absorbed(options, merged)
                    break
            else:
                options.append(option)
        if isinstance(first, forms.Options) and options == known:
            return first
        if len(options) > MAX_OPTIONS:
            raise forms.Mismatch(first, second)
        return forms.Options(ABSENT, options, []) if len(options) > 1 else options[0]


_UNBOUNDED_LIST = (
    "bound the loop with `stagelift.loop_options(max_iterations=...)` as its first statement, "
    "or keep a running total in place of the list."
)


def _is_reordered(a: forms.Node, b: forms.Node) -> bool:
    keys: Any = a.parts.key, b.parts.key
    are_dicts = all(getattr(key, "kind", None) is dict for key in keys)
    held = Content in (type(a.value), type(b.value))  # One dict cannot be a choice of two.
    return are_dicts and not held and set(keys[0].names) == set(keys[1].names)
