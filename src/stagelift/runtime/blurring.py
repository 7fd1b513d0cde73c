"""Values whose Python type depends on the path, though the graph holds them in one tensor.

After `total = 0` and `if c: total += x`, eager Python has a number on one path and an array on
the other. The graph has an array, and beside it the test of which one Python would have.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from stagelift.runtime import arithmetic, branching, choices, failures, forms, layout, numbers
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import both, current, here, negate


class Blur(NamedTuple):
    tensor: Tensor
    test: Any  # that it is a Python number
    form: forms.Scalar  # of that number
    rank: Tensor | None

    def number(self) -> Any:
        """What Python holds where `test` is true."""
        kind, (low, high), types = self.form.kind, self.form.bounds, self.form.types
        if low == high and len(types) == 1:
            return types[0](low)
        tensor = current().backend.convert(self.tensor, current().scalar_spec(kind))
        return numbers.Number(tensor, kind, (low, high), types, self.rank)


def note(blur: Blur) -> Tensor:
    current().blurred[id(blur.tensor)] = blur
    return blur.tensor


def note_update(blur: Blur, copy: Tensor, operand: Any = None) -> None:
    """`copy` of a blurred tensor gets `+=` or its like, from code that may not call `operate`."""
    other = blur_of(operand)
    if other or numbers.kind_of(operand):
        test = both(blur.test, other.test if other else True)
        note(Blur(copy, test, dataclasses.replace(blur.form, bounds=numbers.ANY), blur.rank))


def blur_of(value: object) -> Blur | None:
    session = current()
    blur: Blur | None = session.blurred.get(id(value))
    return blur if blur and session.known(blur.test) is not False else None


def distinguished(value: Any) -> Any:
    """`value`, or the choice between the types that it has on different paths."""
    if blur := blur_of(value):
        options = [(blur.test, blur.number()), (negate(blur.test), value)]
    elif type(value) is numbers.Number and value.rank is not None:
        rank: Any = numbers.Number(numbers.full_rank(value.rank, value.types), int)
        options = []
        for one in value.types:
            kind = numbers.kind_of(one()) or int
            number = numbers.Number(numbers.tensor_of(value, kind), kind, value.bounds, (one,))
            options.append((numbers.test_of(rank == numbers.TYPES.index(one)), number))
    else:
        return value
    return choices.Choice(options, layout.Origin("a value", here()))


def operate(name: str, python: Callable[..., Any], *operands: Any) -> Any:
    """`python(*operands)` on arrays, with the errors and the type that numbers would give."""
    blurs = [blur_of(operand) for operand in operands]
    pairs = list(zip(blurs, operands, strict=True))
    if not any(blurs) or not all(blur or numbers.kind_of(operand) for blur, operand in pairs):
        return python(*operands)
    test, found = functools.reduce(both, (blur.test for blur in blurs if blur)), []

    def on_numbers() -> None:
        given = [blur.number() if blur else operand for blur, operand in pairs]
        if len(given) == 2 and numbers.Number in map(type, given):
            # The array is not checked either, and a check in the graph is slow.
            found.append(arithmetic.binary(name, given[0], given[1], floats_overflow=True))
        else:
            found.append(python(*given))

    branching.branch(test, branching.Inert(on_numbers), branching.constant(None))
    result = failures.unless_raised(lambda: python(*operands))
    form = forms.expand(forms.Same(found[0])) if found else None
    if not isinstance(form, forms.Scalar):
        return result
    spec = current().backend.spec(result)
    held = numbers.dtype_kind(spec.dtype) or float
    # The sum of two flags is an int, and 100 * 3 is no int8.
    if numbers.wider(held, form.kind) is not held or not forms.holds(spec, form):
        return branching.select(test, form.value, result)
    fresh = current().backend.distinct(result) if any(result is v for v in operands) else result
    return note(Blur(fresh, test, form, getattr(form.value, "rank", None)))
