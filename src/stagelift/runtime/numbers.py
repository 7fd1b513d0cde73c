"""Python numbers that depend on traced values, and keep Python's arithmetic."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from stagelift.runtime import arithmetic, failures, tables, text
from stagelift.runtime.backend import Spec, Tensor
from stagelift.runtime.session import Staged, both, current, either, refuse

KINDS = (bool, int, float)
# Arithmetic gives the later of its operands' types. NumPy's int is here because it would wrap.
TYPES = (bool, int, np.int64, float)
ANY = (-math.inf, math.inf)

Bounds = tuple[float, float]


class Number(Staged):
    """A 0-d tensor that eager Python holds as a bool, int or float."""

    __slots__ = ("bounds", "facts", "kind", "line", "rank", "table", "tensor", "types")
    __array_priority__ = 1000  # NumPy's operators give way to ours

    def __init__(
        self,
        tensor: Tensor,
        kind: type,
        bounds: Bounds = ANY,
        types: tuple[type, ...] = (),
        rank: Tensor | None = None,
    ) -> None:
        self.tensor, self.kind = tensor, kind
        self.bounds = (0, 1) if kind is bool else bounds
        self.types = types or (kind,)  # that it has on one path or another, in order
        self.rank = rank if len(self.types) > 1 else None  # see `full_rank`
        # A comparison with a constant, and the bounds where it is true and where it is false.
        self.facts: deque[tuple[Tensor, Bounds, Bounds]] = deque(maxlen=8)
        self.line = tensor, 1, 0  # an int equals `line[0] * line[1] + line[2]`
        self.table: tables.Table | None = None

    if TYPE_CHECKING:  # The binary operators are added below.

        def __sub__(self, other: Any) -> Any: ...
        def __floordiv__(self, other: Any) -> Any: ...

    def operand(self, other: Tensor | None = None) -> Tensor:
        backend = current().backend
        if self.types == (np.int64,):
            return backend.convert(self.tensor, backend.spec(self.tensor)._replace(weak=False))
        return backend.as_operand(self.tensor, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or np.int64 not in self.types:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self.operand(), name)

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
        if bool not in self.types:
            return self
        kind = wider(self.kind, int)
        return typed(Number(tensor_of(self, kind), kind, self.bounds), self)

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
        return arithmetic.binary("sub", -1, self)

    def __divmod__(self, other: Any) -> Any:
        return arithmetic.binary("floordiv", self, other), arithmetic.binary("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return arithmetic.binary("floordiv", other, self), arithmetic.binary("mod", other, self)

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
        rounded = arithmetic.binary(
            "truediv", _unary("rint", arithmetic.binary("mul", self, scale), ANY), scale
        )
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
        return self.kind is not float or arithmetic.binary(
            "eq", arithmetic.binary("mod", self, 1.0), 0.0
        )

    def bit_length(self) -> "Number":
        backend, size = current().backend, abs(self).tensor
        powers = 1 << np.arange(int(int_limit()).bit_length())
        spec = current().scalar_spec(int)._replace(shape=powers.shape)
        reached = backend.apply("greater_equal", size, backend.convert(powers, spec))
        total = backend.apply("sum", backend.convert(reached, spec))
        return Number(backend.convert(total, spec._replace(shape=())), int, (0, len(powers)))


ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"},
    **{"floordiv": "floor_divide", "mod": "remainder", "pow": "power"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift"},
}
COMPARISONS = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}


def _method(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    python, whole = getattr(operator, f"__{name}__"), name not in ("truediv", "pow")

    def method(self: Number, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        return tables.exactly(python, operands, lambda: arithmetic.binary(name, *operands), whole)

    return method


for _name in ARITHMETIC | COMPARISONS:
    setattr(Number, f"__{_name}__", _method(_name, False))
for _name in ARITHMETIC:
    setattr(Number, f"__r{_name}__", _method(_name, True))


def kind_of(value: object) -> type | None:
    """The kind of a Python or promoted number. A subclass such as IntEnum counts as its base."""
    if type(value) is Number:
        return value.kind
    if isinstance(value, np.generic):
        return int if is_narrowed(value) else None
    return next((kind for kind in KINDS if isinstance(value, kind)), None)


def is_narrowed(value: Any) -> bool:
    """Whether a NumPy value has 64-bit integers, which the framework's do not hold."""
    return bool(value.dtype == np.int64) and current().backend.spec(value).dtype != "int64"


def types_of(value: Any) -> tuple[type, ...]:
    if type(value) is Number:
        return value.types
    return (np.int64 if type(value) is np.int64 else kind_of(value) or int,)


def in_order(types: Iterable[type]) -> tuple[type, ...]:
    return tuple(sorted(set(types), key=TYPES.index))


def full_rank(rank: Tensor, types: tuple[type, ...]) -> Tensor:
    """The position in `TYPES` of a number's type on the path taken. Its `rank` may be lower."""
    return current().backend.apply("maximum", rank, current().scalar(TYPES.index(types[0])))


