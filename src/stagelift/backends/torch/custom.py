"""Calls of a user's `torch.autograd.Function`, whose backward pass no graph keeps."""

import functools
from types import MethodType
from typing import Any

import torch

from stagelift.backends.torch import markers, operands, private, recording
from stagelift.runtime.session import current


def callee(function: Any) -> Any:
    owner = function.__self__ if type(function) is MethodType else None
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        if function.__name__ == "apply":
            return functools.partial(_apply, function)
    return None


def _apply(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Mark the results, tied to the arguments, so that lowering can tell if a gradient is due."""
    current().sees_tensors, state = True, recording.current()
    sources = [a for a in arguments if isinstance(a, torch.Tensor) and a.is_floating_point()]
    result = operands.call(function, arguments, options)
    if state.for_onnx or not (sources and torch.is_grad_enabled()):
        return result

    def marked(tensor: Any) -> Any:
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
            return tensor
        for source in sources:
            tensor = tensor - source.unsqueeze(0)[:0].sum().to(tensor.dtype)
        state.tag(tensor, markers.STACK, recording.stack())
        return state.tag(tensor, markers.NO_BACKWARD, function.__self__.__name__)

    return private.map_leaves(marked, result)
