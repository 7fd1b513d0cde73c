"""Find the function under a model, a method or a decorator, and put a new one in its place."""

import functools
import inspect
import itertools
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from stagelift.editing.objects import class_attribute, entry_method, is_model
from stagelift.errors import EditError
from stagelift.source.closures import contents
from stagelift.source.shipping import Shipment


@dataclass(frozen=True, eq=False)
class Callee:
    outer: Any  # the function with its decorators, unbound
    owner: Any = None  # the object that it is bound to
    method: str | None = None  # the name under which the owner's class has it
    is_owner: bool = False  # whether what was given is the owner itself, and not a method

    @property
    def function(self) -> Any:
        return layers_of(self.outer)[-1]


def layers_of(outer: Any) -> list[Any]:
    """A callable, what it wraps, and so on inwards."""
    layers = [outer]
    while len(layers) < 100:
        layer = layers[-1]
        inner = layer.func if isinstance(layer, functools.partial) else _wrapped(layer)
        if inner is None:
            break
        layers.append(inner)
    return layers


def _wrapped(layer: object) -> Any:
    return getattr(layer, "__dict__", {}).get("__wrapped__")


def describe(target: Any) -> Callee:
    if inspect.ismethod(target) or (is_model(target) and "__func__" in vars(target)):
        owner, outer = target.__self__, target.__func__
        name = getattr(outer, "__name__", "")
        names = (name, entry_method(owner))
        method = next((n for n in names if _method(owner, n) is outer), None)
        callee = Callee(outer, owner, method)
    elif is_model(target) and len(layers_of(target)) == 1:
        method = entry_method(target)
        if method in vars(target):
            raise EditError(
                f"this {type(target).__name__}'s `{method}` was replaced after it was made"
            )
        callee = Callee(_method(target, method), target, method, is_owner=True)
    else:
        callee = Callee(target)
    if not isinstance(callee.function, FunctionType):
        raise EditError(f"expected a Python function, a method or a module, not {target!r}")
    return callee


def _method(owner: object, name: str) -> Any:
    found = class_attribute(type(owner), name)
    # Equinox keeps each method in a descriptor of its own.
    return getattr(found, "method", found) if type(found).__module__[:7] == "equinox" else found


def rewrap(outer: Any, function: FunctionType, decorators: list[Any]) -> Any:
    """`function` inside the wrappers that `outer` has.

    A plain wrapper is copied, since running a decorator again may repeat its effects. One with
    state, such as a cache or a compiled graph, must be made anew by the source's `decorators`,
    which are compiled expressions, innermost first.
    """
    layers, result = layers_of(outer), function
    if not all(map(_can_copy, layers, layers[1:])):
        for decorator in decorators:
            try:
                result = eval(decorator, function.__globals__)(result)
            except NameError as error:
                raise EditError(
                    f"cannot decorate `{function.__qualname__}` again: {error}"
                ) from None
        layers = layers[: len(layers) - len(layers_of(result)) + 1]
    for wrapper, inner in reversed(list(itertools.pairwise(layers))):
        if not _can_copy(wrapper, inner):
            raise EditError(
                f"cannot wrap the edited `{function.__qualname__}` as {wrapper!r} wraps the "
                "original; edit the function first, then wrap what `build` returns"
            )
        result = _copy(wrapper, inner, result)
    return result


def _can_copy(wrapper: Any, inner: Any) -> bool:
    if type(wrapper) is functools.partial:
        return True
    if not isinstance(wrapper, FunctionType):
        return False
    held = [contents(cell, None) for cell in wrapper.__closure__ or ()]
    others = [value for value in held if value is not inner and value is not wrapper]
    home = wrapper.__globals__.get("__name__", "")  # Of ours, only `convert` keeps no state.
    return (
        len(others) < len(held)
        and (not home.startswith("stagelift.") or home == "stagelift.staging.api")
        and not any(isinstance(v, dict | set) or inner in layers_of(v)[1:] for v in others)
    )


def _copy(wrapper: Any, old: Any, new: Any) -> Any:
    if type(wrapper) is functools.partial:
        return functools.partial(new, *wrapper.args, **wrapper.keywords)
    cells = [CellType(new) if contents(c, None) is old else c for c in wrapper.__closure__]
    copy = FunctionType(
        wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, tuple(cells)
    )
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    functools.update_wrapper(copy, wrapper)
    copy.__wrapped__ = new  # type: ignore[attr-defined]
    if "__shipment__" in vars(copy):
        vars(copy)["__shipment__"] = Shipment(new)
    return copy
