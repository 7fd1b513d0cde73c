"""The exceptions that stagelift raises."""

import linecache
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple


class Location(NamedTuple):
    """A line of the user's code."""

    filename: str
    line: int
    function: str = ""

    @classmethod
    def of(cls, code: CodeType) -> "Location":
        return cls(code.co_filename, code.co_firstlineno, code.co_qualname)

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.line).strip()


class StageliftError(Exception):
    """The base of every error that stagelift raises."""


class SourceError(StageliftError):
    """A function's source is missing, or is not the code that is running."""


class StagingError(StageliftError):
    """Code cannot be put in a graph with the meaning that it has in Python.

    `stack` holds the user's lines that led here, innermost first.
    """

    ag_pass_through = True  # or TensorFlow's AutoGraph raises an error of its own in its place

    def __init__(self, cause: str, remedy: str = "", stack: Sequence[Location] = ()) -> None:
        self.cause, self.remedy, self.stack = cause, remedy, tuple(stack)
        lines = [f"{stack[0]}: {cause}", f"    {stack[0].text}"] if stack else [cause]
        lines += [f"  called from {caller}, in {caller.function}" for caller in stack[1:]]
        if remedy:
            lines.append(f"Remedy: {remedy}")
        super().__init__("\n".join(line for line in lines if line.strip()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.remedy, self.stack)


class EditError(StageliftError):
    """An edit would leave an invalid program, and so was not made."""


class FingerprintError(StageliftError):
    """A value that a result depends on cannot be digested."""


class CacheWarning(UserWarning):
    """A result was computed and returned, but could not be stored or reused."""
