"""Python's builtins and standard library."""

import ast
import sys

from stagelift.analysis.types import (
    attributes,
    calls,
    catalog,
    classes,
    frameworks,
    iterators,
    operators,
    sequences,
    transforms,
)
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import Box, boxes, held
from stagelift.analysis.types.lattice import (
    ANY,
    ANYTHING,
    BOOL,
    FLOAT,
    INT,
    NEVER,
    NONE,
    OBJECT,
    STR,
    Array,
    Library,
    Plain,
    Type,
    derived,
    of,
    union,
)
from stagelift.analysis.types.names import imported


def call(context: Context, library: Library, arguments: Arguments) -> Type:
    name = library.name
    root, last = name.partition(".")[0], name.rpartition(".")[2]
    if not all(value.atoms for value in arguments.positional):
        return NEVER
    if library.level:
        return calls.unknown(context, arguments)
    if root == "numpy":
        return frameworks.call_numpy(context, last, arguments, ".random." in name)
    if root not in sys.stdlib_module_names:
        result = transforms.apply(context, name, arguments)
        framework = frameworks.framework_of(name)
        if result is not None or framework is not None:
            return result or frameworks.call(context, framework or "", name, arguments)
        return NONE if last == "loop_options" else calls.unknown(context, arguments)
    if root in ("builtins", "itertools", "functools", "collections", "operator"):
        result = iterators.call(context, last, arguments)
        if result is not None:
            return result
    if root == "builtins" and (result := _builtin(context, last, arguments)):
        return result
    if root in ("math", "cmath"):
        return _math(context, root, last, arguments)
    return _standard(context, root, last, arguments) or _native(context, root, arguments)


def _builtin(context: Context, name: str, arguments: Arguments) -> Type | None:
    frame, given = context.frame, arguments.all()
    first, second = arguments.get(0) or NEVER, arguments.get(1) or NEVER
    if name in ("int", "float", "complex", "str", "repr", "format", "hash", "chr", "ord", "hex"):
        methods = (attributes.special(context, atom, f"__{name}__") for atom in first.atoms)
        cause = context.staged(held(frame, *given, *filter(None, methods)))
        context.may_fail(cause if name == "int" else NEVER)
        kinds = {"int": INT, "float": FLOAT, "hash": INT, "ord": INT, "complex": of(Plain(name))}
        return kinds.get(name, STR).under(cause)
    if name == "bool":
        return BOOL.under(context.staged(operators.truth(context, first)))
    if name == "len":
        return INT.under(context.staged(_length(context, first)))
    if name == "abs":
        return operators.unary(context, "abs", first)
    if name == "pow":
        return operators.binary(context, ast.Pow(), first, second)
    if name == "divmod":
        parts = [operators.binary(context, op(), first, second) for op in (ast.FloorDiv, ast.Mod)]
        return context.tuple(parts)
    if name == "round":
        if len(given) > 1:
            return derived(operators.binary(context, ast.Add(), first, INT), *given)
        return INT.under(context.staged(first)) | first.having({*first.tensors, ANY} & first.atoms)
    if name in ("isinstance", "hasattr", "callable", "type"):
        fixed = first.is_tensor or (first.only is not None and ANY not in first.atoms)
        cause = context.staged(second.choice | (NEVER if fixed else first.choice))
        return _class_of(first).under(cause) if name == "type" else BOOL.under(cause)
    if name in ("getattr", "setattr"):
        attribute = second.constant if isinstance(second.constant, str) else None
        if name == "setattr":
            attributes.put(context, first, attribute, arguments.get(2) or ANYTHING)
            return NONE
        if attribute is not None:
            return attributes.get(context, first, attribute) | (arguments.get(2) or NEVER)
        calls.escape(context, first)
        return OBJECT if all(type(a) is Library for a in first.atoms) else ANYTHING
    if name == "super":
        parameters = context.code.scope.parameters
        receiver = second if given else context.read(parameters[0]) if parameters else ANYTHING
        return _wrapper(context, "super", first if given else context.read("__class__"), receiver)
    if name in ("staticmethod", "classmethod", "property"):
        return _wrapper(context, name, *arguments.positional)
    if name == "slice":
        return of(sequences.SLICE).under(context.staged(held(frame, *given)))
    if name in ("eval", "exec", "locals", "globals", "vars"):
        return calls.unknown(context, arguments.after(*context.variables.values()))
    if name == "print" or name.endswith(("Error", "Exception", "Warning")):
        whole = context.staged(held(frame, *given))
        return NONE if name == "print" else OBJECT.under(whole)
    return None


