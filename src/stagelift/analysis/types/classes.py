"""Classes: their definition, attribute lookup, construction and `isinstance`."""

import ast
from typing import TYPE_CHECKING

from stagelift.analysis.types import annotations, calls, frameworks, sequences
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import CONTAINERS, Box, boxes
from stagelift.analysis.types.lattice import (
    ANY,
    ANYTHING,
    NEVER,
    NUMBERS,
    OBJECT,
    Array,
    Atom,
    Library,
    Plain,
    Tensor,
    Type,
    of,
)

if TYPE_CHECKING:
    from stagelift.analysis.types.expressions import Evaluator

_INERT_BASES = frozenset({"object", "ABC", "Generic", "Protocol", "NamedTuple", "tuple"})
_SCALARS = (*NUMBERS, "str", "bytes")


def define(context: "Evaluator", node: ast.ClassDef) -> Type:
    bases = [context.evaluate(base).only or ANY for base in node.bases]
    context.node = node
    cls = context.new("class", context.frame, node.name)
    order = [a for base in bases for a in (base, *getattr(base, "bases", ())) if a is not cls]
    cls.bases = list(dict.fromkeys(order[::-1]))[::-1]  # A shared base comes after its heirs.
    body = cls.body = context.program.function(node, context.code.unit, context.frame)
    frame = context.program.frame(body, {}, context.mode, site=context.frame.site, fresh=cls)
    context.frame.callees[node] = [frame]
    for name in body.code.scope.locals:
        cls.put(name, frame.cell(name).read(context.frame))
    if node.decorator_list or has_foreign_base(cls) or _is_named_tuple(cls):
        cls.record = {k: v for b in cls.bases[::-1] for k, v in (_record(b) or {}).items()}
        for statement in node.body:
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
                cls.record[statement.target.id] = cls.get(context.frame, statement.target.id)
    decorated = context.decorate(node, of(cls)) if node.decorator_list else of(cls)
    if ANY not in decorated.atoms:
        return decorated
    cls.bases.append(ANY)  # The decorator may have added any attribute.
    return of(cls)


def _record(base: Atom) -> dict[str, Type] | None:
    return base.record if isinstance(base, Box) else None


def _foreign_bases(cls: Box) -> list[str]:
    return [getattr(base, "name", "") for base in cls.bases if not isinstance(base, Box)]


def has_foreign_base(cls: Box) -> bool:
    return any(name.rpartition(".")[2] not in _INERT_BASES for name in _foreign_bases(cls))


def _is_named_tuple(cls: Box) -> bool:
    return not {"typing.NamedTuple", "builtins.tuple"}.isdisjoint(_foreign_bases(cls))


def framework_of(cls: Box) -> str | None:
    """The framework whose layer or module this class is. Keras, which runs on any, gives ""."""
    found = map(frameworks.framework_of, _foreign_bases(cls))
    return next((framework for framework in found if framework is not None), None)


def is_layer(cls: Box) -> bool:
    return framework_of(cls) is not None


def lookup(context: Context, cls: Box, name: str, after: Box | None = None) -> Type | None:
    order = [cls, *cls.bases]
    for base in order[order.index(after) + 1 if after in order else 0 :]:
        if isinstance(base, Box) and (found := base.get(context.frame, name)).atoms:
            return found
    return None


def instance(context: Context, cls: Box) -> Box:
    box = context.new("tuple" if _is_named_tuple(cls) else "object", cls)
    box.cls = cls
    return box


def construct(context: Context, cls: Box, arguments: Arguments) -> Type:
    if lookup(context, cls, "__new__") or any("enum." in base for base in _foreign_bases(cls)):
        return calls.unknown(context, arguments)
    box = instance(context, cls)
    generated = cls.record and not cls.get(context.frame, "__init__").atoms
    initializer = None if generated else lookup(context, cls, "__init__")
    if initializer:
        calls.call(context, initializer, arguments.after(of(box)), fresh=box)
    elif cls.record:
        for position, (name, default) in enumerate(cls.record.items()):
            value = arguments.get(position, name)
            if value is None or (
                position >= len(arguments.positional) and name not in arguments.keywords
            ):
                value = (value or NEVER) | _default(context, default)
            if arguments.assumed is not None:
                value |= annotations.of_field(context, cls, name)
            elif not value.atoms:
                value = ANYTHING
            box.own.add(name)
            context.fill(box, name, value)
            if box.kind == "tuple":
                box.length = len(cls.record)
                context.fill(box, position, value)
        for finish in ("__post_init__", "setup" if is_layer(cls) else ""):
            if method := lookup(context, cls, finish):
                calls.call(context, method, Arguments([of(box)]), fresh=box)
    elif has_foreign_base(cls) and not is_layer(cls):
        calls.escape(context, of(box), *arguments.all())
    return of(box)


