"""The control-flow graph of one function, with a step for each thing that runs as a unit."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from stagelift.analysis.scopes import Function

Role = Literal[
    "entry",  # binds the parameters
    "exit",
    "statement",  # a simple statement or a definition
    "test",  # of an `if`, a `while` or a `case` guard; its successors are (true, false)
    "iterable",  # of a `for`, evaluated once
    "next",  # asks the iterator for an item; its successors are (item, exhausted)
    "target",  # binds the item
    "item",  # of a `with`
    "subject",  # of a `match`
    "pattern",  # its successors are (matched, not matched)
    "handler",  # tests the exception's type and binds its name
    "join",  # does nothing
]


@dataclass(eq=False, slots=True)
class Step:
    index: int
    role: Role
    statement: ast.AST  # the statement that the step is part of
    parts: list[ast.AST]  # what it evaluates and binds
    successors: list["Step"] = field(default_factory=list)
    predecessors: list["Step"] = field(default_factory=list)
    # Where an exception goes. This edge is in the handler's `predecessors` too.
    on_error: "Step | None" = None

    @property
    def targets(self) -> list["Step"]:
        return [*self.successors, self.on_error] if self.on_error else self.successors


@dataclass
class _Finally:
    entry: Step
    jumps: set[str] = field(default_factory=set)


class FlowGraph:
    """Steps in source order.

    A `finally` block appears once, and leads to every place that can follow it. A `with`
    is taken not to swallow exceptions, unless `swallowing`.
    """

    def __init__(self, function: Function | ast.Module, swallowing: bool = False) -> None:
        self._swallowing = swallowing
        self.steps: list[Step] = []
        self.first: dict[ast.AST, Step] = {}  # statement -> its first step
        self.after: dict[ast.AST, Step] = {}  # compound statement -> the join that follows it
        self.head: dict[ast.AST, Step] = {}  # loop -> where `continue` goes
        self._frames: list[ast.stmt | _Finally] = []
        self._handler: Step | None = None
        self.entry = self._step("entry", function, [], [])
        self.exit = Step(-1, "exit", function, [])
        if isinstance(function, ast.Lambda):
            ends = [self._step("statement", function.body, [function.body], [self.entry])]
        else:
            ends = self._block(function.body, [self.entry])
        self._place(self.exit, ends)

    def _place(self, step: Step, sources: Sequence[Step]) -> Step:
        step.index = len(self.steps)
        self.steps.append(step)
        self._link(sources, step)
        if self._handler is not None:
            step.on_error = self._handler
            self._handler.predecessors.append(step)
        return step

    def _step(
        self, role: Role, statement: ast.AST, parts: list[ast.AST], sources: Sequence[Step]
    ) -> Step:
        step = self._place(Step(-1, role, statement, parts), sources)
        if role != "entry":
            self.first.setdefault(statement, step)
        return step

    @staticmethod
    def _link(sources: Sequence[Step], target: Step) -> None:
        for source in sources:
            source.successors.append(target)
            target.predecessors.append(source)

    def _block(self, statements: list[ast.stmt], ends: list[Step]) -> list[Step]:
        for statement in statements:
            build = getattr(self, f"_{type(statement).__name__.removeprefix('Async')}", None)
            if build is None:
                ends = self._simple(statement, ends)
                continue
            after = self.after[statement] = Step(-1, "join", statement, [])
            self._place(after, build(statement, ends))
            ends = [after] if any(after in p.successors for p in after.predecessors) else []
        return ends

    def _simple(self, statement: ast.stmt, ends: list[Step]) -> list[Step]:
        step = self._step("statement", statement, [statement], ends)
        if isinstance(statement, ast.Return | ast.Break | ast.Continue):
            self._jump([step], type(statement).__name__)
            return []
        return [] if isinstance(statement, ast.Raise) else [step]

    def _jump(self, sources: list[Step], kind: str) -> None:
        for frame in reversed(self._frames):
            if isinstance(frame, _Finally):
                frame.jumps.add(kind)
                return self._link(sources, frame.entry)
            if kind != "Return":
                return self._link(sources, (self.after if kind == "Break" else self.head)[frame])
        return self._link(sources, self.exit)

    def _If(self, node: ast.If, ends: list[Step]) -> list[Step]:
        test = self._step("test", node, [node.test], ends)
        return self._block(node.body, [test]) + self._block(node.orelse, [test])

    def _While(self, node: ast.While, ends: list[Step]) -> list[Step]:
        test = self._step("test", node, [node.test], ends)
        self._loop_body(node, test, test)
        endless = isinstance(node.test, ast.Constant) and node.test.value
        return self._block(node.orelse, [] if endless else [test])

    def _For(self, node: ast.For, ends: list[Step]) -> list[Step]:
        head = self._step("next", node, [], [self._step("iterable", node, [node.iter], ends)])
        self._loop_body(node, head, self._step("target", node, [node.target], [head]))
        return self._block(node.orelse, [head])

    def _loop_body(self, node: ast.For | ast.While, head: Step, start: Step) -> None:
        self.head[node] = head
        self._frames.append(node)
        self._link(self._block(node.body, [start]), head)
        self._frames.pop()

    def _With(self, node: ast.With, ends: list[Step]) -> list[Step]:
        outer, swallowed = self._handler, Step(-1, "join", node, [])
        for item in node.items:
            ends = [self._step("item", node, [item], ends)]
            self._handler = swallowed if self._swallowing else outer
        if not self._swallowing:
            return self._block(node.body, ends)
        ends, self._handler = self._block(node.body, [self._step("join", node, [], ends)]), outer
        return [*ends, self._place(swallowed, [])]

    def _Match(self, node: ast.Match, ends: list[Step]) -> list[Step]:
        unmatched, done = [self._step("subject", node, [node.subject], ends)], []
        for case in node.cases:
            matched = self._step("pattern", node, [case.pattern], unmatched)
            irrefutable = isinstance(case.pattern, ast.MatchAs) and case.pattern.pattern is None
            unmatched = [] if irrefutable else [matched]
            if case.guard:
                matched = self._step("test", node, [case.guard], [matched])
                unmatched.append(matched)
            done += self._block(case.body, [matched])
        return done + unmatched

    def _Try(self, node: ast.Try | ast.TryStar, ends: list[Step]) -> list[Step]:
        outer = self._handler
        cleanup = _Finally(Step(-1, "join", node, []))
        if node.finalbody:
            self._frames.append(cleanup)
            self._handler = cleanup.entry
        around_handlers, dispatch = self._handler, Step(-1, "join", node, [])
        if node.handlers:
            self._handler = dispatch
        ends = self._block(node.body, [self._step("join", node, [], ends)])
        self._handler = around_handlers
        ends = self._block(node.orelse, ends)
        sources = [self._place(dispatch, [])] if node.handlers else []
        for handler in node.handlers:
            step = self._step("handler", handler, [handler.type] if handler.type else [], sources)
            handled = self._block(handler.body, [step])
            ends += handled
            if isinstance(node, ast.TryStar):  # Several handlers can run for one group.
                sources = sources + handled
        self._handler = outer
        if not node.finalbody:
            return ends
        self._frames.pop()
        cleaned = self._block(node.finalbody, [self._place(cleanup.entry, ends)])
        if cleaned and outer is not None:  # From here an exception goes on, with all that was set.
            cleaned = [self._step("join", node, [], cleaned)]
        for kind in sorted(cleanup.jumps):
            self._jump(cleaned, kind)
        return cleaned if ends else []

    _TryStar = _Try
