"""Hands Python numbers that depend on traced values to PyTorch's functions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stagelift.backends.torch import private, recording, specs, subscripts
from stagelift.runtime import (
    branching,
    failures,
    forms,
    host_arrays,
    numbers,
    packing,
    sequences,
)
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import current, negate

_FILLS = frozenset({"full", "full_like", "new_full"})
_BY_POSITION = frozenset({"narrow", "select", "narrow_copy"})
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "scalar_tensor", "new_tensor"})
_ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, f"sym_{name}") for name in ("min", "max", "int", "float")},
    **{f.__name__: f for f in (math.floor, math.ceil, math.trunc, round, abs)},
    "sqrt": torch.sym_sqrt,
}


class Operand:
    """A number on its way into a call, where its form depends on the callee."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def beside(scalar: Tensor, other: Tensor) -> Tensor:
    """A number does not widen a tensor of its own kind."""
    narrows = scalar.dtype != other.dtype and torch.can_cast(scalar.dtype, other.dtype)
    return scalar.to(other.dtype) if narrows and other.dim() == 0 else scalar


def replaced(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if type(value) is Operand:
        return function(value.tensor)
    if type(value) in (list, tuple):
        return type(value)(replaced(item, function) for item in value)
    if type(value) is dict:
        return {key: replaced(item, function) for key, item in value.items()}
    return value


def _has(value: Any, *kinds: type) -> bool:
    if type(value) in (list, tuple, dict):
        return any(
            _has(item, *kinds) for item in (value.values() if type(value) is dict else value)
        )
    return issubclass(type(value), kinds)


def as_tensor(data: Any) -> Tensor:
    """A tensor of nested lists, some of whose items are traced."""
    if type(data) in (list, tuple) and data:
        return torch.stack(list(map(as_tensor, data)))
    if type(data) is Operand:
        return data.tensor.clone()
    if numbers.kind_of(data):
        return current().scalar(data)
    return data if isinstance(data, torch.Tensor) else specs.convert(data, specs.spec_of(data))


def _as_symbol(tensor: Tensor) -> Any:
    is_int = tensor.dtype == torch.int64
    return subscripts.as_symbol(tensor) if is_int else tensor.clone().item()


def _joined(name: str, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """`stack`, `cat` or `tensor` of a list whose length is traced."""
    items = next(filter(sequences.has_segment, (*arguments, *options.values())))
    whole = packing.stack(replaced(items, numbers.scalar_of))
    is_flat = type(whole.element) in (forms.Array, forms.Scalar)
    if name not in ("stack", "cat", "concat", "tensor") or not is_flat or not arguments:
        forms.used_whole()
    count = subscripts.as_symbol(numbers.Number(whole.length, int, (0, whole.capacity)))
    private.assume(count <= whole.capacity)
    if name != "tensor":
        failures.raise_if(whole.length == 0, RuntimeError(f"{name} expects a non-empty list"))
    rows = whole.buffers[0][:count].clone()
    if name == "tensor":
        return rows.detach().to(**options) if options else rows.detach()
    axis = (*arguments[1:], *options.values(), 0)[0] % (rows.dim() - (name != "stack"))
    rows = rows.movedim(0, axis).contiguous()
    return rows if name == "stack" else rows.flatten(axis, axis + 1)


def _all_alike(name: str, first: Tensor, second: Tensor, *rest: Any, **options: Any) -> Any:
    """`torch.equal` and `allclose`, which give a Python bool."""
    if name == "equal" and first.shape != second.shape:
        return False
    alike = first == second if name == "equal" else first.isclose(second, *rest, **options)
    return numbers.scalar_of(alike.all())


def call(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if current().interpret_all and any(map(sequences.has_segment, (*arguments, *options.values()))):
        return _joined(name, function, arguments, options)
    if name in ("from_numpy", "as_tensor", "asarray") and arguments:
        host_arrays.note_constant(arguments[0])
    if name in _FROM_DATA and arguments:
        if not isinstance(arguments[0], torch.Tensor) and _has(arguments[0], Operand, torch.Tensor):
            empty = function(0, *arguments[1:], **options)
            made = as_tensor(arguments[0]).detach()
            typed = options.get("dtype") or arguments[1:] or name in ("new_tensor", "scalar_tensor")
            return made.to(empty.device, empty.dtype if typed else made.dtype)
    receiver = getattr(function, "__self__", None)
    given = (receiver, *arguments) if isinstance(receiver, torch.Tensor) else tuple(arguments)
    if name in ("equal", "allclose") and any(map(current().backend.is_traced, given)):
        return _all_alike(name, *given, **options)
    if name in _BY_POSITION:
        arguments = replaced(arguments, _as_symbol)
        skip = not isinstance(receiver, torch.Tensor)
        arguments = (*arguments[:skip], *map(subscripts.as_symbol, arguments[skip:]))
    if name == "_check" and (_has(arguments, Operand) or recording.current().depth):
        holds = branching.truth(replaced(arguments[0], numbers.from_test))
        return failures.raise_if(negate(holds), RuntimeError("a `torch._check` failed"))
    if not _has((arguments, options), Operand):
        return function(*arguments, **options)
    if name in _FILLS:
        first, *rest = arguments
        fill = rest.pop(0) if rest else options.pop("fill_value")
        if type(fill) is Operand:
            kind = numbers.dtype_kind(specs.spec_of(fill.tensor).dtype) or float
            like = call(function, (first, kind(), *rest), options)
            return fill.tensor.to(like.device, like.dtype).expand_as(like).clone()
        arguments = first, fill, *rest
    tensor = next(
        (value for value in (receiver, *arguments) if isinstance(value, torch.Tensor)), None
    )
    if tensor is not None:
        form = functools.partial(beside, other=tensor)
        try:
            return function(*replaced(arguments, form), **replaced(options, form))
        except (TypeError, *private.DATA_DEPENDENT):
            pass  # It wants a size, an axis or a bound there.
    return function(*replaced(arguments, _as_symbol), **replaced(options, _as_symbol))


def on_symbols(builtin: Any, arguments: Sequence[Any]) -> Any:
    if builtin is len:
        (value,) = arguments
        return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else NotImplemented
    name = builtin.__name__
    if name in ("min", "max") and len(arguments) == 1 and isinstance(arguments[0], list | tuple):
        arguments = arguments[0]
    kinds = set(map(type, arguments))
    if name not in _ON_SYMBOLS or kinds <= {int, float}:
        return NotImplemented
    if not kinds <= {int, float, torch.SymInt, torch.SymFloat}:
        return NotImplemented
    function = _ON_SYMBOLS[name]
    return functools.reduce(function, arguments) if name in ("min", "max") else function(*arguments)
