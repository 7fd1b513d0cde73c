"""The verdict on each branch, loop and call of a function, with its reasons and its state."""

import ast
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from stagelift.analysis.accesses import Accesses
from stagelift.analysis.liveness import Liveness
from stagelift.analysis.scopes import inner_parts, own_nodes
from stagelift.analysis.types import Type, Verdict
from stagelift.analysis.types.lattice import NEVER, VERDICTS, Library, Why, strongest, union
from stagelift.analysis.types.program import Code, Frame, reached

MAX_REASONS = 8  # A longer chain is shown by its two ends.


@dataclass(frozen=True)
class Reason:
    filename: str
    line: int
    text: str


@dataclass(frozen=True)
class Site:
    filename: str
    function: str
    line: int
    column: int  # from 1, in characters
    kind: str  # if, while, for, match, assert, ifexp, and, or, comprehension or call
    verdict: Verdict
    text: str  # the condition, the iterable or the callee
    why: tuple[Reason, ...]  # from the traced argument down to this site
    carries: tuple[str, ...]  # what a staged branch or loop hands on


def column_of(code: Code, line: int, offset: int) -> int:
    return len(code.unit.lines[line - 1].encode()[:offset].decode()) + 1


def text_of(code: Code, node: ast.AST) -> str:
    """The source of a node, on one line."""
    assert isinstance(node, ast.expr | ast.stmt | ast.pattern)
    lines = [line.encode() for line in code.unit.lines[node.lineno - 1 : node.end_lineno]]
    lines[-1] = lines[-1][: node.end_col_offset]
    lines[0] = lines[0][node.col_offset :]
    return " ".join(line.decode().strip() for line in lines)


def reasons(why: Why | None) -> tuple[Reason, ...]:
    links = reversed(list(why.chain())) if why else ()
    chain = list(
        dict.fromkeys(Reason(w.filename, getattr(w.node, "lineno", 1), w.text) for w in links)
    )
    if len(chain) > MAX_REASONS:
        skipped = chain[2 : 3 - MAX_REASONS]
        gap = Reason(skipped[0].filename, skipped[0].line, f"... {len(skipped)} more steps")
        chain[2 : 3 - MAX_REASONS] = [gap]
    return tuple(chain)


