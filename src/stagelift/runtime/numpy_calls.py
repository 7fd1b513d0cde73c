"""NumPy's functions on traced values: the framework's counterpart, with NumPy's own errors."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stagelift.runtime import branching, failures, host_arrays, indexing, mathematics, numbers
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import both, current, refuse

# These write into an argument or reach outside the program, whatever a framework calls so.
_NOT_FUNCTIONS = frozenset({"put", "place", "copyto", "fill_diagonal", "put_along_axis", "save"})
_SYNONYMS = {"asanyarray": "asarray", "ascontiguousarray": "asarray"}
_SYNONYMS |= {"special.psi": "special.digamma"}
_MAKERS = frozenset({"array", "asarray", "copy", "zeros_like", "ones_like", "full_like"})
_ON_MEMORY = frozenset({"order", "subok", "copy"})  # options of those that change no value


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    homes = {"": np, "linalg.": np.linalg, "fft.": np.fft}
    for prefix, home in (*homes.items(), ("special.", sys.modules.get("scipy.special"))):
        if getattr(home, name, None) is function and name not in _NOT_FUNCTIONS:
            return _SYNONYMS.get(prefix + name, prefix + name)
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc) and name != "at":
        return f"{ufunc.__name__}.{name}"
    raise mathematics.unmapped(f"{getattr(function, '__module__', None) or 'numpy'}.{name}")


def call(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    backend = current().backend
    numbers.forbid_rolled_rounding()  # Unrolled, NumPy may be given nothing that is traced.
    if isinstance(function, type) and issubclass(function, np.generic):
        return _cast(function, *arguments)
    name = _name_of(function)
    if "raise" in np.geterr().values():
        raise refuse(
            f"`numpy.{name}` is given a traced value while NumPy is set to raise on float errors",
            "test the result with `isfinite`, or call it through `stagelift.host_call`.",
        )
    options = {k: v for k, v in options.items() if not (name in _MAKERS and k in _ON_MEMORY)}
    if isinstance(dtype := options.get("dtype"), type | np.dtype | str):
        options["dtype"] = backend.spec(np.zeros((), dtype)).dtype
    out, mask = options.pop("out", None), True
    if isinstance(function, np.ufunc):
        arguments, out = arguments[: function.nin], (*arguments[function.nin :], out)[0]
        mask = options.pop("where", True)
    if options.get("copy") is False or (out is not None and host_arrays.names_of([out])):
        host_arrays.refuse_update()
    try:
        result = backend.numpy(name, *arguments, **options)
        if mask is not True and out is not None:
            result = backend.numpy("where", mask, result, out)
        if name in _ERRORS:
            _ERRORS[name](result, *arguments, **options)
    except NotImplementedError:
        raise mathematics.unmapped(f"numpy.{name}") from None
    if name in host_arrays.VIEWS and arguments and host_arrays.is_stand_in(arguments[0]):
        return host_arrays.note_view(result, arguments[0])
    if any(result is argument for argument in arguments):
        result = backend.distinct(result)
    return host_arrays.note_stand_in(result)


def _cast(kind: Any, value: Any) -> Any:
    backend = current().backend
    spec = backend.spec(value)
    if not spec.shape and numbers.is_narrowed(kind(0)):
        whole = numbers.to_int(numbers.scalar_of(value), "trunc")
        return numbers.Number(whole.tensor, int, whole.bounds, (np.int64,))
    return backend.convert(value, spec._replace(dtype=backend.spec(kind(0)).dtype, weak=False))


# Where NumPy raises, the frameworks give NaN or a clamped value.


def _anywhere(tests: Any) -> Any:
    backend = current().backend
    return branching.truth(backend.numpy("any", tests) if backend.is_tensor(tests) else tests.any())


def _of_matrix(message: str) -> Callable[..., None]:
    def check(result: Tensor, matrix: Any, *_: Any, **__: Any) -> None:
        numpy = current().backend.numpy
        is_sound = branching.truth(numpy("all", numpy("isfinite", matrix)))
        failed = both(is_sound, _anywhere(~numpy("isfinite", result)))
        failures.raise_if(failed, np.linalg.LinAlgError(message))

    return check


def _solve(result: Tensor, matrix: Any, side: Any) -> None:
    numpy = current().backend.numpy
    is_sound = branching.truth(numpy("all", numpy("isfinite", side)))
    _of_matrix("Singular matrix")(numpy("where", is_sound, result, 0.0), matrix)


def _take(_: Tensor, array: Any, indices: Any, axis: Any = None, mode: str = "raise") -> None:
    if mode == "raise":
        shape = current().backend.spec(current().backend.numpy("asarray", array)).shape
        size = int(np.prod(shape)) if axis is None else shape[axis]
        indexing.check_bounds(current().backend.numpy("asarray", indices), size)


def _power(result: Tensor, _: Any, exponent: Any, **__: Any) -> None:
    backend = current().backend
    if numbers.dtype_kind(backend.spec(result).dtype) is int:
        negative = (exponent if backend.is_tensor(exponent) else np.asarray(exponent)) < 0
        message = "Integers to negative integer powers are not allowed."
        failures.raise_if(_anywhere(negative), ValueError(message))


def _average(_: Any, __: Any, axis: Any = None, weights: Any = None, **___: Any) -> None:
    backend = current().backend
    if weights is not None:
        total = (backend.numpy("sum", weights, axis=axis if np.ndim(weights) > 1 else None)) == 0
        failures.raise_if(_anywhere(total), ZeroDivisionError("Weights sum to zero"))


def _position(result: Tensor, *_: Any, **__: Any) -> None:
    failures.raise_if(_anywhere(result < 0), ValueError("All-NaN slice encountered"))


_ERRORS: dict[str, Callable[..., None]] = {
    "linalg.cholesky": _of_matrix("Matrix is not positive definite"),
    "linalg.inv": _of_matrix("Singular matrix"),
    "linalg.solve": _solve,
    "take": _take,
    "power": _power,
    "average": _average,
    "nanargmax": _position,
    "nanargmin": _position,
}
