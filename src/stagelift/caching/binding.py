"""Turn a call into labelled arguments, so that `f(3)` and `f(x=3)` agree."""

import functools
import inspect
from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any, NamedTuple

from stagelift.identity.canonical import form_of
from stagelift.identity.origins import is_users, package_of_callable
from stagelift.identity.snapshot import INCURIOUS
from stagelift.source.versions import signature_of

Pick = Callable[[tuple[Any, ...]], object]


class _Plan(NamedTuple):
    picks: dict[str, Pick]  # by label: how to take the argument from a call's values
    keywords: frozenset[str]


class Binder:
    def __init__(self, function: Callable[..., object], ignore: Collection[str]) -> None:
        try:
            self._signature = signature_of(function)
        except ValueError:  # A native function need not have one.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters
        self._rest = next((n for n, p in parameters.items() if p.kind is p.VAR_KEYWORD), None)
        if self._rest is None and (unknown := set(ignore) - parameters.keys()):
            raise ValueError(
                f"cannot ignore {', '.join(map(repr, sorted(unknown)))}: "
                f"the parameters are {', '.join(parameters) or 'none'}"
            )
        self._ignore = frozenset(ignore)
        self._is_faithful = _passes_calls_on(function)
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, object], frozenset[str]]:
        """The arguments by label, and the keywords that name no parameter."""
        shape = len(args), *kwargs
        if (plan := self._plans.get(shape)) is None:
            plan = self._plans[shape] = self._plan(len(args), tuple(kwargs))
        values = (*args, *kwargs.values()) if kwargs else args
        return {label: pick(values) for label, pick in plan.picks.items()}, plan.keywords

    def _plan(self, count: int, names: tuple[str, ...]) -> _Plan:
        """Bind positions in place of values, once for all calls of this shape."""
        places = {name: count + offset for offset, name in enumerate(names)}
        try:
            bound = self._signature.bind(*range(count), **places).arguments
        except TypeError:  # A decorator supplies some, or the call is about to fail.
            whole: dict[str, Pick] = {
                "arguments": itemgetter(slice(count)),
                "keywords": self._pairs(places),
            }
            return _Plan(whole, frozenset(names) - self._ignore)
        picks: dict[str, Pick] = {}
        for name, parameter in self._signature.parameters.items():
            if name in self._ignore:
                pick = _constant(b"stagelift: ignored")
            elif parameter.kind is parameter.VAR_POSITIONAL:
                pick = itemgetter(slice(count - len(bound.get(name, ())), count))
            elif parameter.kind is parameter.VAR_KEYWORD:
                pick = self._pairs(bound.get(name, {}))
            else:
                pick = itemgetter(bound[name]) if name in bound else _constant(parameter.default)
            picks[f"argument `{name}`"] = pick
        if self._is_faithful:
            return _Plan(picks, frozenset(bound.get(self._rest or "", ())) - self._ignore)
        picks["arguments' order"] = _constant(str((count, *names)))
        return _Plan(picks, frozenset(names))

    def _pairs(self, places: dict[str, int]) -> Pick:
        kept = [(name, place) for name, place in places.items() if name not in self._ignore]
        return lambda values: tuple((name, values[place]) for name, place in kept)


def _constant(value: object) -> Pick:
    return lambda _: value


def _passes_calls_on(function: Any) -> bool:
    """Whether no decorator of `function` can tell how an argument was passed."""
    while True:
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            if is_users(function):
                faithful = form_of(function).only_forwards
            else:
                package = package_of_callable(function)
                faithful = package is not None and package.name in INCURIOUS
            if not faithful:
                return False
            function = function.__wrapped__
        else:
            return not hasattr(function, "__signature__")
