"""Turn an error code into the exception that Python would have raised."""

import ast
import contextlib
import functools
import re
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from stagelift.compiling import pickling
from stagelift.compiling.calls import Call
from stagelift.compiling.frameworks import framework_of_value
from stagelift.errors import Location, SourceError
from stagelift.source import source_of

# The number of a function in the fingerprint, and of a statement in it. Comments move neither.
Position = tuple[int, int]
_RAISED_AT = r"\(raised at (.*):(\d+), line \2\)"


class Saved(NamedTuple):
    """The reports are opened only when a call fails, since that imports the runtime."""

    reports: bytes
    positions: list[Position | None]


def save(call: Call, reports: Sequence[Any]) -> Saved:
    from stagelift.runtime.numbers import Number

    def is_traced(value: object) -> bool:  # What rebuilds an exception holds the traced one.
        is_array = framework_of_value(value) and call.compiler.is_symbolic(value)
        return bool(is_array) or type(value) is Number

    positions = [_position(_functions(call), report.location) for report in reports]
    return Saved(pickling.dumps(reports, call, is_traced), positions)


def places_in(call: Call, messages: Sequence[str]) -> dict[str, Position]:
    """The position of each line that the messages name, by the words that name it."""
    found = (match for message in messages for match in re.finditer(_RAISED_AT, message))
    places = {m[0]: _position(_functions(call), Location(m[1], int(m[2]))) for m in found}
    return {words: position for words, position in places.items() if position}


def with_current_lines(call: Call, places: dict[str, Position], message: str) -> str:
    def current(match: re.Match[str]) -> str:
        location = match[0] in places and _location(_functions(call), places[match[0]])
        return f"(raised at {location}, line {location.line})" if location else match[0]

    return re.sub(_RAISED_AT, current, message)


class Failures:
    def __init__(self, call: Call, reports: Sequence[Any] | Saved) -> None:
        self._reports, self._base = reports, call.compiler.RunTimeError
        self._functions, self._code = _functions(call), pickling.code_of(call)

    def __call__(self, code: int, operands: Sequence[Any]) -> BaseException:
        from stagelift.runtime.failures import message_of

        reports: Any = self._reports
        position = None
        if isinstance(reports, Saved):
            position = reports.positions[code - 1]
            reports = pickling.loads(reports.reports, self._code)
        raised = reports[code - 1].raised([_as_numpy(operand) for operand in operands])
        if position:
            raised.location = _location(self._functions, position) or raised.location
        error, message = raised.error, {"stagelift_message": message_of(raised)}
        return _both(type(error), self._base, error.args, vars(error) | message)


def _as_numpy(array: Any) -> Any:
    import numpy

    return numpy.asarray(array.tolist() if "bfloat16" in str(array.dtype) else array)


def _both(original: Any, base: Any, args: Any, state: dict[str, Any]) -> BaseException:
    """An exception that handlers of the original catch, and those of the framework's too."""
    return pickling.exception(_subclass(original, base), args, state)


@functools.cache
def _subclass(original: type[BaseException], base: type[Exception]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:
        return _both, (original, base, self.args, vars(self))

    members = {"__str__": lambda self: self.stagelift_message, "__reduce__": reduce}
    bases = (original,) if issubclass(original, base) else (original, base)
    bases = (base,) if issubclass(base, original) else bases
    return type(original.__name__, bases, members | {"__module__": original.__module__})


def _functions(call: Call) -> list[FunctionType]:
    return [function for function, _ in call.snapshot.walker.functions]


def _statements(function: FunctionType) -> list[Any]:
    """Those that do something, in the order of the text."""
    with contextlib.suppress(SourceError):
        root = source_of(function).node
        found = [n for n in ast.walk(root) if n is root or (isinstance(n, ast.stmt) and _acts(n))]
        return sorted(found, key=lambda node: (node.lineno, node.col_offset))
    return []


def _acts(node: ast.stmt) -> bool:
    if isinstance(node, ast.Expr | ast.AnnAssign):
        return node.value is not None and not (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        )
    return not isinstance(node, ast.Pass)


def _position(functions: list[FunctionType], location: Location | None) -> Position | None:
    for number, function in enumerate(functions):
        code = function.__code__
        if location and code.co_filename == location.filename:
            name = location.function or code.co_qualname
            if f"{name}.".startswith(f"{code.co_qualname}."):
                spans = enumerate(_statements(function))
                if around := [i for i, s in spans if s.lineno <= location.line <= s.end_lineno]:
                    return number, around[-1]
    return None


def _location(functions: list[FunctionType], position: Position) -> Location | None:
    function = functions[position[0]]
    code, statements = function.__code__, _statements(function)[position[1] :]
    return (
        Location(code.co_filename, statements[0].lineno, code.co_qualname) if statements else None
    )
