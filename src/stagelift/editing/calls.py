"""Edits inside an expression: its callee, its arguments, or the whole of it."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from stagelift.editing.nodes import Code, Node, Output
from stagelift.editing.objects import is_torch
from stagelift.editing.program import Program
from stagelift.editing.references import refer
from stagelift.editing.resolving import read_at, values_of
from stagelift.editing.structure import Line
from stagelift.editing.text import Text, bracketed
from stagelift.editing.values import check_member, expression_of, prepare, put, text_for
from stagelift.errors import EditError
from stagelift.source import versions


def callee_text(program: Program, callee: object) -> str:
    if isinstance(callee, Code):
        return bracketed(Text(callee.source), tight=True).string
    if not callable(callee):
        raise EditError(f"expected a function, a module or source text, not {callee!r}")
    return refer(program, callee)


def call_text(
    program: Program, callee: object, arguments: Mapping[int | str, Text | str]
) -> tuple[Text, str]:
    """The text of a call, and a word for its result."""
    function = callee_text(program, callee)
    parts: list[Text | str] = []
    for key, text in arguments.items():
        parts += [", " if parts else "", f"{key}=" if isinstance(key, str) else "", text]
    return Text.join(function, "(", *parts, ")"), function.rpartition(".")[2] + "_out"


@functools.lru_cache(maxsize=256)
def _signature(function: FunctionType, is_bound: bool) -> inspect.Signature:
    called = functools.partial(function, None) if is_bound else function
    return versions.signature_of(called, follow_wrapped=False)


def signature_of(node: Node) -> inspect.Signature | None:
    """What a call's arguments bind to, where that is known."""
    callee = node.callee
    if is_torch(callee) and not callee._forward_pre_hooks:
        callee = callee.forward
    function = getattr(callee, "__func__", callee)
    if not isinstance(function, FunctionType):
        return None
    if node.tree.forest.is_edited(function):  # It may have gained an input.
        return None
    return _signature(function, function is not callee)


def positional_names(node: Node) -> list[str]:
    signature = signature_of(node)
    parameters = signature.parameters.values() if signature else ()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def check_call(node: Node) -> Node:
    call, signature = node._syntax, signature_of(node)
    if signature is not None and not _is_unpacked(call):
        try:
            signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})
        except TypeError as error:
            raise EditError(f"{node} would not be a valid call: {error}") from None
    return node


def _is_unpacked(call: ast.Call) -> bool:
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    return starred or any(keyword.arg is None for keyword in call.keywords)


def _outermost(created: list[Node], line: Line, fallback: Node | None) -> Node:
    expressions = [node for node in created if isinstance(node._syntax, ast.expr)]
    return expressions[-1] if expressions else fallback or line.node


def replace(program: Program, node: Node, new: object) -> Node:
    line = node._line
    if callable(new):
        if node.kind not in ("call", "operator") or not isinstance(node._syntax, ast.expr):
            raise EditError(f"{node} is not a call or an operator")
        return check_call(_replace_callee(program, node, new))
    expression_of(node)
    check_member(program, new)
    if isinstance(new, Node) and new is not node and _holds(node, new):
        put(program, line, expression_of(node), line.text(expression_of(new)))
        return new
    if isinstance(new, Node) and _holds(new, node):
        raise EditError(f"{node} cannot be replaced by {new}, which is computed from it")
    prepare(program, new)
    line = node._line
    text = text_for(program, new, [line])
    created = put(program, line, expression_of(node), text)
    _drop_if_idle(program, line)
    source = new.node if isinstance(new, Output) else new
    return source if isinstance(source, Node) else _outermost(created, line, None)


