"""The operators that a class cannot overload to take traced values."""

from collections import deque
from collections.abc import Callable, Set, ValuesView
from typing import Any

import numpy as np

from stagelift.runtime import (
    blurring,
    branching,
    choices,
    forms,
    host,
    looping,
    numbers,
    sequences,
    text,
)
from stagelift.runtime.journal import IMMUTABLE
from stagelift.runtime.session import Staged, is_staged, local, negate, refuse

Thunk = Callable[[], Any]


def not_(value: Any) -> Any:
    if type(value) in IMMUTABLE:
        return not value
    return numbers.from_test(negate(branching.truth(value)))


def as_bool(value: Any) -> Any:
    return value if type(value) is bool else numbers.from_test(branching.truth(value))


def and_(value: Any, rest: Thunk) -> Any:
    if type(value) in IMMUTABLE or not is_undecided(value):
        return value and rest()
    return branching.short_circuit(value, rest, False)


def or_(value: Any, rest: Thunk) -> Any:
    if type(value) in IMMUTABLE or not is_undecided(value):
        return value or rest()
    return branching.short_circuit(value, rest, True)


def is_undecided(value: Any) -> bool:
    """Whether the truth of `value` may depend on traced values."""
    return is_staged(value) or sequences.has_segment(value)


def is_(left: Any, right: Any) -> Any:
    if left is right:
        return True
    if local.session is None or not local.session.has_staged:
        return False
    for ours, other in ((left, right), (right, left)):
        options = blurring.distinguished(ours) if numbers.kind_of(other) else ours
        if type(options) is choices.Choice:
            return choices.dispatch(options, lambda option, other=other: is_(option, other))  # type: ignore[misc]
    for ours, other in ((left, right), (right, left)):
        if type(ours) is numbers.Number and numbers.kind_of(other):
            return ours.types == numbers.types_of(other) and ours == other
        if any(other is source for source in local.session.merged.get(id(ours), ())):
            raise refuse(
                "`is` compares two values that are one object on some paths only",
                "set a flag where one of them is assigned, and test the flag.",
            )
    return False


def is_not(left: Any, right: Any) -> Any:
    return not_(is_(left, right))


def equal(left: Any, right: Any) -> Any:
    """`left == right`, where lists and tuples compare item by item."""
    if type(left) not in (list, tuple) or type(left) is not type(right):
        return left == right
    if sequences.has_segment(left) or sequences.has_segment(right):
        forms.used_whole()
    if len(left) != len(right):
        return False
    unequal = (negate(_matches(a, b)) for a, b in zip(left, right, strict=True))
    return numbers.from_test(negate(_first(unequal)))


def _matches(left: Any, right: Any) -> Any:
    return left is right or branching.truth(equal(left, right))


def _first(tests: Any) -> Any:
    found: Any = False
    for test in tests:
        if (found := branching.any_of((found, test))) is True:
            break
    return found


def in_(item: Any, container: Any) -> Any:
    session = local.session
    if session is None or not (session.sees_tensors or is_staged(item)):
        return item in container
    if isinstance(container, str):
        text.check_known(item, container)
    if type(item) in IMMUTABLE and type(container) in (dict, set, frozenset, str, range):
        return item in container
    if type(container) is choices.Choice:
        return choices.dispatch(container, lambda option: in_(item, option))
    if type(item) is choices.Choice:
        return choices.dispatch(item, lambda option: in_(option, container))
    if session.backend.is_traced(container):
        return as_bool(session.backend.apply("any", container == item))
    if type(container) in (range, sequences.Range) and host.holds_staged((item, container)):
        number = numbers.scalar_of(item) if session.backend.is_traced(item) else item
        steps, rest = divmod(number - container.start, container.step)
        return (rest == 0) & (steps >= 0) & (steps < sequences.length(container))
    if cursor := sequences.over(container):
        if cursor.bound is None:
            return looping.search(cursor.length, lambda i: as_bool(equal(cursor.item(i), item)))
        rows = range(cursor.bound)
        tests = ((i < cursor.length) & as_bool(equal(cursor.item(i), item)) for i in rows)
        return numbers.from_test(_first(map(branching.truth, tests)))
    if isinstance(container, np.ndarray) and is_staged(item):
        return as_bool(session.backend.apply("any", item == container))
    if isinstance(container, list | tuple | dict | deque | Set | ValuesView):
        if host.holds_staged(item if isinstance(container, dict) else (item, container)):
            return numbers.from_test(_first(_matches(other, item) for other in container))
    return item in container


class Shown:
    """Formats as a placeholder for a value that is traced."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __format__(self, spec: str) -> str:
        return text.defer(format, self.value, spec)

    def __str__(self) -> str:
        return text.defer(str, self.value)

    def __repr__(self) -> str:
        return text.defer(repr, self.value)


def shown(value: Any) -> Any:
    if type(value) in IMMUTABLE or local.session is None or isinstance(value, Staged | str):
        return value
    traced = host.holds_staged(value) if local.session.sees_tensors else is_staged(value)
    return Shown(value) if traced else value


def as_text(value: str) -> str:
    return text.Text(value) if text.is_deferred(value) else value


def modulo(left: Any, right: Any) -> Any:
    if type(left) is str and host.holds_staged(right):
        return text.defer(str.__mod__, left, right)
    return left % right


def invoke(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call generated code, which needs no conversion, from converted code."""
    return function(argument)
