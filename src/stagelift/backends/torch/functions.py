"""PyTorch's functions under NumPy's names."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

_ALIKE = """add logical_not logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
floor_divide remainder fmod abs sign square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
sinh cosh tanh floor ceil trunc isnan isinf isfinite erf erfc lgamma nextafter logaddexp minimum
maximum matmul frexp outer deg2rad rad2deg reciprocal"""
# PyTorch has most of NumPy's names too, but as other operators, which lack the tags that we read.
_RENAMED = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt"}
_RENAMED |= {"greater_equal": "ge", "subtract": "sub", "multiply": "mul", "negative": "neg"}
_RENAMED |= {"divide": "div", "true_divide": "div", "power": "pow", "mod": "remainder"}
_RENAMED |= {"rint": "round", "fabs": "abs", "absolute": "abs"}
_RENAMED |= {"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"}
_RENAMED |= {f"arc{n}": f"a{n}" for n in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _ALIKE.split()},
    **{name: getattr(torch, other) for name, other in _RENAMED.items()},
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "clip": torch.clamp,
    "where": torch.where,
    "dot": lambda a, b: a * b if 0 in (a.dim(), b.dim()) else a @ b,
}


def _gamma(x: torch.Tensor) -> torch.Tensor:
    sign = torch.where((x < 0) & (x.floor() % 2 != 0), -1.0, 1.0)
    return torch.where((x <= 0) & (x == x.floor()), math.nan, sign * x.lgamma().exp())


def _hypot(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if not torch.onnx.is_in_onnx_export():
        return torch.hypot(x, y)
    scale = torch.maximum(x.abs(), y.abs())  # so that the squares do not overflow
    scale = torch.where((scale > 0) & scale.isfinite(), scale, 1.0)
    return scale * ((x / scale).square() + (y / scale).square()).sqrt()


def _copysign(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where((y < 0) | (1 / y < 0), -x.abs(), x.abs())


ELEMENTWISE |= {"gamma": _gamma, "hypot": _hypot, "copysign": _copysign}  # ONNX lacks the last two.


def _reduction(function: Callable[..., Any], on_floats: bool = False) -> Callable[..., Any]:
    def reduce(x: torch.Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
        x = x.to(torch.get_default_dtype()) if on_floats and not x.is_floating_point() else x
        if axis is not None:
            return function(x, dim=axis, keepdim=keepdims)
        result = function(x.reshape(-1), dim=0)
        return result.reshape((1,) * x.dim()) if keepdims else result

    return reduce


# Each takes one array, or one sequence of them, and then Python values.
OTHERS: dict[str, Callable[..., Any]] = {
    **{n: _reduction(getattr(torch, n)) for n in ("sum", "prod", "any", "all", "argmax", "argmin")},
    **{name: _reduction(getattr(torch, f"a{name}")) for name in ("max", "min")},
    **{n: _reduction(functools.partial(getattr(torch, n), correction=0)) for n in ("std", "var")},
    **{name: getattr(torch, name) for name in ("zeros_like", "ones_like", "reshape", "ravel")},
    "mean": _reduction(torch.mean, True),
    "linalg.norm": lambda x: torch.linalg.vector_norm(x),
    "array": lambda x: x.clone(),
    "asarray": lambda x: x,
    "cumsum": lambda x, axis=None: x.reshape(-1).cumsum(0) if axis is None else x.cumsum(axis),
    "stack": lambda items, axis=0: torch.stack(items, axis),
    "concatenate": lambda items, axis=0: torch.cat(items, axis),
}
