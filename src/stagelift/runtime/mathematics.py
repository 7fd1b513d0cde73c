"""`math` functions on traced values, by their NumPy names, for every back end."""

import functools
import math
from collections.abc import Callable
from typing import Any

from stagelift.runtime import branching, failures, numbers
from stagelift.runtime.numbers import Number
from stagelift.runtime.session import both, current, either, is_staged, negate, refuse

_RENAMED = {f"a{name}": f"arc{name}" for name in "sin cos tan sinh cosh tanh tan2".split()}  # noqa: SIM905
_RENAMED |= {"fabs": "abs", "pow": "power"}
_ALIKE = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh copysign fmod
erf erfc gamma lgamma nextafter"""
FLOAT_FUNCTIONS = {name: name for name in _ALIKE.split()} | _RENAMED
_TOTAL = {"cbrt", "tanh", "atan", "atan2", "asinh", "fabs", "copysign", "erf", "erfc", "nextafter"}
_OVERFLOWS_FROM = {"exp": 709.7827, "expm1": 709.7827, "sinh": 710.4758, "cosh": 710.4758}
_OVERFLOWS_FROM |= {"exp2": 1024.0}
_CAN_OVERFLOW = {*_OVERFLOWS_FROM, "pow", "gamma", "lgamma"}


def as_number(value: Any) -> Any:
    """What a function that takes a Python number makes of `value`."""
    return numbers.scalar_of(value) if current().backend.is_traced(value) else value


def as_float(value: Any) -> Any:
    value = as_number(value)
    if type(value) is not Number:
        return float(value)
    return Number(numbers.tensor_of(value, float), float, value.bounds)


def unmapped(name: str) -> Exception:
    return refuse(
        f"`{name}` is given a traced value, and has no counterpart in {current().backend.name}",
        "use the framework's own function, or call it through `stagelift.host_call`.",
    )


def _float_function(name: str, function: str, *values: Any) -> Number:
    apply = current().backend.apply
    tensors = [numbers.tensor_of(as_float(value), float) for value in values]
    try:
        result = apply(function, *tensors)
    except NotImplementedError:
        raise unmapped(f"math.{name}") from None
    if name in ("log2", "log10"):
        power = functools.partial(apply, "power", current().scalar(float(name[3:])))
        result = numbers.snapped(result, power, tensors[0])
    if name not in _TOTAL:
        # Python raises where the result is NaN or infinite and the arguments were not.
        defined = negate(branching.any_of(apply("isnan", tensor) for tensor in tensors))
        finite = functools.reduce(both, (apply("isfinite", tensor) for tensor in tensors))
        undefined, pole = (
            both(defined, apply("isnan", result)),
            both(finite, apply("isinf", result)),
        )
        if name in _OVERFLOWS_FROM:  # Python's own error; a narrower float overflows sooner.
            beyond = both(pole, numbers.reaches(tensors[0], _OVERFLOWS_FROM[name]))
            if failures.is_caught(error := OverflowError("math range error")):
                failures.raise_if(beyond, error)
        if name in _CAN_OVERFLOW:
            failures.fail_if(
                pole, OverflowError(f"math range error in {current().scalar_spec(float)}")
            )
            pole = False
        if name not in _OVERFLOWS_FROM:
            failures.raise_if(either(undefined, pole), ValueError("math domain error"))
    return Number(
        result, float, (0, math.inf) if name in ("sqrt", "exp", "fabs") else (-math.inf, math.inf)
    )


def _rounding(mode: str) -> Callable[[Any], Number]:
    return lambda value: numbers.to_int(as_number(value), mode)


def _predicate(name: str) -> Callable[[Any], Number]:
    return lambda value: Number(current().backend.apply(name, as_float(value).tensor), bool)


def _log(value: Any, base: Any = None) -> Any:
    logs = [
        _float_function("log", "log", x) if is_staged(x) else math.log(x)
        for x in ((value,) if base is None else (value, base))
    ]
    return logs[0] if base is None else logs[0] / logs[1]  # type: ignore[operator]


def _hypot(*values: Any) -> Any:
    tensors = [numbers.tensor_of(as_float(value), float) for value in (0.0, *values)]
    result = functools.reduce(functools.partial(current().backend.apply, "hypot"), tensors)
    return Number(result, float, (0, math.inf))


def _modf(value: Any) -> tuple[Any, Any]:
    whole = Number(current().backend.apply("trunc", as_float(value).tensor), float)
    return as_float(value) - whole, whole


def _remainder(value: Any, divisor: Any) -> Any:
    value, size = as_float(value), abs(as_float(divisor))
    rest = abs(_float_function("fmod", "fmod", value, 2 * size))  # Its half decides a tie.
    steps = (rest > size / 2) + (rest >= size * 1.5)
    return (rest - steps * size) * _float_function("copysign", "copysign", 1.0, value)


def _frexp(value: Any) -> tuple[Number, Number]:
    try:
        fraction, exponent = current().backend.apply("frexp", as_float(value).tensor)
    except NotImplementedError:
        raise unmapped("math.frexp") from None
    return numbers.scalar_of(fraction), numbers.scalar_of(exponent)


MATH: dict[Any, Callable[..., Any]] = {
    **{
        getattr(math, name): functools.partial(_float_function, name, function)
        for name, function in FLOAT_FUNCTIONS.items()
    },
    **{getattr(math, name): _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{getattr(math, name): _predicate(name) for name in ("isnan", "isinf", "isfinite")},
    math.log: _log,
    math.hypot: _hypot,
    math.dist: lambda p, q: _hypot(*(a - b for a, b in zip(p, q, strict=True))),
    math.remainder: _remainder,
    math.modf: _modf,
    math.frexp: _frexp,
    math.ldexp: lambda value, exponent: as_float(value) * 2.0 ** as_number(exponent),
    math.degrees: lambda value: as_float(value) * (180 / math.pi),
    math.radians: lambda value: as_float(value) * (math.pi / 180),
}