class Solved:
    """One function, with every frame in which it was solved."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.frames, self.code = frames, frames[0].code

    def type(self, node: ast.AST) -> Type:
        return union(frame.type(node) for frame in self.frames)

    @cached_property
    def accesses(self) -> Accesses:
        return Accesses(self.code.node, self.code.unit.scopes, self.code.graph)  # type: ignore[arg-type]

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.accesses)

    @cached_property
    def sites(self) -> dict[ast.AST, Site]:
        found = {node: self._site(node) for node in own_nodes(inner_parts(self.code.node))}
        sites = [(node, site) for node, site in found.items() if site]
        return dict(sorted(sites, key=lambda pair: (pair[1].line, pair[1].column)))

    def _site(self, node: ast.AST) -> Site | None:
        kind = type(node).__name__.removeprefix("Async").lower()
        shown: ast.expr
        match node:
            case ast.If() | ast.IfExp() | ast.Assert() | ast.While():
                shown, cause = node.test, self._decision([node.test])
            case ast.For() | ast.AsyncFor():
                shown, cause = node.iter, union(f.loops.get(node.iter, NEVER) for f in self.frames)
            case ast.Match():
                tests = [part for case in node.cases for part in (case.pattern, case.guard) if part]
                shown, cause = node.subject, self._decision(tests)
            case ast.BoolOp():
                kind = type(node.op).__name__.lower()
                shown, cause = node, self._decision(node.values[:-1])
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                kind, shown = "comprehension", node.generators[0].iter
                cause = self._decision([test for clause in node.generators for test in clause.ifs])
                for clause, frame in itertools.product(node.generators, self.frames):
                    cause |= frame.loops.get(clause.iter, NEVER)
            case ast.Call():
                shown, cause = node.func, self._call(node)
            case _:
                return None
        if node in self.code.graph.head:
            cause |= self._loop_exits(node)
        filename, verdict, why = self.code.unit.filename, VERDICTS[cause.level], reasons(cause.why)
        if not self.type(shown).atoms:
            verdict = "unknown"
            why = (Reason(filename, node.lineno, "these arguments never lead here"),)
        carries = self._carried(node) if cause.level and node in self.code.graph.after else ()
        column = column_of(self.code, node.lineno, node.col_offset)
        text = text_of(self.code, shown)
        return Site(
            filename, self.code.name, node.lineno, column, kind, verdict, text, why, carries
        )

    def _decision(self, tests: Sequence[ast.AST]) -> Type:
        return union(frame.decisions.get(test, NEVER) for frame in self.frames for test in tests)

    def _loop_exits(self, loop: ast.AST) -> Type:
        """A traced `break` or `return` stages a loop whose own test is Python."""
        region, graph = self.code.regions.of(loop), self.code.graph
        states = [
            frame.solution.before[step.index]
            for frame in self.frames
            if frame.solution
            for step in (graph.head[loop], graph.after[loop])
        ]
        return union(state.control.get(region, NEVER) for state in states if state)

    def _call(self, node: ast.Call) -> Type:
        """A call is staged if it adds to the graph. `len(x)` and `isinstance(x, ...)` do not."""
        result, callee = self.type(node), self.type(node.func)
        parts = [getattr(a, "value", a) if isinstance(a, ast.Starred) else a for a in node.args]
        given = [self.type(part) for part in (*parts, *(k.value for k in node.keywords))]
        causes = [result, callee.choice]
        if Library("builtins.print") in callee.atoms:
            causes += [*given, *(frame.guards.get(node, NEVER) for frame in self.frames)]
        elif any(node in frame.callees for frame in self.frames):
            causes += given
        causes += [frame.changes[node].choice for frame in self.frames if node in frame.changes]
        return strongest(*causes).cause

    def carried_names(self, statement: ast.AST) -> list[str]:
        graph, accesses = self.accesses.graph, self.accesses
        after, head = graph.after[statement], graph.head.get(statement)
        inside = accesses.by_step[graph.first[statement].index : after.index]
        written = dict.fromkeys(write.name for access in inside for write in access.writes)
        # A branch also hands on what is read where its `break` and `continue` go.
        exits = {after, head or after}
        for step in graph.steps[graph.first[statement].index : after.index]:
            if isinstance(step.statement, ast.Break | ast.Continue):
                exits.update(step.successors)
        return [
            name
            for name in written
            if name in accesses.captured
            or any(self.liveness.is_live_before(step, name) for step in exits)
        ]

    def _carried(self, statement: ast.AST) -> tuple[str, ...]:
        inside = list(own_nodes([statement]))
        changed = [(self.code, n) for n in inside if any(n in f.changes for f in self.frames)]
        callees = (callee for f in self.frames for n in inside for callee in f.callees.get(n, ()))
        changed += [(frame.code, node) for frame in reached(callees) for node in frame.changes]
        labels = [_label(code, node) for code, node in changed]
        return tuple(dict.fromkeys([*self.carried_names(statement), *filter(None, labels)]))


def _label(code: Code, node: ast.AST) -> str | None:
    """What a staged write changes, as the source spells it."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return text_of(code, node.func.value)
    if isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple):
        return text_of(code, node)
    return None


def group(frames: Sequence[Frame]) -> list[Solved]:
    """The functions that these frames solve, in the order in which they are reached."""
    by_code: dict[Code, list[Frame]] = {}
    for frame in frames:
        if not isinstance(frame.code.node, ast.Module | ast.ClassDef):
            by_code.setdefault(frame.code, []).append(frame)
    return [Solved(same) for same in by_code.values()]
