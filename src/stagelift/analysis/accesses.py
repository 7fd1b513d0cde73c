"""What each step of a flow graph reads and writes."""

import ast
from dataclasses import dataclass, field
from typing import Any, Literal

from stagelift.analysis.cfg import FlowGraph, Step
from stagelift.analysis.scopes import (
    SCOPE_TYPES,
    Comprehension,
    Function,
    Scopes,
    bound_name,
    parameters,
    type_parameters,
    walk_scope,
)
from stagelift.source.versions import DEFERS_ANNOTATIONS, TYPE_ALIAS

WriteKind = Literal[
    "bind",
    "maybe",  # may leave the earlier value in place: a walrus, a pattern, a mutation
    "unbind",  # `del`, or the state of a local on entry
]


@dataclass(eq=False, slots=True)
class Write:
    name: str
    kind: WriteKind
    step: Step
    node: ast.AST  # the `Name`, parameter, definition, alias or pattern that binds


@dataclass(slots=True)
class Access:
    reads: list[ast.Name] = field(default_factory=list)  # inner scopes' reads included
    writes: list[Write] = field(default_factory=list)


class Accesses:
    """A function's scopes and flow graph, with the access of each step."""

    def __init__(
        self,
        function: Function | ast.Module,
        scopes: Scopes | None = None,
        graph: FlowGraph | None = None,
    ) -> None:
        self.scopes = scopes or Scopes(function)
        self.scope = self.scopes.by_node[function]
        self.graph = graph or FlowGraph(function)
        # Names that an inner function or generator can use at any later time.
        self.captured: set[str] = set()
        self.by_step = [self._access(step) for step in self.graph.steps]

    def _access(self, step: Step) -> Access:
        access = Access()
        statement = step.statement
        if step.role == "entry":
            given = parameters(statement) if isinstance(statement, Function) else []
            access.writes += [Write(p.arg, "bind", step, p) for p in given]
            others = [name for name in self.scope.locals if name not in self.scope.parameters]
            access.writes += [Write(name, "unbind", step, statement) for name in others]
        elif isinstance(statement, ast.ExceptHandler) and statement.name:
            access.writes.append(Write(statement.name, "bind", step, statement))
        elif isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            access.reads.append(statement.target)
        bare = statement.target if isinstance(statement, ast.AnnAssign) else None
        if getattr(statement, "value", None) is not None:
            bare = None
        conditional, consumed = set[ast.AST](), set[ast.AST]()
        for node in walk_scope(step.parts):
            if type(node) is ast.Name and type(node.ctx) is ast.Load:
                access.reads.append(node)
            elif type(node) is ast.NamedExpr:
                # A walrus that is the step's whole test, or its first operand, always binds.
                if node is not _first_evaluated(step):
                    conditional.add(node.target)
            elif type(node) is ast.Call and getattr(node.func, "id", None) in CONSUMERS:
                consumed.update(node.args[:1])
            elif node is not bare and (name := bound_name(node)):
                kind: WriteKind = "bind"
                if type(node) is ast.Name and type(node.ctx) is ast.Del:
                    kind = "unbind"
                    access.reads.append(node)
                elif node in conditional or step.role == "pattern":
                    kind = "maybe"
                access.writes.append(Write(name, kind, step, node))
            if type(node) in _DEFINITIONS:
                lazy = walk_scope(_evaluated_later(node))
                self.captured.update(part.id for part in lazy if type(part) is ast.Name)
            if type(node) in SCOPE_TYPES:
                self._add_inner(node, step, access, node in consumed)
        return access

    def _add_inner(self, node: ast.AST, step: Step, access: Access, consumed: bool) -> None:
        inner = self.scopes.by_node[node]
        reads, writes = inner.outer_reads(), inner.outer_writes()
        access.reads += reads
        if isinstance(node, Comprehension):
            access.writes += [Write(name, "maybe", step, node) for name in sorted(writes)]
            runs_now = consumed or not isinstance(node, ast.GeneratorExp)
            if runs_now and all(isinstance(s.node, Comprehension) for s in inner.walk()):
                return
        self.captured.update(writes, (read.id for read in reads))


CONSUMERS = frozenset({"sum", "any", "all", "min", "max", "list", "tuple", "sorted", "set", "next"})

_DRAWS = frozenset({"any", "all", "next", "enumerate", "zip", "map", "filter"})


def may_stop_drawing(call: ast.Call) -> bool:
    """Whether a call may leave items in the iterators that it is given."""
    name = getattr(call.func, "id", None)
    return name in _DRAWS or (name or getattr(call.func, "attr", "")) in ("islice", "takewhile")


def only_iterated(node: ast.AST) -> list[ast.expr]:
    """The parts of `node` that it does nothing with but loop over."""
    if isinstance(node, ast.For | ast.comprehension):
        return [node.iter]
    if type(node) is not ast.Call:
        return []
    consumes = getattr(node.func, "id", None) in CONSUMERS and len(node.args) == 1
    return node.args if consumes or may_stop_drawing(node) else []


_DEFINITIONS = frozenset({ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, *TYPE_ALIAS})


def _evaluated_later(node: Any) -> list[ast.AST]:
    """The parts of a definition that run only when they are asked for, as a closure does."""
    parts: list[Any] = [*type_parameters(node), getattr(node, "value", None)]
    if DEFERS_ANNOTATIONS and isinstance(node, Function):
        parts += [getattr(node, "returns", None), *(p.annotation for p in parameters(node))]
    return list(filter(None, parts))


def _first_evaluated(step: Step) -> ast.AST | None:
    """The walrus, if any, that a step evaluates before it can branch."""
    node: ast.AST | None = step.parts[0]
    while node is not None and not isinstance(node, ast.NamedExpr):
        match node:
            case (
                ast.Compare(left=first)
                | ast.BinOp(left=first)
                | ast.UnaryOp(operand=first)
                | ast.BoolOp(values=[first, *_])
                | ast.Call(args=[first, *_])
            ):
                node = first
            case _:
                node = None
    return node
