"""A function as blocks of lines, with an index of where each name is read and written."""

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from stagelift.editing.shapes import JUMPS, NORMAL, Shape, shape_of
from stagelift.editing.text import Sheet, Span, Text

if TYPE_CHECKING:
    from stagelift.editing.nodes import Node

AccessKind = Literal["read", "bind", "mutate", "unbind"]

STOP = "<stop>"  # the index key of the lines that control never passes
FALLS_THROUGH = frozenset({NORMAL})
ORDER = attrgetter("order")
GAP = 1 << 40


class Access:
    """One read or write of a variable: a name, or an attribute of the method's own object."""

    __slots__ = ("certain", "deferred", "index", "kind", "name", "node", "syntax")

    def __init__(self, name: str, kind: AccessKind, node: "Node", syntax: Any, index: int) -> None:
        self.name, self.kind = name, kind
        self.node, self.syntax = node, syntax
        self.index = index  # in its line's accesses
        self.certain = True  # False for a write that its line can skip
        self.deferred = False  # in an inner function, which can run at any later time


class InnerAccess(Access):
    """An access to a comprehension's variable. It is linked here, and not in any index."""

    __slots__ = ("linked",)
    linked: list[Access]


class Line:
    """A simple statement, or the header of one clause of a compound statement.

    The first clause stands for the whole compound statement in its block.
    """

    __slots__ = (
        *("accesses", "block", "body", "clauses", "end", "exits", "form", "head", "lead"),
        *("nodes", "order", "second_phase", "shape", "sheet", "start", "syntax", "tail"),
    )
    block: "Block"
    order: int  # grows along a block
    accesses: list[Access]  # in the order of evaluation
    second_phase: int  # where the accesses start that bind a loop's item or a pattern's names
    nodes: list["Node"]  # in the order of evaluation, so the line's own node is last
    shape: Shape

    def __init__(self, sheet: Sheet, syntax: Any, start: int, end: int, lead: str, tail: str):
        self.sheet, self.syntax = sheet, syntax
        self.start, self.end = start, end
        self.lead, self.tail = lead, tail  # the comments and white space around it
        self.form = ""  # of a header: what it is to control flow, such as "while _:"
        self.body: Block | None = None
        self.clauses: Sequence[Line] = ()
        self.head = self
        self.exits = FALLS_THROUGH

    @property
    def node(self) -> "Node":
        return self.nodes[-1]

    def node_of(self, syntax: ast.AST) -> "Node | None":
        return next((node for node in self.nodes if node._syntax is syntax), None)

    @property
    def source(self) -> str:
        return self.sheet.text[self.start : self.end]

    def span(self, syntax: ast.AST) -> Span:
        """Where a part of this line lies in `source`."""
        if syntax is self.syntax:
            return 0, self.end - self.start
        start, end = self.sheet.span(syntax)
        return start - self.start, end - self.start

    def text(self, syntax: ast.AST | None = None) -> Text:
        whole = Text(self.source, tuple((*self.span(n._syntax), n) for n in self.nodes))
        return whole if syntax is None else whole.cut(*self.span(syntax))

    def walk(self) -> Iterator["Line"]:
        """This statement's lines at any depth, in source order."""
        for clause in self.clauses or (self,):
            yield from clause.with_body()

    def with_body(self) -> Iterator["Line"]:
        yield self
        for line in self.body.lines if self.body else ():
            yield from line.walk() if line.clauses else (line,)

    def enclosers(self) -> Iterator["Line"]:
        """The headers of the clauses around this line, innermost first, without the `def`."""
        header = self.block.header
        while header.form != "def":
            yield header
            header = header.block.header

    def find_exits(self) -> None:
        bodies = [clause.body.exits() if clause.body else None for clause in self.clauses]
        self.shape = shape_of(tuple(zip([c.form for c in self.clauses], bodies, strict=True)))
        self.exits = self.shape.exits

    def keys(self) -> tuple[set[str], set[str]]:
        """What the statement is filed under, in a block's `reads` and in its `writes`."""
        reads, writes = set[str](), set[str]()
        for clause in self.clauses or (self,):
            for access in clause.accesses:
                (reads if access.kind == "read" else writes).add(access.name)
            if clause.body is not None:
                reads.update(clause.body.reads)
                writes.update(clause.body.writes)
        return reads, writes

    def has(self, name: str, *, written: bool) -> bool:
        return any(
            (c.body is not None and name in (c.body.writes if written else c.body.reads))
            or any(a.name == name and (a.kind != "read") == written for a in c.accesses)
            for c in self.clauses or (self,)
        )


Index = dict[str, list[Line]]


