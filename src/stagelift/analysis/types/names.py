"""The types of constants, builtins and imported names."""

import builtins
import functools
import sys

from stagelift.analysis.types import catalog
from stagelift.analysis.types.lattice import (
    ANYTHING,
    FLOAT,
    NONE,
    OBJECT,
    STR,
    ForeignLibrary,
    Library,
    Plain,
    Type,
    of,
)

_KNOWN = sys.stdlib_module_names | {*catalog.FRAMEWORKS, "numpy", "stagelift"}
_MAX_DOTS = 8  # A loop can take attributes without end.


@functools.lru_cache(maxsize=4096, typed=True)
def literal(value: object) -> Type:
    kind = type(value).__name__
    if isinstance(value, int | str):
        return of(Plain(kind, value))
    return NONE if value is None else OBJECT if value is ... else of(Plain(kind))


@functools.lru_cache(maxsize=4096)
def imported(name: str) -> Type:
    root, last = name.partition(".")[0], name.rpartition(".")[2]
    if root in ("math", "cmath", "numpy", *catalog.FRAMEWORKS) and name.count(".") < 3:
        if last in catalog.CONSTANTS:
            return FLOAT
        if last == "newaxis":
            return NONE
    kind = Library if root in _KNOWN else ForeignLibrary
    return of(kind(name)) if name.count(".") < _MAX_DOTS else ANYTHING


@functools.cache
def builtin(name: str) -> Type:
    if name in ("__name__", "__file__"):
        return STR
    return imported(f"builtins.{name}") if name in vars(builtins) else ANYTHING
