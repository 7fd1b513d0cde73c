"""Builtins and library functions that look at one value, for traced values."""

import builtins
import functools
import math
import operator
from typing import Any

import numpy as np

from stagelift.runtime import (
    blurring,
    choices,
    effects,
    failures,
    host,
    host_arrays,
    indexing,
    mathematics,
    numbers,
    operators,
    sequences,
    tables,
    text,
)
from stagelift.runtime.journal import UNBOUND
from stagelift.runtime.numbers import Number
from stagelift.runtime.session import is_staged, local
from stagelift.staging import access, calls, iterables, prelude, protocols
from stagelift.staging.overrides import OVERRIDES, overrides


def _length(value: Any) -> Any:
    session = local.session
    if session is None or not session.sees_tensors:
        return len(value)
    if type(value) in (list, tuple, dict, str) and not session.interpret_all:
        return len(value)
    if (size := session.backend.on_symbols(len, (value,))) is not NotImplemented:
        return size
    method = protocols.in_python(value, "__len__")
    return method() if method else sequences.length(value)


@overrides(bool)
def _bool(value: Any) -> Any:
    return numbers.from_test(protocols.truth(value))


@overrides(callable, id, ord)
def _of_each(original: Any, value: Any) -> Any:
    return iterables.on_each(value, original)


@overrides(abs)
def _abs(value: Any) -> Any:
    return protocols.unary("abs", value)


@overrides(int, float, round, operator.index)
def _cast(original: Any, value: Any, *rest: Any, **options: Any) -> Any:
    if type(value) is choices.Choice:
        return choices.dispatch(value, lambda option: _cast(original, option, *rest, **options))
    if method := protocols.in_python(value, f"__{original.__name__}__"):
        return method(*rest, *options.values())
    if not is_staged(value):
        return original(value, *rest, **options)
    if type(value) is Number and value.table and not options and original is not operator.index:
        return tables.exactly(original, (value, *rest), lambda: round(value, *rest), False)
    if original is round:
        digits = (*rest, *options.values(), None)[0]
        if type(value) is Number or digits is not None:
            return round(value, digits)
        return round(numbers.scalar_of(value))
    if original is operator.index:
        return indexing.as_index(value)
    number = mathematics.as_number(value)
    return mathematics.as_float(number) if original is float else numbers.to_int(number, "trunc")


@overrides(divmod)
def _divmod(left: Any, right: Any) -> Any:
    method = protocols.in_python(left, "__divmod__")
    result = method(right) if method else NotImplemented
    return divmod(left, right) if result is NotImplemented else result


@overrides(pow)
def _power(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return protocols.binary("pow", base, exp)
    if not any(map(is_staged, (base, exp, mod))):
        return pow(base, exp, mod)
    return calls.converted(prelude.modular_power)(*map(indexing.as_index, (base, exp, mod)))


@overrides(math.gcd, math.lcm, math.comb, math.perm, math.factorial, math.isqrt)
def _on_integers(original: Any, *values: Any) -> Any:
    if not any(map(is_staged, values)):
        return original(*values)
    name = "perm" if original is math.factorial else original.__name__
    function, given = calls.converted(getattr(prelude, name)), map(indexing.as_index, values)
    if original in (math.gcd, math.lcm):
        return functools.reduce(function, given, original())
    return function(*given)


@overrides(math.isclose)
def _isclose(a: Any, b: Any, **tolerances: Any) -> Any:
    if not host.holds_staged((a, b, tolerances)):
        return math.isclose(a, b, **tolerances)
    return calls.converted(prelude.isclose)(
        mathematics.as_float(a), mathematics.as_float(b), **tolerances
    )


def isinstance_(value: Any, kinds: Any) -> Any:
    if local.session is not None and local.session.has_staged:
        value = blurring.distinguished(value)
    kind = type(value)
    if kind is choices.Choice:
        return choices.dispatch(value, lambda option: isinstance_(option, kinds))
    if kind is Number:
        return isinstance(value.types[0](), kinds)
    if kind is sequences.Range:
        return issubclass(range, kinds)
    return isinstance(value, kinds) or (
        host_arrays.is_stand_in(value) and isinstance(np.empty(0), kinds)
    )


@overrides(type)
def _type(value: Any, *rest: Any, **options: Any) -> Any:
    if rest:
        return type(value, *rest, **options)
    if type(value := blurring.distinguished(value)) is choices.Choice:
        return choices.dispatch(value, _type)
    if type(value) is Number:
        return value.types[0]
    return {sequences.Range: range, text.Text: str}.get(type(value), type(value))


@overrides(str, repr, format, ascii, bin, oct, hex)
def _text(original: Any, *arguments: Any, **options: Any) -> Any:
    if host.holds_staged(arguments):
        return text.defer(original, *arguments)
    return original(*arguments, **options)


@overrides(getattr, hasattr)
def _getattr(original: Any, value: Any, name: Any, *default: Any) -> Any:
    if type(name) is choices.Choice:
        return choices.dispatch(name, lambda option: _getattr(original, value, option, *default))
    if original is getattr and not default:
        return access.attribute(value, name)
    if type(value := blurring.distinguished(value)) is choices.Choice:
        return choices.dispatch(value, lambda option: _getattr(original, option, name, *default))
    if type(value) is Number and not hasattr(value.types[0], name):
        value = value.types[0]()  # The stand-in has attributes of its own.
    found = getattr(value, name, UNBOUND)

    def answer(option: Any) -> Any:
        if original is hasattr:
            return option is not UNBOUND
        return default[0] if option is UNBOUND else option

    return (
        choices.dispatch(found, answer, False) if type(found) is choices.Choice else answer(found)
    )


@overrides(setattr)
def _setattr(value: Any, name: str, new: Any) -> None:
    failures.unless_raised(lambda: access.set_attribute(value, name, new))


@overrides(*mathematics.MATH)
def _math(original: Any, *arguments: Any) -> Any:
    if choices.Choice in map(type, arguments):
        return choices.spread(functools.partial(_math, original), arguments)
    traced = host.holds_staged(arguments, 50)
    if not traced:
        return original(*arguments)
    rounds = original in (math.floor, math.ceil, math.trunc)
    if rounds and (method := protocols.in_python(arguments[0], f"__{original.__name__}__")):
        return method()
    for i, argument in enumerate(arguments):
        if method := protocols.in_python(argument, "__float__"):
            return _math(original, *arguments[:i], method(), *arguments[i + 1 :])
    staged = functools.partial(mathematics.MATH[original], *arguments)
    return tables.exactly(original, arguments, staged, False)


def _setitem(container: Any, key: Any, value: Any) -> None:
    access.target(container)[key] = value


def _print(*values: Any, **options: Any) -> None:
    failures.unless_raised(lambda: effects.print_(*values, **options))


OVERRIDES |= {len: _length, isinstance: isinstance_, builtins.print: _print}
OVERRIDES |= {operator.getitem: lambda container, key: access.getitem(container, key)}
OVERRIDES |= {operator.setitem: _setitem}
OVERRIDES |= {operator.not_: operators.not_, operator.truth: operators.as_bool}
OVERRIDES |= {operator.is_: operators.is_, operator.is_not: operators.is_not}
