"""Find a pattern by its data flow, and put a replacement where its result was computed."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stagelift.editing.calls import call_text, check_call, positional_names
from stagelift.editing.flow import reads_seeing, writes_seen_by
from stagelift.editing.nodes import Node
from stagelift.editing.objects import UNKNOWN
from stagelift.editing.operands import dotted_name, is_path
from stagelift.editing.program import Program
from stagelift.editing.references import refer
from stagelift.editing.resolving import read_at, values_of
from stagelift.editing.structure import Access, Line, following, place
from stagelift.editing.text import Text, bracketed
from stagelift.editing.values import evaluated_before, fitted, lift, put
from stagelift.errors import EditError
from stagelift.source.versions import INTERPOLATED

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree

Site = tuple[Line, Any]  # an expression, and the line that has it


@dataclass
class Match:
    inputs: dict[str, Site] = field(default_factory=dict)
    paired: dict[Any, Site] = field(default_factory=dict)  # pattern syntax -> what it matched
    followed: set[Any] = field(default_factory=set)  # the names that led to intermediates
    statements: list[Line] = field(default_factory=list)  # those that compute intermediates


def _definition(site: Site) -> Site | None:
    """The one plain assignment that a variable's value comes from."""
    read = read_at(*site) if isinstance(site[1], ast.Name) else None
    writes = writes_seen_by(read) if read else []
    if len(writes) != 1:
        return None
    line = writes[0].node._line
    plain = isinstance(line.syntax, ast.Assign) and writes[0].syntax in line.syntax.targets
    return (line, line.syntax.value) if plain and writes[0].kind == "bind" else None


def _returned(tree: "SymbolTree") -> Site | None:
    """The result of a function that is only assignments and a final `return`."""
    *steps, last = tree._program.lines()
    if isinstance(last.syntax, ast.Return) and last.syntax.value:
        simple = all(isinstance(line.syntax, ast.Assign) for line in steps[1:])
        return (last, last.syntax.value) if simple else None
    return None


