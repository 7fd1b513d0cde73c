"""Python's binary operators on promoted numbers, with its errors and without wrapping."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stagelift.runtime import failures, numbers, text
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import both, current, negate, read

SMALL_STEP = 4096  # a counter that steps by no more than this is not checked for overflow
_LOGIC = {"and": "logical_and", "or": "logical_or", "xor": "logical_xor"}


def binary(name: str, left: Any, right: Any, floats_overflow: bool = False) -> Any:
    """Python's operator `name`, where at least one operand is a `Number`."""
    kinds = numbers.kind_of(left), numbers.kind_of(right)
    python = getattr(operator, f"__{name}__")
    if None in kinds:
        return _with_tensor(python, left, right)
    if name in numbers.COMPARISONS:
        return _compare(name, left, right, numbers.wider(*kinds))
    kind, apply = numbers.wider(*kinds), current().backend.apply
    if name in _LOGIC and kind is bool:
        return numbers.Number(
            apply(_LOGIC[name], numbers.tensor_of(left, bool), numbers.tensor_of(right, bool)), bool
        )
    if kind is float and name in ("and", "or", "xor", "lshift", "rshift"):
        return NotImplemented
    if name == "pow" and kind is not float and numbers.bounds_of(right)[0] < 0:
        return _signed_power(left, right)
    kind = float if name == "truediv" else numbers.wider(kind, int)
    if kind is float and name in ("floordiv", "mod"):
        numbers.forbid_rolled_rounding()
    _check_operands(name, left, right, kind)
    first, second = numbers.tensor_of(left, kind), numbers.tensor_of(right, kind)
    if kind is int and name in ("floordiv", "mod") and type(right) is numbers.Number:
        # The graph runs on after a failed check, and must not trap before it can report.
        zero = apply("equal", second, numbers.tensor_of(0, int))
        second = apply("where", zero, numbers.tensor_of(1, int), second)
    if name == "rshift":
        second = apply(
            "minimum", second, numbers.tensor_of(int(numbers.int_limit()).bit_length(), int)
        )
    result = apply(numbers.ARITHMETIC[name], first, second)
    if name == "truediv" and type(right) is not numbers.Number and abs(math.frexp(right)[0]) != 0.5:
        # Compilers multiply by the rounded reciprocal of a constant.
        result = numbers.snapped(result, lambda whole: apply("multiply", whole, second), first)
    bounds = _result_bounds(name, numbers.bounds_of(left), numbers.bounds_of(right))
    if max(map(abs, bounds)) > numbers.limit(kind):
        if kind is int or not floats_overflow:
            _check_result(name, left, right, result, kind)
        bounds = (bounds[0] if bounds[0] >= 0 else -math.inf, math.inf)
    number = numbers.Number(result, kind, bounds)
    if name != "truediv":
        numbers.typed(number, left, right)
    if name in ("add", "sub", "mul") and int in (type(left), type(right)):
        number.line = _moved_line(name, left, right)
    return number


def _moved_line(name: str, left: Any, right: Any) -> tuple[Tensor, int, int]:
    (base, scale, offset), constant = (
        (left.line, right) if type(right) is int else (right.line, left)
    )
    if name == "mul":
        return base, scale * constant, offset * constant
    if name == "add":
        return base, scale, offset + constant
    return (base, scale, offset - right) if constant is right else (base, -scale, left - offset)


def distance(start: Any, stop: Any) -> int | None:
    """`stop - start`, where that is the same on every run."""
    if (
        type(start) is not numbers.Number
        or type(stop) is not numbers.Number
        or start.kind is not int
    ):
        return None
    parallel = start.line[0] is stop.line[0] and start.line[1] == stop.line[1]
    return stop.line[2] - start.line[2] if parallel else None


