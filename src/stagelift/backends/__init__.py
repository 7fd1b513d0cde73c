"""One package for each framework. No other code imports a framework."""

from stagelift.runtime.backend import Backend, Body, Graph, Parts, Rows, Source, Spec

__all__ = ["Backend", "Body", "Graph", "Parts", "Rows", "Source", "Spec"]