class Block:
    """Statements in sequence. The indexes let an analysis skip those that leave a name alone."""

    __slots__ = ("header", "indent", "jumps", "lines", "packed", "reads", "rest", "writes")

    def __init__(self, header: Line, indent: str) -> None:
        self.header, self.indent = header, indent
        self.lines: list[Line] = []
        self.rest = ""  # comments after the last statement
        self.packed = False  # whether statements share a line of text
        self.reads: Index = {}
        self.writes: Index = {}
        self.jumps: Index = {}

    def append(self, line: Line) -> None:
        """Add a statement to a block that is not yet part of a function."""
        line.order = len(self.lines) * GAP
        self.lines.append(line)
        line.block = self
        if line.clauses:
            for clause in line.clauses:
                clause.block = self
            for index, names in zip((self.reads, self.writes), line.keys(), strict=True):
                for name in names:
                    index.setdefault(name, []).append(line)
        else:
            for access in line.accesses:
                index = self.reads if access.kind == "read" else self.writes
                lines = index.get(access.name)
                if lines is None:
                    index[access.name] = [line]
                elif lines[-1] is not line:
                    lines.append(line)
        if line.exits is not FALLS_THROUGH:
            self._file_exits(line, True)

    def position(self, line: Line) -> int:
        return bisect_left(self.lines, line.order, key=ORDER)

    def order_at(self, position: int) -> float:
        return self.lines[position].order if position < len(self.lines) else inf

    def insert(self, position: int, line: Line) -> None:
        self.lines.insert(position, line)
        self._number(position)
        for clause in line.clauses or (line,):
            clause.block = self
        self.refile(line, *line.keys())

    def remove(self, line: Line) -> None:
        del self.lines[self.position(line)]
        self.refile(line, *line.keys(), present=False)

    def refile(self, line: Line, reads: set[str], writes: set[str], present: bool = True) -> None:
        """Bring the indexes up to date for these names, here and in the blocks around."""
        block = self
        while True:
            exits = block.exits()
            block._file_exits(line, present)
            reads = _refile(block.reads, line, reads, False, present)
            writes = _refile(block.writes, line, writes, True, present)
            line, present = block.header.head, True
            if line.form == "def":
                return
            if block.exits() != exits:
                line.find_exits()
            elif not reads and not writes:
                return
            block = line.block

    def exits(self) -> frozenset[str]:
        """The ways in which control can leave this block, exceptions aside."""
        if not self.jumps:
            return FALLS_THROUGH
        jumps = [kind for kind in JUMPS if kind in self.jumps and self.runs(self.jumps[kind][0])]
        return frozenset(jumps if STOP in self.jumps else [*jumps, NORMAL])

    def runs(self, line: Line) -> bool:
        return STOP not in self.jumps or line.order <= self.jumps[STOP][0].order

    def _file_exits(self, line: Line, present: bool) -> None:
        if self.jumps or line.exits != FALLS_THROUGH:
            for kind in JUMPS:
                _file(self.jumps, kind, line, present and kind in line.exits)
            _file(self.jumps, STOP, line, present and NORMAL not in line.exits)

    def _number(self, position: int) -> None:
        """Give a new line its order, spreading out its neighbours when there is no room."""
        lines, reach = self.lines, 0
        while True:
            first, last = max(position - reach, 0), min(position + reach + 1, len(lines))
            count = last - first + 1
            if last == len(lines):
                low, step = lines[first - 1].order if first else 0, GAP
            elif first == 0:
                low, step = lines[last].order - count * GAP, GAP
            else:
                low = lines[first - 1].order
                step = (lines[last].order - low) // count
            if step > reach**2 << 10:
                break
            reach = reach * 2 + 1
        for offset, line in enumerate(lines[first:last], 1):
            line.order = low + offset * step


def _refile(index: Index, line: Line, names: Iterable[str], written: bool, on: bool) -> set[str]:
    """File a line under those of `names` that it has. Returns the keys that came or went."""
    return {n for n in names if _file(index, n, line, on and line.has(n, written=written))}


def _file(index: Index, key: str, line: Line, present: bool) -> bool:
    lines = index.get(key)
    if lines is None:
        if present:
            index[key] = [line]
        return present
    position = bisect_left(lines, line.order, key=ORDER)
    filed = position < len(lines) and lines[position] is line
    if present and not filed:
        lines.insert(position, line)
    elif filed and not present:
        del lines[position]
        if not lines:
            del index[key]
    return not lines


def previous(index: Index, key: str, order: float) -> Line | None:
    lines = index.get(key)
    position = bisect_left(lines, order, key=ORDER) if lines else 0
    return lines[position - 1] if lines and position else None


def following(index: Index, key: str, order: float) -> Line | None:
    lines = index.get(key)
    if lines is None or lines[-1].order <= order:
        return None
    return lines[bisect_right(lines, order, key=ORDER)]


def accesses_in(block: Block, name: str, *, written: bool) -> Iterator[Access]:
    """Every read, or every write, of a name in a block at any depth."""
    for line in (block.writes if written else block.reads).get(name, ()):
        for clause in line.clauses or (line,):
            for access in clause.accesses:
                if access.name == name and (access.kind != "read") == written:
                    yield access
            if clause.body is not None:
                yield from accesses_in(clause.body, name, written=written)


def place(line: Line) -> tuple[float, ...]:
    """A key that sorts lines in source order."""
    if line.form == "def":
        return ()
    clause = line.head.clauses.index(line) if line.clauses else 0
    return (*place(line.block.header), line.head.order, clause)
