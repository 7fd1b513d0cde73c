"""One package for each framework. No other code imports a framework."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stagelift.runtime.backend import Backend, Body, Graph, Parts, Rows, Source, Spec

__all__ = ["Backend", "Body", "Graph", "Parts", "Rows", "Source", "Spec"]


def __getattr__(name: str) -> object:
    """A process that only loads an executable never imports the runtime."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("stagelift.runtime.backend"), name)
