"""JAX's own callables that hold a function of the user's."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax

from stagelift.runtime.session import current

Convert = Callable[[Any], Any]
_JITTED = type(jax.jit(abs))
_RULES = "fun", "jvp", "fwd", "bwd"
# They take a function first, for which a callable object such as a layer may stand.
TRANSFORMATIONS = frozenset(
    "vmap grad value_and_grad jit checkpoint remat jacfwd jacrev hessian jvp vjp scan map "  # noqa: SIM905
    "eval_shape filter_vmap filter_grad filter_value_and_grad filter_jit filter_checkpoint".split()
)


_always_inlined = ContextVar("always_inlined", default=False)


@contextlib.contextmanager
def always_inlined() -> Iterator[None]:
    """For a trace that must see globals as they are now, and not as a cached trace saw them."""
    token = _always_inlined.set(True)
    try:
        yield
    finally:
        _always_inlined.reset(token)


def adapted(function: Any, convert: Convert) -> Any:
    if type(function) is not _JITTED and not isinstance(function, jax.custom_jvp | jax.custom_vjp):
        return function
    if type(function) is _JITTED:
        return _inlined_if_needed(function, convert)
    result = object.__new__(type(function))
    vars(result).update(vars(function))
    for name in _RULES:
        if (rule := getattr(function, name, None)) is not None:
            setattr(result, name, convert(rule))
    changed = any(getattr(result, n, None) is not getattr(function, n, None) for n in _RULES)
    return result if changed else function


def _inlined_if_needed(jitted: Any, convert: Convert) -> Any:
    """An inner `jit` keeps its cached trace, unless that fails or would not know its path."""
    root = inspect.unwrap(jitted)
    if convert(root) is root:
        return jitted
    inlined = convert(jitted.__wrapped__)
    if _always_inlined.get():
        return inlined

    def call(*arguments: Any, **options: Any) -> Any:
        session = current()
        if len(session.regions) == 1 and type(session.regions[0].failure) is int:
            try:
                return jitted(*arguments, **options)
            except Exception as error:
                if not session.backend.tracing_fault(error):
                    raise
        return inlined(*arguments, **options)

    return call