def _with_tensor(python: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    backend = current().backend
    number, other = (left, right) if type(left) is numbers.Number else (right, left)
    other = read(other)
    if isinstance(other, np.ndarray | np.generic):
        if other.dtype.kind in "iu" and other.dtype.itemsize == 8 and number.kind is not float:
            _check_wide(python, left, right)
        other = numbers.from_numpy(other)
    elif isinstance(other, complex):
        return python(*(v.operand() if v is number else v for v in (left, right)))
    elif numbers.is_symbol(other):
        return python(*(v if v is number else numbers.scalar_of(v) for v in (left, right)))
    elif type(other) is str and python is operator.mul and number.kind is not float:
        return text.defer(python, left, right)
    elif not backend.is_tensor(other):
        if hasattr(other, "as_integer_ratio"):  # A Fraction or Decimal would compare unequal.
            number._needs_value()
        return NotImplemented
    operand = number.operand(other)
    return python(operand, other) if number is left else python(other, operand)


def _check_wide(python: Callable[[Any, Any], Any], left: Any, right: Any) -> None:
    """NumPy computes in 64 bits, so a result must fit for the extremes of its array."""
    array = right if type(left) is numbers.Number else left
    for extreme in {int(array.min()), int(array.max())} if array.size else ():
        if python in (operator.add, operator.sub, operator.mul, operator.pow, operator.lshift):
            python(left, extreme) if array is right else python(extreme, right)


def _compare(name: str, left: Any, right: Any, kind: type) -> Any:
    (low, high), (other_low, other_high) = numbers.bounds_of(left), numbers.bounds_of(right)
    whole = float not in (
        numbers.kind_of(side) for side in (left, right) if type(side) is numbers.Number
    )
    if whole:
        if type(left) is numbers.Number:
            low, high = max(low, -numbers.int_limit() - 1), min(high, numbers.int_limit())
        if type(right) is numbers.Number:
            other_low, other_high = (
                max(other_low, -numbers.int_limit() - 1),
                min(other_high, numbers.int_limit()),
            )
        if high < other_low or other_high < low:
            return getattr(operator, name)(low, other_low)
        if low >= other_high and name in ("ge", "lt") and math.isfinite(other_high):
            return name == "ge"
        if high <= other_low and name in ("gt", "le") and math.isfinite(high):
            return name == "le"
    else:
        numbers.forbid_rolled_rounding()
        never = {"lt": low >= other_high, "le": low > other_high}
        never |= {"gt": high <= other_low, "ge": high < other_low}
        if never.get(name):  # NaN agrees, as it makes each of these false.
            return False
    kind = numbers.wider(kind, int)
    tensors = [numbers.tensor_of(_comparable(side, kind), kind) for side in (left, right)]
    test = current().backend.apply(numbers.COMPARISONS[name], *tensors)
    if name not in ("eq", "ne") and type(left) is not type(right):
        number, constant = (left, right) if type(left) is numbers.Number else (right, left)
        below, above = (-math.inf, constant), (constant, math.inf)
        is_below = (name in ("lt", "le")) == (number is left)
        if constant == constant:
            number.facts.append((test, below, above) if is_below else (test, above, below))
    return numbers.Number(test, bool)


def _comparable(side: Any, kind: type) -> Any:
    """For a constant that is too large or too small, one that compares like it."""
    if type(side) is numbers.Number:
        return side
    if not numbers.fits(side, kind):
        return math.inf if side > 0 else -math.inf
    return math.copysign(_smallest(), side) if _vanishes(side) else side


def _smallest() -> float:
    return float(np.finfo(current().backend.default_dtypes[float]).tiny)


def _vanishes(value: Any) -> bool:
    return type(value) is float and 0 < abs(value) < _smallest()


def _check_operands(name: str, left: Any, right: Any, kind: type) -> None:
    low, high = numbers.bounds_of(right)
    if name in ("mul", "truediv") and (_vanishes(left) or _vanishes(right)):
        raise numbers.does_not_fit(left if _vanishes(left) else right, float)
    if name in ("truediv", "floordiv", "mod") and low <= 0 <= high:
        failures.raise_if(numbers.test_of(right == 0), ZeroDivisionError("division by zero"))
    elif name in ("lshift", "rshift") and low < 0:
        failures.raise_if(numbers.test_of(right < 0), ValueError("negative shift count"))
    elif name == "pow" and kind is float and numbers.bounds_of(left)[0] <= 0:
        if low < 0:
            error = ZeroDivisionError("0.0 cannot be raised to a negative power")
            failures.raise_if(both(numbers.test_of(left == 0), numbers.test_of(right < 0)), error)
        if numbers.kind_of(right) is float and numbers.bounds_of(left)[0] < 0:
            fractional = negate(numbers.test_of(right.is_integer()))
            message = "a negative number to a fractional power is complex, which is not staged"
            failures.fail_if(both(numbers.test_of(left < 0), fractional), ValueError(message))


def _signed_power(base: Any, exponent: Any) -> Any:
    """An int to a negative power is a float."""
    from stagelift.runtime.branching import branch

    def whole() -> Any:
        nonnegative = numbers.Number(
            numbers.tensor_of(exponent, int), int, (0, numbers.bounds_of(exponent)[1])
        )
        return binary("pow", base, nonnegative)

    return branch(numbers.test_of(exponent < 0), lambda: (base * 1.0) ** exponent, whole)


def _result_bounds(name: str, left: numbers.Bounds, right: numbers.Bounds) -> numbers.Bounds:
    if name == "mod" and right[0] > 0:
        return 0, right[1]
    if name == "and" and max(left[0], right[0]) >= 0:
        return 0, min(high for low, high in (left, right) if low >= 0)
    if name == "rshift":
        return min(left[0], 0), max(left[1], 0)
    monotonic = name in ("add", "sub", "mul") or (name == "pow" and left[0] > 0)
    monotonic |= name in ("truediv", "floordiv") and not right[0] <= 0 <= right[1]
    if not monotonic:
        return numbers.ANY
    with np.errstate(all="ignore"):
        function = getattr(np, numbers.ARITHMETIC[name])
        corners = [function(float(a), float(b)) for a, b in itertools.product(left, right)]
    return numbers.ANY if np.isnan(corners).any() else (float(min(corners)), float(max(corners)))


def _check_result(name: str, left: Any, right: Any, result: Tensor, kind: type) -> None:
    apply = current().backend.apply
    sizes = [max(map(abs, numbers.bounds_of(side))) for side in (left, right)]
    if name in ("add", "sub") and min(sizes) <= SMALL_STEP:
        return
    if name == "mul" and min(sizes) <= 1:
        return
    if name == "truediv" and (
        numbers.kind_of(right) is not float or numbers.bounds_of(right)[0] >= 1
    ):
        return
    if name not in ("add", "sub", "mul", "truediv", "pow", "lshift"):
        return
    if kind is float:
        finite = [apply("isfinite", numbers.tensor_of(side, float)) for side in (left, right)]
        numbers.overflow_if(both(both(*finite), apply("isinf", result)), float)
    elif name in ("add", "sub"):
        first, second = numbers.tensor_of(left, int), numbers.tensor_of(right, int)
        grew = apply("greater" if name == "add" else "less", second, numbers.tensor_of(0, int))
        numbers.overflow_if(apply("not_equal", grew, apply("greater", result, first)), int)
    else:
        # A wrapped result is off by a multiple of the whole range; a float estimate is not.
        first, second = numbers.tensor_of(left, float), numbers.tensor_of(right, float)
        if name == "lshift":
            name, second = "mul", apply("power", numbers.tensor_of(2.0, float), second)
        exact = numbers.tensor_of(numbers.Number(result, int), float)
        error = apply("subtract", apply(numbers.ARITHMETIC[name], first, second), exact)
        numbers.overflow_if(numbers.reaches(error, numbers.int_limit() / 2), int)
