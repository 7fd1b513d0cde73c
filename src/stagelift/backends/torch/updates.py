"""`+=` on a value that is a tensor on some paths, and a Python number on others."""

from typing import Any

from torch.overrides import TorchFunctionMode

from stagelift.backends.torch import markers, recording
from stagelift.runtime.session import local

_METHODS = "add sub mul div floor_divide remainder pow"
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_AUGMENTED = {f"{n}_" for n in _METHODS.split()} | {f"__i{n}__" for n in _OPERATORS.split()}


class Updates(TorchFunctionMode):
    """Updates a copy, and gives that back for Python to bind to the name.

    The other names of a number so keep their value; `aliases` updates those of a tensor.
    """

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        session = local.session
        if session and arguments and id(arguments[0]) in session.blurred:
            name = getattr(function, "__name__", "")
            if name in _AUGMENTED and (state := recording.active()):
                copy = state.tag(arguments[0].clone(), markers.HOLDS, (0,))
                state.tag(state.tag(copy, markers.UNSHARED), markers.OWN_COPY)
                arguments = copy, *arguments[1:]
                session.blurred[id(copy)] = copy
        return function(*arguments, **options or {})
