"""One function under edit, and the three changes that every edit is made of.

Each change is undoable and updates only the index entries of the names that it touches. When
the edit ends, those names are checked: none may be newly read before it is bound.
"""

import ast
import inspect
import keyword
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import CodeType
from typing import TYPE_CHECKING, Any

from stagelift.editing.compiling import compile_function, compiles_in_function
from stagelift.editing.flow import reads_seeing, reads_seeing_entry, straight_edges
from stagelift.editing.history import Change, History
from stagelift.editing.layout import Reader, form_of, pieces, reparse
from stagelift.editing.names import Names, identifiers, stem
from stagelift.editing.namespace import Namespace
from stagelift.editing.nodes import Node
from stagelift.editing.objects import UNKNOWN
from stagelift.editing.scanning import Scanner
from stagelift.editing.structure import FALLS_THROUGH, Access, Block, Line, accesses_in
from stagelift.editing.text import Sheet, Text, parse_new
from stagelift.errors import EditError, Location
from stagelift.source import enclosing_class

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree

# Text whose validity depends on the rest of the function.
_FAR_REACHING = re.compile(r"\b(?:yield|global|nonlocal)\b")
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_LINE_TEXT = ("sheet", "syntax", "start", "end", "form")
_LINE_SCAN = ("accesses", "nodes", "second_phase")


class _Edit:
    """What the edit in progress has touched."""

    def __init__(self) -> None:
        # Name -> the nodes that could read it unbound before; None if it was an outer name.
        self.watched: dict[str, set[Node] | None] = {}
        self.was_alive: dict[Node, bool] = {}
        self.compile_all = False


