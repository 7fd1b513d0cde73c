"""Lays a value out as the flat tensors of a form, and builds a value from them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagelift.errors import Location
from stagelift.runtime import (
    aliasing,
    blurring,
    choices,
    containers,
    forms,
    numbers,
    packing,
)
from stagelift.runtime.backend import Spec, Tensor
from stagelift.runtime.journal import ABSENT, children
from stagelift.runtime.session import current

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


def specs(form: forms.Form) -> list[Spec]:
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
        buffers = [packing.buffer_spec(row, form.capacity) for row in specs(form.element)]
        return [*buffers, session.scalar_spec(int)]
    return []


def _is_ranked(form: forms.Scalar | None) -> bool:
    return form is not None and len(form.types) > 1


def leaves(source: forms.Form, target: forms.Form) -> list[Any]:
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
        return packing.run_leaves([source], target)
    assert isinstance(source, forms.Node) and isinstance(target, forms.Node)
    fixed = forms.fixed_length(target) if forms.is_list(target) else len(target.children)
    pairs = zip(source.children[:fixed], target.children[:fixed], strict=True)
    found = [leaf for child, form in pairs for leaf in leaves(child, form)]
    if fixed < len(target.children):
        tail = forms.expand(target.children[-1]) if len(target.children) == fixed + 1 else None
        if type(target.children[-1]) is not forms.Same and isinstance(tail, forms.Run):
            return found + packing.run_leaves(source.children[fixed:], tail)
        pairs = zip(source.children[fixed:], target.children[fixed:], strict=True)
        found += [leaf for child, form in pairs for leaf in leaves(child, form)]
    return found


def _number_leaves(value: Any, target: forms.Scalar | forms.Array) -> list[Any]:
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


def _is_alike(source: forms.Form, target: forms.Form) -> bool:
    """Whether no code could tell two values apart, as with equal tuples of constants."""
    if forms.interchangeable(source.value, target.value):
        return True
    a, b = forms.expand(source), forms.expand(target)
    if not isinstance(a, forms.Node) or not isinstance(b, forms.Node) or b.originals:
        return False
    same_shape = a.parts.key == b.parts.key and len(a.children) == len(b.children)
    return same_shape and all(map(_is_alike, a.children, b.children))


def _fits(source: forms.Form, target: forms.Form) -> bool:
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
        has_room = isinstance(a, forms.Array) or forms.holds(target.spec, a)
        return has_room and common is not None and common.shape == target.spec.shape
    return (
        isinstance(a, forms.Node)
        and isinstance(target, forms.Node)
        and a.parts.key == target.parts.key
        and (forms.is_list(a) or len(a.children) == len(target.children))
    )


def _option_leaves(source: forms.Form, target: forms.Options) -> list[Any]:
    opened = forms.expand(source) if type(source.value) is choices.Choice else source
    if isinstance(opened, forms.Options):
        given = list(zip(opened.tests, opened.forms, strict=True))
    else:
        given = [(True, source)]
    homes: list[list[tuple[Any, forms.Form]]] = [[] for _ in target.forms]
    # An object that is an option as itself is not also copied into another option.
    order = sorted(range(len(homes)), key=lambda i: type(target.forms[i]) is not forms.Same)
    for test, option in given:
        itself = (i for i, form in enumerate(target.forms) if form is option)
        fitting = (i for i in order if _fits(option, target.forms[i]))
        homes[next(itertools.chain(itself, fitting))].append((test, option))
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


def _collapsed_leaves(source: forms.Options, target: forms.Form) -> list[Any]:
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


def build(
    form: forms.Form, tensors: Iterator[Tensor], origin: Origin, shared: set[int] | None = None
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
        buffers = [next(tensors) for _ in specs(form.element)]
        return forms.Segment(form.element, buffers, next(tensors), form.capacity)
    value = form.parts.rebuild([build(c, tensors, origin, shared) for c in form.children])
    if session.journal is not None:
        session.journal.adopt(value)
    if shared is not None and containers.is_mutable(value):
        aliased = [o for o in form.originals if id(o) in shared]
        if aliased or id(form) in shared:
            session.copies += [aliasing.Copy(o, children(o), origin) for o in (value, *aliased)]
    return value
