"""Reaching definitions, for one access at a time.

A query walks from its access, and the indexes take it straight to the next statement that mentions
the name. The only stored answers are `straight_edges`, which the first edit drops.
"""

from collections.abc import Container, Iterable, Sequence
from math import inf

from stagelift.editing.shapes import JUMPS, NORMAL, Label, Port
from stagelift.editing.structure import (
    STOP,
    Access,
    Block,
    InnerAccess,
    Line,
    accesses_in,
    following,
    place,
    previous,
)


def writes_seen_by(read: Access) -> list[Access]:
    """The writes whose value a read can get, in source order."""
    if type(read) is InnerAccess:
        return read.linked
    program, name = read.node._program, read.name
    if name not in program.root.writes:
        return [program.parameters[name]] if name in program.parameters else []
    if (known := program.known_edges.get(read)) is not None:
        return known
    line, walk = read.node._line, _Backward(name)
    if walk.scan(line, _phase(line, read.index)[0], read.index):
        walk.start(line, read.index)
    found = walk.found
    if name in program.deferred:
        if read.deferred:
            found += (w for w in accesses_in(program.root, name, written=True) if _later(w, read))
        found += (w for w in program.deferred[name] if w.kind != "read" and _later(read, w))
    return in_order(found)


def reads_seeing(write: Access) -> list[Access]:
    """The reads that can get the value of a write, in source order."""
    if type(write) is InnerAccess:
        return write.linked
    program, line, name = write.node._program, write.node._line, write.name
    if name not in program.root.writes and line.form == "def":
        return list(accesses_in(program.root, name, written=False))
    if (known := program.known_edges.get(write)) is not None:
        return known
    walk = _Forward(name)
    walk.start(line, write.index)
    found = walk.found
    if name in program.deferred and line.form != "def":
        if write.deferred:
            found += (r for r in accesses_in(program.root, name, written=False) if _later(r, write))
        found += (r for r in program.deferred[name] if r.kind == "read" and _later(write, r))
    return in_order(found)


def straight_edges(function: Line, skipped: Container[str]) -> dict[Access, list[Access]]:
    """The commonest answers, in one pass: those that lie in the function's outermost block."""
    assert function.body is not None
    edges: dict[Access, list[Access]] = {}
    latest: dict[str, tuple[list[Access], list[Access]]] = {}  # the write, and its reads so far
    for line in (function, *function.body.lines):
        if line.clauses:
            for name in set.union(*line.keys()) & latest.keys():
                del edges[latest.pop(name)[0][0]]
        for access in () if line.clauses else line.accesses:
            name = access.name
            if access.kind == "read":
                if name in latest:
                    edges[access], reads = latest[name]
                    reads.append(access)
            elif access.certain and name not in skipped:
                edges[access] = reads = []
                latest[name] = [access], reads
            elif name in latest:
                del edges[latest.pop(name)[0][0]]
        if NORMAL not in line.exits:
            break
    return edges


def writes_reaching(point: Line | tuple[Block, float], name: str) -> list[Access]:
    """The writes that a new read could see: anywhere in a line, or at an order in a block."""
    walk = _Backward(name)
    if isinstance(point, tuple):
        walk.flow(*point)
        walk.finish()
        return in_order(walk.found)
    walk.start(point, 0)
    # What the line writes last comes too late for any read in it, unless it is in a header.
    last = point.node if not point.form and ":=" not in point.source else None
    own = (a for a in point.accesses if a.name == name and a.kind != "read" and a.node is not last)
    return in_order([*walk.found, *own])


def reads_seeing_entry(root: Block, name: str) -> list[Access]:
    """The reads that a path from the function's start reaches before any write."""
    walk = _Forward(name)
    walk.flow(root, -inf)
    walk.finish()
    return walk.found


def in_order(accesses: list[Access]) -> list[Access]:
    if len(accesses) < 2:
        return accesses
    return sorted(set(accesses), key=lambda access: (place(access.node._line), access.index))


def _later(access: Access, other: Access) -> bool:
    """Whether `access` can run after `other`: it is further down, or they share a loop."""
    line, other_line = access.node._line, other.node._line
    if (place(line), access.index) > (place(other_line), other.index):
        return True
    loops = {h for h in (line, *line.enclosers()) if h.form.startswith(("for", "while"))}
    return not loops.isdisjoint((other_line, *other_line.enclosers()))


def _phase(line: Line, index: int) -> tuple[int, int, int]:
    """The start, end and number of the phase that holds an access."""
    split = line.second_phase
    return (0, split, 0) if index < split else (split, len(line.accesses), 1)


class _Walk:
    __slots__ = ("found", "name", "pending", "seen")

    def __init__(self, name: str) -> None:
        self.name = name
        self.found: list[Access] = []
        self.pending: list[tuple[Line, Port]] = []
        self.seen: set[tuple[Line, Port]] = set()

    def visit(self, region: Line, port: Port) -> None:
        raise NotImplementedError

    def push(self, region: Line, ports: Iterable[Port]) -> None:
        self.pending += [(region, port) for port in ports]

    def finish(self) -> None:
        while self.pending:
            state = self.pending.pop()
            if state not in self.seen:
                self.seen.add(state)
                self.visit(*state)


