"""Subscripts with traced parts."""

from typing import Any

import torch

from stagelift.backends.torch import markers, private, recording
from stagelift.backends.torch.editor import aten
from stagelift.runtime import branching, failures, indexing, numbers
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import current, either, is_staged


def _is_position(part: Any) -> bool:
    """Whether `part` picks one place on an axis, at run time."""
    if type(part) is numbers.Number:
        return part.kind is not bool
    is_scalar = isinstance(part, torch.Tensor) and part.dim() == 0
    return is_scalar and part.dtype not in (torch.bool, torch.uint8) and is_staged(part)


def as_symbol(value: Any) -> Any:
    """A traced int in the form that PyTorch takes for a size or a bound."""
    if not _is_position(value):
        return value
    number = indexing.as_index(value)
    symbol = number.tensor.clone().item()
    if number.bounds[0] >= 0:
        private.assume(symbol >= 0)
    return symbol


def _plain(part: Any) -> Any:
    if type(part) is slice:
        return slice(*map(as_symbol, (part.start, part.stop, part.step)))
    return part.tensor if type(part) is numbers.Number else part


def _axes(part: Any) -> int:
    if part is None or part is ... or type(part) is bool:
        return 0
    is_mask = isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8)
    return int(part.dim()) if is_mask else 1


def _index(part: Any, size: Any) -> Tensor:
    index = indexing.as_index(part)
    error = IndexError("index out of range")
    # A read that fails stops the graph by itself. That will do unless the failure is caught, or
    # would hide an earlier one.
    if failures.is_caught(error) or current().failures:
        outside = either(branching.truth(index >= size), branching.truth(index < -size))
        failures.raise_if(outside, error)
        return index.tensor.clamp(-size, size - 1).reshape(1)
    return index.tensor.reshape(1)


def _split(tensor: Tensor, key: Any) -> tuple[list[tuple[int, Tensor]], tuple[Any, ...]]:
    """The traced positions with their axes, and the key for the axes that they leave."""
    parts = key if type(key) is tuple else (key,)
    positions, rest, axis = [], [], 0
    for part in parts:
        if _is_position(part):
            if axis >= tensor.dim():
                raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
            positions.append((axis, _index(part, tensor.shape[axis])))
        else:
            rest.append(_plain(part))
        axis += tensor.dim() - sum(map(_axes, parts)) if part is ... else _axes(part)
    return positions, tuple(rest)


def _leading(tensor: Tensor, positions: list[tuple[int, Tensor]]) -> Tensor:
    axes = [axis for axis, _ in positions]
    order = axes + [axis for axis in range(tensor.dim()) if axis not in axes]
    return tensor if order == sorted(order) else tensor.permute(order)


def _pick(tensor: Tensor, positions: list[tuple[int, Tensor]]) -> Tensor:
    picked = aten.index.Tensor(_leading(tensor, positions), [index for _, index in positions])
    return recording.current().tag(picked, markers.HOLDS, (0,))


def getitem(tensor: Tensor, key: Any) -> Tensor:
    positions, rest = _split(tensor, key)
    tensor = _pick(tensor, positions).squeeze(0) if positions else tensor
    return tensor[rest] if rest else tensor


def setitem(tensor: Tensor, key: Any, value: Any) -> None:
    positions, rest = _split(tensor, key)
    if not positions:
        tensor[rest] = value
        return
    target, indices = _leading(tensor, positions), [index for _, index in positions]
    shape = target.shape[len(indices) :]
    if any(part is not ... and (type(part) is not slice or part != slice(None)) for part in rest):
        new = aten.index.Tensor(target, indices).squeeze(0)
        new[rest] = value
    elif isinstance(value, torch.Tensor):
        extra = value.dim() - len(shape)  # leading axes of size 1
        new = value.reshape(value.shape[extra:]) if extra > 0 else value
        new = (new if new.dtype == tensor.dtype else new.to(tensor.dtype)).expand(shape)
        new = recording.current().tag(new.clone(), markers.OWN_COPY)  # It may overlap `tensor`.
    else:
        new = current().backend.convert(value, current().backend.spec(tensor)._replace(shape=()))
        new = new.expand(shape)
    target.index_put_(indices, new.unsqueeze(0))
