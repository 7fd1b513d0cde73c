"""Reads and writes at an index that is traced."""

import functools
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stagelift.runtime import (
    arithmetic,
    blurring,
    branching,
    choices,
    containers,
    failures,
    forms,
    growing,
    host_arrays,
    layout,
    numbers,
    packing,
    sequences,
)
from stagelift.runtime.backend import Tensor
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import (
    NoValue,
    both,
    current,
    either,
    here,
    is_staged,
    negate,
    refuse,
)

_NO_NEW_KEY = "a traced key cannot add an entry to a dict"


def as_index(value: Any) -> Any:
    """`operator.index(value)`."""
    if type(value) is numbers.Number and value.kind is float:
        value = blurring.distinguished(value)
    if type(value) is choices.Choice:
        return choices.dispatch(value, as_index)
    if not is_staged(value):
        return operator.index(value)
    number = value if type(value) is numbers.Number else numbers.scalar_of(value)
    if number.kind is float:
        raise TypeError("a traced float cannot be interpreted as an integer")
    return numbers.to_int(number, "trunc")


def row(tensor: Tensor, index: Any) -> Tensor:
    if type(index) is int:
        return tensor[index]
    return current().backend.take(tensor, numbers.tensor_of(index, int))


def _position(index: Any, size: Any, name: str) -> Any:
    """A checked index, counted from the start."""
    index = as_index(index)
    if type(size) is int and not size:
        raise IndexError(f"{name} index out of range")
    outside = either(branching.truth(index >= size), branching.truth(index < -size))
    failures.raise_if(outside, IndexError(f"{name} index out of range"))
    if numbers.bounds_of(index)[0] >= 0:
        return index
    return branching.select(branching.truth(index < 0), index + size, index)


def _choice(options: list[tuple[Any, Any]]) -> Any:
    tests: dict[int, tuple[Any, Any]] = {}
    for test, item in options:  # An item may itself be a choice, and among the same objects.
        inside = choices.options_of(item) if type(item) is choices.Choice else [(True, item)]
        for holds, value in inside:
            tests[id(value)] = either(tests.get(id(value), (False,))[0], both(test, holds)), value
    options = [option for option in tests.values() if option[0] is not False]
    if not options:
        raise NoValue
    if len(options) == 1:
        return options[0][1]
    return choices.Choice(options, layout.Origin("the item", here()))


def reader(items: Sequence[Any]) -> Callable[[Any], Any]:
    """Gives the item at an index that is in range."""
    items = list(items)
    whole = sequences.has_segment(items)

    def read(index: Any) -> Any:
        if type(index) is int and not whole:
            return items[index]
        if growing.grows(items):
            return growing.item(items, index)
        try:
            stacked = packing.stack(items) if whole or all(map(is_data, items)) else None
        except forms.Mismatch:
            stacked = None
        if stacked is None:
            if whole:
                forms.used_whole()
            return _choice([(branching.truth(index == i), item) for i, item in enumerate(items)])
        return growing.element(stacked, numbers.tensor_of(index, int))

    return read


def is_data(item: Any) -> bool:
    form = forms.expand(forms.Same(item))
    if isinstance(form, forms.Node):
        return not containers.is_mutable(item) and all(map(is_data, form.parts.children))
    return isinstance(form, forms.Scalar | forms.Array)


def _traced_part(key: Any) -> bool:
    if type(key) is slice:
        return any(map(is_staged, (key.start, key.stop, key.step)))
    return any(map(_traced_part, key)) if type(key) is tuple else is_staged(key)


def _for_framework(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_for_framework, key))
    if type(key) is slice and _traced_part(key):
        if current().backend.slices_by_data:
            return slice(*map(_for_framework, (key.start, key.stop, key.step)))
        raise refuse(
            "a slice has a bound that depends on a traced value, and so its shape would too",
            "write it as `x[i : i + size]` with a Python size, or use a mask.",
        )
    if type(key) is not numbers.Number:
        return key
    return (as_index(key) if key.kind is float else key).operand()


def _check_for_numpy(array: Any, key: Any) -> None:
    """NumPy rejects an index that the frameworks would clamp."""
    parts = key if type(key) is tuple else (key,)
    backend = current().backend
    for i, axis in _axes(parts, len(array.shape)):
        part = parts[i]
        if type(part) is numbers.Number or (is_staged(part) and not backend.spec(part).shape):
            _position(part, array.shape[axis], "array")
        elif is_staged(part) and backend.spec(part).dtype != "bool":
            check_bounds(part, array.shape[axis])


