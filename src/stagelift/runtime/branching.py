"""Staged branches, and the truth of values."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from stagelift.runtime import aliasing, choices, forms, joining, layout, numbers, regions, sequences
from stagelift.runtime.backend import Body, Spec, Tensor, Tensors
from stagelift.runtime.journal import ABSENT, IMMUTABLE, Slot
from stagelift.runtime.session import (
    NoValue,
    Region,
    both,
    current,
    either,
    here,
    local,
    negate,
    refuse,
)

T = TypeVar("T")
Thunk = Callable[[], Any]


class Inert:
    """An arm that adds nothing to the graph, and so need not be traced."""

    def __init__(self, function: Thunk) -> None:
        self.function = function

    def __call__(self) -> Any:
        return self.function()


def constant(value: Any) -> Inert:
    return Inert(lambda: value)


def touch(value: T) -> T:
    """Call before anything may change `value`."""
    session = local.session
    if session is not None and session.journal and not session.backend.is_tensor(value):
        if (stored := session.backend.storage(value)) is not value:
            session.wrapped[id(stored)] = stored
        session.journal.touch(stored)
    return value


def made(value: Any) -> Any:
    """Note an object that nothing else refers to as new, so that it is not carried as state."""
    session = local.session
    if session is not None and session.journal is not None and type(value) not in IMMUTABLE:
        if sys.getrefcount(value) <= _references(object()):
            session.journal.adopt(value)
    return value


def _references(argument: object) -> int:
    """A debugger, Dynamo's hook on frames or another Python adds as much here as in `made`."""
    return sys.getrefcount(argument)


def truth(value: Any) -> Any:
    """The test that `if value:` makes: a Python bool or a 0-d bool tensor."""
    session, kind = local.session, type(value)
    if kind is bool or session is None:
        return bool(value)
    if kind is numbers.Number:
        test = numbers.test_of(value if value.kind is bool else value != 0)
    elif kind is choices.Choice:
        test = numbers.test_of(choices.dispatch(value, lambda v: numbers.from_test(truth(v))))
    elif kind is sequences.Range or sequences.has_segment(value):
        test = truth(sequences.length(value))
    elif session.backend.is_traced(value):
        test = _tensor_truth(value)
    else:
        return bool(value)
    known = session.known(test)
    return test if known is None else known


def _tensor_truth(tensor: Tensor) -> Tensor:
    backend = current().backend
    spec = backend.spec(tensor)
    if math.prod(size for size in spec.shape if isinstance(size, int)) != 1:
        raise refuse(
            f"a condition is an array {spec}, but it must have exactly one element",
            "reduce it with `.any()` or `.all()`, or choose element by element with `where`.",
        )
    tensor = backend.snapshot(tensor)
    if spec.shape:
        tensor = backend.apply("reshape", tensor, ())
    if spec.dtype == "bool":
        return tensor
    return backend.apply("not_equal", tensor, backend.convert(0, spec._replace(shape=())))


def any_of(tests: Iterable[Any]) -> Any:
    return functools.reduce(either, tests, False)


def select(test: Any, if_true: Any, if_false: Any) -> Any:
    return branch(test, constant(if_true), constant(if_false))


def branch(
    test: Any,
    then: Thunk,
    otherwise: Thunk,
    variables: regions.Variables | None = None,
    after_loop: bool = False,
) -> Any:
    """`then() if test else otherwise()`, with only the taken arm's writes seen afterwards."""
    if type(test) is bool:
        return then() if test else otherwise()
    session = current()
    if (known := session.known(test)) is not None:
        return then() if known else otherwise()
    arms = [
        regions.Outcome(
            lambda _, arm=arm: arm(),  # type: ignore[misc]
            Region(session.new_journal(), test, taken_if),
            variables or regions.Variables(),
            None if type(arm) is Inert else (),
        )
        for arm, taken_if in ((then, True), (otherwise, False))
    ]
    return _merge(test, arms, after_loop)


def atomically(action: Thunk, variables: regions.Variables) -> None:
    """Run `action` so that a refusal leaves nothing of it, in Python or in the graph."""

    def never(_: Tensors) -> None:
        raise NoValue

    taken, other = (Region(current().new_journal()) for _ in range(2))
    arm = regions.Outcome(lambda _: action(), taken, variables)
    _merge(True, [arm, regions.Outcome(never, other, variables, None)], False)