def _default(context: Context, default: Type) -> Type:
    factories = boxes(default, "factory")
    value = default.having(default.atoms.difference(factories))
    for factory in factories:
        value |= calls.call(context, factory.get(context.frame, 0), Arguments())
    return value


def replaced(context: Context, original: Type, arguments: Arguments) -> Type:
    """`dataclasses.replace` and `_replace`. The original's box stands for the copy too."""
    for name, value in [*arguments.keywords.items(), (None, arguments.more_keywords or NEVER)]:
        for box in boxes(original):
            context.fill(box, name, value)
            names = list(box.cls.record or ()) if box.cls else []
            if box.kind == "tuple" and name in names:
                context.fill(box, names.index(name), value)
    return original


def is_vague(value: Type) -> bool:
    """Whether the value may be of a class that its atoms do not name."""
    return any(_is_vague(atom) for atom in value.atoms)


def _is_vague(atom: Atom) -> bool:
    if isinstance(atom, Box):
        return atom.kind == "opaque"
    return atom in (ANY, *OBJECT.atoms) or isinstance(atom, Library) or getattr(atom, "tree", False)


def restrict(context: Context, value: Type, options: Type, outcome: bool) -> Type:
    """`value`, given that `isinstance(value, options)` is `outcome`."""
    kinds = list(options.atoms)
    if boxes(options, "tuple"):
        kinds = list(sequences.iterate(context, options).item.atoms)
    # Alternatives that are not all tested, such as one of two tuples, rule nothing out.
    exact = options.only is not None and all(
        box.length == len(kinds) for box in boxes(options, "tuple")
    )
    kept, level = list[Atom](), NEVER
    for atom in value.atoms:
        answers = [_is_instance(atom, kind) for kind in kinds]
        if not outcome:
            kept += [] if exact and True in answers else [atom]
        elif _is_vague(atom):
            kept += [_as_instance(atom, kind) for kind in kinds] or [atom]
            level = context.staged(value.choice)
        elif not answers or set(answers) != {False}:
            kept.append(atom)
    return value.having(kept).under(level)


def _as_instance(atom: Atom, kind: Atom) -> Atom:
    name = kind.name if isinstance(kind, Library) else ""
    if framework := frameworks.tensor_class(name):
        return Tensor(framework, getattr(atom, "traced", False))
    short = name.removeprefix("builtins.")
    if short in _SCALARS and short != "int":  # An int may be a bool.
        return Plain(short)
    return ANY if isinstance(atom, Tensor) else atom


def _is_instance(atom: Atom, kind: Atom) -> bool | None:
    """None where it cannot be told."""
    if _is_vague(atom):
        return None
    cls = atom.cls if isinstance(atom, Box) else None
    if isinstance(kind, Box) and kind.kind == "class":
        if cls is not None and kind in (cls, *cls.bases):
            return True
        if isinstance(atom, Tensor) and not is_layer(kind):
            return False
        return None if _foreign_bases(kind) not in ([], ["builtins.object"]) or cls else False
    if not isinstance(kind, Library) or cls is not None:
        return None
    short = kind.name.removeprefix("builtins.")
    if framework := frameworks.tensor_class(kind.name):
        if not isinstance(atom, Tensor):
            return False
        if kind.name.endswith("Tracer"):
            return atom.traced or None
        general = kind.name.rpartition(".")[2] in ("Array", "Tensor", "ndarray")
        return (atom.framework == framework) if atom.framework and general else None
    if kind.name.startswith("numpy.") and isinstance(atom, Tensor) and atom.framework:
        return False
    if short not in _SCALARS and short not in CONTAINERS:
        return None
    if isinstance(atom, Plain):
        return atom.kind == short or (atom.kind, short) == ("bool", "int")
    if isinstance(atom, Array):
        return False if atom.whole else None
    if isinstance(atom, Box) and atom.kind in CONTAINERS:
        return None if atom.kind == "set" else atom.kind == short
    return False if isinstance(atom, Tensor) else None
