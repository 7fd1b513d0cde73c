"""The nodes of a symbol tree, as users see them."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from stagelift.editing.flow import reads_seeing, writes_seen_by
from stagelift.editing.layout import header_parts
from stagelift.editing.objects import UNKNOWN
from stagelift.editing.operands import operands_of
from stagelift.editing.resolving import callees_of
from stagelift.editing.structure import Access, Line
from stagelift.errors import EditError, Location

if TYPE_CHECKING:
    from stagelift.analysis.types import Type
    from stagelift.editing.program import Program
    from stagelift.editing.tree import SymbolTree

Kind = Literal[
    "input",
    "call",
    "operator",
    "comprehension",
    "assign",
    "output",
    "statement",
    "if",
    "elif",
    "else",
    "for",
    "while",
    "with",
    "try",
    "except",
    "finally",
    "match",
    "case",
]


@dataclass(frozen=True)
class Code:
    """Source text to use as an argument. A plain string would be a string literal."""

    source: str


@dataclass(frozen=True)
class Output:
    """One target of a node that has several."""

    node: "Node"
    target: str


class Node:
    """An input, a call, an operator, a statement, or the header of a region or of a clause.

    A statement such as `y = f(x)` is one node with its outermost call or operator.
    """

    PLACEMENT = ("kind", "_line", "_syntax", "_outer", "_operands", "_writes")
    __slots__ = (*PLACEMENT, "_alive", "_program", "line", "name")

    kind: Kind
    _line: Line
    _syntax: Any
    _outer: "Node | None"  # the node in whose expression this one is nested
    _operands: list["Node | Access"]
    _writes: tuple[Access, ...]

    def __init__(self, program: "Program", name: str, line: int) -> None:
        self._program, self._alive = program, True
        self.name = name
        self.line = line  # in the original file; a new node has the line where it was put

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    def __str__(self) -> str:
        first = self.text.partition("\n")[0]
        return f"{self.name} (`{first}`, {self.location})"

    @property
    def tree(self) -> "SymbolTree":
        return self._program.tree

    @property
    def path(self) -> str:
        """The name, after those of the subtrees that lead to it."""
        return f"{self.tree.path}.{self.name}".lstrip(".")

    @property
    def location(self) -> Location:
        return self._program.location._replace(line=self.line)

    @property
    def erased(self) -> bool:
        return not self._alive

    @property
    def text(self) -> str:
        line = self._line
        whole = self._outer is None and self.kind != "input"
        return line.source if whole else line.source[slice(*line.span(self._syntax))]

    @property
    def type(self) -> "Type":
        """The inferred type of the node's value."""
        return self.tree._type_of(self._present())

    @property
    def providers(self) -> list["Node"]:
        """The nodes whose values this one can read, in the order of its operands."""
        return _providers(self._present()._operands)

    @property
    def users(self) -> list["Node"]:
        """The nodes that can read this one's value, or something that it binds or changes."""
        found = _users(self._present()._writes)
        return list(dict.fromkeys([self._outer, *found])) if self._outer else found

    def providers_of(self, argument: int | str) -> list["Node"]:
        line = self._line
        start, end = line.span(self._argument(argument))
        syntaxes = (o._syntax if isinstance(o, Node) else o.syntax for o in self._operands)
        inside = [start <= line.span(syntax)[0] < end for syntax in syntaxes]
        return _providers(o for o, wanted in zip(self._operands, inside, strict=True) if wanted)

    def users_of(self, target: int | str) -> list["Node"]:
        name = self.output(target).target
        return _users(write for write in self._writes if write.name == name)

    @property
    def arguments(self) -> dict[int | str, "Node | Code"]:
        """By position or keyword: a nested node, or else the argument's text."""
        line = self._present()._line
        nested = {o._syntax: o for o in self._operands if isinstance(o, Node)}
        return {
            key: nested.get(syntax) or Code(line.text(syntax).string)
            for key, syntax in self._slots().items()
        }

    @property
    def targets(self) -> list[str]:
        """The variables that the node binds or changes."""
        return list(dict.fromkeys(write.name for write in self._present()._writes))

    def output(self, target: int | str) -> Output:
        targets = self.targets
        if isinstance(target, int) and -len(targets) <= target < len(targets):
            return Output(self, targets[target])
        if isinstance(target, str) and target in targets:
            return Output(self, target)
        raise EditError(f"{self} has no target {target!r}; it has {targets}")

    @property
    def callees(self) -> list[Any]:
        """The functions and modules that a call is known to reach: several, in a loop."""
        return [callee for callee in callees_of(self._present()) if callee is not UNKNOWN]

    @property
    def callee(self) -> Any:
        """What the call reaches, or None unless that is one known object."""
        found = callees_of(self._present())
        return found[0] if len(found) == 1 and found[0] is not UNKNOWN else None

    @property
    def subtrees(self) -> list["SymbolTree"]:
        """The tree of each callee that has Python source."""
        calls = self.tree.forest.calls_of(self._present(), libraries=True)
        return list(dict.fromkeys(tree for _, tree in calls))

    @property
    def subtree(self) -> "SymbolTree":
        subtrees = self.subtrees
        if len(subtrees) != 1:
            raise EditError(f"{self} opens as {len(subtrees)} subtrees, not one; use `.subtrees`")
        return subtrees[0]

    @property
    def parent(self) -> "Node | None":
        """The expression, clause or region that holds this node; None at the top level."""
        line = self._present()._line
        if self._outer is not None or self.kind == "input":
            return self._outer
        if line.head is not line:
            return line.head.node
        return None if line.block.header.form == "def" else line.block.header.node

    @property
    def body(self) -> list["Node"]:
        """The statements directly under a header."""
        block = self._present()._line.body
        if block is None or self._outer is not None or self.kind == "input":
            return []
        return [line.node for line in block.lines]

    @property
    def clauses(self) -> list["Node"]:
        """All the headers of a region: `if`, then each `elif`, then `else`."""
        return [] if self._outer else [line.node for line in self._present()._line.clauses]

    @property
    def next(self) -> "Node | None":
        """The node after this one in `tree.nodes()`."""
        return self._neighbour(1)

    @property
    def previous(self) -> "Node | None":
        return self._neighbour(-1)

    def _neighbour(self, step: int) -> "Node | None":
        line = self._present()._line
        position = line.nodes.index(self) + step
        if 0 <= position < len(line.nodes):
            return line.nodes[position]
        for other in _lines_after(line) if step > 0 else _lines_before(line):
            if other.nodes and other is not self._program.docstring:
                return other.nodes[0 if step > 0 else -1]
        return None

    def _present(self) -> "Node":
        if not self._alive:
            raise EditError(f"{self} is no longer in the tree")
        return self

    def _slots(self) -> dict[int | str, Any]:
        """The syntax of each argument."""
        syntax = self._present()._syntax
        match syntax:
            case ast.Call(_, args, keywords):
                return dict(enumerate(args)) | {k.arg or "**": k.value for k in keywords}
            case ast.Return(ast.Tuple(parts)):
                pass
            case ast.Assign(value=value) | ast.AnnAssign(value=value):
                parts = [value] if value else []
            case _ if self._line.form and syntax is self._line.syntax:
                read = (p for p in header_parts(syntax) if isinstance(p, ast.expr))
                parts = [p for p in read if not isinstance(getattr(p, "ctx", None), ast.Store)]
            case _:
                parts = [] if self.kind in ("input", "for") else operands_of(syntax)
        return dict(enumerate(parts))

    def _argument(self, key: int | str) -> Any:
        slots = self._slots()
        if key not in slots:
            raise EditError(f"{self} has no argument {key!r}; it has {list(slots)}")
        return slots[key]


