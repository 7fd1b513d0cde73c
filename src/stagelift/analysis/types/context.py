"""The state of one frame while a step is evaluated: its variables, guards and allocations."""

import ast
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from stagelift.analysis.cfg import Step
from stagelift.analysis.scopes import Comprehension, Scope
from stagelift.analysis.types.heap import Box, Cell
from stagelift.analysis.types.lattice import NEVER, Type, Why, of, union
from stagelift.analysis.types.names import builtin
from stagelift.analysis.types.program import Frame, Mode, State
from stagelift.analysis.types.regions import Region

if TYPE_CHECKING:
    from stagelift.analysis.types.transforms import Tracing


@dataclass(slots=True)
class Arguments:
    positional: list[Type] = field(default_factory=list)
    keywords: dict[str, Type] = field(default_factory=dict)
    more: Type | None = None  # of `*items`, where their number is not known
    # What `**items` may pass under each name, and under None what it may under any.
    unpacked: dict[Hashable, Type] = field(default_factory=dict)
    assumed: Type | None = None  # for parameters with no argument, default or annotation
    cautious: bool = False  # assumes it only of those that are used as arrays
    tracing: "Tracing | None" = None  # of the transform that the call goes through

    @property
    def more_keywords(self) -> Type | None:
        return union(self.unpacked.values()) if self.unpacked else None

    def all(self) -> list[Type]:
        unpacked = [part for part in (self.more, self.more_keywords) if part is not None]
        return [*self.positional, *self.keywords.values(), *unpacked]

    def get(self, position: int, name: str = "") -> Type | None:
        if position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name, self.more or self.more_keywords)

    def after(self, *leading: Type) -> "Arguments":
        return replace(self, positional=[*leading, *self.positional])