def _holds(outer: Node, inner: Node | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner._outer
    return inner is outer


def _replace_callee(program: Program, node: Node, callee: object) -> Node:
    line, syntax = node._line, node._syntax
    receiver = _receiver(node)
    if node.kind == "call" and receiver is None:
        start, end = line.span(syntax.func)
        text = line.text().without(node).splice(start, end, callee_text(program, callee))
        return _outermost(program.retext(line, text), line, None)
    if isinstance(syntax, ast.BoolOp | ast.IfExp) or any(
        isinstance(part, ast.Slice) for part in ast.walk(getattr(syntax, "slice", ast.Pass()))
    ):
        raise EditError(f"the operands of {node} cannot be passed to a function as they are")
    slots = [receiver, *syntax.args, *syntax.keywords] if receiver else node._slots().values()
    texts = [
        line.text(part) if isinstance(part, ast.keyword | ast.Starred) else _loose(line, part)
        for part in slots
    ]
    call, _ = call_text(program, callee, dict(enumerate(texts)))
    return _outermost(put(program, line, syntax, call), line, None)


def _loose(line: Line, syntax: Any) -> Text:
    return bracketed(line.text(syntax), tight=False)


def _receiver(node: Node) -> Any:
    """The `x` of `x.relu()`, when it is data and not a library or a layer."""
    function = getattr(node._syntax, "func", None)
    if not isinstance(function, ast.Attribute):
        return None
    base = function.value
    while isinstance(base, ast.Attribute):
        base = base.value
    read = read_at(node._line, base)
    if read is not None and not node._program.is_local(read.name) and read.index >= 0:
        return None
    named = isinstance(base, ast.Name) and base.id == node._program.namespace.receiver
    return None if named or node.callees else function.value


def bypass(program: Program, node: Node, argument: int | str | None) -> None:
    line = node._line
    if isinstance(node._syntax, ast.AugAssign):
        return program.remove(line)
    syntax = expression_of(node)
    kept = _receiver(node) if argument is None else None
    first = next(iter(node._slots()), 0)
    kept = kept or node._argument(first if argument is None else argument)
    if isinstance(kept, ast.Starred) or argument == "**":
        raise EditError(f"{node} has no single argument to pass on")
    put(program, line, syntax, line.text(kept))
    _drop_if_idle(program, line)


def _drop_if_idle(program: Program, line: Line) -> None:
    match line.syntax:
        case ast.Assign([ast.Name(target)], ast.Name(source)) if target == source:
            program.remove(line)
        case ast.Expr(ast.Name()):
            program.remove(line)


def apply(program: Program, node: Node, callee: object, extra: dict[int | str, object]) -> Node:
    expression_of(node)
    for argument in extra.values():
        prepare(program, argument)
    texts: dict[int | str, Text | str] = {
        key: text_for(program, argument, [node._line]) for key, argument in extra.items()
    }
    line, syntax = node._line, expression_of(node)
    call, _ = call_text(program, callee, {-1: _loose(line, syntax), **texts})
    created = put(program, line, syntax, call)
    return check_call(_outermost(created, line, None))


def set_argument(program: Program, node: Node, key: int | str, value: object) -> None:
    if node.kind != "call":
        node._argument(key)
    prepare(program, value)
    text = text_for(program, value, [node._line])
    line, call = node._line, node._syntax
    if node.kind == "call":
        key = _as_written(node, key)
    if key in node._slots() or node.kind != "call":
        put(program, line, node._argument(key), text)
        return
    if isinstance(key, int) and (key != len(call.args) or _is_unpacked(call)):
        raise EditError(f"{node} has no argument {key}, and the next one is {len(call.args)}")
    whole, close = line.text(), line.span(call)[1] - 1
    given = [line.span(part) for part in (*call.args, *call.keywords)]
    if given and given[0][1] > close:  # A generator, which shares the call's brackets.
        put(program, line, call.args[0], line.text(call.args[0]))
        return set_argument(program, node, key, Code(text))
    if isinstance(key, int) and call.keywords:
        position, text = line.span(call.keywords[0])[0], f"{text}, "
    else:
        end = max((end for _, end in given), default=close)
        # The last argument's own brackets, which are not part of its span, must close first.
        position = whole.string.rfind(")", end, close) + 1 or end
        if "#" in whole.string[end:position]:
            position = end
        text = ", " * bool(given) + (f"{key}={text}" if isinstance(key, str) else text)
    program.retext(line, whole.splice(position, position, text))
    check_call(node)


def _as_written(node: Node, key: int | str) -> int | str:
    """The position of a parameter that is passed by position, or the name of one passed by name."""
    if key in node._slots():
        return key
    names, given = positional_names(node), node._syntax.args
    with contextlib.suppress(ValueError, IndexError):
        other = names.index(key) if isinstance(key, str) else names[key]
        if isinstance(other, int):
            plain = not any(isinstance(argument, ast.Starred) for argument in given[: other + 1])
            return other if plain and other < len(given) else key
        return other if other in node._slots() or key != len(given) else key
    return key


def set_module(program: Program, node: Node, module: object) -> None:
    attributes = program.namespace.attributes
    function = getattr(node._syntax, "func", None)
    holders = values_of(node, function.value) if hasattr(function, "value") else []  # type: ignore[union-attr]
    old = node.callee
    holder = holders[0] if len(holders) == 1 else None
    if isinstance(function, ast.Attribute) and old is not None:
        name = function.attr
    elif is_torch(holder) and old is not None:
        keys = attributes.items(holder) or {}
        [key] = values_of(node, function.slice)  # type: ignore[union-attr]
        name = key if key in keys and isinstance(key, str) else list(holder._modules)[key]  # type: ignore[union-attr]
    else:
        holder = None
    if holder is None or not program.tree.forest.holds(holder):
        raise EditError(f"{node} does not call one known attribute of the model; `replace` it")
    if not callable(module) or (is_torch(old) and not is_torch(module)):
        raise EditError(f"{module!r} cannot take the place of the module that {node} calls")
    program.history.put(attributes.replaced, (id(holder), name), (holder, module))
    # Whether a layer works in place is part of the edges.
    callers = program.root.reads.get(f"{program.namespace.receiver}.{name}", [])
    if getattr(old, "inplace", False) != getattr(module, "inplace", False):
        for line in [inner for statement in callers for inner in statement.walk()]:
            if f".{name}" in line.source:
                program.retext(line, line.text())
    program.touch(check_call(node))