class Rule:
    def __init__(self, pattern: "SymbolTree", replacement: Any, body: "SymbolTree | None") -> None:
        self.pattern, self.replacement, self.body = pattern._program, replacement, body
        self.names = [node.name for node in pattern.inputs]
        result = _returned(pattern)
        while result and isinstance(result[1], ast.Name):
            result = _definition(result)
        used = all(node.users for node in pattern.inputs)
        if result is None or not used or not result[0].node_of(result[1]):
            raise EditError(
                f"{self.pattern.location}: a pattern is plain assignments and a `return` of one "
                "call or operator, and it uses each of its parameters"
            )
        self.result = result
        annotations = inspect.get_annotations(pattern.function, eval_str=True)
        self.classes = {n: kind for n, kind in annotations.items() if isinstance(kind, type)}

    def rewrite(self, program: Program) -> int:
        count, made = 0, set[Node]()
        for node in [node for line in program.lines() for node in line.nodes]:
            if node.erased or type(node._syntax) is not type(self.result[1]):
                continue
            match = self._match(node, made)
            if match is None:
                continue
            # Each step rewrites a statement, so the match is taken again after it.
            while match and (site := next(_unsteady(node, match), None)):
                _hold(program, *site)
                match = self._match(node, made)
            if match is None:
                raise EditError(f"{node} matches the pattern, but its operands cannot be kept")
            going = _going(node, match)
            created = put(program, node._line, node._syntax, self._text(program, match))
            made.update(check_call(new) if new.kind == "call" else new for new in created)
            for line in going:
                program.dissolve(line)
            count += 1
        return count

    def _match(self, node: Node, made: set[Node]) -> Match | None:
        match = Match()
        if not self._agree(self.result, (node._line, node._syntax), match):
            return None
        used = {syntax for _, syntax in match.paired.values()}
        for line in match.statements:
            if not _same_context(line, node._line) or any(
                access.kind == "mutate" for access in line.accesses
            ):
                return None
        lines = (node._line, *match.statements)
        if any(n in made and n._syntax in used for line in lines for n in line.nodes):
            return None
        for line, syntax in match.inputs.values():
            if line is not node._line and any(
                write.kind == "mutate" or "." in write.name
                for write in _writes_between(line, syntax, node._line)
            ):
                return None
            if line is not node._line and evaluated_before(line, syntax) is None:
                return None
        return match

    def _agree(self, wanted: Site, site: Site, match: Match) -> bool:
        (pattern_line, pattern), (line, syntax) = wanted, site
        if isinstance(pattern, ast.Name) and self.pattern.is_local(pattern.id):
            if definition := _definition(wanted):
                return self._agree(definition, site, match)
            return self._bind(pattern.id, site, match)
        [constant, *_] = values_of(pattern_line.node, pattern)
        if constant is not UNKNOWN and not isinstance(pattern, ast.Tuple | ast.List):
            return all(_is_same(constant, value) for value in values_of(line.node, syntax))
        while isinstance(syntax, ast.Name) and (definition := _definition((line, syntax))):
            match.followed.add(syntax)
            line, syntax = definition
            match.statements.append(line)
        if pattern in match.paired:
            return match.paired[pattern][1] is syntax
        match.paired[pattern] = line, syntax
        if type(pattern) is not type(syntax) or isinstance(pattern, ast.Name | ast.Lambda):
            return False
        names = _parameter_names(line, syntax)
        ours, theirs = _fields(pattern, names), _fields(syntax, names)
        return ours.keys() == theirs.keys() and all(
            self._agree((pattern_line, part), (line, theirs[key]), match)
            if isinstance(part, ast.expr) and isinstance(theirs[key], ast.expr)
            else part == theirs[key]
            for key, part in ours.items()
        )

    def _bind(self, name: str, site: Site, match: Match) -> bool:
        line, syntax = site
        if isinstance(syntax, ast.Starred | ast.Slice):
            return False
        if name in match.inputs:
            return _is_same_variable(match.inputs[name], site)
        match.inputs[name] = site
        kind = self.classes.get(name)
        if kind is None or not any("__call__" in vars(base) for base in kind.__mro__):
            return True
        return all(isinstance(value, kind) for value in values_of(line.node, syntax))

    def _text(self, program: Program, match: Match) -> Text:
        sites = [match.inputs[name] for name in self.names]
        simple = [is_path(syntax) for _, syntax in sites]
        # A path can be used twice, or stay where it is too, so its nodes are made anew.
        texts = [line.text(syntax) for line, syntax in sites]
        texts = [Text(t.string) if plain else t for t, plain in zip(texts, simple, strict=True)]
        if self.body is not None and (inlined := _inline(program, self.body, texts, simple)):
            return inlined
        arguments = {i: bracketed(text, tight=False) for i, text in enumerate(texts)}
        return call_text(program, self.replacement, arguments)[0]  # type: ignore[arg-type]


def _parameter_names(line: Line, syntax: Any) -> dict[int, str]:
    node = line.node_of(syntax)
    return dict(enumerate(positional_names(node))) if node else {}


def _fields(syntax: Any, names: dict[int, str]) -> dict[Any, Any]:
    """What two expressions of one kind must agree on."""
    if isinstance(syntax, ast.Call):
        given = {names.get(i, i): argument for i, argument in enumerate(syntax.args)}
        return {"()": syntax.func, **given, **{k.arg: k.value for k in syntax.keywords}}
    found = {}
    for name, value in ast.iter_fields(syntax):
        for i, part in enumerate(value if isinstance(value, list) else [value]):
            is_symbol = isinstance(part, ast.AST) and not part._fields
            found[name, i] = type(part) if is_symbol else part
    return found


def _is_same(one: object, other: object) -> bool:
    literal = type(one) is type(other) and isinstance(one, int | float | str | bytes)
    return one is other or (literal and repr(one) == repr(other))


