"""Calls from a compiled graph back to Python, kept in order by a token that each one passes on."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stagelift.backends.torch import recording, specs
from stagelift.runtime.backend import Spec, Tensors

_calls: dict[int, Callable[..., Sequence[Any]]] = {}
_keys = itertools.count()


@torch.library.custom_op("stagelift::host_call", mutates_args=())
def _host_call(
    key: int, active: torch.Tensor, operands: list[torch.Tensor], likes: list[torch.Tensor]
) -> list[torch.Tensor]:
    """`likes` has the token, and then a tensor of the type of each result."""
    results = [like.clone() for like in likes]
    if active:
        arrays = [
            (t.float() if t.dtype == torch.bfloat16 else t).numpy(force=True) for t in operands
        ]
        given = _calls[key](*(array.copy() for array in arrays))
        for result, array in zip(results[1:], given, strict=True):
            if np.shape(array) != result.shape:
                raise ValueError(f"a host call gave shape {np.shape(array)}, unlike its `like`")
            result.copy_(torch.as_tensor(np.array(array)))
    results[0] += 1
    return results


_host_call.register_fake(lambda key, active, operands, likes: list(map(torch.empty_like, likes)))


def register(function: Callable[..., Sequence[Any]]) -> int:
    _calls[key := next(_keys)] = function
    return key


def host_call(
    function: Callable[..., Sequence[Any]], active: Any, operands: Tensors, results: Sequence[Spec]
) -> Tensors:
    key, state = register(function), recording.current()
    active = specs.convert(active, Spec((), "bool"))
    operands = [specs.convert(value, specs.spec_of(value)).detach() for value in operands]
    likes = [state.token(), *(specs.convert(0, spec) for spec in results)]
    token, *found = _host_call(key, active, operands, likes)
    likes[0].copy_(token)
    return list(found)
