"""Carries values from a graph back to Python while it runs."""

from __future__ import annotations

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from stagelift.runtime import (
    blurring,
    choices,
    containers,
    forms,
    layout,
    lending,
    numbers,
    packing,
    sequences,
    streams,
    text,
)
from stagelift.runtime.backend import Spec, Tensor, Tensors
from stagelift.runtime.journal import IMMUTABLE, CellSlot, attributes, members, opaque_state
from stagelift.runtime.session import Staged, current, local, refuse

Finish = Callable[[Iterator[Any]], Any]
_SHOWN_DEPTH = 6  # to which printed objects are copied
_TRANSPARENT_ITERATORS: set[type] = {enumerate, zip, map, filter, reversed}
_TRANSPARENT_ITERATORS |= {type(iter([])), type(iter(())), type(reversed([]))}


def inside(value: Any) -> Iterable[Any]:
    """What code that is given `value` can reach in one step."""
    kind = type(value)
    if kind is tuple or kind is list:
        return value  # type: ignore[no-any-return]
    if kind is FunctionType:
        return [CellSlot(cell, None, "").get() for cell in value.__closure__ or ()]
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind is containers.Raised:
        return (value.error,)
    if issubclass(kind, BaseException):
        return value.args, vars(value)
    if kind in _TRANSPARENT_ITERATORS:
        return value.__reduce__()[1]  # type: ignore[no-any-return]
    if kind is GeneratorType:
        return list(inspect.getgeneratorlocals(value).values())
    if issubclass(kind, (type, type(np), np.ndarray)):
        return ()
    held = dict.values(value) if issubclass(kind, dict) else ()
    items = value if issubclass(kind, (tuple, list, deque)) else held
    fields = (slot.get() for slot in members(value))
    return itertools.chain(items, (attributes(value) or {}).values(), fields)


