"""Pickles that name the user's functions and classes by their place in a call's fingerprint."""

import io
import pickle
from typing import Any

from stagelift.compiling.calls import Call
from stagelift.identity.values import CODE


def code_of(call: Call) -> dict[int, Any]:
    return {n: value for n, value in call.snapshot.walker.seen.values() if isinstance(value, CODE)}


def exception(cls: Any, args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    """Made without `__init__`, whose parameters need not be the `args`."""
    error: BaseException = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


def dumps(value: object, call: Call, is_dropped: Any = lambda value: False) -> bytes:
    """A value that `is_dropped` comes back as None."""
    import cloudpickle  # type: ignore[import-untyped]

    numbers = {id(code): number for number, code in code_of(call).items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return -1 if is_dropped(value) else numbers.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if issubclass(type(value), BaseException):
                return exception, (type(value), value.args, vars(value))
            return super().reducer_override(value)

    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def loads(data: bytes, code: dict[int, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return code.get(number)

    return Unpickler(io.BytesIO(data)).load()