def _providers(operands: Iterable[Node | Access]) -> list[Node]:
    found: list[Node] = []
    for operand in operands:
        if isinstance(operand, Node):
            found.append(operand)
        else:
            for write in writes_seen_by(operand):
                found.append(write.node)
    return found if len(found) < 2 else list(dict.fromkeys(found))


def _users(writes: Iterable[Access]) -> list[Node]:
    found = [read.node for write in writes for read in reads_seeing(write)]
    return found if len(found) < 2 else list(dict.fromkeys(found))


def _lines_after(line: Line) -> Iterator[Line]:
    if line.body is not None:
        yield from line.body.lines[:2]
    while line.form != "def":
        if line.clauses:
            yield from line.clauses[line.clauses.index(line) + 1 :]
        position = line.block.position(line.head)
        yield from line.block.lines[position + 1 : position + 2]
        line = line.block.header


def _lines_before(line: Line) -> Iterator[Line]:
    if line.form == "def":
        return
    position = line.block.position(line.head)
    if line.head is not line:
        yield _last_under(line.clauses[line.clauses.index(line) - 1])
    elif position:
        before = line.block.lines[position - 1]
        yield _last_under(before.clauses[-1] if before.clauses else before)
    yield line.block.header


def _last_under(clause: Line) -> Line:
    while clause.body is not None and clause.body.lines:
        last = clause.body.lines[-1]
        clause = last.clauses[-1] if last.clauses else last
    return clause