def holds_staged(value: Any, budget: int = 100_000) -> bool:
    """Whether a traced value is among the first `budget` that `value` leads to."""
    if local.session is None:
        return False
    is_traced, pending, seen = local.session.backend.is_traced, [value], set[int]()
    stand_ins = Staged, streams.Stream, *local.session.backend.streams
    for item in pending:
        kind = type(item)
        if kind in IMMUTABLE:
            if kind is str and text.is_deferred(item):
                return True
        elif kind is containers.Raised or not (issubclass(kind, stand_ins) or is_traced(item)):
            if kind is text.Text or (kind is sequences.Cursor and _is_traced_cursor(item)):
                return True
            if id(item) not in seen and len(pending) < budget:
                seen.add(id(item))
                pending += itertools.islice(inside(item), max(4, (budget - len(pending)) // 2))
        else:
            return True
    return False


def _is_traced_cursor(cursor: sequences.Cursor) -> bool:
    return cursor.has_rows or isinstance(cursor.length, Staged)


def to_host(value: Any, shown: bool = True) -> tuple[Tensors, Callable[[list[Any]], Any]]:
    """The tensors in `value`, and a function that rebuilds it from their run-time contents."""
    tensors: Tensors = []
    finish = _plan(value, tensors, shown)
    return tensors, lambda arrays: finish(iter(arrays))


def _plan(value: Any, tensors: Tensors, shown: bool, depth: int = 0) -> Finish:
    backend, kind = current().backend, type(value)
    if kind is numbers.Number:
        return _plan_number(value.tensor, value.types, value.rank, tensors)
    if blur := blurring.blur_of(value):
        tensors.append(blur.test)
        number = _plan_number(value, blur.form.types, blur.rank, tensors)
        return partial(_number_or_array, number, _plan_array(value, tensors, shown))
    if backend.is_traced(value):
        return _plan_array(value, tensors, shown)
    if kind is choices.Choice:
        options = choices.options_of(value)
        tensors += [test for test, _ in options]
        return partial(_chosen, [_plan(option, tensors, shown) for _, option in options])
    if kind is deque and sequences.has_segment(value):
        listed, limit = _plan(list(value), tensors, shown), value.maxlen
        return lambda arrays: deque(listed(arrays), limit)
    if sequences.has_segment(value):
        size, stacked = sequences.length(value), packing.stack(value)
        if stacked.grows:
            return _plan_growing(stacked, tensors, shown)
        items = [sequences.over([stacked]).item(i) for i in range(stacked.capacity)]  # type: ignore[union-attr]
        both = _plan((size, items), tensors, shown)
        return lambda arrays: (pair := both(arrays))[1][: pair[0]]
    # Plain lists and dicts are rebuilt too, since they may change before the graph runs.
    copied = kind in (list, dict, tuple, set) or holds_staged(value)
    copied = copied or (shown and depth < _SHOWN_DEPTH and _shows_state(kind))
    if isinstance(value, BaseException) and holds_staged(value):
        raised = _plan(containers.Raised(value, None), tensors, shown, depth)
        return lambda arrays: raised(arrays).error
    if not copied or (parts := containers.split(value, finish_text=True)) is None:
        return _plan_whole(value, shown)
    plans = [_plan(child, tensors, shown, depth + 1) for child in parts.children]
    return lambda arrays: parts.rebuild([plan(arrays) for plan in plans])


def _plan_whole(value: Any, shown: bool) -> Finish:
    if not isinstance(value, np.ndarray | set):
        return lambda arrays: value
    fixed = value.copy()
    if shown or not lending.is_callers(value):
        return lambda arrays: fixed.copy()
    loan = lending.Loan(partial(opaque_state, value))
    return lambda arrays: fixed.copy() if loan.is_stale() else value


def _shows_state(kind: Any) -> bool:
    """Whether an object's text depends on what it holds, and a copy of it is harmless."""
    has_text = kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__
    return has_text and not hasattr(kind, "write") and not hasattr(kind, "__del__")


def _plan_number(tensor: Tensor, types: tuple[type, ...], rank: Any, tensors: Tensors) -> Finish:
    tensors += [tensor] if rank is None else [tensor, rank]

    def finish(arrays: Iterator[Any]) -> Any:
        array, place = next(arrays), 0 if rank is None else int(next(arrays))
        kind = max(types[0], numbers.TYPES[place], key=numbers.TYPES.index)
        # The shortest text of a narrow float is the likeliest to be what Python held.
        return float(str(array)) if kind is float else kind(array)

    return finish


def _plan_array(tensor: Tensor, tensors: Tensors, shown: bool) -> Finish:
    backend = current().backend
    spec = backend.spec(tensor)
    tensors.append(tensor)
    return (lambda arrays: backend.as_shown(next(arrays), spec)) if shown else next


def _number_or_array(number: Finish, array: Finish, arrays: Iterator[Any]) -> Any:
    is_number, value = next(arrays), next(arrays)
    found = number(itertools.chain([value if is_number else np.zeros_like(value)], arrays))
    other = array(arrays)
    return found if is_number else other


def _plan_growing(segment: forms.Segment, tensors: Tensors, shown: bool) -> Finish:
    """A list tensor arrives as the array of its rows."""
    row = [layout.realize(None, spec) for spec in layout.specs(segment.element)]
    example = layout.build(segment.element, iter(row), layout.Origin("an item", None))
    wanted, finish = to_host(example, shown)
    columns = [[id(leaf) for leaf in row].index(id(tensor)) for tensor in wanted]
    tensors += [segment.length, *segment.buffers]

    def rebuild(arrays: Iterator[Any]) -> list[Any]:
        size, *buffers = itertools.islice(arrays, 1 + len(row))
        return [finish([buffers[column][i] for column in columns]) for i in range(size)]

    return rebuild


def _chosen(plans: list[Finish], arrays: Iterator[Any]) -> Any:
    tests = [bool(next(arrays)) for _ in plans]
    return [plan(arrays) for plan in plans][tests.index(True)]


def call(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    like: Any = None,
    shown: bool = False,
    pure: bool = False,
) -> Any:
    """Call `function` when the graph runs, on the path taken. `like` shows the result's type."""
    session = current()
    if session.rolling:
        raise refuse("this loop has an effect", "unroll it.")
    session.has_effects |= not pure
    session.sees_tensors = session.has_staged = True
    # An object of the caller's is given as itself, since the function may write to it.
    own = {} if shown else {i: v for i, v in enumerate(arguments) if _is_lent(v)}
    others = tuple(None if i in own else value for i, value in enumerate(arguments))
    tensors, finish = to_host((others, options), shown)
    lent = lending.Lent(*() if shown or pure else (function, *own.values()))
    form, count = _result_form(like), len(tensors)
    specs = [Spec(spec.shape, spec.dtype) for spec in layout.specs(form)]

    def run(*arrays: Any) -> list[Any]:
        given, named = finish(list(arrays[:count]))
        with lent.restored(list(arrays[count:])):
            result = function(*(own.get(i, value) for i, value in enumerate(given)), **named)
            return list(_flatten(result, form))

    operands = tensors + lent.tensors
    results = session.backend.host_call(run, session.active(), operands, specs, pure)
    return layout.build(form, iter(results), layout.Origin("the result", None))


def _is_lent(value: Any) -> bool:
    if type(value) in IMMUTABLE or isinstance(value, tuple | set | np.ndarray):
        return False
    is_kept = type(value) not in (list, dict) or lending.is_callers(value)
    return is_kept and not holds_staged(value)


def _result_form(like: Any) -> forms.Form:
    if like is None:
        return forms.Same(None)
    if isinstance(like, type) and like in numbers.KINDS:
        like = like()
    if (kind := numbers.kind_of(like)) is not None:
        return forms.Scalar(None, kind, (-np.inf, np.inf), numbers.types_of(like))
    if hasattr(like, "shape") and hasattr(like, "dtype"):
        return forms.Array(None, current().backend.spec(like)._replace(weak=False))
    if not isinstance(like, tuple | list | dict) or (parts := containers.split(like)) is None:
        raise refuse(
            f"a host call's result is a {type(like).__name__}, which a graph cannot hold",
            "return numbers, arrays, or tuples, lists and dicts of them.",
        )
    return forms.Node(None, parts, [_result_form(child) for child in parts.children])


def _flatten(result: Any, form: forms.Form) -> Iterator[Any]:
    if isinstance(form, forms.Node):
        key: Any = form.parts.key
        items = [result[name] for name in key.names] if issubclass(key.kind, dict) else result
        for item, child in zip(items, form.children, strict=True):
            yield from _flatten(item, child)
    elif not isinstance(form, forms.Same):
        yield result