def _port(clause: Line, role: str, detail: str | int = 0) -> Port | None:
    label: Label = (role, clause.head.clauses.index(clause), detail)  # type: ignore[assignment]
    return clause.head.shape.ports.get(label)


def _bounds(clause: Line, port: Port) -> tuple[int, int]:
    split = clause.second_phase
    return (split, len(clause.accesses)) if port.detail else (0, split)


class _Backward(_Walk):
    __slots__ = ()

    def scan(self, line: Line, start: int, end: int) -> bool:
        """Collect writes, last first. Returns whether an earlier write can still be seen."""
        for access in reversed(line.accesses[start:end]):
            if access.name == self.name and access.kind != "read":
                self.found.append(access)
                if access.certain:
                    return False
        return True

    def start(self, line: Line, index: int) -> None:
        if line.form:
            self.back_from(line, "header", _phase(line, index)[2])
        else:
            self.flow(line.block, line.order)
        if self.pending:
            self.finish()

    def back_from(self, clause: Line, role: str, detail: int = 0) -> None:
        port = _port(clause, role, detail)
        self.push(clause.head, port.predecessors if port else ())

    def flow(self, block: Block, order: float) -> None:
        stop = previous(block.jumps, STOP, order)
        while line := previous(block.writes, self.name, order):
            if stop and stop.order >= line.order:
                return
            if line.clauses:
                self.pending.append((line, line.shape.ports["out", 0, NORMAL]))
                return
            if not self.scan(line, 0, len(line.accesses)):
                return
            order = line.order
        if stop is None and block.header.form == "def":
            self.scan(block.header, 0, len(block.header.accesses))
        elif stop is None:
            self.back_from(block.header, "enter")

    def visit(self, region: Line, port: Port) -> None:
        clause = region.clauses[port.clause]
        block = clause.body
        if port.role == "in":
            self.flow(region.block, region.order)
        elif port.role == "leave" and block and port.detail == NORMAL:
            self.flow(block, inf)
        elif port.role == "leave" and block:
            for line in filter(block.runs, block.jumps[str(port.detail)]):
                if line.clauses:
                    self.pending.append((line, line.shape.ports["out", 0, port.detail]))
                elif self.scan(line, 0, len(line.accesses)):
                    self.flow(block, line.order)
        elif port.role == "error" and block:
            self.found += accesses_in(block, self.name, written=True)
        elif port.role != "header" or self.scan(clause, *_bounds(clause, port)):
            self.push(region, port.predecessors)


class _Forward(_Walk):
    __slots__ = ()

    def scan(self, accesses: Sequence[Access]) -> bool:
        """Collect reads. Returns whether the value outlives these accesses."""
        for access in accesses:
            if access.name == self.name:
                if access.kind == "read":
                    self.found.append(access)
                elif access.certain:
                    return False
        return True

    def start(self, line: Line, index: int) -> None:
        if line.form == "def":
            assert line.body is not None
            self.flow(line.body, -inf)
            return self.finish()
        if line.block.header.form != "def":
            for header in line.enclosers():
                self.on_from(header, "error")
        _, end, phase = _phase(line, index)
        if self.scan(line.accesses[index + 1 : end]):
            if line.form:
                self.on_from(line, "header", phase)
            elif NORMAL in line.exits:
                self.flow(line.block, line.order)
            else:
                self.leave(line, line.exits)
        if self.pending:
            self.finish()

    def on_from(self, clause: Line, role: str, detail: str | int = 0) -> None:
        if clause.form != "def" and (port := _port(clause, role, detail)):
            self.push(clause.head, port.successors)

    def leave(self, line: Line, kinds: Iterable[str]) -> None:
        if line.block.runs(line):
            for kind in kinds:
                self.on_from(line.block.header, "leave", kind)

    def flow(self, block: Block, order: float) -> None:
        stop = following(block.jumps, STOP, order)
        while True:
            line, write = following(block.reads, self.name, order), None
            if self.name in block.writes:
                write = following(block.writes, self.name, order)
            if write and (line is None or write.order < line.order):
                line = write
            if stop and (line is None or stop.order < line.order):
                line = stop
            if block.jumps and block.header.form != "def":
                for kind in JUMPS:
                    jump = following(block.jumps, kind, order)
                    if jump and (line is None or jump.order < line.order):
                        self.leave(jump, [kind])
            if line is None:
                return self.on_from(block.header, "leave", NORMAL)
            if line.clauses:
                return self.pending.append((line, line.shape.ports["in", 0, 0]))
            if not self.scan(line.accesses):
                return
            if line is stop:
                return self.leave(line, line.exits)
            order = line.order

    def visit(self, region: Line, port: Port) -> None:
        clause = region.clauses[port.clause]
        if port.role == "out" and port.detail in region.exits:
            if port.detail == NORMAL:
                self.flow(region.block, region.order)
            else:
                self.leave(region, [str(port.detail)])
        elif port.role == "enter" and clause.body:
            self.flow(clause.body, -inf)
        elif port.role == "header" and not self.scan(
            clause.accesses[slice(*_bounds(clause, port))]
        ):
            return
        self.push(region, port.successors)
