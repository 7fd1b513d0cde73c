"""JAX's own callables that hold a function of the user's."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from stagelift.runtime.session import current
from stagelift.source.modules import package_of

Convert = Callable[[Any], Any]
_JITTED = type(jax.jit(abs))
_RULES = "fun", "jvp", "fwd", "bwd"
_HELD = "_fun", "_fun_value_and_grad", "fun", "func"  # by the transformations of Equinox
# They take a function first, for which a callable object such as a layer may stand.
TRANSFORMATIONS = frozenset(
    "vmap grad value_and_grad jit checkpoint remat jacfwd jacrev hessian jvp vjp scan map "  # noqa: SIM905
    "eval_shape filter_vmap filter_grad filter_value_and_grad filter_jit filter_checkpoint".split()
)


def adapted(function: Any, convert: Convert) -> Any:
    kind = type(function)
    name = f"{package_of(kind.__module__)}.{kind.__name__}"
    if kind is _JITTED or name in ("equinox._JitWrapper", "flax.JitWrapped"):
        return _inlined_if_needed(function, convert)
    if isinstance(function, jax.custom_jvp | jax.custom_vjp):
        return _with_converted(function, _RULES, convert)
    if name.startswith(("equinox._", "equinox.Partial")):
        return _with_converted(function, _HELD, convert)
    return function


def _with_converted(wrapper: Any, fields: Sequence[str], convert: Convert) -> Any:
    held = {name: vars(wrapper)[name] for name in fields if callable(vars(wrapper).get(name))}
    changed = {name: new for name, old in held.items() if (new := convert(old)) is not old}
    if not changed:
        return wrapper
    result = object.__new__(type(wrapper))
    vars(result).update(vars(wrapper) | changed)
    return result


def _inlined_if_needed(jitted: Any, convert: Convert) -> Any:
    """An inner `jit` keeps its cached trace, unless that fails or would not know its path."""
    root = inspect.unwrap(jitted)
    if root is jitted or convert(root) is root:  # A copy of one wraps nothing.
        return jitted
    inlined = convert(jitted.__wrapped__)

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
