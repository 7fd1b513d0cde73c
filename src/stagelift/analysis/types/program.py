"""Functions, the frames in which they are solved, and the worklist over those frames."""

import ast
import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stagelift.analysis.cfg import FlowGraph, Step
from stagelift.analysis.dataflow import Solution
from stagelift.analysis.scopes import (
    Comprehension,
    Scope,
    ScopeNode,
    Scopes,
    inner_parts,
    own_nodes,
    walk_scope,
)
from stagelift.analysis.scopes import Function as FunctionNode
from stagelift.analysis.types import catalog
from stagelift.analysis.types.heap import Box, Cell
from stagelift.analysis.types.lattice import NEVER, Atom, Type
from stagelift.analysis.types.regions import Region, Regions

# How code runs. Under "mapped" (`vmap` alone) only what comes from the arguments is traced.
Mode = Literal["eager", "mapped", "traced", "converted"]

# Lines of one definition that may be solved apart, for different arguments. Further calls share
# a frame. Eager code is solved only for what it makes.
LINES_APART = {"eager": 60, "mapped": 300, "traced": 300, "converted": 2000}
MAX_FRAMES = 24
MAX_NESTING = 12  # of frames solved inside each other; deeper ones wait in the worklist
_JUMPS = ast.Return, ast.Raise, ast.Break, ast.Continue, ast.While


@dataclass(eq=False)
class Unit:
    """A tree that was parsed as one piece: a file, or a live function."""

    filename: str
    lines: list[str]
    scopes: Scopes
    outside: Callable[[str], Cell | None]  # the variable of a name that the tree does not bind
    qualname: str = ""
    class_name: str | None = None  # mangles private attributes, where live objects hold them


class Code:
    """What all frames of one definition share."""

    def __init__(self, node: ScopeNode, unit: Unit) -> None:
        self.node, self.unit = node, unit
        self.frames: dict[Mode, int] = collections.defaultdict(int)

    @functools.cached_property
    def scope(self) -> Scope:
        return self.unit.scopes.of(self.node)

    @functools.cached_property
    def graph(self) -> FlowGraph:
        """Code after a `with` whose body jumps may be reached only by a swallowed exception."""
        nodes = walk_scope(inner_parts(self.node)) if "with" in self.text else ()
        blocks = (node for node in nodes if isinstance(node, ast.With) and _may_swallow(node))
        jumps = any(isinstance(n, _JUMPS) for block in blocks for n in walk_scope(block.body))
        return FlowGraph(self.node, swallowing=jumps)  # type: ignore[arg-type]

    @functools.cached_property
    def nodes_of(self) -> dict[Step, list[ast.AST]]:
        return {step: list(own_nodes(step.parts)) for step in self.graph.steps}

    @functools.cached_property
    def regions(self) -> Regions:
        return Regions(self.graph)

    @functools.cached_property
    def shared(self) -> set[str]:
        """The names that inner functions may rebind."""
        return _rebound_inside(self.scope)

    @functools.cached_property
    def free(self) -> set[str]:
        """The variables of outer functions that cannot change while this one runs."""
        owners = {name: self.scope.owner(name) for name in {read.id for read in self.scope.reads}}
        return {
            name
            for name, owner in owners.items()
            if owner is not None
            and owner is not self.scope
            and isinstance(owner.node, FunctionNode)
            if name not in _rebound_inside(owner) and not self.is_generator
        }

    @functools.cached_property
    def span(self) -> range:
        """The numbers of its lines, decorators included."""
        parts = [self.node, *getattr(self.node, "decorator_list", ())]
        first = min(getattr(part, "lineno", 1) for part in parts)
        return range(first, getattr(self.node, "end_lineno", len(self.unit.lines)) + 1)

    @functools.cached_property
    def text(self) -> str:
        return "".join(self.unit.lines[self.span.start - 1 : self.span.stop - 1])

    @functools.cached_property
    def is_generator(self) -> bool:
        nodes = walk_scope(inner_parts(self.node))
        return "yield" in self.text and any(isinstance(n, ast.Yield | ast.YieldFrom) for n in nodes)

    def is_crowded(self, mode: Mode) -> bool:
        count = self.frames[mode]
        return count >= MAX_FRAMES or count * max(len(self.span), 20) >= LINES_APART[mode]

    @property
    def name(self) -> str:
        return scope_name(self.scope, self.unit)


def _may_swallow(node: ast.With) -> bool:
    called = (getattr(item.context_expr, "func", None) for item in node.items)
    return not {getattr(f, "attr", getattr(f, "id", "")) for f in called} <= catalog.PLAIN_MANAGERS


def _rebound_inside(scope: Scope) -> set[str]:
    inner = [s for s in scope.walk() if s is not scope and not isinstance(s.node, Comprehension)]
    return {name for s in inner for name in (*s.nonlocals, *s.globals)}


def scope_name(scope: Scope, unit: Unit) -> str:
    if scope.parent is None:
        return unit.qualname.replace(".<locals>", "")
    name = getattr(scope.node, "name", f"<{type(scope.node).__name__.lower()}>")
    return f"{scope_name(scope.parent, unit)}.{name}".lstrip(".")


class Function(Atom):
    """A definition whose source can be read, with the frame that it closes over."""

    def __init__(self, code: Code, outer: "Frame | None") -> None:
        self.code, self.outer = code, outer
        self.defaults: dict[str, Cell] = {}
        self.annotations: dict[str, ast.expr] = {}  # in place of those that are written
        self.frames: dict[Hashable, Frame] = {}


