"""Keeps `+=` and its like in place where eager code's are, and only there."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stagelift.backends.torch import markers, operands, private, recording
from stagelift.runtime import blurring, choices
from stagelift.runtime.numbers import Number
from stagelift.runtime.session import local

_METHODS = "add sub mul div floor_divide remainder pow"
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_AUGMENTED = {f"{n}_" for n in _METHODS.split()} | {f"__i{n}__" for n in _OPERATORS.split()}

# Were these not tensor-like, PyTorch would decline `x += number`, and Python would then bind `x`
# to a new tensor. `Updates` sees every such call before this method could.
for _kind in (Number, choices.Choice):
    _kind.__torch_function__ = classmethod(lambda *_, **__: NotImplemented)  # type: ignore[union-attr]


class Updates(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        session, options = local.session, options or {}
        if choices.Choice in map(type, arguments):
            with self:
                return choices.spread(lambda *given: function(*given, **options), arguments)
        if session and session.blurred and getattr(function, "__name__", "") in _AUGMENTED:
            if blur := blurring.blur_of(arguments[0]):
                arguments = _unshared(arguments[0]), *arguments[1:]
                blurring.note_update(blur, *arguments[:2])
        if function is torch.Tensor.__deepcopy__:  # It would ask a fake tensor for its memory.
            return _deep_copy(*arguments)
        if Number in types:
            return operands.call(function, *private.map_leaves(_operand, (arguments, options)))
        return function(*arguments, **options)


def _operand(value: Any) -> Any:
    return value.operand() if type(value) is Number else value


def _deep_copy(tensor: Any, memo: dict[int, Any]) -> Any:
    state = recording.current()
    copy = state.tag(tensor.detach().clone(), markers.DEEP_COPY, memo)
    return state.tag(copy, markers.STACK, recording.stack())


def _unshared(tensor: Any) -> Any:
    """A copy to update, of a value that is a tensor on some paths and a Python number on others.

    The other names of a number so keep their value; `aliases` updates those of a tensor.
    """
    state = recording.current()
    copy = state.tag(tensor.clone(), markers.HOLDS, (0,))
    return state.tag(state.tag(copy, markers.UNSHARED), markers.OWN_COPY)