def check_bounds(indices: Tensor, size: int) -> None:
    outside = current().backend.apply("any", (indices >= size) | (indices < -size))
    failures.raise_if(branching.truth(outside), IndexError("array index out of range"))


def _key_tests(mapping: Any, key: Any) -> list[tuple[Any, Any]]:
    def equal(ours: Any, theirs: Any) -> Any:
        if type(ours) is not tuple:
            return branching.truth(ours == theirs)
        if type(theirs) is not tuple or len(ours) != len(theirs):
            return False
        return negate(branching.any_of(negate(test) for test in map(equal, ours, theirs)))

    return [(equal(key, known), known) for known in mapping]


def lookup(mapping: Any, key: Any, missing: Callable[[], Any]) -> Any:
    """`mapping[key]`, or `missing()`."""
    tests = _key_tests(mapping, key)

    def found() -> Any:
        index = functools.reduce(
            lambda rest, i: branching.select(tests[i][0], i, rest), range(len(tests)), ABSENT
        )
        return reader([mapping[known] for _, known in tests])(index)

    return branching.branch(branching.any_of(test for test, _ in tests), found, missing)


def _missing(mapping: Any, key: Any) -> Any:
    if not hasattr(mapping, "__missing__"):
        raise KeyError(key)
    if not mapping or type(mapping) not in (Counter, defaultdict):
        raise refuse("a traced key may add an entry to a dict", "give the dict all of its keys.")
    if type(mapping) is Counter:
        return 0
    failures.fail_if(True, KeyError(_NO_NEW_KEY))
    raise NoValue


def getitem(container: Any, key: Any) -> Any:
    if type(key) is choices.Choice:
        return choices.dispatch(key, lambda option: getitem(container, option))
    if type(container) is choices.Choice:
        return choices.dispatch(container, lambda option: getitem(option, key))
    if type(container) is sequences.Range:
        return container.item(_position(key, container.length, "range object"))
    if sequences.has_segment(container):
        return _from_growing(list(container), key)
    if not _traced_part(key):
        return container[key]
    if isinstance(container, dict):
        return lookup(container, key, lambda: _missing(container, key))
    if isinstance(container, Sequence) and type(key) is not slice:
        return reader(container)(_position(key, len(container), type(container).__name__))
    if isinstance(container, np.ndarray) or host_arrays.is_stand_in(container):
        _check_for_numpy(container, key)
    if isinstance(container, np.ndarray):
        item = getitem(numbers.from_numpy(container), key)
        if current().backend.spec(item).shape or not numbers.is_narrowed(container):
            return item
        bounds = int(container.min()), int(container.max())
        return numbers.Number(item, int, bounds, (np.int64,))
    if current().backend.is_tensor(container):
        if (found := current().backend.getitem(container, key)) is not NotImplemented:
            return found
        if not current().backend.slices_by_data:
            container, key = _cut_windows(container, key)
    return container[_for_framework(key)]


def _cut_windows(tensor: Tensor, key: Any) -> tuple[Tensor, Any]:
    """Take the slices whose start is traced but whose size is not, as in `x[i : i + 3]`."""
    session, parts = current(), list(key) if type(key) is tuple else [key]
    shape = session.backend.spec(tensor).shape
    for i, axis in _axes(parts, len(shape)):
        part = parts[i]
        size = arithmetic.distance(part.start, part.stop) if type(part) is slice else None
        if size is None or part.step is not None or not 0 < size <= shape[axis]:
            continue
        outside = either(branching.truth(part.start < 0), branching.truth(part.stop > shape[axis]))
        if outside is not False and session.attempts:
            continue  # It is refused, and the loop then runs in Python, where any slice will do.
        error = IndexError(
            "a slice at a traced position must lie inside the array to keep its size"
        )
        failures.fail_if(outside, error)
        tensor, parts[i] = (
            session.backend.window(tensor, part.start.tensor, size, axis),
            slice(None),
        )
    return tensor, tuple(parts)


def _axes(parts: Sequence[Any], rank: int) -> Iterator[tuple[int, int]]:
    """The position in a key, and the axis, of each part that stands for one axis."""
    named, axis = sum(part is not None and part is not ... for part in parts), 0
    for i, part in enumerate(parts):
        if part is not None and part is not ...:
            yield i, axis
        axis += rank - named if part is ... else part is not None