class State(NamedTuple):
    """The fact at one point of a function."""

    variables: dict[Hashable, Type]
    control: dict[Region, Type]  # the staged regions that are open, with their causes
    assigned: frozenset[tuple[Hashable, Region]]  # what each of them has assigned


@dataclass(eq=False)
class Frame:
    """One function, solved for one combination of argument types."""

    program: "Program"
    function: Function
    mode: Mode
    site: ast.AST | None = None  # the call that first needed it, which names what it allocates
    fresh: Box | None = None  # the object that it initialises, or the class that it defines
    action: Callable[[Any], None] | None = None  # stands in for the body, in a frame with none
    parameters: dict[str, Cell] = field(default_factory=dict)
    guard: Cell = field(default_factory=Cell)  # the cause of its being called
    result: Cell = field(default_factory=Cell)
    fails: Cell = field(default_factory=Cell)  # the cause of its raising
    cells: dict[Hashable, Cell] = field(default_factory=dict)  # all that a variable ever holds
    # What the last solution found.
    solution: Solution[State | None] | None = None
    types: dict[ast.AST, Type] = field(default_factory=dict)
    decisions: dict[ast.AST, Type] = field(default_factory=dict)  # test or pattern -> cause
    loops: dict[ast.AST, Type] = field(default_factory=dict)  # iterable -> cause
    changes: dict[ast.AST, Type] = field(default_factory=dict)  # staged write to older state
    guards: dict[ast.AST, Type] = field(default_factory=dict)  # call or store -> cause
    callees: dict[ast.AST, list["Frame"]] = field(default_factory=dict)
    defined: dict[ast.AST, Function] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.age, self.is_pending = next(self.program.ages), False

    @property
    def code(self) -> Code:
        return self.function.code

    def cell(self, key: Hashable) -> Cell:
        cell = self.cells.get(key)
        if cell is None:
            cell = self.cells[key] = Cell()
        return cell

    def invalidate(self) -> None:
        if not self.is_pending:  # The youngest goes first, so callees settle before callers.
            self.is_pending = True
            heapq.heappush(self.program.pending, (-self.age, self))

    def type(self, node: ast.AST) -> Type:
        return self.types.get(node, NEVER)


class Program:
    def __init__(
        self,
        solver: Callable[[Frame], None],
        escape: Callable[[Any, Type], None],
        imports: Callable[[Unit, str], Type],
    ) -> None:
        self.escape, self.imports = escape, imports
        # Of eager code, what is worth solving for its own sake, and for a call on some line.
        self.wanted: Callable[[Code], bool] = lambda code: True
        self.follows: Callable[[Code, int], bool] = lambda code, line: True
        self.ages = itertools.count()
        self.pending: list[tuple[int, Frame]] = []  # a heap
        self.made: dict[Hashable, Box] = {}
        self.functions: dict[tuple[ast.AST, Frame | None], Function] = {}
        self.wrappers: dict[Box, Frame] = {}  # each `jit`, `convert`, ..., and where it is made
        self.converted: set[Box] = set()  # those of them that converted code calls
        self.instances: dict[Box, Type] = {}  # any instance, by class
        self._codes: dict[ast.AST, Code] = {}
        self._solver, self._nesting = solver, 0

    def function(self, node: ScopeNode, unit: Unit, outer: Frame | None) -> Function:
        if (node, outer) not in self.functions:
            if node not in self._codes:
                self._codes[node] = Code(node, unit)
            self.functions[node, outer] = Function(self._codes[node], outer)
        return self.functions[node, outer]

    def frame(
        self,
        function: Function,
        arguments: dict[str, Type],
        mode: Mode,
        guard: Type = NEVER,
        site: ast.AST | None = None,
        fresh: Box | None = None,
    ) -> Frame:
        """The frame for a call, solved unless it is running or the calls nest too deep."""
        key: Hashable = mode, guard.level, fresh, *arguments.values()
        if key not in function.frames and function.code.is_crowded(mode):
            key, fresh = mode, fresh if isinstance(function.code.node, ast.ClassDef) else None
        frame = function.frames.get(key)
        is_new = frame is None
        if frame is None:
            frame = function.frames[key] = Frame(self, function, mode, site, fresh)
            function.code.frames[mode] += 1
            frame.parameters = {name: Cell() for name in arguments}
        frame.guard.add(guard)
        for name, argument in arguments.items():
            frame.parameters[name].add(argument)
        if is_new and self._nesting < MAX_NESTING:
            self._solve(frame)
        elif is_new:
            frame.invalidate()
        return frame

    def _solve(self, frame: Frame) -> None:
        self._nesting += 1
        try:
            self._solver(frame)
        finally:
            self._nesting -= 1

    def settle(self) -> None:
        while self.pending and not self._nesting:
            _, frame = heapq.heappop(self.pending)
            frame.is_pending = False
            self._solve(frame)


def reached(roots: Iterable[Frame]) -> Iterator[Frame]:
    """The frames that the final solutions call; others served only on the way to them."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for frame in found:
        yield frame
        for callees in frame.callees.values():
            found += [callee for callee in dict.fromkeys(callees) if callee not in seen]
            seen.update(callees)
