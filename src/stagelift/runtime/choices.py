"""Values that are different kinds of thing on different paths, such as None or a tensor."""

import copy
import operator
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from stagelift.errors import Location
from stagelift.runtime import branching, text
from stagelift.runtime.backend import Tensor
from stagelift.runtime.journal import UNBOUND
from stagelift.runtime.session import Staged, current, is_framework, refuse


class Probed(AttributeError):
    """Code that is not converted asked a choice for an attribute, and may do without it."""


class Choice(Staged):
    """Exactly one option's test holds. An operation on a choice is staged on each option."""

    __slots__ = ("_options", "_origin")
    _options: list[tuple[Tensor, Any]]
    _origin: Any

    def __init__(self, options: list[tuple[Tensor, Any]], origin: Any) -> None:
        object.__setattr__(self, "_options", options)
        object.__setattr__(self, "_origin", origin)

    def __getattr__(self, name: str) -> Any:
        # A framework that probes an operand for attributes must not make any path fail.
        caller = sys._getframe(1)
        if name.startswith("__") or is_framework(caller) or caller.f_globals is vars(typing):
            raise Probed(name, name=name, obj=self)
        values = [value for _, value in options_of(self)]
        if name == "keys" and all(type(v) is dict and [*v] == [*values[0]] for v in values):
            return values[0].keys  # as `**` and `dict` ask
        return dispatch(self, lambda value: getattr(value, name))

    def __setattr__(self, name: str, item: Any) -> None:
        dispatch(self, lambda value: setattr(branching.touch(value), name, item))

    def __setitem__(self, key: Any, item: Any) -> None:
        dispatch(self, lambda value: operator.setitem(branching.touch(value), key, item))

    def __delitem__(self, key: Any) -> None:
        dispatch(self, lambda value: operator.delitem(branching.touch(value), key))

    def __iter__(self) -> Iterator[Any]:
        return iter(list(dispatch(self, tuple)))

    def __copy__(self) -> Any:
        return dispatch(self, copy.copy)

    def __deepcopy__(self, memo: Any) -> Any:
        def copied(value: Any) -> Any:
            result = copy.deepcopy(value, dict(memo))
            if result is not value and (journal := current().journal) is not None:
                journal.adopt(result)  # A framework may keep the memo, and so hide that it is new.
            return result

        return dispatch(self, copied)

    def __repr__(self) -> str:
        return text.defer(repr, self)

    def __str__(self) -> str:
        return text.defer(str, self)

    def __format__(self, spec: str) -> str:
        return text.defer(format, self, spec)

    def _needs_value(self, *_: object) -> NoReturn:
        raise unconverted_use(self)

    __bool__ = __index__ = __float__ = __len__ = __hash__ = __call__ = _needs_value


def unconverted_use(choice: Any, stack: list[Location] | None = None) -> Exception:
    return refuse(
        f"{choice._origin.describe(choice._options)}, and code that is not converted needs one",
        "give it one type on every path, or choose in converted code before the call.",
        stack,
    )


def _lifted(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: dispatch(self, lambda value: function(other, value))
    return lambda self, *others: dispatch(self, lambda value: function(value, *others))


for _name in "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Choice, f"__{_name}__", _lifted(getattr(operator, f"__{_name}__")))
    setattr(Choice, f"__r{_name}__", _lifted(getattr(operator, f"__{_name}__"), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem"):
    setattr(Choice, f"__{_name}__", _lifted(getattr(operator, _name)))


class Unusable(Staged):
    """Stands for a value that could not be merged, and that later code probably never reads."""

    __slots__ = ("_cause",)

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def _used(self, *_: object) -> NoReturn:
        raise refuse(self._cause, "give it the same shape and structure on every path.")

    __getattr__ = __bool__ = __iter__ = __call__ = __format__ = _used


for _name in vars(Choice).keys() & {f"__{r}{n}__" for n in dir(operator) for r in ("", "r")}:
    setattr(Unusable, _name, Unusable._used)


def options_of(choice: Choice) -> list[tuple[Tensor, Any]]:
    """The options that the open regions have not ruled out."""
    known = current().known
    options = [(test, value) for test, value in choice._options if known(test) is not False]
    return [option for option in options if known(option[0])] or options or choice._options


def dispatch(choice: Choice, function: Callable[[Any], Any], bound_only: bool = True) -> Any:
    """`function` of whichever option holds."""

    def apply(value: Any) -> Any:
        if value is UNBOUND and bound_only:
            raise choice._origin.unbound_error()
        return branching.made(function(value))

    def among(options: list[tuple[Tensor, Any]]) -> Any:
        if len(options) == 1:
            return apply(options[0][1])
        first, rest = options[: len(options) // 2], options[len(options) // 2 :]
        test = branching.any_of(test for test, _ in first)
        return branching.branch(test, lambda: among(first), lambda: among(rest))

    return among(options_of(choice))


def bound(value: Any) -> Any:
    """The value of a name or attribute, failing at run time where Python would find none."""
    if type(value) is not Choice:
        return value
    options = options_of(value)
    if len(options) > 1 and all(option is not UNBOUND for _, option in options):
        return value
    return dispatch(value, lambda option: option)


def spread(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`function(*arguments)`, for each option of the first choice among them."""
    i = [type(argument) for argument in arguments].index(Choice)
    before, after = arguments[:i], arguments[i + 1 :]
    return dispatch(arguments[i], lambda option: function(*before, option, *after))
