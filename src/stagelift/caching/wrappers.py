"""What an object needs to stand where a function stood: to bind as a method, and to pickle."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from stagelift.identity.origins import named
from stagelift.source.shipping import Shipment


class Wrapper:
    __wrapped__: Any
    __call__: Callable[..., Any]

    def _maker(self) -> Callable[[Any], Any]:
        """What wraps a function as this one is wrapped, in any process."""
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        function, name = self.__wrapped__, getattr(self, "__qualname__", "")
        if named(self.__module__, name) is self:
            if self.__module__ != "__main__" or type(function) is not FunctionType:
                return name
            function = self._script_function
        return _unpickled, (self._maker(), Shipment(function))

    @property
    def _script_function(self) -> FunctionType:
        """The function under a name that `pickle` can find. cloudpickle sends it by value."""
        if self not in _twins:
            function = self.__wrapped__
            parts = function.__code__, function.__globals__, None, function.__defaults__
            twin = _twins[self] = FunctionType(*parts, function.__closure__)
            functools.update_wrapper(twin, function)
            twin.__dict__, twin.__kwdefaults__ = vars(function), function.__kwdefaults__
            twin.__qualname__ += "._script_function"
        return _twins[self]


_twins: dict[Wrapper, FunctionType] = {}


def _unpickled(maker: Callable[[Any], Any], shipment: Shipment) -> Any:
    return maker(shipment.function)