def _is_same_variable(one: Site, other: Site) -> bool:
    if isinstance(one[1], ast.Constant):
        return _is_same(one[1].value, getattr(other[1], "value", UNKNOWN))
    if dotted_name(one[1]) is None or dotted_name(one[1]) != dotted_name(other[1]):
        return False
    first, last = sorted((one, other), key=lambda site: place(site[0]))
    return first[0] is last[0] or not list(_writes_between(*first, last[0]))


def _same_context(intermediate: Line, anchor: Line) -> bool:
    """Only `if` may lie between: a `with`, a `try` or a loop changes what a call does."""
    line = anchor
    while line.block is not intermediate.block:
        line = line.block.header
        if not line.head.form.startswith(("if", "match")):
            return False
    return not anchor.form.startswith("while") and intermediate.order < line.head.order


def _writes_between(line: Line, syntax: Any, anchor: Line) -> Iterator[Access]:
    """The writes to an operand's variable from its line, included, up to the anchor."""
    reads = (read_at(line, part) for part in ast.walk(syntax))
    top = next(h.head for h in (anchor, *anchor.enclosers()) if h.block is line.block)
    for name in {read.name for read in reads if read}:
        other = following(line.block.writes, name, line.order - 1)
        while other is not None and other.order <= top.order:
            for part in other.walk():
                if place(part) < place(anchor):
                    yield from (a for a in part.accesses if a.name == name and a.kind != "read")
            other = following(line.block.writes, name, other.order)


def _going(node: Node, match: Match) -> list[Line]:
    """The intermediates that only the match uses, last first."""
    going: list[Line] = []
    for line in sorted(set(match.statements), key=place, reverse=True):
        writes = line.node._writes
        if all(node._program.is_local(write.name) for write in writes) and all(
            read.syntax in match.followed and read.node._line in (node._line, *going)
            for write in writes
            for read in reads_seeing(write)
        ):
            going.append(line)
    return going


def _unsteady(node: Node, match: Match) -> Iterator[Site]:
    """The operands in earlier statements that would be different, or run again, at the anchor."""
    going = _going(node, match)
    for line, syntax in match.inputs.values():
        if line is node._line:
            continue
        writes = _writes_between(line, syntax, node._line)
        if not is_path(syntax) or any(write.node._line not in going for write in writes):
            yield line, syntax


def _hold(program: Program, line: Line, syntax: Any) -> None:
    """Give an operand a variable of its own."""
    node = line.node_of(syntax)
    lift(program, line, syntax, node.name if node else getattr(syntax, "id", "value"))


def _inline(
    program: Program, body: "SymbolTree", texts: list[Text], simple: list[bool]
) -> Text | None:
    """The replacement's own expression, if it evaluates the operands just as a call would."""
    result, source = _returned(body), body._program
    if (
        result is None
        or body.callee.outer is not body.function
        or result[0] is not list(source.lines())[1]
    ):
        return None
    line, syntax = result
    signature = source.header.syntax.args
    if len(signature.posonlyargs + signature.args) != len(texts) or len(body.inputs) != len(texts):
        return None
    closed = (ast.Lambda, ast.comprehension, *INTERPOLATED, ast.NamedExpr, ast.BoolOp, ast.IfExp)
    if any(isinstance(part, closed) for part in ast.walk(syntax)) or source.deferred:
        return None
    positions = {node.name: i for i, node in enumerate(body.inputs)}
    order = [
        positions[read.name]
        for read in line.accesses
        if read.name in positions and read.kind == "read"
    ]
    costly = [i for i, plain in enumerate(simple) if not plain]
    if [i for i in order if i in costly] != costly:
        return None
    start, _ = line.span(syntax)
    text = Text(line.text(syntax).string)
    reads = [access for access in line.accesses if access.kind == "read"]
    for read in sorted(reads, key=lambda read: line.span(read.syntax), reverse=True):
        if read.name in positions:
            new = texts[positions[read.name]]
        elif (value := source.namespace.lookup(read.name)) is UNKNOWN:
            return None
        else:
            new = Text(refer(program, value, read.name))
        first, last = line.span(read.syntax)
        text = text.splice(first - start, last - start, fitted(line, read.syntax, new))
    return text
