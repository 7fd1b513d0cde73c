"""The types that annotations promise, read from their syntax and never evaluated."""

import ast
from dataclasses import replace
from typing import Any

from stagelift.analysis.types import attributes, catalog, classes, frameworks
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import Box, boxes
from stagelift.analysis.types.lattice import (
    ANYTHING,
    NEVER,
    NONE,
    NUMBERS,
    Array,
    Library,
    Plain,
    Shape,
    Tensor,
    Type,
    of,
    union,
)
from stagelift.analysis.types.names import literal
from stagelift.analysis.types.program import Frame, Function
from stagelift.source.files import parse_expression

_SEQUENCES = {"list": "list", "set": "set", "frozenset": "set", "tuple": "tuple"}
_SEQUENCES |= {"sequence": "list", "iterable": "list"}
_CONSTRUCTORS = ("__init__", "__post_init__", "setup")


def assume(
    context: Context, function: Function, parameter: ast.arg, default: Type | None, assumed: Type
) -> Type:
    """The type of a parameter that has no argument to go by."""
    code, outer = function.code, function.outer
    if code.scope.parameters[0] == parameter.arg and parameter.arg in ("self", "cls"):
        if outer is not None and outer.fresh is not None and outer.fresh.kind == "class":
            return of(outer.fresh) if parameter.arg == "cls" else _instance(context, outer.fresh)
        return ANYTHING
    annotation = function.annotations.get(parameter.arg, parameter.annotation)
    if annotation is None:
        if default is None or default == NONE:
            return assumed
        return default.having(Plain(a.kind) if isinstance(a, Plain) else a for a in default.atoms)
    return _promised(context, function, parameter, annotation)


def of_field(context: Context, cls: Box, name: str) -> Type:
    """The type of a field of a dataclass or a named tuple."""
    for body in _bodies(cls):
        for node in body.code.node.body:  # type: ignore[union-attr]
            if isinstance(node, ast.AnnAssign) and getattr(node.target, "id", None) == name:
                return _promised(context, body, node, node.annotation)
    return ANYTHING


def _bodies(cls: Box) -> list[Function]:
    return [base.body for base in (cls, *cls.bases) if isinstance(base, Box) and base.body]


def _promised(context: Context, function: Function, node: ast.AST, annotation: ast.expr) -> Type:
    caller = context.frame
    reader = Context(
        Frame(caller.program, function, context.mode, action=lambda _: caller.invalidate())
    )
    reader.node = node
    return _read(reader, annotation)


def _instance(context: Context, cls: Box) -> Type:
    """Any instance of `cls`: as its constructor leaves it, and as its methods may change it."""
    instances = context.program.instances
    if cls in instances:
        return instances[cls]
    instances[cls] = ANYTHING  # for a constructor that takes another instance
    node, mode = context.node, context.mode
    context.node, context.mode = cls.body.code.node if cls.body else node, "eager"
    place = context.node
    value = instances[cls] = classes.construct(context, cls, Arguments(assumed=ANYTHING))
    context.frame.callees.pop(place, None)  # The user's code makes no such call.
    context.node, context.mode = node, mode
    for box in boxes(value):
        for body in _bodies(cls):
            for name in _set_after_construction(body.code.node):
                box.put(name, ANYTHING)
    return value


def _set_after_construction(definition: Any) -> set[str]:
    methods = [m for m in definition.body if getattr(m, "name", "") not in _CONSTRUCTORS]
    return {
        node.attr
        for method in methods
        for node in ast.walk(method)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }


def _read(reader: Context, node: ast.expr) -> Type:
    match node:
        case ast.Constant(value=None):
            return NONE
        case ast.Constant(value=str(text)):
            try:
                return _read(reader, parse_expression(text))
            except (SyntaxError, ValueError):
                return ANYTHING
        case ast.BinOp(left, ast.BitOr(), right):
            return _read(reader, left) | _read(reader, right)
        case ast.Name() | ast.Attribute():
            return _named(reader, node, [])
        case ast.Subscript(value=ast.Name() | ast.Attribute() as head, slice=inner):
            return _named(reader, head, inner.elts if isinstance(inner, ast.Tuple) else [inner])
    return ANYTHING


def _resolve(reader: Context, node: ast.expr) -> Type:
    if isinstance(node, ast.Attribute):
        return attributes.get(reader, _resolve(reader, node.value), node.attr)
    return reader.read(node.id) if isinstance(node, ast.Name) else ANYTHING


def _named(reader: Context, head: ast.expr, parts: list[ast.expr]) -> Type:
    atom = _resolve(reader, head).only
    if isinstance(atom, Box) and atom.kind == "class":
        return _instance(reader, atom)
    if not isinstance(atom, Library):  # The command line names a tensor with no import.
        return (
            of(Tensor("", reader.mode != "eager"))
            if getattr(head, "id", "") == "tensor"
            else ANYTHING
        )
    root, name = atom.name.partition(".")[0], atom.name.rpartition(".")[2]
    framework, traced = frameworks.framework_of(atom.name), reader.mode != "eager"
    if root == "jaxtyping" and len(parts) == 2:
        array, shape = _read(reader, parts[0]), _dimensions(parts[1])
        return array.having(
            replace(a, shape=shape) if isinstance(a, Tensor) else a for a in array.atoms
        )
    if framework and (name.endswith(("Tensor", "Array")) or frameworks.tensor_class(atom.name)):
        return of(Tensor(framework, traced, grad=name == "Parameter"))
    if framework and name in ("ArrayLike", "PyTree", "Scalar"):
        return of(Tensor(framework, traced, tree=name == "PyTree"))
    if framework is not None and not catalog.LAYER_MODULES.isdisjoint(atom.name.split(".")):
        return of(Library(f"{atom.name}()"))
    if root == "numpy" and name in ("ndarray", "NDArray"):
        return of(Array(True))
    if root not in ("builtins", "typing", "collections", "typing_extensions"):
        return ANYTHING
    if name in (*NUMBERS, "str", "bytes"):
        return of(Plain(name))
    if name == "Literal":
        return union(literal(p.value) if isinstance(p, ast.Constant) else ANYTHING for p in parts)
    items = [_read(reader, part) for part in parts[: 1 if name == "Annotated" else None]]
    if name in ("Optional", "Union", "Annotated", "Final") and items:
        return union(items) | (NONE if name == "Optional" else NEVER)
    kind, open_ended = name.lower(), any(getattr(p, "value", None) is ... for p in parts)
    if kind == "tuple" and items and not open_ended:
        return reader.tuple(items, ast.dump(head) + str(items))
    if kind in _SEQUENCES:
        return reader.collection(_SEQUENCES[kind], items[0] if items else ANYTHING, tag=str(items))
    if kind in ("dict", "mapping"):
        box = reader.new("dict", str(items))
        key, value = items if len(items) == 2 else (ANYTHING, ANYTHING)
        box.keys.add(key)
        box.put(None, value)
        return of(box)
    return ANYTHING


def _dimensions(node: ast.expr) -> Shape | None:
    text = getattr(node, "value", None)
    if not isinstance(text, str) or any(mark in text for mark in "*.#"):
        return None
    return tuple(int(size) if size.isdecimal() else size for size in text.split())
