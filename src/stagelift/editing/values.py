"""Get hold of a node's value: name it, lift it out of its statement, or put text in its place."""

import ast
from typing import Any

from stagelift.analysis.scopes import Comprehension
from stagelift.editing.flow import writes_reaching
from stagelift.editing.layout import header_parts
from stagelift.editing.nodes import Code, Node, Output
from stagelift.editing.operands import always_evaluated, dotted_name, is_path, operands_of
from stagelift.editing.program import Program
from stagelift.editing.references import refer
from stagelift.editing.structure import Access, Block, Line
from stagelift.editing.text import Text, bracketed, parse_expression
from stagelift.errors import EditError
from stagelift.source.versions import INTERPOLATED

_CLOSED: tuple[type, ...] = (ast.Lambda, *Comprehension.__args__, *INTERPOLATED)


def expression_of(node: Node) -> Any:
    """The syntax that gives a node's value."""
    syntax = node._syntax
    if isinstance(syntax, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr) and syntax.value:
        return syntax.value
    if not isinstance(syntax, ast.expr) or node.kind == "for":
        raise EditError(f"{node} is not an expression")
    return syntax


def put(program: Program, line: Line, syntax: Any, new: Text | str) -> list[Node]:
    """Put an expression in the place of another. Returns the new nodes, innermost first."""
    return put_all(program, line, [(syntax, new)])


def put_all(program: Program, line: Line, changes: list[tuple[Any, Text | str]]) -> list[Node]:
    text = line.text()
    for syntax, new in sorted(changes, key=lambda change: line.span(change[0]), reverse=True):
        start, end = line.span(syntax)
        if any(isinstance(p, INTERPOLATED) for p in _around(line, syntax)):
            _check_in_string(line, syntax, new)
        text = text.splice(start, end, fitted(line, syntax, Text.join(new)))
    return program.retext(line, text)


def fitted(line: Line, syntax: Any, new: Text) -> Text:
    """An expression with the brackets and spaces that it needs to stand in another's place."""
    start, end = line.span(syntax)
    before, after = line.source[:start][-1:], line.source[end : end + 1]
    new = bracketed(new, tight=not _stands_alone(line, syntax))
    # A generator that is a call's only argument owns the call's brackets.
    if isinstance(syntax, ast.GeneratorExp) or (after == "." and new.string.isdecimal()):
        return Text.join("(", new, ")")
    return Text.join(" " * before.isalnum(), new, " " * after.isalnum())


def _check_in_string(line: Line, syntax: Any, new: Text | str) -> None:
    # Before Python 3.12, positions inside an f-string are not always right.
    name = dotted_name(syntax)
    if name is None or line.text(syntax).string != name or not Text.join(new).string.isidentifier():
        raise EditError(f"{line.node} has this expression in an f-string, which cannot be edited")


def _around(line: Line, syntax: Any) -> list[Any]:
    """The syntax that holds `syntax`, outermost first, within the line."""
    pending = [[part] for part in (header_parts(line.syntax) if line.form else [line.syntax])]
    while pending:
        path = pending.pop()
        if path[-1] is syntax:
            return path[:-1]
        pending += ([*path, child] for child in ast.iter_child_nodes(path[-1]))
    return []


def _stands_alone(line: Line, syntax: Any) -> bool:
    around = _around(line, syntax)
    holder = around[-1] if around else None
    if isinstance(holder, ast.Call):
        return syntax is not holder.func
    if isinstance(holder, ast.keyword):
        return holder.arg is not None
    return holder is None or isinstance(holder, ast.stmt | ast.Tuple | ast.List)


def evaluated_before(line: Line, syntax: Any) -> list[Any] | None:
    """The effects in a statement that come before `syntax`.

    None unless `syntax` runs exactly once whenever the statement starts.
    """
    statement = line.syntax
    if (
        line.head is not line
        or line.form.startswith(("while", "def", "try"))
        or ":=" in line.source
    ):
        return None
    if line.form:
        parts = [getattr(statement, "iter", None) or header_parts(statement)[0]]
    elif isinstance(statement, ast.AugAssign):
        parts = [statement.value] if dotted_name(statement.target) else []
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr):
        parts = [statement.value]
    else:
        parts = operands_of(statement)[:1] if isinstance(statement, ast.Raise) else []
    earlier: list[Any] = []
    callee, around = None, [*_around(line, syntax), syntax]
    while holder := next((part for part in parts if part in around), None):
        for part in parts[: parts.index(holder)]:
            earlier += _effects(part, part is callee)
        if holder is syntax:
            return earlier
        parts = [] if isinstance(holder, _CLOSED) else operands_of(holder)
        parts, callee = parts[: always_evaluated(holder)], getattr(holder, "func", None)
    return None


def _effects(syntax: Any, is_callee: bool = False) -> list[Any]:
    """The parts of an expression whose value depends on when they are evaluated."""
    if isinstance(syntax, ast.Name | ast.Constant) or (is_callee and is_path(syntax)):
        return []
    if isinstance(syntax, ast.Starred | ast.Slice | ast.Tuple) or (
        is_callee and isinstance(syntax, ast.Attribute)
    ):
        return [effect for part in operands_of(syntax) for effect in _effects(part)]
    return [syntax]


