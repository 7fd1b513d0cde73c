"""Trace one call, with stand-ins in place of its arrays, and leave its objects as they were."""

import functools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from stagelift.compiling import modules, places
from stagelift.compiling.calls import Call
from stagelift.compiling.frameworks import Traced
from stagelift.compiling.results import Ending, EndingWriter
from stagelift.identity.guards import Read, content_of
from stagelift.runtime import session, text
from stagelift.runtime.backend import tracing_backend
from stagelift.staging import api, calls

_FLEETING = re.compile(
    r"(\w*time|perf_counter|monotonic)(_ns)?|(utc)?now|today|getpid|gethostname|input"
    r"|uuid\d|urandom|token_\w+"
)


def converted(function: Any) -> Callable[..., Any]:
    """Like `convert`, but a module is called itself, so that its own attributes get its writes."""
    if function is modules.call_module:
        return lambda module, /, *a, **k: _call_object(modules.entry_of(module), *a, **k)
    if type(function) is not FunctionType:
        return functools.partial(_call_object, function)
    return api.convert(function)


@api.convert
def _call_object(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (calls.callee(function) if tracing_backend() else function)(*args, **kwargs)


def trace(call: Call) -> tuple[Traced, Ending, bool]:
    """The flag says that the trace took a value that no later process should see."""
    endings = []
    session.local.world_calls.clear()

    def body(stand_ins: list[Any], is_output: Callable[[Any], bool]) -> list[Any]:
        swap = _Swap(call.inputs, stand_ins)
        started = {n: swap.content(r) for n, r in call.snapshot.walker.guards.places().items()}
        args, values = swap(call.args), swap(tuple(call.kwargs.values()))
        try:
            for position, content in started.items():
                _put(call.reads[position], content)
            result = run_program(call.function, args, dict(zip(call.kwargs, values, strict=True)))
            writer = EndingWriter(call, swap.originals, _checked(call, is_output))
            for position, before in started.items():
                place = call.reads[position]
                if not places.is_same(place.kind, before, now := content_of(*place[:3])):
                    _note_write(writer, position, place, before, now)
            endings.append(writer.ending(result))
            return writer.outputs
        finally:
            for position in started:
                _put(call.reads[position], call.reads[position].value)

    traced = call.compiler.trace(body, call.inputs)
    return traced, endings[-1], any(map(_FLEETING.fullmatch, session.local.world_calls))


def run_program(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What happens inside this function is the user's doing, to those who watch for reads."""
    return converted(function)(*args, **kwargs)


def _put(place: Read, content: Any) -> None:
    if not places.is_same(place.kind, content, content_of(*place[:3])):
        places.write(place.kind, place.holder, place.key, content)


def _note_write(writer: EndingWriter, position: int, place: Read, before: Any, now: Any) -> None:
    if place.kind != "entries" or not all(type(key) is str for key in (*before[0], *now[0])):
        return writer.write(position, now)
    old, new = dict(zip(*before, strict=True)), dict(zip(*now, strict=True))
    if not isinstance(place.holder, type) and list(new)[: len(old)] != list(old):
        return writer.write(position, now)
    # The other entries need not even be known to the fingerprint, as a module's `__spec__`.
    for key in [*old, *(key for key in new if key not in old)]:
        if key not in new or key not in old or new[key] is not old[key]:
            if key not in ("__slotnames__", "__warningregistry__"):
                writer.write_entry(position, key, new)
    return None


def _checked(call: Call, is_output: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def test(value: Any) -> bool:
        if issubclass(type(value), session.Staged) or text.is_deferred(value):
            raise call.refusal(
                "the call stores a value whose type, length or text depends on traced values",
                "store arrays of one shape and structure on every path.",
            )
        return is_output(value)

    return test


class _Swap:
    """Replaces inputs by their stand-ins, also inside tuples."""

    def __init__(self, inputs: list[Any], stand_ins: list[Any]) -> None:
        pairs = list(zip(inputs, stand_ins, strict=True))
        self.new = {id(old): (old, new) for old, new in pairs}
        self.originals = {id(new): old for old, new in pairs}

    def __call__(self, value: Any) -> Any:
        if issubclass(type(value), tuple) and id(value) not in self.new:
            items = list(map(self, tuple.__iter__(value)))
            if not places.is_same("contents", items, value):
                new = tuple.__new__(type(value), items)
                self.new[id(value)], self.originals[id(new)] = (value, new), value
        return self.new[id(value)][1] if id(value) in self.new else value

    def content(self, place: Read) -> Any:
        return (
            (place.value[0], self(place.value[1])) if place.kind == "entries" else self(place.value)
        )
