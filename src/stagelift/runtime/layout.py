"""Lays a value out as the flat tensors of a form, and builds a value from them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagelift.errors import Location
from stagelift.runtime import (
    blurring,
    choices,
    containers,
    forms,
    growing,
    host_arrays,
    numbers,
    plain,
)
from stagelift.runtime.backend import Spec, Tensor
from stagelift.runtime.journal import ABSENT, IMMUTABLE, Content, Journal, children, same_value
from stagelift.runtime.session import Staged, current, here, refuse

_REMEMBERED = 32  # of the objects that a value may be, so that long chains stay linear
Resolve = Callable[[Tensor], Tensor]


@dataclass
class Origin:
    """Where a merged value came from, for the errors that its later use may raise."""

    label: str
    location: Location | None
    after_loop: bool = False

    def describe(self, options: list[tuple[Tensor, Any]]) -> str:
        shown = " on one path and ".join(forms.show(forms.Same(value)) for _, value in options)
        return f"after {self.location}, {self.label} is {shown} on another"

    def unbound_error(self) -> Exception:
        kind = AttributeError if self.label.startswith("attribute") else UnboundLocalError
        return kind(f"{self.label} has no value on the path taken through {self.location}")


def specs(form: "forms.Form") -> list[Spec]:
    session = current()
    if isinstance(form, forms.Scalar):
        return [session.scalar_spec(form.kind), *[session.scalar_spec(int)] * _is_ranked(form)]
    if isinstance(form, forms.Array):
        if form.number is None:
            return [form.spec]
        return [form.spec, session.scalar_spec(bool), *specs(form.number)[1:]]
    if isinstance(form, forms.Node):
        return [spec for child in form.children for spec in specs(child)]
    if isinstance(form, forms.Options):
        test = session.scalar_spec(bool)
        return [spec for option in form.forms for spec in (test, *specs(option))]
    if isinstance(form, forms.Run):
        buffers = [_buffer_spec(row, form.capacity) for row in specs(form.element)]
        return [*buffers, session.scalar_spec(int)]
    return []


def _is_ranked(form: "forms.Scalar | None") -> bool:
    return form is not None and len(form.types) > 1


def _buffer_spec(row: Spec, capacity: Any) -> Spec:
    unbounded = current().backend.list_spec(row) if capacity == math.inf else None
    return unbounded or row._replace(shape=(capacity, *row.shape))


def leaves(source: "forms.Form", target: "forms.Form") -> list[Any]:
    """One entry for each of `specs(target)`: a tensor, a constant, a `Lazy`, or None for any.

    Nothing is added to the graph until the entries are given to `realize`.
    """
    if type(target) is forms.Same:
        return []
    if type(source) is forms.Same and source.value is ABSENT:
        return [None] * len(specs(target))
    if isinstance(target, forms.Options):
        return _option_leaves(source, target)
    source = forms.expand(source)
    if isinstance(source, forms.Options):  # Its options all fit the one target.
        return _collapsed_leaves(source, target)
    if isinstance(target, forms.Scalar | forms.Array):
        return _number_leaves(source.value, target)
    if isinstance(target, forms.Run):
        return _run_leaves([source], target)
    assert isinstance(source, forms.Node) and isinstance(target, forms.Node)
    fixed = forms.fixed_length(target) if forms.is_list(target) else len(target.children)
    pairs = zip(source.children[:fixed], target.children[:fixed], strict=True)
    found = [leaf for child, form in pairs for leaf in leaves(child, form)]
    if fixed < len(target.children):
        tail = forms.expand(target.children[-1]) if len(target.children) == fixed + 1 else None
        if type(target.children[-1]) is not forms.Same and isinstance(tail, forms.Run):
            return found + _run_leaves(source.children[fixed:], tail)
        pairs = zip(source.children[fixed:], target.children[fixed:], strict=True)
        found += [leaf for child, form in pairs for leaf in leaves(child, form)]
    return found


def _number_leaves(value: Any, target: "forms.Scalar | forms.Array") -> list[Any]:
    """The value, then the test that it is a Python number and its rank, where the form has them."""
    backend, number = current().backend, numbers.kind_of(value) is not None
    found = [int(value) if type(value) is np.int64 else numbers.test_of(value)]
    blur = current().blurred.get(id(value))
    if isinstance(target, forms.Array):
        if type(value) is numbers.Number:
            found = [Lazy(lambda resolve: backend.snapshot(resolve(value.tensor)))]
        if target.number is None:
            return found
        found.append(blur.test if blur else number)
        target = target.number
    if not _is_ranked(target):
        return found
    if not (blur or number):
        return [*found, None]
    types = blur.form.types if blur else numbers.types_of(value)
    rank = blur.rank if blur else getattr(value, "rank", None)
    if rank is None:
        return [*found, numbers.TYPES.index(types[0])]
    return [*found, Lazy(lambda resolve: numbers.full_rank(resolve(rank), types))]


@dataclass
class Lazy:
    """A leaf that takes operations to compute."""

    compute: Callable[[Resolve], Tensor]


def realize(leaf: Any, spec: Spec, resolve: Resolve = lambda tensor: tensor) -> Tensor:
    backend = current().backend
    if type(leaf) is Lazy:
        leaf = leaf.compute(resolve)
    elif leaf is None:
        leaf = 0
    elif type(leaf) in (int, float) and spec.dtype in backend.default_dtypes.values():
        if not numbers.fits(leaf, kind := numbers.dtype_kind(spec.dtype) or float):
            numbers.tensor_of(leaf, kind)
    elif backend.is_tensor(leaf):
        leaf = resolve(leaf)
    return backend.convert(leaf, spec)


def _is_alike(source: "forms.Form", target: "forms.Form") -> bool:
    """Whether no code could tell two values apart, as with equal tuples of constants."""
    if forms.interchangeable(source.value, target.value):
        return True
    a, b = forms.expand(source), forms.expand(target)
    if not isinstance(a, forms.Node) or not isinstance(b, forms.Node) or b.originals:
        return False
    same_shape = a.parts.key == b.parts.key and len(a.children) == len(b.children)
    return same_shape and all(map(_is_alike, a.children, b.children))


def _fits(source: "forms.Form", target: "forms.Form") -> bool:
    if type(target) is forms.Same:
        return _is_alike(source, target)
    a = forms.as_text(forms.expand(source), target)
    if isinstance(target, forms.Scalar):
        return isinstance(a, forms.Scalar)
    if isinstance(target, forms.Array):
        if not isinstance(a, forms.Scalar | forms.Array):
            return False
        session = current()
        spec = a.spec if isinstance(a, forms.Array) else session.scalar_spec(a.kind)
        common = session.backend.common_spec(target.spec, spec)
        return common is not None and common.shape == target.spec.shape
    return (
        isinstance(a, forms.Node)
        and isinstance(target, forms.Node)
        and a.parts.key == target.parts.key
        and (forms.is_list(a) or len(a.children) == len(target.children))
    )


def _option_leaves(source: "forms.Form", target: "forms.Options") -> list[Any]:
    opened = forms.expand(source) if type(source.value) is choices.Choice else source
    if isinstance(opened, forms.Options):
        given = list(zip(opened.tests, opened.forms, strict=True))
    else:
        given = [(True, source)]
    homes: list[list[tuple[Any, forms.Form]]] = [[] for _ in target.forms]
    # An object that is an option as itself is not also copied into another option.
    order = sorted(range(len(homes)), key=lambda i: type(target.forms[i]) is not forms.Same)
    for test, option in given:
        homes[next(i for i in order if _fits(option, target.forms[i]))].append((test, option))
    found: list[Any] = []
    for home, form in zip(homes, target.forms, strict=True):
        if len(home) > 1:
            tests, options = map(list, zip(*home, strict=True))
            found.append(_chosen(tests, [True] * len(home), current().scalar_spec(bool), False))
            found += _collapsed_leaves(forms.Options(ABSENT, options, tests), form)
        else:
            test, option = home[0] if home else (False, forms.NOTHING)
            found += [test, *leaves(option, form)]
    return found


def _collapsed_leaves(source: "forms.Options", target: "forms.Form") -> list[Any]:
    columns = zip(*(leaves(option, target) for option in source.forms), strict=True)
    pairs = zip(columns, specs(target), strict=True)
    return [_chosen(source.tests, list(column), spec) for column, spec in pairs]


def _chosen(tests: list[Any], column: list[Any], spec: Spec, default: Any = None) -> Lazy:
    def compute(resolve: Resolve) -> Tensor:
        result = realize(default, spec)
        for test, leaf in zip(tests, column, strict=True):
            chosen = realize(leaf, spec, resolve)
            result = current().backend.apply("where", resolve(test), chosen, result)
        return result

    return Lazy(compute)


def _run_leaves(tail: list["forms.Form"], target: "forms.Run") -> list[Any]:
    """Pack elements and segments, one after another, into the buffers of `target`."""
    session, rows = current(), specs(target.element)
    backend = session.backend
    pieces: list[Any] = [
        f.value if type(f.value) is forms.Segment else leaves(f, target.element) for f in tail
    ]

    def position(count: int, resolve: Resolve) -> Any:
        segments = [p for p in pieces[:count] if type(p) is forms.Segment]
        total = session.scalar(count - len(segments))
        for segment in segments:
            total = backend.apply("add", total, resolve(segment.length))
        return total

    def rows_of(segment: forms.Segment, column: int, resolve: Resolve) -> Iterator[Tensor]:
        for i in range(segment.capacity):
            row = iter([backend.take(resolve(b), session.scalar(i)) for b in segment.buffers])
            value = build(segment.element, row, Origin("an element", None))
            yield realize(leaves(forms.Same(value), target.element)[column], rows[column])

    def pack(column: int, resolve: Resolve) -> Tensor:
        spec, grows = _buffer_spec(rows[column], target.capacity), target.capacity == math.inf
        if not grows and all(type(piece) is list for piece in pieces):
            stacked = [realize(piece[column], rows[column], resolve) for piece in pieces]
            filled = backend.apply("stack", stacked) if stacked else None
            return _padded(filled, len(stacked), spec)
        buffer = None
        for count, piece in enumerate(pieces):
            if type(piece) is list:
                new = [realize(piece[column], rows[column], resolve)]
            elif grows:
                buffer = with_segment(buffer, count, column, resolve)
                continue
            elif count == 0 and _aligned(piece.element, target.element):
                buffer = _padded(resolve(piece.buffers[column]), piece.capacity, spec)
                continue
            else:
                new = list(rows_of(piece, column, resolve))
            buffer = realize(None, spec) if buffer is None else buffer
            start = position(count, resolve)
            for i, row in enumerate(new):
                index = backend.apply("add", start, session.scalar(i)) if i else start
                buffer = backend.put(buffer, index, row)
        return realize(None, spec) if buffer is None else buffer

    def with_segment(buffer: Tensor, count: int, column: int, resolve: Resolve) -> Tensor:
        old, spec = pieces[count], _buffer_spec(rows[column], math.inf)
        if count == 0 and _aligned(old.element, target.element):
            if specs(old.element)[column].dtype == rows[column].dtype:
                return resolve(old.buffers[column])
        buffers = list(map(resolve, old.buffers))
        segment = forms.Segment(old.element, buffers, resolve(old.length), old.capacity)
        buffer = realize(None, spec) if buffer is None else buffer
        return growing.extended(buffer, position(count, resolve), segment, target.element, column)

    buffers = [Lazy(lambda resolve, i=i: pack(i, resolve)) for i in range(len(rows))]  # type: ignore[misc]
    return [*buffers, Lazy(lambda resolve: position(len(pieces), resolve))]


def _aligned(first: "forms.Form", second: "forms.Form") -> bool:
    """Whether the leaves of two forms correspond one to one."""
    if first is second:
        return True
    if isinstance(first, forms.Node) and isinstance(second, forms.Node):
        return all(map(_aligned, first.children, second.children))
    if isinstance(first, forms.Scalar | forms.Array):
        return (
            isinstance(second, forms.Scalar | forms.Array) and specs(first)[1:] == specs(second)[1:]
        )
    return type(first) is forms.Same and type(second) is forms.Same


def _padded(filled: Tensor | None, count: int, spec: Spec) -> Tensor:
    backend, capacity = current().backend, spec.shape[0]
    if filled is None:
        return realize(None, spec)
    filled = backend.convert(filled, spec._replace(shape=(count, *spec.shape[1:])))
    if count >= capacity:
        return filled if count == capacity else filled[:capacity]
    padding = realize(None, spec._replace(shape=(capacity - count, *spec.shape[1:])))
    return backend.apply("concatenate", [filled, padding])


def build(
    form: "forms.Form", tensors: Iterator[Tensor], origin: Origin, shared: set[int] | None = None
) -> Any:
    """The value of `form` with these tensors. `shared` has the ids of aliased objects."""
    session = current()
    if isinstance(form, forms.Same):
        return form.value
    if isinstance(form, forms.Scalar):
        tensor, rank = next(tensors), next(tensors) if _is_ranked(form) else None
        return numbers.Number(tensor, form.kind, form.bounds, form.types, rank)
    if isinstance(form, forms.Array):
        if form.number is None:
            return next(tensors)
        tensor, test = session.backend.distinct(next(tensors)), next(tensors)
        rank = next(tensors) if _is_ranked(form.number) else None
        return blurring.note(blurring.Blur(tensor, test, form.number, rank))
    if isinstance(form, forms.Options):
        options = [(next(tensors), build(f, tensors, origin, shared)) for f in form.forms]
        return choices.Choice(options, origin)
    if isinstance(form, forms.Run):
        session.interpret_all = True
        plain.suspend(session)
        buffers = [next(tensors) for _ in specs(form.element)]
        return forms.Segment(form.element, buffers, next(tensors), form.capacity)
    value = form.parts.rebuild([build(c, tensors, origin, shared) for c in form.children])
    if session.journal is not None:
        session.journal.adopt(value)
    if shared is not None and containers.is_mutable(value):
        aliased = [o for o in form.originals if id(o) in shared]
        if aliased or id(form) in shared:
            session.copies += [Copy(o, children(o), origin) for o in (value, *aliased)]
    return value


@dataclass
class Copy:
    """An object that is a copy in the graph but an alias in Python, and so must not change."""

    value: Any
    content: list[Any]
    origin: Origin

    def is_changed(self) -> bool:
        if type(self.value) is np.ndarray:
            return bool(self.value.tobytes() != self.content[0].tobytes())
        now = Content(list, None, tuple(children(self.value)))
        return not same_value(now, Content(list, None, tuple(self.content)))


def note_merged(value: Any, sources: list["forms.Form"], journals: list[Journal]) -> None:
    """Remember the objects that a merged array or container stands for."""
    session = current()
    if type(value) in IMMUTABLE or isinstance(value, Staged | Content):
        return
    objects = [form.value for form in sources if type(form.value) not in IMMUTABLE]
    for array in objects:
        if type(array) is np.ndarray and array is not value and array.flags.writeable:
            session.copies.append(Copy(array, [array.copy()], Origin("a value", here())))
            if all(id(array) not in j.owned and id(array) not in j.born for j in journals):
                host_arrays.note_stand_in(value)
        elif id(array) in session.numpy_aliases:
            host_arrays.note_stand_in(value)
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


def shared_objects(
    merged: list[tuple["forms.Form", list["forms.Form"]]], journal: Journal
) -> set[int]:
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


def stack(values: list[Any]) -> "forms.Segment":
    """The elements of a list as one segment. Raises `Mismatch` if they cannot be stacked."""
    session = current()
    if len(values) == 1 and type(values[0]) is forms.Segment:
        return values[0]
    kinds = set(map(type, values))
    if kinds and kinds <= {int, float, bool}:  # the quick, common case
        kind, types = numbers.wider(*kinds), numbers.in_order(kinds)
        for extreme in (min(values), max(values)):
            numbers.tensor_of(extreme, kind)
        bounds = (min(values), max(values)) if kind is not float else (-np.inf, np.inf)
        element: forms.Form = forms.Scalar(ABSENT, kind, bounds, types)
        columns = values, [numbers.TYPES.index(type(value)) for value in values]
        buffers = [
            session.backend.convert(np.array(column, row.dtype), row._replace(shape=(len(values),)))
            for column, row in zip(columns, specs(element), strict=False)
        ]
        return forms.Segment(element, buffers, session.scalar(len(values)), len(values))
    node = forms.expand(forms.Same(list(values)))
    assert isinstance(node, forms.Node)
    elements, capacity = forms.split_tail(node, 0)
    element, joiner = forms.NOTHING, forms.Joiner(set())
    for form in elements:
        element = joiner.join(element, form)
    regular = all(isinstance(size, int) for spec in specs(element) for size in spec.shape)
    run = forms.Run(
        ABSENT, element, capacity if regular or not forms.has_list_tensors() else math.inf
    )
    packed = map(realize, _run_leaves(node.children, run), specs(run))
    result: forms.Segment = build(run, packed, Origin("an element", None))
    return result