def lift(program: Program, line: Line, syntax: Any, label: str) -> str:
    """Move an expression, and whatever runs before it, to statements of their own."""
    if (earlier := evaluated_before(line, syntax)) is None:
        raise EditError(
            f"`{line.text(syntax).string}` in {line.node} does not run exactly once per "
            "statement, so it cannot be moved out; `apply` and `replace` work in place"
        )
    labels = {node._syntax: node.name for node in line.nodes} | {syntax: label}
    moved = [(p, program.fresh_variable(labels.get(p, "value"))) for p in (*earlier, syntax)]
    texts = [bracketed(line.text(part), tight=False) for part, _ in moved]
    number = line.node.line
    put_all(program, line, list(moved))
    for (_, name), text in zip(moved, texts, strict=True):
        insert_above(program, line, Text.join(f"{name} = ", text), number)
    return moved[-1][1]


def insert_above(program: Program, line: Line, statement: Text, number: int) -> Line:
    """Split a statement off the start of another. It goes under the comments of that one."""
    block = line.block
    text = Text.join(block.indent, statement, "\n")
    [new] = program.insert(block, block.position(line), text, number)
    new.lead = line.lead
    program.history.set(line, "lead", block.indent)
    return new


def to_statement(program: Program, node: Node) -> None:
    """Make a nested node the whole of a statement."""
    if node._outer is not None:
        lift(program, node._line, expression_of(node), node.name)


def check_member(program: Program, value: object) -> None:
    node = value.node if isinstance(value, Output) else value
    if isinstance(node, Node) and node._present()._program is not program:
        raise EditError(f"{node} belongs to another tree; edit that one through `node.tree`")


def prepare(program: Program, value: object) -> None:
    """Make sure that a variable holds an argument which is a node."""
    check_member(program, value)
    if not isinstance(value, Node):
        return
    to_statement(program, value)
    if not value_writes(value):
        _add_target(program, value)


def value_writes(value: Node | Output) -> list[Access]:
    """The writes that give a variable the whole value."""
    if isinstance(value, Output):
        return [write for write in value.node._writes if write.name == value.target][-1:]
    line = value._line
    bound = [write for write in value._writes if write.kind == "bind"]
    if isinstance(line.syntax, ast.Assign):
        return [
            w for w in bound if isinstance(w.syntax, ast.Name) and w.syntax in line.syntax.targets
        ]
    if len(bound) > 1 and line.form:
        raise EditError(f"{value} has several targets; choose one with `node.output(...)`")
    return [] if isinstance(line.syntax, ast.Expr) else bound[-1:]


def _add_target(program: Program, node: Node) -> str:
    line = node._line
    if not isinstance(line.syntax, ast.Assign | ast.Expr):
        raise EditError(f"{node} has no value that another node could use")
    name = program.fresh_variable(node.name)
    end = line.span(line.syntax.targets[-1])[1] if isinstance(line.syntax, ast.Assign) else 0
    program.retext(line, line.text().splice(end, end, f" = {name}" if end else f"{name} = "))
    return name


def after(program: Program, node: Node) -> tuple[Block, int]:
    """The first place that follows a statement, an input, or a header that binds something."""
    line = node._line
    if line.body is not None and (node.kind == "input" or node._writes):
        lines = line.body.lines
        preamble = (ast.Global, ast.Nonlocal) if node.kind == "input" else ()
        body = (i for i, s in enumerate(lines) if not isinstance(s.syntax, preamble))
        return line.body, next((i for i in body if lines[i] is not program.docstring), len(lines))
    return line.block, line.block.position(line.head) + 1


def text_for(program: Program, value: object, places: list[Line | tuple[Block, float]]) -> str:
    """Text that gives `value` at each place: a line, or a block and an order. See `prepare`."""
    if isinstance(value, Code):
        parse_expression(value.source)
        return bracketed(Text(value.source.strip()), tight=False).string
    if not isinstance(value, Node | Output):
        return refer(program, value)
    writes = value_writes(value)
    for write in writes:
        if all(writes_reaching(place, write.name) == [write] for place in places):
            return write.name
    # The variable is bound again on the way, so the value needs a second one.
    if isinstance(value, Node) and isinstance(value._line.syntax, ast.Assign):
        return _add_target(program, value)
    node, old = writes[0].node, writes[0].name
    name = program.fresh_variable(old.rpartition(".")[2])
    block, position = after(program, node)
    program.insert(block, position, Text(f"{block.indent}{name} = {old}\n"), node.line)
    return name


def text_at(program: Program, value: object, block: Block, position: int) -> tuple[str, int]:
    """`text_for` a new statement, and its position, ahead of which a copy may have gone in."""
    following = block.lines[position] if position < len(block.lines) else None
    text = text_for(program, value, [(block, block.order_at(position))])
    return text, block.position(following) if following else len(block.lines)
