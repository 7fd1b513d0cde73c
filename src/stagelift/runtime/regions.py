"""Traces one staged region, undoes what it wrote, and keeps the forms of those writes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from stagelift.runtime import aliasing, choices, failures, forms, numbers
from stagelift.runtime.backend import Graph, Spec, Tensor, Tensors
from stagelift.runtime.journal import (
    ABSENT,
    ClassSlot,
    ContentSlot,
    EntrySlot,
    Journal,
    Slot,
    Variable,
)
from stagelift.runtime.session import NoValue, Region, current, refuse

RESULT, FAILURE = "the result", "the failure code"


class Need(Enum):
    DEAD = "no later code reads it"
    LIVE = "later code may read it"
    CAPTURED = "only a closure may read it"


class Variables:
    """The local variables that a region may assign. By default there are none."""

    slots: Sequence[Slot] = ()

    def need(self, slot: Slot) -> Need:
        """Asked at the end of a region, with its writes in place."""
        return Need.LIVE


class Outcome:
    """What one run of a region gives: a form for each slot that it wrote, and for its result.

    The other keys of `forms` are RESULT, FAILURE and the numbers of failures with values to show.
    """

    def __init__(
        self,
        body: Callable[[Tensors], Any],
        region: Region,
        variables: Variables,
        inputs: Sequence[Spec] | None = (),
    ) -> None:
        """With `inputs` None, the body promises to add nothing to the graph and is not traced."""
        assert region.journal is not None
        self.region, self.journal = region, region.journal
        self.forms: dict[Any, forms.Form] = {}
        self.needs: dict[Slot, Need] = {}
        self.failed = False  # every path through it ends in a run-time error
        self.tensors: Tensors = []
        self.graph: Graph | None = None
        if inputs is None:
            self._run(body, [], variables)
        else:
            region.is_traced = True
            self.graph = current().backend.trace(lambda t: self._run(body, t, variables), inputs)

    def _run(
        self, body: Callable[[Tensors], Any], inputs: Tensors, variables: Variables
    ) -> Tensors:
        session, journal = current(), self.journal
        with session.enter(self.region):
            try:
                for slot in (*variables.slots, session.raised):
                    journal.watch(slot)
                try:
                    with failures.deferring():
                        result = body(inputs)
                except NoValue:
                    result, self.failed = ABSENT, session.raised.get() is None
                self._record(result, variables)
            finally:
                journal.undo()
        unique = {id(t): t for form in self.forms.values() for t in forms.tensors_in(form)}
        self.tensors = list(unique.values())
        return self.tensors

    def _record(self, result: Any, variables: Variables) -> None:
        journal, region = self.journal, self.region
        aliasing.check_copies()
        if (changed := journal.changed_opaque()) is not None:
            raise refuse(
                f"an object from outside a staged region, of type {type(changed).__name__}, is "
                "changed inside it",
                "use the framework's own arrays, or change it through `stagelift.host_call`.",
            )
        self.needs = {slot: variables.need(slot) for slot in variables.slots}
        values: dict[Any, Any] = {RESULT: result}
        if not self.failed:
            for slot, _, new in journal.changes():
                if slot.key not in current().backend.bookkeeping:
                    values[slot] = ABSENT if self.needs.get(slot) is Need.DEAD else new
        if type(region.failure) is not int:
            values[FAILURE] = numbers.Number(region.failure, int)
        elif region.failure:
            values[FAILURE] = region.failure
        values.update(region.shown)
        self.forms = {key: forms.describe(value, journal) for key, value in values.items()}

    def form(self, key: Any, before: forms.Form) -> forms.Form:
        """The form that this run leaves in `key`, where `before` is what was there."""
        if key in self.forms:
            return self.forms[key]
        if isinstance(key, Slot) and (self.failed or self.needs.get(key) is Need.DEAD):
            return forms.NOTHING
        return before

    def written(self) -> set[int]:
        return {id(key.holder) for key in self.forms if isinstance(key, Slot)}

    def resolver(self, outputs: Tensors) -> Callable[[Tensor], Tensor]:
        """Maps the tensors in `forms` to those of one replay of the graph."""
        replayed = dict(zip(map(id, self.tensors), outputs, strict=True))
        return lambda tensor: replayed.get(id(tensor), tensor)


def form_before(key: Any) -> forms.Form:
    if isinstance(key, Slot):
        return forms.Same(key.get())
    return forms.Same(0) if key is FAILURE else forms.NOTHING


def label(key: Any) -> str:
    return key.label if isinstance(key, Slot) else str(key)


def mismatch_error(key: Any, mismatch: forms.Mismatch, first: str, second: str) -> tuple[str, str]:
    """The cause and remedy, where `first` and `second` say when each form arose."""
    where = f" at `{mismatch.path}`" if mismatch.path else ""
    cause = (
        f"{label(key)}{where} is {forms.show(mismatch.first)} {first}, "
        f"but {forms.show(mismatch.second)} {second}"
    )
    if isinstance(key, ContentSlot) and isinstance(key.holder, dict):
        return cause, "give the dict all of its keys before the staged code."
    remedy = "give it one shape and structure on every path: pad to a fixed size and keep a length."
    return cause, mismatch.remedy or remedy


def commit(values: dict[Any, Any]) -> Any:
    """Write merged values into the enclosing region, and return the result among them."""
    session = current()
    for key, value in values.items():
        if isinstance(key, Slot):
            if value is not ABSENT:
                write(key, value)
        elif key is FAILURE:
            failures.record(numbers.test_of(value))
        elif key is not RESULT:
            session.regions[-1].shown[key] = value
    return values.get(RESULT)


def variable(label: str, value: Any) -> Variable:
    """New state of the runtime's own, which has no past for the open region to restore."""
    made = Variable(label, value)
    if (journal := current().journal) is not None:
        journal.born[id(made.holder)] = made.holder
    return made


def write(slot: Slot, value: Any) -> None:
    journal: Journal | None = current().journal
    if journal is not None:
        journal.watch(slot)
    else:
        current().written[slot] = None
    if type(slot) is ContentSlot and forms.Segment in map(type, value.values):
        if type(slot.holder) not in (list, deque) or id(slot.holder) in current().wrapped:
            raise refuse(
                "the length of a list depends on a traced value, but it is a subclass of `list` "
                "or a module's attribute, which code that is not converted reads",
                "collect the items in a plain, local list.",
            )
    if type(value) is choices.Choice and isinstance(slot, EntrySlot | ClassSlot):
        current().interpret_all = True  # Only staged code checks that an attribute is there.
    slot.set(value)
