"""What `jit` needs from a framework. Each back end has a module `executables` that supplies it."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol

from stagelift.source.modules import package_of

# Takes the inputs. Gives the outputs, then the error code and its operands if there are reports.
Run = Callable[..., Sequence[Any]]
# Takes a stand-in for each input, and a test of what the trace has made. Gives the outputs.
Body = Callable[[list[Any], Callable[[Any], bool]], list[Any]]

FRAMEWORKS = {
    **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "optax"), "jax"),
    **{"torch": "torch", "tensorflow": "tensorflow", "keras": "tensorflow"},
}


class Traced(Protocol):
    @property
    def reports(self) -> Sequence[Any]:
        """The `failures.Report` of each error code, from 1."""

    @property
    def messages(self) -> Sequence[str]:
        """Those that the executable raises by itself. What is saved can then be `reworded`."""

    def compile(self) -> tuple[Run, Any]:
        """The executable, and what `load` rebuilds it from; None if it needs this process."""


class Compiler(Protocol):
    """Importing one must be quick, and `load` must not import the rest of the back end."""

    TAKES_NUMPY: bool  # whether a NumPy array can be an input
    RunTimeError: type[Exception]

    def describe(self, value: Any) -> object:
        """All that an executable assumes of an array, as scalars; None for any other value."""

    def signature(self, value: Any) -> list[str]:
        """Expressions on `{}` that are equal only for arrays of its class and description."""

    def has_stand_in(self, value: Any) -> bool:
        """Whether the function must be given a traced value in place of this input."""

    def is_symbolic(self, value: Any) -> bool:
        """Whether `value` is an array that a trace has made."""

    def is_transformed(self) -> bool:
        """Whether the caller is a tracer that takes the program whole, so that none is stored."""

    def context(self) -> object:
        """Changes whenever `settings` or `steps_aside` may. It is asked on every call."""

    def settings(self) -> dict[str, str]:
        """By label, the versions, options and hardware that an executable is built for."""

    def steps_aside(self) -> bool:
        """Whether the caller is a tracer that must see the function's own operations."""

    def trace(self, body: Body, inputs: list[Any]) -> Traced: ...

    def load(self, saved: Any) -> Run: ...

    def error_code(self, array: Any) -> int: ...


def framework_of(module: object) -> str | None:
    name = FRAMEWORKS.get(package_of(module))
    return name if name in sys.modules else None


def framework_of_value(value: object) -> str | None:
    cls: Any = type(value)
    return _framework_of_class(cls)


@functools.lru_cache(maxsize=1024)
def _framework_of_class(cls: type) -> str | None:
    return next(filter(None, (framework_of(base.__module__) for base in cls.__mro__)), None)


@functools.cache
def compiler_for(framework: str) -> Compiler:
    return import_module(f"stagelift.backends.{framework}.executables")
