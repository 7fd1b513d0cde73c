"""Keras layers, `tf.Module`s and `tf.function`s, whose user code the framework calls."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import private
from stagelift.runtime import twins

Convert = Callable[[Any], Any]
_STEPS = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


def _is_keras(value: object, *classes: str) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, tuple(getattr(keras, c) for c in classes))


def converted(module: Any, convert: Convert) -> Any:
    """A second object with the very same attributes, of a subclass whose methods are converted."""
    if isinstance(module, tf.types.experimental.PolymorphicFunction):
        return private.with_python_function(module, convert(module.python_function))
    kind = type(module)
    if "stagelift_converted" in vars(kind):
        return module
    if _is_keras(module, "Layer") and isinstance(module, private.Trackable):
        own = (name for name in _STEPS if not _from_keras(getattr(kind, name, None)))
        names = ["call", *own]
    elif isinstance(module, tf.Module):
        names = ["__call__"]
    else:
        return None
    subclass = twins.subclass(kind, names, convert)
    subclass.stagelift_converted = True
    return twins.sharing(object.__new__(subclass), module)


def _from_keras(method: Any) -> bool:
    return method is None or method.__module__.startswith("keras.")


def has_state(value: Any) -> bool:
    """Whether calling a layer may change its variables, as batch normalization does."""
    return _is_keras(value, "Layer") and (not value.built or bool(value.non_trainable_variables))


def converting_layers(callee: Any, convert: Convert) -> Any:
    """Keras calls a layer's `call` itself, and those of the layers inside it."""
    receiver = getattr(callee, "__self__", None)
    if not _is_keras(receiver, "Layer", "Loss") and getattr(callee, "__name__", "") != "call":
        return callee

    def call(*arguments: Any, **options: Any) -> Any:
        with _converted_calls([receiver, *arguments[:1]], convert):
            return callee(*arguments, **options)

    call.__self__ = receiver  # type: ignore[attr-defined]
    return call


@contextlib.contextmanager
def _converted_calls(owners: Sequence[Any], convert: Convert) -> Iterator[None]:
    """Classes are changed, since a change to a layer would count as the program's own write."""
    layers = [inner for o in owners if _is_keras(o, "Layer") for inner in private.layers_in(o)]
    classes = {base for value in (*owners, *layers) for base in type(value).__mro__}
    calls = {c: vars(c)["call"] for c in classes if type(vars(c).get("call")) is FunctionType}
    changed = {c: new for c, call in calls.items() if (new := convert(call)) is not call}
    try:
        for kind, call in changed.items():
            kind.call = call  # type: ignore[attr-defined]
        yield
    finally:
        for kind in changed:
            kind.call = calls[kind]  # type: ignore[attr-defined]
