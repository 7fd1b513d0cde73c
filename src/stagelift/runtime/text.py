"""Strings that show traced values, and so are finished only when the graph runs."""

import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

from stagelift.runtime.backend import Parts
from stagelift.runtime.session import current, read, refuse

# A placeholder is made of Unicode non-characters, and so survives `+`, `join` and f-strings.
_OPEN = "\ufdd0"
_PLACEHOLDER = re.compile(f"{_OPEN}(\\d+)\ufdd1")


class Text(str):
    """A string with placeholders. It can be joined, printed and raised, but not inspected."""

    __slots__ = ()

    def _inspected(self, *_: object, **__: object) -> NoReturn:
        raise refuse(
            "a string that shows a traced value is inspected, but its text is not known yet",
            "print, log or raise it as it is, or build it inside `stagelift.host_call`.",
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __len__ = _inspected
    __iter__ = __getitem__ = __contains__ = __float__ = __int__ = _inspected

    def __bool__(self) -> bool:
        literals, entries = take_apart(self)
        surely = any(literals) or any(function is not operator.mul for function, _ in entries)
        return surely or self._inspected()

    def __str__(self) -> str:
        return self

    def __repr__(self) -> str:
        return defer(repr, self)

    def __add__(self, other: str) -> str:
        return Text(str.__add__(self, other))

    def __radd__(self, other: str) -> str:
        return Text(str.__add__(other, self))

    def __format__(self, spec: str) -> str:
        return defer(format, self, spec) if spec else self


def _deferred_method(name: str) -> Callable[..., str]:
    method = getattr(str, name)
    return lambda self, *arguments: defer(method, self, *arguments)


_GIVE_TEXT = """ljust rjust center zfill upper lower title capitalize casefold swapcase expandtabs
strip lstrip rstrip removeprefix removesuffix replace format __mod__ __mul__ __rmul__"""
for _name in dir(str):
    if _name in _GIVE_TEXT.split():
        setattr(Text, _name, _deferred_method(_name))
    elif not _name.startswith("_") and _name != "join":
        setattr(Text, _name, Text._inspected)


def check_known(*values: Any) -> None:
    """Call before native code looks at strings."""
    for value in filter(is_deferred, values):
        Text._inspected(value)


def defer(function: Callable[..., str], *arguments: Any) -> Text:
    """A stand-in for the string `function(*arguments)`."""
    texts = current().texts
    texts.append((function, tuple(map(read, arguments))))
    return Text(f"{_OPEN}{len(texts) - 1}\ufdd1")


def is_deferred(value: object) -> bool:
    return isinstance(value, str) and str.__contains__(value, _OPEN)


def take_apart(value: str) -> tuple[list[str], list[Any]]:
    """The literal pieces, and between them each function with the arguments that it formats."""
    pieces = _PLACEHOLDER.split(str.__str__(value))
    return pieces[::2], [current().texts[int(i)] for i in pieces[1::2]]


def split(value: str, finish: bool) -> Parts:
    """The values that a string shows. With `finish`, rebuilding formats them."""
    literals, entries = take_apart(value)
    functions = [function for function, _ in entries]

    def rebuild(shown: list[Any]) -> str:
        texts = [
            function(*arguments) if finish else defer(function, *arguments)
            for function, arguments in zip(functions, shown, strict=True)
        ]
        if finish and len(texts) == 1 and not any(literals):
            return texts[0]  # It may be a path.
        texts = list(map(str, texts))
        joined = "".join(part for pair in zip(literals, [*texts, ""], strict=True) for part in pair)
        return joined if finish else Text(joined)

    return Parts((Text, *literals, *functions), [arguments for _, arguments in entries], rebuild)


def without_values(value: str) -> str:
    return _PLACEHOLDER.sub("<traced value>", str.__str__(value))


def words_of(error: BaseException) -> str:
    """An error's message as plain text, which may be searched though it shows traced values."""
    return without_values(str(error))