def typed(number: Number, *operands: Any) -> Number:
    """`number`, with the types that arithmetic on `operands` gives."""
    given = [(int,), *map(types_of, operands)]
    least = max(TYPES.index(types[0]) for types in given)
    number.types = tuple(one for one in TYPES[least:] if any(one in types for types in given))
    if len(number.types) > 1:
        ranks = [v.rank for v in operands if type(v) is Number and v.rank is not None]
        number.rank = functools.reduce(functools.partial(current().backend.apply, "maximum"), ranks)
    return number


def dtype_kind(dtype: object) -> type | None:
    name = str(dtype)
    return bool if name == "bool" else int if "int" in name else float if "float" in name else None


def wider(*kinds: Any) -> type:
    return KINDS[max(map(KINDS.index, kinds))]


def bounds_of(value: Any) -> Bounds:
    """For a float, these say nothing of NaN."""
    if type(value) is not Number:
        value = int(value) if type(value) is np.int64 else value
        return (value, value) if value == value else ANY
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


def limit(kind: type) -> float:
    if kind is float:
        return float(np.finfo(current().backend.default_dtypes[float]).max)
    return int_limit()


def fits(value: float, kind: type) -> bool:
    if isinstance(value, float) and not math.isfinite(value):
        return kind is float
    return kind is bool or -limit(kind) - 1 <= value <= limit(kind)


def tensor_of(value: Any, kind: type) -> Tensor:
    session = current()
    spec = session.scalar_spec(kind)
    if type(value) is Number:
        return value.tensor if value.kind is kind else session.backend.convert(value.tensor, spec)
    if not fits(value, kind):
        raise does_not_fit(value, kind)
    return session.backend.convert(kind(value), spec)


def does_not_fit(constant: Any, kind: type) -> Exception:
    return refuse(
        f"the constant {constant!r} does not fit {current().scalar_spec(kind).dtype}, which holds "
        "Python numbers that depend on traced values",
        "use a less extreme constant, an array of a wider dtype, or turn on 64-bit types.",
    )


def from_numpy(array: Any) -> Tensor:
    """A NumPy array as a tensor, which may have narrower integers."""
    spec = current().backend.spec(array)
    if spec.dtype != array.dtype.name:
        forbid_rolled_rounding()
    if array.dtype.kind in "iu" and array.size and spec.dtype != array.dtype.name:
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(spec.dtype).min <= extreme <= np.iinfo(spec.dtype).max:
                raise does_not_fit(extreme, int)
    return current().backend.convert(array, spec)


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


def scalar_of(tensor: Tensor, by_item: bool = False) -> Number:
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
    if kind is float:
        tensor = session.backend.detached(tensor, by_item)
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
        overflow_if(lost, int)
    return Number(result, kind)


def _unary(function: str, number: Number, bounds: Bounds) -> Number:
    result = current().backend.apply(function, number.tensor)
    return Number(result, number.kind, bounds, number.types, number.rank)


def forbid_rolled_rounding() -> None:
    if current().rolling:  # A narrower number could change what Python computes exactly.
        raise refuse("this loop needs more than the graph's precision", "unroll it.")


def to_int(number: Number, rounding: str) -> Number:
    if number.kind is not float:
        same = number.types == (int,)
        return number if same else Number(tensor_of(number, int), int, number.bounds)
    forbid_rolled_rounding()
    apply = current().backend.apply
    whole = apply(rounding, number.tensor)
    bounds = number.bounds[0] - 1, number.bounds[1] + 1
    if max(map(abs, bounds)) > int_limit():
        failures.raise_if(apply("isnan", whole), ValueError("cannot convert float NaN to integer"))
        if failures.is_caught(error := OverflowError("cannot convert float infinity to integer")):
            failures.raise_if(apply("isinf", whole), error)
        overflow_if(reaches(whole, int_limit() + 1.0), int)
    return Number(current().backend.convert(whole, current().scalar_spec(int)), int, bounds)


def snapped(estimate: Tensor, inverse: Callable[[Tensor], Tensor], given: Tensor) -> Tensor:
    """`estimate`, or the nearest whole number if that is exact: 49 / 7 must not be 7.0000005."""
    backend = current().backend
    whole = backend.apply("rint", estimate)
    is_exact = both(backend.apply("equal", inverse(whole), given), backend.apply("isfinite", whole))
    error = backend.apply("subtract", whole, estimate)
    error = backend.apply("where", is_exact, error, current().scalar(0.0))
    return backend.apply("add", estimate, backend.detached(error, by_item=True))


def reaches(floats: Tensor, size: float) -> Tensor:
    apply = current().backend.apply
    return apply("greater_equal", apply("abs", floats), current().scalar(size))


def overflow_if(test: Any, kind: type) -> None:
    if current().rolling:
        raise refuse("this loop's index may overflow", "unroll it.")
    dtype = current().backend.default_dtypes[kind]
    message = f"a Python {kind.__name__} that depends on traced values does not fit {dtype}"
    failures.fail_if(test, OverflowError(message))


def test_of(value: Any) -> Any:
    """The test that a comparison of numbers gave."""
    return value.tensor if type(value) is Number else value
