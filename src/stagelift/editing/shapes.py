"""How control moves through one compound statement, with its blocks as black boxes.

The shared flow graph is asked once per shape, on a skeleton of the statement. An edit inside
a block changes no graph, unless it changes the ways out of that block.
"""

import ast
import functools
from dataclasses import dataclass, field
from typing import Literal

from stagelift.analysis.cfg import FlowGraph, Step
from stagelift.source.files import parse

NORMAL = "pass"
JUMPS = ("break", "continue", "return")

Role = Literal[
    "in",
    "out",  # of the statement; the detail says how
    "header",  # of a clause; the detail is the phase, 0 or 1
    "enter",  # a clause's block
    "leave",  # a clause's block; the detail says how
    "error",  # an exception from anywhere in a clause's block
    "join",
]
Label = tuple[Role, int, str | int]


@dataclass(eq=False, slots=True)
class Port:
    role: Role
    clause: int
    detail: str | int
    successors: list["Port"] = field(default_factory=list)
    predecessors: list["Port"] = field(default_factory=list)


@dataclass(frozen=True)
class Shape:
    ports: dict[Label, Port]
    exits: frozenset[str]


@functools.lru_cache(maxsize=512)
def shape_of(clauses: tuple[tuple[str, frozenset[str] | None], ...]) -> Shape:
    """The shape of a statement, given each clause's form and the exits of its block."""
    rows = _skeleton(clauses)
    graph = FlowGraph(parse("\n".join(text for text, _ in rows), "<shape>"))
    labels = {step: _label(step, [label for _, label in rows]) for step in graph.steps}
    ports = {label: Port(*label) for label in labels.values() if label}
    for step, label in labels.items():
        if label is None or label[0] == "out":
            continue
        role, clause, _ = label
        for target in step.successors if role != "enter" else ():
            _link(ports[label], ports[labels[target] or label])
        if step.on_error is not None and role != "leave":
            handler = ports[labels[step.on_error] or label]
            _link(ports[label], handler)
            if role == "enter":
                _link(ports.setdefault(("error", clause, 0), Port("error", clause, 0)), handler)
    return Shape(ports, _exits(ports))


def _skeleton(
    clauses: tuple[tuple[str, frozenset[str] | None], ...],
) -> list[tuple[str, Label | None]]:
    """Lines of source: the statement alone in a loop, which catches its jumps."""
    rows: list[tuple[str, Label | None]] = [("for _ in _:", ("in", 0, 0))]
    for i, (form, exits) in enumerate(clauses):
        indent = "  " if form.startswith("case") else " "
        rows.append((indent + form, ("header", i, 0)))
        if exits is None:
            continue
        if form.startswith("case") and " if " not in form:
            rows.append((f"{indent} pass", ("header", i, 1)))
        rows.append((f"{indent} pass", ("enter", i, 0)))
        rows += [(f"{indent} if _: {kind}", ("leave", i, kind)) for kind in JUMPS if kind in exits]
        ending = ("pass", ("leave", i, NORMAL)) if NORMAL in exits else ("raise", None)
        rows.append((f"{indent} {ending[0]}", ending[1]))  # type: ignore[arg-type]
    return [*rows, (" raise", ("out", 0, NORMAL))]


def _label(step: Step, rows: list[Label | None]) -> Label | None:
    if step.role in ("entry", "exit"):
        return ("out", 0, "return") if step.role == "exit" else None
    syntax = step.parts[0] if step.parts and step.role != "item" else step.statement
    row: int = vars(syntax)["lineno"]
    label = rows[row - 1]
    if label is None or step.role == "statement":
        return label
    if label[0] == "in":
        around: dict[str, Label] = {"next": ("out", 0, "continue"), "join": ("out", 0, "break")}
        return label if step.role == "target" else around.get(step.role)
    if label[0] == "leave":
        return None
    if step.role in ("join", "next"):
        return "join", 0, step.index
    guard = step.role == "test" and isinstance(step.statement, ast.Match)
    return "header", label[1], int(guard or step.role == "target")


def _link(source: Port, target: Port) -> None:
    source.successors.append(target)
    target.predecessors.append(source)


def _exits(ports: dict[Label, Port]) -> frozenset[str]:
    reached, pending = set[Port](), [ports["in", 0, 0]]
    while pending:
        port = pending.pop()
        if port not in reached:
            reached.add(port)
            pending += port.successors
            if port.role == "enter":
                pending += (
                    p for p in ports.values() if (p.role, p.clause) == ("leave", port.clause)
                )
    return frozenset(str(port.detail) for port in reached if port.role == "out")