class Program:
    def __init__(
        self, tree: "SymbolTree", sheet: Sheet, syntax: Any, namespace: Namespace, history: History
    ) -> None:
        self.tree, self.namespace, self.history = tree, namespace, history
        code = namespace.function.__code__
        self.location = Location.of(code)
        self.class_name = enclosing_class(code.co_qualname)
        self.opened_text = sheet.text
        self.edited = False
        self.defaults: dict[str, Any] = {}  # of the inputs that edits added
        self.references: dict[int, str] = {}  # the text for each value that edits have used
        self.declared: set[str] = set()  # `global` and `nonlocal` names
        self.node_names = Names()
        self.deferred: dict[str, list[Access]] = {}
        self.deletions: dict[str, list[Access]] = {}
        self._edit: _Edit | None = None
        scanner = Scanner(self, {})
        self.header = Reader(sheet, 0, scanner.scan).function(syntax)
        assert self.header.body is not None
        self.root: Block = self.header.body
        self.docstring = self.root.lines[0] if ast.get_docstring(syntax, False) else None
        self.named = {node.name: node for node in scanner.created}
        self.parameters = {write.name: write for write in self.header.accesses}
        self._note_rare(scanner.rare, True)

    @cached_property
    def variables(self) -> Names:
        outer = self.namespace.outer_names()
        return Names([*identifiers(self.opened_text), *outer, *keyword.kwlist])

    @cached_property
    def known_edges(self) -> dict[Access, list[Access]]:
        return straight_edges(self.header, self.deferred)

    def fresh_variable(self, label: str) -> str:
        name = self.variables.fresh(stem(label))
        self.history.on_undo(self.variables.release, name)
        return name

    def is_local(self, name: str) -> bool:
        if "." in name or name in self.declared or name == self.namespace.receiver:
            return False
        writes = accesses_in(self.root, name, written=True)
        return any(write.kind != "mutate" for write in writes) or name in self.parameters

    def mentions(self, name: str) -> bool:
        """Whether a new variable of this name could be confused with anything."""
        taken = name == self.namespace.receiver or name in self.namespace.added
        if taken or name not in self.variables.taken:
            return taken
        inner = (w.name for line in self.lines() for n in line.nodes for w in n._writes)
        return name in self.root.reads or name in inner or name in self._words_of_inner_scopes()

    def _words_of_inner_scopes(self) -> set[str]:
        lines = {read.node._line for reads in self.deferred.values() for read in reads}
        return {word for line in lines for word in identifiers(line.source)}

    def lines(self) -> list[Line]:
        lines = list(self.header.walk())
        return lines[:1] + lines[2:] if self.docstring else lines

    def source(self, replaced: dict[Line, str] | None = None) -> str:
        texts = replaced or {}
        return "".join(map(str, pieces([self.header], lambda line: texts.get(line) or line.source)))

    @contextmanager
    def editing(self, action: str) -> Iterator["Program"]:
        if self._edit is not None:
            yield self
            return
        with self.history.transaction():
            edit = self._edit = _Edit()
            try:
                yield self
                self._verify(edit)
            except RecursionError:
                raise EditError("the code is nested too deeply to edit") from None
            finally:
                self._edit = None
            if edit.was_alive:
                self.history.set(self, "edited", True)
                states = [(node, was, node._alive) for node, was in edit.was_alive.items()]
                added, removed, changed = (
                    tuple(node for node, *state in states if state == wanted)
                    for wanted in ([False, True], [True, False], [True, True])
                )
                self.history.changes.append(Change(action, self.tree, added, removed, changed))

    def insert(self, block: Block, position: int, text: Text, line_number: int) -> list[Line]:
        """Put statements, already indented, into a block."""
        prefix = "if _:\n"
        sheet = Sheet(prefix + text.string)
        parsed: Any = parse_new(sheet.text, text.string)
        if len(parsed) != 1 or parsed[0].orelse:
            raise EditError(f"`{text.string.strip()}` is not a sequence of statements")
        self._prepare(text.string, parsed[0].body, block)
        scanner = self._scanner(text, len(prefix), line_number)
        reader = Reader(sheet, len(prefix), scanner.scan)
        lines = [reader.statement(statement) for statement in parsed[0].body]
        if any(line.exits != FALLS_THROUGH for line in lines):
            self._watch_region(block)
        self.unpack(block)
        last = list(lines[-1].walk())[-1]
        last.tail += sheet.text[reader.cursor :]
        if any(not line.tail.endswith("\n") for line in lines if not line.clauses):
            self.history.set(block, "packed", True)
        for offset, line in enumerate(lines):
            block.insert(position + offset, line)
            self.history.on_undo(block.remove, line)
        self._adopt(scanner)
        return lines

    def remove(self, line: Line, *, leave_comments: bool = True) -> None:
        """Take a statement out. The comments above it stay, unless told otherwise."""
        block, inner = line.block, list(line.walk())
        self._watch(access.name for part in inner for access in part.accesses)
        if line.exits != FALLS_THROUGH:
            self._watch_region(block)
        self.unpack(block)
        position = block.position(line)
        above = line.lead[: line.lead.rfind("\n") + 1]
        if leave_comments and above:
            last = position + 1 == len(block.lines)
            holder, field = (block, "rest") if last else (block.lines[position + 1], "lead")
            if "#" in above or not (last or holder.lead.startswith("\n")):  # type: ignore[union-attr]
                self.history.set(holder, field, above + getattr(holder, field))
        for part in inner:
            self._drop(part)
        block.remove(line)
        self.history.on_undo(block.insert, position, line)

    def dissolve(self, line: Line) -> None:
        """Take out a statement whose work has moved, leaving even the comment at its end."""
        self.unpack(line.block)
        if "#" in line.tail:
            comment = line.tail[line.tail.index("#") :]
            self.history.set(line, "lead", line.lead + comment + line.block.indent)
        self.remove(line)

    def retext(self, line: Line, text: Text) -> list[Node]:
        """Give one line new text of the same kind. Returns the new nodes, innermost first."""
        sheet, syntax, start = reparse(line, text.string)
        self._watch(access.name for access in line.accesses)
        self._prepare(text.string, parse_new(sheet.text, text.string) if start else [syntax], None)
        names = {access.name for access in line.accesses}
        if line.nodes and line.node._syntax is line.syntax:
            text = Text(
                text.string, (*text.without(line.node).marks, (0, len(text.string), line.node))
            )
        scanner = self._scanner(
            text, start, line.nodes[-1].line if line.nodes else self.location.line
        )
        form = form_of(syntax, "while") if line.form.startswith("while") else line.form
        if form != line.form:
            self._watch_region(line.block, line)
        self._drop(line)
        self.history.on_undo(self._refile, line, names)
        self.history.keep(line, *_LINE_TEXT, *_LINE_SCAN)
        line.sheet, line.syntax, line.form = sheet, syntax, form
        line.start, line.end = start, start + len(text.string)
        scanner.scan(line)
        names.update(access.name for access in line.accesses)
        self._refile(line, names)
        if line is self.header:
            self.history.set(self, "parameters", {write.name: write for write in line.accesses})
        self._adopt(scanner)
        return [node for node in line.nodes if node in scanner.created]

    def touch(self, node: Node) -> None:
        """Count a node as changed by the edit in progress."""
        assert self._edit is not None
        self._edit.was_alive.setdefault(node, node._alive)

    @staticmethod
    def _refile(line: Line, names: set[str]) -> None:
        if line.form.startswith("while"):
            line.find_exits()
        if line.form != "def":
            line.block.refile(line.head, names, names)

    def unpack(self, block: Block) -> None:
        """Put each statement of `if a: b; c` on a line of its own."""
        if block.packed:
            self.history.set(block, "packed", False)
            for before, line in zip([block.header, *block.lines], block.lines, strict=False):
                if (before is block.header or not before.clauses) and before.tail[-1:] != "\n":
                    self.history.set(before, "tail", "\n")
                    self.history.set(line, "lead", block.indent)

    def _scanner(self, text: Text, start: int, line_number: int) -> Scanner:
        return Scanner(self, {(s + start, e + start): n for s, e, n in text.marks}, line_number)

    def _adopt(self, scanner: Scanner) -> None:
        assert self._edit is not None
        for node in scanner.created:
            self._edit.was_alive[node] = False
            self.history.on_undo(self.node_names.release, node.name)
            self.history.on_undo(setattr, node, "_alive", False)
            self.history.put(self.named, node.name, node)
        for node in scanner.adopted:
            self.history.set(node, "_alive", True)
        if scanner.rare:
            self._note_rare(scanner.rare, True)
            self.history.on_undo(self._note_rare, scanner.rare, False)

    def _drop(self, line: Line) -> None:
        assert self._edit is not None
        for node in line.nodes:
            self.touch(node)
            self.history.set(node, "_alive", False)
        self._edit.compile_all |= bool(_FAR_REACHING.search(line.source))
        if rare := [a for a in line.accesses if a.deferred or a.kind == "unbind"]:
            self._note_rare(rare, False)
            self.history.on_undo(self._note_rare, rare, True)

    def _note_rare(self, accesses: list[Access], present: bool) -> None:
        for access in accesses:
            table = self.deferred if access.deferred else self.deletions
            noted = table.setdefault(access.name, [])
            noted.append(access) if present else noted.remove(access)
            if not noted:
                del table[access.name]

    def _prepare(self, source: str, statements: list[ast.stmt], block: Block | None) -> None:
        """Before new text goes in: note how its names stand, and see whether it can compile."""
        assert self._edit is not None
        names = identifiers(source)
        self._watch(names)
        for name in names - self.variables.taken:
            self.variables.taken.add(name)
            self.history.on_undo(self.variables.taken.discard, name)
        around = (
            [h.form for h in (block.header, *block.header.enclosers())]
            if block and block is not self.root
            else []
        )
        self._edit.compile_all = (
            self._edit.compile_all
            or bool(_FAR_REACHING.search(source))
            or len(around) + source.count(":\n") > 6
            or "except* _:" in around
            or not compiles_in_function(statements)
        )

    def _watch(self, names: Iterable[str]) -> None:
        """Every change starts here."""
        assert self._edit is not None
        self.known_edges, watched = {}, self._edit.watched
        for name in names:
            if name not in watched:
                outer = name in self.root.reads and not self.is_local(name)
                watched[name] = None if outer else self._unbound_readers(name)

    def _watch_region(self, block: Block, line: Line | None = None) -> None:
        """A new path through a statement can skip any of the writes in it."""
        top = [line, block.header, *block.header.enclosers()] if block is not self.root else [line]
        if top[-1] is not None:
            self._watch(top[-1].head.keys()[1])

    def _unbound_readers(self, name: str) -> set[Node]:
        if name not in self.root.reads:
            return set()
        reads = [] if name in self.parameters else reads_seeing_entry(self.root, name)
        for deletion in self.deletions.get(name, ()):
            reads += reads_seeing(deletion)
        return {read.node for read in reads if not read.deferred}

    def _verify(self, edit: _Edit) -> None:
        for name, before in edit.watched.items():
            # An inner function's `nonlocal` needs the name to stay bound here.
            orphaned = name in self.deferred and before is not None and not self.is_local(name)
            edit.compile_all |= orphaned or name in self.declared
            if name not in self.root.reads or "." in name:
                continue
            if self.is_local(name):
                readers = self._unbound_readers(name)
                if len(readers) > len(before or ()):
                    self._refuse_unbound(name, readers - (before or set()))
            elif before is not None and self.namespace.lookup(name) is UNKNOWN:
                reader = next(accesses_in(self.root, name, written=False)).node
                raise EditError(f"{reader} would read `{name}`, which is not defined there")
        if edit.compile_all:
            code: CodeType = compile_function(self.source(), self.namespace.function, ())[0]
            if (code.co_flags ^ self.namespace.function.__code__.co_flags) & _GENERATOR:
                raise EditError(
                    f"{self.location}: the edit would change whether this is a generator"
                )

    def _refuse_unbound(self, name: str, readers: set[Node]) -> None:
        reader = min(readers, key=lambda node: (node.line, node.name))
        writer = next(accesses_in(self.root, name, written=True)).node
        raise EditError(
            f"{reader} could read `{name}` before it is bound: not every path to it passes {writer}"
        )
