"""The types of PyTorch's tensors and symbolic sizes, in the runtime's terms."""

import math
from typing import Any

import numpy as np
import torch

from stagelift.backends.torch import markers, private, recording
from stagelift.runtime.backend import Spec, Tensor

SYMBOLS: dict[type, type] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


class Size:
    """A symbolic size that can be compared without making the graph depend on the answer."""

    def __init__(self, symbol: Any) -> None:
        self.symbol = symbol

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return str(self.symbol)


def _size(size: Any) -> Any:
    if type(size) is int:
        return size
    fixed = private.fixed_value(size)
    return Size(size) if fixed is None else fixed


def is_open(symbol: Any) -> bool:
    """Whether a condition on a symbol is staged. A compiler recompiles for other sizes instead."""
    if not recording.current().stands_alone and private.has_example(symbol):
        return False
    return private.fixed_value(symbol) is None


def plain(size: Any) -> Any:
    return size.symbol if type(size) is Size else size


def dtype_of(spec: Spec) -> torch.dtype:
    return getattr(torch, str(spec.dtype))  # type: ignore[no-any-return]


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(value: Any) -> Spec:
    if kind := SYMBOLS.get(type(value)):
        return Spec((), recording.current().dtypes[kind])
    name = _name(value.dtype)
    if isinstance(value, np.generic) and name == "float64":  # It is a Python float too.
        name = recording.current().dtypes[float]
    return Spec(tuple(map(_size, value.shape)), name)


def common_spec(first: Spec, second: Spec) -> Spec | None:
    if first.shape != second.shape:
        return None
    dtypes = dtype_of(first), dtype_of(second)
    if first.weak == second.weak:
        return first._replace(dtype=_name(torch.promote_types(*dtypes)))
    number, tensor = dtypes if first.weak else dtypes[::-1]
    return Spec(first.shape, _name(tensor if torch.can_cast(number, tensor) else number))


def convert(value: Any, spec: Spec) -> Tensor:
    state, dtype = recording.current(), dtype_of(spec)
    if isinstance(value, np.ndarray | np.generic) and value.shape:
        return torch.tensor(value.tolist(), dtype=dtype, device=state.device).reshape(value.shape)
    if isinstance(value, torch.Tensor):
        return value if value.dtype == dtype else value.to(dtype)
    if type(value) in SYMBOLS:
        made = torch.scalar_tensor(value, dtype=dtype, device=state.device)
    else:
        number = value.item() if isinstance(value, np.ndarray | np.generic) else value
        number = bool(number) if dtype == torch.bool else number + 0
        # A filler for a value that only another path has cannot take that value's own sizes.
        shape = [1 if state.hidden & private.symbols_in(n) else n for n in map(plain, spec.shape)]
        made = torch.full(shape, number, dtype=dtype, device=state.device)
    return state.tag(made, markers.NUMBER)


def blank(spec: Spec) -> Tensor:
    device = recording.current().device
    with private.unrecorded():
        return torch.empty([*map(plain, spec.shape)], dtype=dtype_of(spec), device=device)


def bounds(value: Any) -> tuple[float, float]:
    return private.bounds_of(value) if type(value) is torch.SymInt else (-math.inf, math.inf)