def _class_of(value: Type) -> Type:
    return union(
        of(atom.cls) if isinstance(atom, Box) and atom.cls else ANYTHING if atom is ANY else OBJECT
        for atom in value.atoms
    )


def _length(context: Context, value: Type) -> Type:
    cause = NEVER
    for box in boxes(value):
        method = attributes.special(context, box, "__len__")
        cause |= method.cause if method else box.size.read(context.frame)
    lengths = {getattr(atom, "length", None) for atom in value.atoms}
    fixed = value.is_tensor or (len(lengths) == 1 and None not in lengths)
    return cause if fixed else cause | value.choice


def _wrapper(context: Context, kind: str, *parts: Type) -> Type:
    box = context.new(kind)
    for position, part in enumerate(parts):
        box.put(position, part)
    return of(box)


def _math(context: Context, root: str, name: str, arguments: Arguments) -> Type:
    cause = context.staged(held(context.frame, *arguments.all()))
    context.may_fail(cause)
    if name == "prod":
        return iterators.total(context, ast.Mult(), arguments)
    if name in ("floor", "ceil", "trunc", "gcd", "lcm", "isqrt", "factorial", "comb", "perm"):
        return INT.under(cause)
    if name in ("modf", "frexp"):
        return context.tuple([FLOAT.under(cause), (FLOAT if name == "modf" else INT).under(cause)])
    return (BOOL if name.startswith("is") else FLOAT if root == "math" else OBJECT).under(cause)


def _standard(context: Context, root: str, name: str, arguments: Arguments) -> Type | None:
    first = arguments.get(0) or NEVER
    if name in catalog.PLAIN_DECORATORS:
        decorates = first.atoms and name != "wraps" and first.constant is None and first != NONE
        return first if decorates else imported("typing.final")
    match root, name:
        case ("functools", "partial"):
            return transforms.partial(context, arguments)
        case ("functools", "cached_property"):
            return _wrapper(context, "property", first)
        case ("copy", "copy" | "deepcopy"):
            return first
        case ("operator", _):
            for operator, method in operators.METHODS.items():
                if method == name.strip("_"):
                    return operators.binary(context, operator(), first, arguments.get(1) or NEVER)
        case ("typing", "cast"):
            return arguments.get(1)
        case ("dataclasses", "replace"):
            return classes.replaced(context, first, arguments)
        case ("dataclasses", "field"):
            factory = arguments.keywords.get("default_factory")
            return (
                _wrapper(context, "factory", factory)
                if factory
                else arguments.keywords.get("default", ANYTHING)
            )
        case ("collections", "namedtuple"):
            return _named_tuple(context, arguments)
        case ("logging" | "warnings", _) if name != "getLogger":
            return NONE | OBJECT
    return None


def _named_tuple(context: Context, arguments: Arguments) -> Type | None:
    listed = arguments.get(1) or NEVER
    items = sequences.exact_items(context, listed) or next(
        (b.written for b in boxes(listed)), [listed]
    )
    if arguments.keywords or not all(isinstance(item.constant, str) for item in items):
        return None
    cls = context.new("class", name=str(arguments.positional[0].constant))
    cls.bases = [Library("builtins.tuple")]
    names = " ".join(str(item.constant) for item in items).replace(",", " ").split()
    cls.record = dict.fromkeys(names, NEVER)
    return of(cls)


def _native(context: Context, root: str, arguments: Arguments) -> Type:
    """Given nothing traced, native code gives nothing traced."""
    cause = held(context.frame, *arguments.all())
    calls.escape(context, *arguments.all())
    if cause.level or any(
        not isinstance(a, Plain | Array) for v in arguments.all() for a in v.atoms
    ):
        return derived(calls.unknown(context, arguments), cause)
    return of(context.new("opaque")).under(context.guard if root in catalog.IMPURE else NEVER)


def call_scalar_method(context: Context, receiver: Plain, name: str, arguments: Arguments) -> Type:
    cause = context.staged(held(context.frame, *arguments.all()))
    if name.startswith(("is", "startswith", "endswith")):
        return BOOL.under(cause)
    if name in ("find", "rfind", "index", "count", "bit_length", "bit_count"):
        return INT.under(cause)
    if receiver.kind != "str" or name in ("encode", "partition", "rpartition"):
        return OBJECT.under(cause)
    return context.collection("list", STR, cause) if "split" in name else STR.under(cause)
