"""Python numbers that depend on traced values, and keep Python's arithmetic."""

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from stagelift.runtime import failures, tables, text
from stagelift.runtime.backend import Spec, Tensor
from stagelift.runtime.session import Staged, both, current, either, negate, read, refuse

KINDS = (bool, int, float)
SMALL_STEP = 4096  # a counter that steps by no more than this is not checked for overflow
_ANY = (-math.inf, math.inf)

Bounds = tuple[float, float]


class Number(Staged):
    """A 0-d tensor that eager Python holds as a bool, int or float."""

    __slots__ = ("bounds", "facts", "kind", "line", "mixed", "table", "tensor")
    __array_priority__ = 1000  # NumPy's operators give way to ours

    def __init__(
        self, tensor: Tensor, kind: type, bounds: Bounds = _ANY, mixed: bool = False
    ) -> None:
        self.tensor, self.kind = tensor, kind
        self.bounds = (0, 1) if kind is bool else bounds
        self.mixed = mixed  # a narrower kind on some paths
        # A comparison with a constant, and the bounds where it is true and where it is false.
        self.facts: deque[tuple[Tensor, Bounds, Bounds]] = deque(maxlen=8)
        self.line = tensor, 1, 0  # an int equals `line[0] * line[1] + line[2]`
        self.table: tables.Table | None = None

    if TYPE_CHECKING:  # The binary operators are added below.

        def __sub__(self, other: Any) -> Any: ...
        def __floordiv__(self, other: Any) -> Any: ...

    def operand(self, other: Tensor | None = None) -> Tensor:
        return current().backend.as_operand(self.tensor, other)

    def __jax_array__(self) -> Tensor:
        return self.operand()

    def _needs_value(self, *_: object, **__: object) -> NoReturn:
        raise refuse(
            f"a Python {self.kind.__name__} that depends on a traced value is used where its "
            "value is needed while tracing, such as in a shape, a slice, a key or native code",
            "compute it from Python values only, use a fixed size with a mask, or pass it to "
            "`stagelift.host_call`.",
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __array__ = _needs_value

    def __repr__(self) -> str:
        return text.defer(repr, self)

    def __format__(self, spec: str) -> str:
        return text.defer(format, self, spec)

    def __copy__(self, memo: object = None) -> "Number":
        return self

    __deepcopy__ = __copy__

    def __pos__(self) -> "Number":
        return widen(self, int)

    def __neg__(self) -> Any:
        low, high = bounds_of(self)
        staged = functools.partial(_unary, "negative", +self, (-high, -low))
        return tables.exactly(operator.neg, [self], staged, True)

    def __abs__(self) -> Any:
        staged = functools.partial(_unary, "abs", +self, (0, max(map(abs, self.bounds))))
        return tables.exactly(abs, [self], staged, True)

    def __invert__(self) -> Any:
        if self.kind is float:
            return ~0.0  # type: ignore[operator]
        return binary("sub", -1, self)

    def __divmod__(self, other: Any) -> Any:
        return binary("floordiv", self, other), binary("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return binary("floordiv", other, self), binary("mod", other, self)

    def __trunc__(self) -> "Number":
        return to_int(self, "trunc")

    def __floor__(self) -> "Number":
        return to_int(self, "floor")

    def __ceil__(self) -> "Number":
        return to_int(self, "ceil")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return to_int(self, "rint")
        if self.kind is not float and digits >= 0:
            return +self
        scale = 10.0**digits
        rounded = binary("truediv", _unary("rint", binary("mul", self, scale), _ANY), scale)
        return rounded if self.kind is float else to_int(rounded, "rint")

    @property
    def real(self) -> "Number":
        return +self

    @property
    def imag(self) -> float:
        return 0.0 if self.kind is float else 0

    def conjugate(self) -> "Number":
        return +self

    @property
    def numerator(self) -> "Number":
        return +self if self.kind is not float else (0.0).numerator  # type: ignore[attr-defined]

    @property
    def denominator(self) -> int:
        return 1 if self.kind is not float else (0.0).denominator  # type: ignore[attr-defined]

    def as_integer_ratio(self) -> tuple["Number", int]:
        return (+self, 1) if self.kind is not float else self._needs_value()

    hex = to_bytes = _needs_value

    def bit_count(self) -> Any:
        size = abs(self)
        return sum((size >> place) & 1 for place in range(int(int_limit()).bit_length()))

    def is_integer(self) -> Any:
        return self.kind is not float or binary("eq", binary("mod", self, 1.0), 0.0)

    def bit_length(self) -> "Number":
        backend, size = current().backend, abs(self).tensor
        powers = 1 << np.arange(int(int_limit()).bit_length())
        spec = current().scalar_spec(int)._replace(shape=powers.shape)
        reached = backend.apply("greater_equal", size, backend.convert(powers, spec))
        total = backend.apply("sum", backend.convert(reached, spec))
        return Number(backend.convert(total, spec._replace(shape=())), int, (0, len(powers)))


_ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"},
    **{"floordiv": "floor_divide", "mod": "remainder", "pow": "power"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift"},
}
_COMPARISONS = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
_LOGIC = {"and": "logical_and", "or": "logical_or", "xor": "logical_xor"}


def _method(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    python, whole = getattr(operator, f"__{name}__"), name not in ("truediv", "pow")

    def method(self: Number, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        return tables.exactly(python, operands, lambda: binary(name, *operands), whole)

    return method


for _name in _ARITHMETIC | _COMPARISONS:
    setattr(Number, f"__{_name}__", _method(_name, False))
for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _method(_name, True))


def kind_of(value: object) -> type | None:
    """The kind of a Python or promoted number. A subclass such as IntEnum counts as its base."""
    if type(value) is Number:
        return value.kind
    if isinstance(value, np.generic):
        return None
    return next((kind for kind in KINDS if isinstance(value, kind)), None)


def dtype_kind(dtype: object) -> type | None:
    name = str(dtype)
    return bool if name == "bool" else int if "int" in name else float if "float" in name else None


def wider(*kinds: Any) -> type:
    return KINDS[max(map(KINDS.index, kinds))]


def bounds_of(value: Any) -> Bounds:
    """For a float, these say nothing of NaN."""
    if type(value) is not Number:
        return (value, value) if value == value else _ANY
    (low, high), may_be_nan = value.bounds, value.kind is float
    for test, if_true, if_false in value.facts:
        if (holds := current().known(test)) is not None:
            least, most = if_true if holds else if_false
            low, high = max(low, least), min(high, most)
            may_be_nan &= not holds
    if may_be_nan and math.isfinite(low):  # Finite bounds would waive the checks that catch NaN.
        high = value.bounds[1]
    return (low, high) if low <= high else value.bounds


def int_limit() -> float:
    return int(np.iinfo(current().backend.default_dtypes[int]).max)


def _limit(kind: type) -> float:
    if kind is float:
        return float(np.finfo(current().backend.default_dtypes[float]).max)
    return int_limit()


def fits(value: float, kind: type) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return kind is float
    return kind is bool or -_limit(kind) - 1 <= value <= _limit(kind)


def tensor_of(value: Any, kind: type) -> Tensor:
    session = current()
    spec = session.scalar_spec(kind)
    if type(value) is Number:
        return value.tensor if value.kind is kind else session.backend.convert(value.tensor, spec)
    if not fits(value, kind):
        raise _does_not_fit(value, kind)
    return session.backend.convert(kind(value), spec)


def _does_not_fit(constant: Any, kind: type) -> Exception:
    return refuse(
        f"the constant {constant!r} does not fit {current().scalar_spec(kind).dtype}, which holds "
        "Python numbers that depend on traced values",
        "use a less extreme constant, an array of a wider dtype, or turn on 64-bit types.",
    )


def from_numpy(array: Any) -> Tensor:
    """A NumPy array as a tensor, which may have narrower integers."""
    spec = current().backend.spec(array)
    if array.dtype.kind in "iu" and array.size and spec.dtype != array.dtype.name:
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(spec.dtype).min <= extreme <= np.iinfo(spec.dtype).max:
                raise _does_not_fit(extreme, int)
    return current().backend.convert(array, spec)


def widen(number: Number, kind: type) -> Number:
    kind = wider(number.kind, kind)
    if kind is number.kind:
        return number
    return Number(tensor_of(number, kind), kind, number.bounds)


def from_test(test: Any) -> Any:
    if type(test) is bool:
        return test
    current().has_staged = True
    return Number(test, bool)


def is_symbol(value: object) -> bool:
    """Whether `value` is a framework's own stand-in for a Python number, such as a size."""
    backend = current().backend
    traced = not backend.is_tensor(value) and backend.is_traced(value)
    return traced and not isinstance(value, backend.references)


def scalar_of(tensor: Tensor) -> Number:
    """What `tensor.item()` gives eagerly."""
    session = current()
    session.has_staged = True
    spec = session.backend.spec(tensor)
    kind = dtype_kind(spec.dtype)
    if kind is None or any(size != 1 for size in spec.shape if isinstance(size, int)):
        raise refuse(
            f"a traced {spec} is used as one Python number",
            "reduce it to a single real element first.",
        )
    bounds, tensor = session.backend.bounds(tensor), session.backend.snapshot(tensor)
    if spec.shape:
        tensor = session.backend.apply("reshape", tensor, ())
    wanted = session.scalar_spec(kind)
    if spec.dtype == wanted.dtype:
        return Number(tensor, kind, bounds)
    result = session.backend.convert(tensor, wanted)
    if kind is int and np.iinfo(spec.dtype).max > int_limit():
        apply = session.backend.apply
        back = session.backend.convert(result, Spec((), spec.dtype))
        lost = apply("not_equal", back, tensor)
        if np.iinfo(spec.dtype).min == 0:
            lost = either(lost, apply("less", result, session.scalar(0)))
        _overflow_if(lost, int)
    return Number(result, kind)


def _unary(function: str, number: Number, bounds: Bounds) -> Number:
    result = current().backend.apply(function, number.tensor)
    return Number(result, number.kind, bounds, number.mixed)


def _forbid_rolled_rounding() -> None:
    if current().rolling:  # A narrower float could tip a decision that Python makes exactly.
        raise refuse("this loop decides on its index as a float", "unroll it.")


def to_int(number: Number, rounding: str) -> Number:
    if number.kind is not float:
        return widen(number, int)
    _forbid_rolled_rounding()
    apply = current().backend.apply
    whole = apply(rounding, number.tensor)
    bounds = number.bounds[0] - 1, number.bounds[1] + 1
    if max(map(abs, bounds)) > int_limit():
        failures.raise_if(apply("isnan", whole), ValueError("cannot convert float NaN to integer"))
        _overflow_if(_reaches(whole, int_limit() + 1.0), int)
    return Number(current().backend.convert(whole, current().scalar_spec(int)), int, bounds)


def _reaches(floats: Tensor, size: float) -> Tensor:
    apply = current().backend.apply
    return apply("greater_equal", apply("abs", floats), current().scalar(size))


def _overflow_if(test: Any, kind: type) -> None:
    if current().rolling:
        raise refuse("this loop's index may overflow", "unroll it.")
    dtype = current().backend.default_dtypes[kind]
    message = f"a Python {kind.__name__} that depends on traced values does not fit {dtype}"
    failures.fail_if(test, OverflowError(message))


def binary(name: str, left: Any, right: Any) -> Any:
    """Python's operator `name`, where at least one operand is a `Number`."""
    kinds = kind_of(left), kind_of(right)
    python = getattr(operator, f"__{name}__")
    if None in kinds:
        return _with_tensor(python, left, right)
    if name in _COMPARISONS:
        return _compare(name, left, right, wider(*kinds))
    kind, apply = wider(*kinds), current().backend.apply
    if name in _LOGIC and kind is bool:
        return Number(apply(_LOGIC[name], tensor_of(left, bool), tensor_of(right, bool)), bool)
    if kind is float and name in ("and", "or", "xor", "lshift", "rshift"):
        return NotImplemented
    mixed = any(type(side) is Number and side.mixed for side in (left, right))
    if name == "pow" and kind is not float and bounds_of(right)[0] < 0:
        return _signed_power(left, right)
    kind = float if name == "truediv" else wider(kind, int)
    if kind is float and name in ("floordiv", "mod"):
        _forbid_rolled_rounding()
    _check_operands(name, left, right, kind)
    first, second = tensor_of(left, kind), tensor_of(right, kind)
    if kind is int and name in ("floordiv", "mod") and type(right) is Number:
        # The graph runs on after a failed check, and must not trap before it can report.
        zero = apply("equal", second, tensor_of(0, int))
        second = apply("where", zero, tensor_of(1, int), second)
    if name == "rshift":
        second = apply("minimum", second, tensor_of(int(int_limit()).bit_length(), int))
    result = apply(_ARITHMETIC[name], first, second)
    bounds = _result_bounds(name, bounds_of(left), bounds_of(right))
    if max(map(abs, bounds)) > _limit(kind):
        _check_result(name, left, right, result, kind)
        bounds = (bounds[0] if bounds[0] >= 0 else -math.inf, math.inf)
    number = Number(result, kind, bounds, mixed and name != "truediv")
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
    if type(start) is not Number or type(stop) is not Number or start.kind is not int:
        return None
    parallel = start.line[0] is stop.line[0] and start.line[1] == stop.line[1]
    return stop.line[2] - start.line[2] if parallel else None


def _with_tensor(python: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    backend = current().backend
    number, other = (left, right) if type(left) is Number else (right, left)
    other = read(other)
    if isinstance(other, np.ndarray | np.generic):
        if other.dtype.kind in "iu" and other.dtype.itemsize == 8 and number.kind is not float:
            _check_wide(python, left, right)
        other = from_numpy(other)
    elif isinstance(other, complex):
        return python(*(v.operand() if v is number else v for v in (left, right)))
    elif is_symbol(other):
        return python(*(v if v is number else scalar_of(v) for v in (left, right)))
    elif not backend.is_tensor(other):
        if hasattr(other, "as_integer_ratio"):  # A Fraction or Decimal would compare unequal.
            number._needs_value()
        return NotImplemented
    operand = number.operand(other)
    return python(operand, other) if number is left else python(other, operand)


def _check_wide(python: Callable[[Any, Any], Any], left: Any, right: Any) -> None:
    """NumPy computes in 64 bits, so a result must fit for the extremes of its array."""
    array = right if type(left) is Number else left
    for extreme in {int(array.min()), int(array.max())} if array.size else ():
        if python in (operator.add, operator.sub, operator.mul, operator.pow, operator.lshift):
            python(left, extreme) if array is right else python(extreme, right)


def _compare(name: str, left: Any, right: Any, kind: type) -> Any:
    (low, high), (other_low, other_high) = bounds_of(left), bounds_of(right)
    whole = float not in (kind_of(side) for side in (left, right) if type(side) is Number)
    if whole:
        if type(left) is Number:
            low, high = max(low, -int_limit() - 1), min(high, int_limit())
        if type(right) is Number:
            other_low, other_high = max(other_low, -int_limit() - 1), min(other_high, int_limit())
        if high < other_low or other_high < low:
            return getattr(operator, name)(low, other_low)
        if low >= other_high and name in ("ge", "lt") and math.isfinite(other_high):
            return name == "ge"
        if high <= other_low and name in ("gt", "le") and math.isfinite(high):
            return name == "le"
    else:
        _forbid_rolled_rounding()
        never = {"lt": low >= other_high, "le": low > other_high}
        never |= {"gt": high <= other_low, "ge": high < other_low}
        if never.get(name):  # NaN agrees, as it makes each of these false.
            return False
    kind = wider(kind, int)
    tensors = [tensor_of(_comparable(side, kind), kind) for side in (left, right)]
    test = current().backend.apply(_COMPARISONS[name], *tensors)
    if name not in ("eq", "ne") and type(left) is not type(right):
        number, constant = (left, right) if type(left) is Number else (right, left)
        below, above = (-math.inf, constant), (constant, math.inf)
        is_below = (name in ("lt", "le")) == (number is left)
        if constant == constant:
            number.facts.append((test, below, above) if is_below else (test, above, below))
    return Number(test, bool)


def _comparable(side: Any, kind: type) -> Any:
    """For a constant that is too large or too small, one that compares like it."""
    if type(side) is Number:
        return side
    if not fits(side, kind):
        return math.inf if side > 0 else -math.inf
    return math.copysign(_smallest(), side) if _vanishes(side) else side


def _smallest() -> float:
    return float(np.finfo(current().backend.default_dtypes[float]).tiny)


def _vanishes(value: Any) -> bool:
    return type(value) is float and 0 < abs(value) < _smallest()


def test_of(value: Any) -> Any:
    """The test that a comparison of numbers gave."""
    return value.tensor if type(value) is Number else value


def _check_operands(name: str, left: Any, right: Any, kind: type) -> None:
    low, high = bounds_of(right)
    if name in ("mul", "truediv") and (_vanishes(left) or _vanishes(right)):
        raise _does_not_fit(left if _vanishes(left) else right, float)
    if name in ("truediv", "floordiv", "mod") and low <= 0 <= high:
        failures.raise_if(test_of(right == 0), ZeroDivisionError("division by zero"))
    elif name in ("lshift", "rshift") and low < 0:
        failures.raise_if(test_of(right < 0), ValueError("negative shift count"))
    elif name == "pow" and kind is float and bounds_of(left)[0] <= 0:
        if low < 0:
            error = ZeroDivisionError("0.0 cannot be raised to a negative power")
            failures.raise_if(both(test_of(left == 0), test_of(right < 0)), error)
        if kind_of(right) is float and bounds_of(left)[0] < 0:
            fractional = negate(test_of(right.is_integer()))
            message = "a negative number to a fractional power is complex, which is not staged"
            failures.fail_if(both(test_of(left < 0), fractional), ValueError(message))


def _signed_power(base: Any, exponent: Any) -> Any:
    """An int to a negative power is a float."""
    from stagelift.runtime.branching import branch

    def whole() -> Any:
        nonnegative = Number(tensor_of(exponent, int), int, (0, bounds_of(exponent)[1]))
        return binary("pow", base, nonnegative)

    return branch(test_of(exponent < 0), lambda: (base * 1.0) ** exponent, whole)


def _result_bounds(name: str, left: Bounds, right: Bounds) -> Bounds:
    if name == "mod" and right[0] > 0:
        return 0, right[1]
    if name == "and" and max(left[0], right[0]) >= 0:
        return 0, min(high for low, high in (left, right) if low >= 0)
    if name == "rshift":
        return min(left[0], 0), max(left[1], 0)
    monotonic = name in ("add", "sub", "mul") or (name == "pow" and left[0] > 0)
    monotonic |= name in ("truediv", "floordiv") and not right[0] <= 0 <= right[1]
    if not monotonic:
        return _ANY
    with np.errstate(all="ignore"):
        function = getattr(np, _ARITHMETIC[name])
        corners = [function(float(a), float(b)) for a, b in itertools.product(left, right)]
    return _ANY if np.isnan(corners).any() else (float(min(corners)), float(max(corners)))


def _check_result(name: str, left: Any, right: Any, result: Tensor, kind: type) -> None:
    apply = current().backend.apply
    sizes = [max(map(abs, bounds_of(side))) for side in (left, right)]
    if name in ("add", "sub") and min(sizes) <= SMALL_STEP:
        return
    if name == "mul" and min(sizes) <= 1:
        return
    if name == "truediv" and (kind_of(right) is not float or bounds_of(right)[0] >= 1):
        return
    if name not in ("add", "sub", "mul", "truediv", "pow", "lshift"):
        return
    if kind is float:
        finite = [apply("isfinite", tensor_of(side, float)) for side in (left, right)]
        _overflow_if(both(both(*finite), apply("isinf", result)), float)
    elif name in ("add", "sub"):
        first, second = tensor_of(left, int), tensor_of(right, int)
        grew = apply("greater" if name == "add" else "less", second, tensor_of(0, int))
        _overflow_if(apply("not_equal", grew, apply("greater", result, first)), int)
    else:
        # A wrapped result is off by a multiple of the whole range; a float estimate is not.
        first, second = tensor_of(left, float), tensor_of(right, float)
        if name == "lshift":
            name, second = "mul", apply("power", tensor_of(2.0, float), second)
        exact = tensor_of(Number(result, int), float)
        error = apply("subtract", apply(_ARITHMETIC[name], first, second), exact)
        _overflow_if(_reaches(error, int_limit() / 2), int)
