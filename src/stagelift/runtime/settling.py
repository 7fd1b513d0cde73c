"""Replaces stand-ins by plain tensors, in what a framework gets back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stagelift.errors import Location
from stagelift.runtime import (
    boundary,
    branching,
    choices,
    containers,
    failures,
    forms,
    layout,
    numbers,
    text,
)
from stagelift.runtime.backend import Spec
from stagelift.runtime.journal import IMMUTABLE, UNBOUND, Journal, Slot
from stagelift.runtime.session import current, read, refuse


class Settler:
    """Replaces stand-ins: in place inside mutable objects, and by rebuilding the others."""

    def __init__(self, location: Callable[[], Location], strict: bool = True) -> None:
        self.location, self.strict, self.seen = location, strict, dict[int, Any]()

    def settle_slot(self, slot: Slot) -> None:
        old = slot.get()
        if (new := self.settle(old, slot.label)) is not old:
            slot.set(new)

    def settle(self, value: Any, label: str) -> Any:
        kind = type(value)
        if kind is numbers.Number:
            return value.tensor
        if kind is choices.Choice:
            return self._collapse(value, label)
        if self.strict and (kind is forms.Segment or text.is_deferred(value)):
            what = "a list whose length" if kind is forms.Segment else "a string whose text"
            self._refuse(f"{label} is {what} depends on a traced value, so its shape would too")
        if (
            kind in IMMUTABLE
            or id(value) in self.seen
            or boundary.is_tensor(value)
            or kind is text.Text
        ):
            return value
        self.seen[id(value)] = value
        if boundary.closure_slots(value):
            for slot in boundary.closure_slots(value):
                self.settle_slot(slot)
        elif containers.is_mutable(value):
            slots = Journal(None)
            if boundary.is_users(value):
                slots.touch(value)
            for slot in slots.before:
                self.settle_slot(slot)
        elif parts := containers.split(value):
            inside = [self.settle(child, label) for child in parts.children]
            if any(new is not old for new, old in zip(inside, parts.children, strict=True)):
                del self.seen[id(value)]
                return parts.rebuild(inside)
        return value

    def _refuse(self, cause: str) -> None:
        remedy = "return arrays of one shape and structure on every path: pad, and return a length."
        raise refuse(cause, remedy, [self.location()])

    def _collapse(self, choice: choices.Choice, label: str) -> Any:
        """A path that has no value to give fails when it is taken."""
        options, origin = choices.options_of(choice), choice._origin
        references = current().backend.references
        if self.strict and any(issubclass(type(value), references) for _, value in options):
            return self.settle(choices.dispatch(choice, read), label)
        valued = [pair for pair in options if pair[1] is not None and pair[1] is not UNBOUND]
        if self.strict and all(numbers.kind_of(value) for _, value in options):  # as of an IntEnum
            return self.settle(choices.dispatch(choice, lambda value: value + 0), label)
        if len(options) > 1 and (spec := _common_scalar([value for _, value in options])):
            convert = current().backend.convert
            return choices.dispatch(choice, lambda value: convert(numbers.test_of(value), spec))
        if self.strict and len(options) > 1 and {type(v) for _, v in options} in ({list}, {dict}):
            copy = functools.partial(_copy_like, options[0][1])
            return self.settle(choices.dispatch(choice, copy), label)
        if self.strict and len(valued) == len(options) == 2 and _can_stretch(*valued):
            return choices.dispatch(choice, lambda value: value)
        if len(valued) > 1 and origin.after_loop:  # A number that only no trip at all leaves.
            valued = [pair for pair in valued if not numbers.kind_of(pair[1])] or valued
        if len(valued) != 1:
            if not self.strict:
                return choice
            raise refuse(
                f"{origin.describe(options)}, and a graph's outputs have one type",
                "give it arrays of one shape and structure on every path.",
                [origin.location or self.location()],
            )
        if not self.strict:
            return choice
        others = branching.any_of(test for test, value in options if value is not valued[0][1])
        error = ValueError(f"{label} has no array to give on the path taken")
        failures.fail_if(others, error, origin.location)
        return self.settle(valued[0][1], label)


def _common_scalar(values: list[Any]) -> Spec | None:
    """The type of an output that is a number on some paths, and a narrower array on others."""
    found = [forms.expand(forms.Same(value)) for value in values]
    if not all(isinstance(form, forms.Scalar | forms.Array) for form in found):
        return None
    first, *others = (layout.specs(form)[0]._replace(weak=False) for form in found)
    common: Spec | None = first
    for spec in others:
        common = common and current().backend.common_spec(common, spec)
    return common if common and not common.shape else None


def _can_stretch(*options: tuple[Any, Any]) -> bool:
    """Whether two arrays fit one output whose size is known only when the graph runs."""
    backend = current().backend
    specs = [backend.spec(value) for _, value in options if backend.is_tensor(value)]
    return len(specs) == 2 and backend.stretched(specs[0], specs[1], False, None) is not None


def _copy_like(first: Any, value: Any) -> Any:
    """A new list, or a new dict with its keys in one order, which merges with its like."""
    same_keys = type(value) is dict and value.keys() == first.keys()
    result = {key: value[key] for key in first} if same_keys else value.copy()
    if (journal := current().journal) is not None:
        journal.born[id(result)] = result
    return result