def window(start: Any, size: Any) -> slice:
    """The slice `start : start + size`."""
    if type(size) is int and is_staged(start):
        start = as_index(start)
    return slice(start, start + size)


def _from_growing(items: list[Any], key: Any) -> Any:
    if type(key) is slice:  # `prelude.sliced` takes any other slice of a plain list.
        return items[:] if key == slice(None) else forms.used_whole()
    if type(key) is int and -len(items) <= key < len(items):
        if not sequences.has_segment(items[: key + 1] if key >= 0 else items[key:]):
            return items[key]
    return reader(items)(_position(key, sequences.length(items), "list"))


def setitem(container: Any, key: Any, value: Any) -> None:
    if type(key) is choices.Choice:
        return choices.dispatch(key, lambda option: setitem(container, option, value))  # type: ignore[no-any-return]
    if type(container) is choices.Choice:
        return choices.dispatch(container, lambda option: setitem(option, key, value))  # type: ignore[no-any-return]
    host_arrays.check_update(branching.touch(container))
    # Once a region has written to it, a wrapper's own checks would compare traced values.
    container = current().wrapped.get(id(current().backend.storage(container)), container)
    if sequences.has_segment(container):
        _set_in_growing(container, key, value)
    elif (
        _traced_part(key) and isinstance(container, list | deque | dict) and type(key) is not slice
    ):
        if isinstance(container, dict):
            tests = _key_tests(container, key)
            absent = negate(branching.any_of(test for test, _ in tests))
            failures.fail_if(absent, KeyError(_NO_NEW_KEY))
        else:
            index = _position(key, len(container), "list assignment")
            tests = [(branching.truth(index == i), i) for i in range(len(container))]
        for test, known in tests:
            container[known] = branching.select(test, value, container[known])
    elif current().backend.is_tensor(container):
        value = value.operand(container) if type(value) is numbers.Number else value
        if current().backend.setitem(container, key, value) is NotImplemented:
            container[_for_framework(key)] = value
    else:
        container[key] = value
    return None


def _set_in_growing(items: list[Any], key: Any, value: Any) -> None:
    if type(key) is slice:
        forms.used_whole()
    index = _position(key, sequences.length(items), "list assignment")

    def change() -> None:
        stacked, backend = packing.stack([*items, value]), current().backend
        last = (numbers.Number(stacked.length, int) - 1).tensor
        at = numbers.tensor_of(index, int)
        buffers = [backend.put(b, at, backend.take(b, last)) for b in stacked.buffers]
        buffers = buffers if stacked.grows else [buffer[:-1] for buffer in buffers]
        refill(items, [forms.Segment(stacked.element, buffers, last, stacked.capacity - 1)])

    failures.unless_raised(change)


def refill(items: Any, content: list[Any]) -> None:
    """`items[:] = content`, for a list or a deque."""
    branching.touch(items).clear()
    items.extend(content)


def pop(items: list[Any]) -> Any:
    """`items.pop()`, where the length is traced."""
    branching.touch(items)
    if type(items[-1]) is not forms.Segment:
        return items.pop()
    size = sequences.length(items)
    failures.raise_if(branching.truth(size == 0), IndexError("pop from empty list"))
    stacked, last = packing.stack(items), size - 1
    shorter = forms.Segment(stacked.element, stacked.buffers, last.tensor, stacked.capacity)
    failures.unless_raised(lambda: refill(items, [shorter]))
    return reader([stacked])(last)


def insert_at(items: list[Any], index: Any, value: Any) -> None:
    """`items.insert(index, value)`, where the index is traced but the length is not."""
    index, size = as_index(index), len(items)
    index = branching.select(branching.truth(index < 0), index + size, index)
    branching.touch(items).append(value)
    for i in reversed(range(size)):
        pair = items[i], items[i + 1]
        items[i : i + 2] = branching.select(branching.truth(index <= i), pair[::-1], pair)


def pop_at(items: list[Any], index: Any) -> Any:
    index = _position(index, len(items), "pop")
    item = reader(items)(index)
    rest = [
        branching.select(branching.truth(index <= i), items[i + 1], items[i])
        for i in range(len(items) - 1)
    ]
    failures.unless_raised(lambda: refill(items, rest))
    return item
