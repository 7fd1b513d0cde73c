"""Staged loops: finds the state that a loop carries, and puts the loop in the graph."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stagelift.runtime import (
    aliasing,
    branching,
    choices,
    forms,
    host_arrays,
    joining,
    layout,
    numbers,
    regions,
)
from stagelift.runtime.backend import Body, Spec, Tensor, Tensors
from stagelift.runtime.journal import ABSENT, UNBOUND, Slot, attributes
from stagelift.runtime.regions import FAILURE, RESULT, Need, Outcome, Variables
from stagelift.runtime.session import NoValue, Region, both, current, here, negate, refuse, unfailed

MAX_PASSES = 24


class LoopOptions(NamedTuple):
    max_iterations: Any = None  # an int, which may be traced
    unroll: bool | None = None
    invariants: Sequence[tuple[Tensor, Spec]] = ()  # types to start from, for first values


class LoopVariables(Variables):
    counters: Sequence[Slot] = ()  # numbers, and tuples of tensors, that every trip surely changes

    def need_at_start(self, slot: Slot) -> Need:
        return Need.LIVE


class _Peel(Exception):
    """The first trip changes the structure of the state, and so runs before the loop."""


@dataclass
class Loop:
    """`while go: go = step()`, with `go` a test."""

    step: Callable[[], Any]
    variables: LoopVariables
    site: Hashable
    bound: int | None = None  # a limit on the trips
    exact: bool = False  # it makes `bound` trips unless something stops it
    may_stop: bool = False  # set by `step`, when an exit is traced
    may_promote: Callable[[Any], bool] = lambda key: True
    invariants: Sequence[tuple[Tensor, Spec]] = ()

    def run(self, go: Any, may_peel: bool = True) -> None:
        if go is False:
            return
        try:
            carried, outcome = self._settle(may_peel)
        except _Peel:
            if self.bound is not None:
                self.bound -= 1

            def peeled() -> None:
                self.run(self.step(), may_peel=False)

            if go is True and current().attempts:  # If it fails, Python makes this trip again.
                branching.atomically(peeled, self.variables)
            else:
                skip = branching.constant(None)
                branching.branch(go, peeled, skip, self.variables, after_loop=True)
        else:
            self._emit(go, carried, outcome)

    def _joiner(self, outcome: Outcome) -> joining.Joiner:
        return joining.Joiner(outcome.written(), in_loop=True, trips=self.bound)

    def _first_guess(self) -> dict[Slot, forms.Form]:
        """A right guess saves a trace, and so keeps nested loops from doubling per level."""
        session, guess = current(), dict[Slot, forms.Form]()
        known = session.loop_guesses.get(self.site, {})
        joiner = joining.Joiner(set(), in_loop=True)
        for slot in self.variables.slots:
            form = forms.expand(forms.Same(slot.get()))
            if self.variables.need_at_start(slot) is Need.DEAD:
                continue
            earlier = known.get(slot.label)
            if isinstance(form, forms.Array) and session.backend.is_tensor(form.value):
                given = (spec for tensor, spec in self.invariants if tensor is form.value)
                spec = session.backend.common_spec(form.spec, next(given, form.spec))
                number = form.number and joiner.numbers_in(
                    form.number, getattr(earlier, "number", None)
                )
                guess[slot] = forms.Array(ABSENT, spec or form.spec, number)
            elif isinstance(form, forms.Node) and slot in self.variables.counters:
                guess[slot] = forms.describe(form.value, session.new_journal())
            elif isinstance(form, forms.Scalar) and (
                slot in self.variables.counters or earlier or type(form.value) is numbers.Number
            ):
                guess[slot] = joiner.join(forms.Same(form.value), _abstract(form))
                if earlier and not layout.specs(earlier)[0].shape and form.kind is not bool:
                    guess[slot] = joiner.join(guess[slot], earlier)
        return guess

    def _settle(self, may_peel: bool) -> tuple[dict[Slot, forms.Form], Outcome]:
        """Trace the body until the state that it is given covers the state that it leaves."""
        carried, changed = self._first_guess(), None
        for _ in range(MAX_PASSES):
            outcome = self._trace(carried)
            if replaced := self._outlived(carried, outcome):
                carried |= replaced
                continue
            joiner, changed = self._joiner(outcome), None
            for slot in [key for key in carried | outcome.forms if isinstance(key, Slot)]:
                need = self._need_at_start(slot)
                if need is Need.DEAD:
                    continue
                before = carried.get(slot) or forms.Same(slot.get())
                after = outcome.form(slot, forms.Same(slot.get()))
                if type(before.value) is choices.Unusable:
                    continue
                try:
                    joined = joiner.join(before, after)
                except forms.Mismatch as mismatch:
                    if may_peel and not mismatch.remedy:
                        raise _Peel from None
                    cause, remedy = regions.mismatch_error(
                        slot, mismatch, "before a trip of this loop", "after it"
                    )
                    if need is not Need.CAPTURED:
                        raise refuse(cause, remedy) from None
                    joined = forms.Same(choices.Unusable(f"in the loop at {here()}, {cause}"))
                if joined is not before:
                    if may_peel and _replaced(before, after, joined):
                        raise _Peel
                    self._check_promotion(slot, before, joined)
                    carried[slot], changed = joined, slot
            if changed is None:
                current().loop_guesses[self.site] = {
                    slot.label: form
                    for slot, form in carried.items()
                    if isinstance(form, forms.Scalar | forms.Array)
                }
                return carried, outcome
        assert changed is not None
        raise refuse(
            f"{changed.label} is a new Python value after every trip of this staged loop",
            "carry only numbers, arrays and containers of them, or a few fixed values.",
        )

    def _outlived(
        self, carried: dict[Slot, forms.Form], outcome: Outcome
    ) -> dict[Slot, forms.Form]:
        """Variables whose object a trip changes and then replaces, as in `h.append(x); h = h[1:]`.

        Nothing else has that object, so the loop can carry a copy, and its last change is lost.
        """
        found, joiner = (
            dict[Slot, forms.Form](),
            joining.Joiner(set(), in_loop=True, trips=self.bound),
        )
        for slot, after in outcome.forms.items():
            if isinstance(slot, Slot) and slot not in carried and isinstance(after, forms.Node):
                old = slot.get()
                is_written = not outcome.written().isdisjoint(map(id, (old, attributes(old))))
                if is_written and id(old) in outcome.journal.owned:
                    with contextlib.suppress(forms.Mismatch):
                        joined = joiner.join(forms.Same(old), after)
                        if isinstance(joined, forms.Node):
                            self._check_promotion(slot, forms.Same(old), joined)
                            found[slot] = replace(joined, originals=())
        return found

    def _need_at_start(self, slot: Slot) -> Need:
        if slot is current().raised:
            return Need.DEAD
        return self.variables.need_at_start(slot) if slot in self.variables.slots else Need.LIVE

    def _check_promotion(self, key: Any, before: forms.Form, joined: forms.Form) -> None:
        if not self.may_promote(key) and _promotes(before, joined):
            raise refuse(f"{regions.label(key)} is Python state of this loop", "unroll it.")

    def _trace(self, carried: dict[Slot, forms.Form]) -> Outcome:
        session = current()
        region = Region(session.new_journal(), is_loop=True)
        origin = here()

        def body(inputs: Tensors) -> Any:
            region.test, tensors = inputs[0], iter(inputs[1:])
            for slot, form in carried.items():
                aliased = {id(o) for o in getattr(form, "originals", ())}
                if region.journal is not None:
                    region.journal.watch(slot)
                    aliased -= region.journal.owned
                value = layout.build(form, tensors, layout.Origin(slot.label, origin), aliased)
                if host_arrays.is_stand_in(first := slot.get()):
                    host_arrays.note_stand_in(value, first)
                slot.set(value)
            session.raised.set(None)
            return numbers.from_test(both(self.step(), unfailed(region.failure)))

        specs = [spec for form in carried.values() for spec in layout.specs(form)]
        return Outcome(body, region, self.variables, [session.scalar_spec(bool), *specs])

    def _emit(self, go: Any, carried: dict[Slot, forms.Form], outcome: Outcome) -> None:
        session = current()
        backend, joiner = session.backend, joining.Joiner(outcome.written(), loose=True)
        go_form = forms.Scalar(ABSENT, bool, (0, 1), (bool,))
        result = outcome.forms[RESULT]
        # key -> (its form in the graph, before the loop, after a trip)
        state: dict[Any, tuple[forms.Form, forms.Form, forms.Form]] = {}
        for slot, form in carried.items():
            before: forms.Form = forms.Same(slot.get())
            state[slot] = form, before, outcome.form(slot, before)
        for key, after in outcome.forms.items():
            if key is RESULT or key in state:
                continue
            # A trip never reads these, so their first value matters only if no trip is made.
            before = regions.form_before(key)
            if isinstance(key, Slot) and self._need_at_start(key) is not Need.DEAD:
                continue
            dead = key in self.variables.slots and self.variables.need(key) is Need.DEAD
            if key is not FAILURE and (go is True or dead):
                before = forms.NOTHING
            state[key] = joiner.join(before, after), before, after
            self._check_promotion(key, forms.Same(None), state[key][0])
        specs = layout.specs(go_form) + [s for f, _, _ in state.values() for s in layout.specs(f)]
        read = 1 + sum(len(layout.specs(form)) for form in carried.values())
        first = [leaf for f, before, _ in state.values() for leaf in layout.leaves(before, f)]
        later = [leaf for f, _, after in state.values() for leaf in layout.leaves(after, f)]
        later.insert(0, False if result.value is ABSENT else numbers.test_of(result.value))

        def finish(replayed: Tensors) -> Tensors:
            resolve = outcome.resolver(replayed)
            return [layout.realize(*pair, resolve) for pair in zip(later, specs, strict=True)]

        body = Body(outcome.graph, finish, read)
        start = list(map(layout.realize, [both(go, session.active()), *first], specs))
        stops = self.may_stop or FAILURE in state or session.raised in state
        if self.exact and self.bound is not None and go is True and not stops:
            finished = backend.repeat(body, start, self.bound)
        else:
            finished = backend.while_loop(body, start, self.bound)
        tensors: Iterator[Any] = map(backend.convert, finished[1:], specs[1:])
        pairs = [(form, [before, after]) for form, before, after in state.values()]
        shared, location = aliasing.shared_objects(pairs, outcome.journal), here()
        values = {
            key: layout.build(
                form, tensors, layout.Origin(regions.label(key), location, True), shared
            )
            for key, (form, _, _) in state.items()
        }
        for key, (_, *sources) in state.items():
            aliasing.note_merged(values[key], sources, [outcome.journal])
        regions.commit(values)
        if result.value is ABSENT and go is True:
            raise NoValue


def search(size: Any, matches: Callable[[Any], Any]) -> Any:
    """`any(matches(i) for i in range(size))`, for a traced size."""
    position, found = regions.variable("a position", 0), regions.variable("a match", False)
    variables = LoopVariables()
    variables.slots = variables.counters = position, found

    def step() -> Any:
        regions.write(found, matches(position.get()))
        regions.write(position, position.get() + 1)
        return both(negate(branching.truth(found.get())), branching.truth(position.get() < size))

    Loop(step, variables, search).run(branching.truth(size > 0))
    return found.get()


def _abstract(form: forms.Scalar) -> forms.Scalar:
    return forms.Scalar(ABSENT, form.kind, form.bounds, form.types)


def _replaced(before: forms.Form, after: forms.Form, joined: forms.Form) -> bool:
    """Whether a trip surely leaves another kind of value, as when `best = None` is first set."""
    if isinstance(joined, forms.Node) and len(joined.children) == len(
        getattr(after, "children", ())
    ):
        opened = forms.expand(before)
        assert isinstance(after, forms.Node)
        return any(map(_replaced, getattr(opened, "children", ()), after.children, joined.children))
    if isinstance(joined, forms.Array):
        return _is_cast(before, joined)
    if not isinstance(joined, forms.Options) or len(forms.alternatives(before)) > 1:
        return False
    data = isinstance(after, forms.Array | forms.Scalar | forms.Node)
    return data and before.value is not UNBOUND


def _is_cast(before: forms.Form, joined: forms.Array) -> bool:
    """Whether the first trip would compute in another dtype than Python's does."""
    first = forms.expand(before)
    is_firm = isinstance(first, forms.Array) and not first.spec.weak
    return is_firm and first.spec.dtype != joined.spec.dtype  # type: ignore[union-attr]


def _promotes(before: forms.Form, joined: forms.Form) -> bool:
    """Whether carrying `joined` makes traced what is Python in `before`."""
    if joined is before or type(joined) is forms.Same:
        return False
    if isinstance(joined, forms.Array):
        return isinstance(before.value, np.ndarray | np.generic) or _is_cast(before, joined)
    opened = forms.expand(before)
    if isinstance(joined, forms.Node):
        olds = getattr(opened, "children", [forms.Same(None)] * len(joined.children))
        return len(olds) != len(joined.children) or any(map(_promotes, olds, joined.children))
    return type(before) is forms.Same and type(before.value) is not numbers.Number
