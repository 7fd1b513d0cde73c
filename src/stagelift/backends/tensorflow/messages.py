"""Error messages that show traced values. The graph formats them, so that they can be saved."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stagelift.runtime import numbers, text
from stagelift.runtime.backend import Tensor

_FIELD = re.compile(r"%([-+ #0-9.]*[a-zA-Z])|\{[^{}:]*:?([^{}]*)\}")
_DIGITS = re.compile(r"\.(\d+)([feg])")


def in_graph(message: str) -> Tensor:
    pieces = list(_pieces(message, ""))
    return tf.strings.join(pieces) if len(pieces) > 1 else tf.convert_to_tensor(pieces[0])


def _pieces(value: Any, spec: str) -> Iterator[Any]:
    if text.is_deferred(value):
        literals, entries = text.take_apart(value)
        yield literals[0]
        for (function, arguments), literal in zip(entries, literals[1:], strict=True):
            yield from _call(function, arguments)
            yield literal
    elif type(value) is numbers.Number or tf.is_symbolic_tensor(value):
        yield _formatted(numbers.test_of(value), spec)
    elif type(value) in (tuple, list):
        yield repr(type(value)())[0]
        for i, item in enumerate(value):
            yield from [", "] * bool(i)
            yield from _pieces(repr(item) if type(item) is str else item, "")
        yield repr(type(value)())[1]
    else:
        yield text.without_values(format(value, spec if _DIGITS.fullmatch(spec) else ""))


def _call(function: Any, arguments: tuple[Any, ...]) -> Iterator[Any]:
    first, *rest = arguments
    if not (rest and isinstance(first, str) and not text.is_deferred(first)):
        yield from _pieces(first, rest[0] if function is format and rest else "")
        return
    # A template for `%` or `str.format`, whose fields take the values in order.
    values = [*(rest[0] if type(rest[0]) is tuple else rest[:1]), *dict(*rest[1:]).values()]
    position = 0
    for field, value in zip(_FIELD.finditer(first), values, strict=False):
        yield first[position : field.start()]
        yield from _pieces(value, field[1] or field[2] or "")
        position = field.end()
    yield first[position:]


def _formatted(tensor: Tensor, spec: str) -> Tensor:
    if tensor.shape.rank != 0 or not (tensor.dtype.is_floating or tensor.dtype is tf.bool):
        return tf.strings.format("{}", tensor)
    if tensor.dtype is tf.bool:
        return tf.where(tensor, "True", "False")
    if digits := _DIGITS.search(spec):
        return tf.as_string(tensor, int(digits[1]), digits[2] == "e", digits[2] == "g")
    return tf.strings.regex_replace(tf.as_string(tensor, 7, shortest=True), r"^(-?\d+)$", r"\1.0")