class Context:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.program, self.code = frame, frame.program, frame.code
        self.mode: Mode = frame.mode
        self.scope = frame.code.scope  # a comprehension's, while one is evaluated
        self.node: ast.AST = frame.code.node  # what is being evaluated
        self.step: Step | None = None
        self.variables: dict[Hashable, Type] = {}
        self.control: dict[Region, Type] = {}
        self.assigned: frozenset[tuple[Hashable, Region]] = frozenset()
        self.condition = NEVER  # the cause of reaching this part of the expression
        self.deferred = False  # in a generator expression, which reads its variables later
        self.called: ast.AST | None = None  # the callee of the call that is being evaluated
        self.wrappers = 0  # calls in progress
        self._inherited = frame.guard.read(frame)

    @property
    def state(self) -> State:
        return State(self.variables, self.control, self.assigned)

    # Causes

    @property
    def local_guard(self) -> Type:
        return union(self.control.values()) | self.condition if self.control else self.condition

    @property
    def guard(self) -> Type:
        """The cause of this code's running at all."""
        return self.local_guard | self._inherited

    def guard_for(self, box: Box) -> Type:
        """A write to an object is staged only by the regions that the object is older than."""
        if box is self.frame.fresh:
            return self.local_guard
        if box.birth is None or box.birth[0] is not self.frame:
            return self.guard
        younger = (cause for region, cause in self.control.items() if region not in box.birth[1])
        return union(younger) | self.condition

    def staged(self, cause: Type) -> Type:
        """Only converted code can stage a decision; elsewhere it is made at once, or fails."""
        return cause.cause if self.mode == "converted" else NEVER

    def open(self, regions: Iterable[Region], cause: Type) -> None:
        opened = {region: self.control.get(region, NEVER) | cause for region in regions}
        self.control = self.control | opened

    def may_fail(self, cause: Type) -> None:
        cause = self.staged(cause)
        if cause.level:
            self.frame.fails.add(cause)
            if self.step is not None and self.step.on_error is not None:
                self.open(self.code.regions.catching(self.step), cause)

    def note(self, type_: Type, text: str, node: ast.AST | None = None) -> Type:
        """`type_`, with one more link in its explanation."""
        if not type_.dependence:
            return type_
        return type_.because(Why(text, self.code.unit.filename, node or self.node, type_.why))

    # Variables

    def key(self, name: str) -> Hashable:
        """Where `variables` holds `name`, or None if it belongs to another frame."""
        owner = self.scope.owner(name)
        if owner is self.code.scope:
            return name
        if owner and _home(owner) is self.code.scope:
            return owner, name
        return name if name in self.variables and name in self.code.free else None

    def read(self, name: str) -> Type:
        key = self.key(name)
        if key is None:
            return self._read_outer(name, self.scope)
        value = self.variables.get(key, NEVER)
        if self.deferred and key is name:
            value |= self.frame.cell(key).read(self.frame)
        if name in self.code.shared:
            value |= self.frame.cell((name,)).read(self.frame)
        if not value.atoms and isinstance(self.code.node, ast.Module | ast.ClassDef):
            return self._read_outer(name, self.code.scope.parent)
        return value

    def _read_outer(self, name: str, scope: Scope | None) -> Type:
        cell = self._outer_cell(name, scope.owner(name) if scope else None)
        return builtin(name) if cell is None else cell.read(self.frame)

    def _outer_cell(self, name: str, owner: Scope | None, inner: bool = False) -> Cell | None:
        frame = self.frame.function.outer
        if name == "__class__" and owner is None:
            while frame is not None and not isinstance(frame.code.node, ast.ClassDef):
                frame = frame.function.outer
            if frame is not None and frame.fresh is not None:
                return Cell(of(frame.fresh))
        while owner is not None and frame is not None:
            if frame.code.scope is _home(owner):
                key = (name,) if inner else name if owner is frame.code.scope else (owner, name)
                return frame.cell(key)
            frame = frame.function.outer
        return self.code.unit.outside(name)

    def bind(self, name: str, value: Type) -> None:
        key = self.key(name)
        if key is not None:
            self.assign(key, value.under(self.condition) if key is name else value)
            return
        if self.guard.level:
            self.frame.changes[self.node] = value.under(self.guard)
        for inner in (False, True):
            if cell := self._outer_cell(name, self.scope.owner(name), inner):
                cell.add(value.under(self.guard))

    def assign(self, key: Hashable, value: Type) -> None:
        self.variables = {**self.variables, key: value}
        self.frame.cell(key).add(value)
        if self.control:
            self.assigned |= {(key, region) for region in self.control}

    # The heap

    def new(self, kind: str, tag: Hashable = None, name: str = "") -> Box:
        key = self.node, kind, tag, self.frame.site, self.mode
        box = self.program.made.get(key)
        if box is None:
            box = self.program.made[key] = Box(kind, name)
        box.birth = self.frame, frozenset(self.control)
        return box

    def collection(self, kind: str, item: Type, size: Type = NEVER, tag: Hashable = None) -> Type:
        box = self.new(kind, tag)
        self.fill(box, None, item)
        box.size.add(size.cause)
        return of(box)

    def tuple(self, items: Sequence[Type], tag: Hashable = None) -> Type:
        box = self.new("tuple", (tag, len(items)))
        box.length = len(items)
        for position, item in enumerate(items):
            self.fill(box, position, item)
        return of(box)

    def fill(self, box: Box, key: Hashable, value: Type) -> None:
        box.put(key, value)
        if box.escaped:
            self.program.escape(self, value)

    def write(self, box: Box, key: Hashable, value: Type, cause: Type = NEVER) -> None:
        """Change an object that already exists. `cause` chose the object or the key."""
        cause = self._change(box) | self.staged(cause)
        if cause.level > value.level:
            value = self.note(value.under(cause), "it is stored under that condition")
        self.fill(box, key, value)

    def _change(self, box: Box) -> Type:
        cause = self.guard_for(box)
        if cause.level:
            self.frame.changes[self.node] = of(box).under(cause)
        return cause

    def resize(self, box: Box, cause: Type = NEVER) -> None:
        cause = self._change(box) | self.staged(cause)
        box.size.add(self.note(cause, f"the {box.kind} changes under that condition"))


def _home(scope: Scope) -> Scope:
    """The scope whose frame evaluates `scope`: a comprehension has no frame of its own."""
    while isinstance(scope.node, Comprehension) and scope.parent is not None:
        scope = scope.parent
    return scope
