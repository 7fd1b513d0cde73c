"""Turn a call into labelled arguments, so that `f(3)` and `f(x=3)` agree."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from stagelift.identity.canonical import form_of
from stagelift.identity.origins import is_users, package_of_callable
from stagelift.identity.snapshot import INCURIOUS


class Binder:
    def __init__(self, function: Callable[..., object], ignore: Collection[str]) -> None:
        try:
            self._signature = inspect.signature(function)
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
        self._labels = {name: f"argument `{name}`" for name in parameters if name not in ignore}
        # Which ones are ignored is part of the key, as two caches of a function can differ there.
        self._ignored = tuple(i for i, name in enumerate(parameters) if name in ignore)
        self._is_faithful = _passes_calls_on(function)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[dict[str, object], frozenset[str]]:
        """The arguments by label, and the keywords that name no parameter."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:  # A decorator supplies some, or the call is about to fail.
            kept = {name: value for name, value in kwargs.items() if name not in self._ignore}
            return {"arguments": [args, kept]}, frozenset(kwargs)
        bound.apply_defaults()
        values, keywords = bound.arguments, frozenset[str]()
        if self._rest is not None:
            extra = {k: v for k, v in values[self._rest].items() if k not in self._ignore}
            values[self._rest], keywords = tuple(extra.items()), frozenset(extra)
        arguments = {label: values[name] for name, label in self._labels.items()}
        if self._ignored:
            arguments["arguments that are ignored"] = str(self._ignored)
        if not self._is_faithful:
            arguments["arguments' order"] = str((len(args), *kwargs))
            keywords = frozenset(kwargs)
        return arguments, keywords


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
