"""Code that builds a call's result, and makes its writes, from the outputs of the executable."""

import copy
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from stagelift.compiling import places
from stagelift.compiling.calls import Call, Handle
from stagelift.identity.guards import MISSING, define
from stagelift.identity.values import CODE, SCALARS

_TEMPLATE = """
def finish({parameters}):
    out = run({inputs})
    {check}
    {lines}
"""
_CHECK = "if code := error_code(out[{0}]): raise failure(code, out[{0} + 1:])"


class Ending(NamedTuple):
    lines: list[str]  # They use `out`, `constants`, and `h0` and so on for the handles.
    constants: list[Any]
    handles: list[Handle]
    outputs: int

    def link(self, call: Call, run: Any, failure: Any) -> Callable[..., Any]:
        """A function of the inputs, and then of the handles' objects, that makes the whole call."""
        inputs = [f"i{n}" for n in range(len(call.inputs))]
        source = _TEMPLATE.format(
            parameters=", ".join([*inputs, *(f"h{n}" for n in range(len(self.handles)))]),
            inputs=", ".join(inputs),
            check=_CHECK.format(self.outputs) if failure else "",
            lines="\n    ".join(self.lines),
        )
        namespace = {"run": run, "failure": failure, "error_code": call.compiler.error_code}
        namespace |= {"constants": self.constants, "write": places.write, "rebuild": _rebuild}
        return define("finish", source, namespace)


def _rebuild(maker: Any, arguments: Any, state: Any, items: Any, pairs: Any) -> Any:
    return copy._reconstruct(None, None, maker, arguments, state, items, pairs)  # type: ignore[attr-defined]


class EndingWriter:
    def __init__(
        self, call: Call, originals: dict[int, Any], is_output: Callable[[Any], bool]
    ) -> None:
        """`originals` has, by the id of each stand-in, what it stands for."""
        self.call, self.originals, self.is_output = call, originals, is_output
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.handles: dict[Handle, str] = {}
        self.outputs: list[Any] = []
        self._existing = call.handles()
        self._written: dict[int, tuple[str, Any]] = {}  # Holding a value keeps its id unique.

    def write(self, position: int, content: Any) -> None:
        """Give the place of the call's read at this position a new content."""
        kind, _, key, _ = self.call.reads[position]
        key = self._handle("key", position) if kind == "item" else self._constant(key)
        value = "" if content is MISSING else self.expression(content)
        self.lines.append(f"write({kind!r}, {self._handle('holder', position)}, {key}, {value})")

    def write_entry(self, position: int, key: str, entries: dict[str, Any]) -> None:
        kind = "attribute" if isinstance(self.call.reads[position].holder, type) else "item"
        value = self.expression(entries[key]) if key in entries else ""
        self.lines.append(f"write({kind!r}, {self._handle('holder', position)}, {key!r}, {value})")

    def ending(self, result: Any) -> Ending:
        last = f"return {self.expression(result)}"
        return Ending([*self.lines, last], self.constants, list(self.handles), len(self.outputs))

    def _handle(self, kind: str, number: int) -> str:
        return self.handles.setdefault((kind, number), f"h{len(self.handles)}")

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"

    def expression(self, value: Any) -> str:
        if type(value) in SCALARS and not self.is_output(value):
            return self._constant(value)
        if known := self._existing.get(id(self.originals.get(id(value), value))):
            return self._handle(*known)
        if id(value) not in self._written:
            self._written[id(value)] = "", value
            name = f"new{len(self._written)}"
            self.lines.append(f"{name} = {self._new(value)}")
            self._written[id(value)] = name, value
        return self._written[id(value)][0] or self._refuse(value, "contains itself")

    def _new(self, value: Any) -> str:
        kind = type(value)
        if self.is_output(value):
            self.outputs.append(value)
            return f"out[{len(self.outputs) - 1}]"
        if kind in (tuple, list):
            items = "".join(f"{self.expression(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return f"tuple.__new__({self.expression(kind)}, {self.expression(tuple(value))})"
        if isinstance(value, (*CODE, Enum)) or (callable(value) and hasattr(value, "__name__")):
            return self._shared(value)
        try:
            reduced = value.__reduce_ex__(4)
        except TypeError:
            reduced = ""
        if isinstance(reduced, str):
            return self._shared(value)
        maker, arguments, state, listed, named = (*reduced, None, None, None)[:5]
        parts = maker, arguments, state, listed and list(listed), named and list(named)
        return f"rebuild({', '.join(map(self.expression, parts))})"

    def _shared(self, value: Any) -> str:
        """An object that cannot be copied is the same one in every call."""
        from stagelift.runtime.host import inside

        pending, seen = [value], {id(value)}
        for item in pending:
            if self.is_output(item) or id(item) in self.originals or hasattr(item, "__next__"):
                self._refuse(value, "holds traced values or runs on after the call")
            children = [*inside(item), *(getattr(item, "__defaults__", None) or ())]
            pending += {id(c): c for c in children if id(c) not in seen}.values()
            seen.update(map(id, children))
        return self._constant(value)

    def _refuse(self, value: Any, why: str) -> str:
        raise self.call.refusal(
            f"the call returns or stores a {type(value).__name__} that {why}",
            "return arrays, and containers or plain objects of them.",
        )