def _merge(test: Any, arms: list[regions.Outcome], after_loop: bool) -> Any:
    merged = _join(arms, after_loop)
    sides = [
        [leaf for form, sources in merged.values() for leaf in layout.leaves(sources[i], form)]
        for i in range(2)
    ]
    specs = [spec for form, _ in merged.values() for spec in layout.specs(form)]
    tensors = iter(_emit(test, arms, sides, specs))
    shared = aliasing.shared_objects(list(merged.values()), arms[0].journal)
    shared -= arms[1].journal.owned
    location = here()
    values = {
        key: layout.build(
            form, tensors, layout.Origin(regions.label(key), location, after_loop), shared
        )
        for key, (form, _) in merged.items()
    }
    for key, (_, sources) in merged.items():
        aliasing.note_merged(values[key], sources, [arm.journal for arm in arms])
    result = regions.commit(values)
    if result is ABSENT:
        raise NoValue
    return result


def _join(
    arms: list[regions.Outcome], loose: bool
) -> dict[Any, tuple[forms.Form, list[forms.Form]]]:
    joiner = joining.Joiner(arms[0].written() | arms[1].written(), loose)
    merged = {}
    for key in arms[0].forms | arms[1].forms:
        before = regions.form_before(key)
        sources = [arm.form(key, before) for arm in arms]
        try:
            merged[key] = joiner.join(*sources), sources
        except forms.Mismatch as mismatch:
            cause, remedy = regions.mismatch_error(
                key, mismatch, "where the condition is true", "where it is false"
            )
            needs = [arm.needs.get(key) for arm in arms] if isinstance(key, Slot) else []
            if regions.Need.CAPTURED not in needs or regions.Need.LIVE in needs:
                raise refuse(cause, remedy) from None
            merged[key] = forms.Same(choices.Unusable(f"after {here()}, {cause}")), sources
    return merged


def _emit(
    test: Tensor, arms: list[regions.Outcome], sides: list[list[Any]], specs: list[Spec]
) -> Tensors:
    """Put the branch in the graph, as a select where that is better, and give its outputs."""
    backend = current().backend
    outputs: list[Any] = [_without_branch(test, *leaf) for leaf in zip(*sides, specs, strict=True)]
    wanted = [i for i, output in enumerate(outputs) if output is None]
    graphs = [arm.graph for arm in arms if arm.graph is not None]

    def finish(side: int, replayed: Tensors, skip_unused: bool = False) -> Tensors:
        arm = arms[side]
        resolve = arm.resolver(arm.tensors if arm.graph is None else replayed)
        return [
            None
            if skip_unused and sides[side][i] is None
            else layout.realize(sides[side][i], specs[i], resolve)
            for i in wanted
        ]

    if test is True:
        results = finish(0, graphs[0]([]))
    elif not graphs or backend.prefers_select(graphs, [specs[i] for i in wanted]):
        if_true, if_false = (
            finish(i, backend.speculate(arm.graph, test, i == 0) if arm.graph else [], True)
            for i, arm in enumerate(arms)
        )
        where = functools.partial(backend.apply, "where", test)
        # A number and the array that it came from are one tensor, but their merger is a new value.
        alike = [sides[0][i] is sides[1][i] or bool(specs[i].shape) for i in wanted]
        results = [
            b if a is None else a if b is None or (a is b and same) else where(a, b)
            for a, b, same in zip(if_true, if_false, alike, strict=True)
        ]
    else:
        bodies = (Body(arm.graph, functools.partial(finish, i)) for i, arm in enumerate(arms))
        results = backend.cond(test, *bodies)
    for i, result in zip(wanted, results, strict=True):
        outputs[i] = backend.convert(result, specs[i])
    return outputs


def _without_branch(test: Tensor, if_true: Any, if_false: Any, spec: Spec) -> Tensor | None:
    """An output that follows from the test alone, as an exit's flag does."""
    if spec.dtype == "bool" and type(if_true) is bool and type(if_false) is bool:
        if if_true != if_false:
            return test if if_true else negate(test)
    if if_true is None and if_false is None:
        return layout.realize(None, spec)
    return None


def short_circuit(value: Any, rest: Thunk, stop_if: bool) -> Any:
    """`value or rest()` when `stop_if` is true; `value and rest()` otherwise."""
    test = truth(value)
    if type(value) is numbers.Number and value.kind is bool:
        value = stop_if
    stop = Inert(lambda: _narrowed(value, stop_if))
    return branch(test, stop, rest) if stop_if else branch(test, rest, stop)


def _narrowed(value: Any, is_true: bool) -> Any:
    """`x or default` never gives the None that `x` may be."""
    if type(value) is choices.Choice and is_true:
        options = [option for option in choices.options_of(value) if option[1] is not None]
        return options[0][1] if len(options) == 1 else choices.Choice(options, value._origin)
    return value


def conjunction(test: Any, rest: Thunk, variables: regions.Variables | None = None) -> Any:
    """The test `test and rest()`, where `rest` gives a test."""
    if type(rest) is Inert:
        return both(test, rest())
    result = branch(test, lambda: numbers.from_test(rest()), constant(False), variables)
    return numbers.test_of(result)
