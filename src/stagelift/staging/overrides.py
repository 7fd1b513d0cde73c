"""The table of stand-ins for builtins and native library functions."""

import functools
from collections.abc import Callable
from typing import Any

from stagelift.runtime.journal import IMMUTABLE
from stagelift.runtime.session import is_staged, local

OVERRIDES: dict[Any, Callable[..., Any]] = {}


def overrides(*originals: Any) -> Callable[[Any], Any]:
    """Register a stand-in, which is used only if an argument may lead to a traced value."""

    def register(stand_in: Any) -> Any:
        for original in originals:
            bound = functools.partial(stand_in, original) if len(originals) > 1 else stand_in
            OVERRIDES[original] = _chooser(original, bound)
        return stand_in

    return register


def _chooser(original: Any, stand_in: Any) -> Callable[..., Any]:
    def choose(*arguments: Any, **options: Any) -> Any:
        for argument in (*arguments, *options.values()) if options else arguments:
            if type(argument) not in IMMUTABLE:
                session = local.session
                if session is not None and (session.sees_tensors or is_staged(argument)):
                    if not options:
                        found = session.backend.on_symbols(original, arguments)
                        if found is not NotImplemented:
                            return found
                    return stand_in(*arguments, **options)
        return original(*arguments, **options)

    return choose
