"""Calls: following those whose source can be read, and giving up safely on the others."""

import ast
from dataclasses import replace

from stagelift.analysis.scopes import Function as FunctionNode
from stagelift.analysis.types import (
    annotations,
    attributes,
    catalog,
    classes,
    frameworks,
    libraries,
    sequences,
    transforms,
)
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import CONTAINERS, Box, held
from stagelift.analysis.types.lattice import (
    ANYTHING,
    MAYBE,
    NEVER,
    OBJECT,
    STR,
    Array,
    Atom,
    Library,
    Method,
    Plain,
    Tensor,
    Type,
    Why,
    of,
    strongest,
    union,
)
from stagelift.analysis.types.program import Function

YIELDS = "<yields>"
MAX_WRAPPERS = 12  # of partials and transforms around each other, which a loop can make endless
_ANY_ARGUMENTS = Arguments(more=ANYTHING, unpacked={None: ANYTHING})


def call(context: Context, callee: Type, arguments: Arguments, fresh: Box | None = None) -> Type:
    if context.wrappers > MAX_WRAPPERS:
        return ANYTHING
    outer, node, result = context.condition, context.node, NEVER
    chosen = context.staged(Type((), callee.level, callee.why))
    context.condition |= chosen
    context.wrappers += 1
    for atom in callee.atoms:
        result |= _call(context, atom, arguments, fresh)
        context.node = node
    context.wrappers -= 1
    context.condition = outer
    if result.dependence and callee.why and result.why is None:
        result = result.because(callee.why)
    return result if result.is_tensor else result.under(chosen)


def _call(context: Context, atom: Atom, arguments: Arguments, fresh: Box | None) -> Type:
    if isinstance(atom, Function):
        return _follow(context, atom, arguments, fresh)
    if isinstance(atom, Library):
        return libraries.call(context, atom, arguments)
    if isinstance(atom, Method):
        if isinstance(atom.function, str):
            return _native_method(context, atom.receiver, atom.function, arguments)
        return call(context, of(atom.function), arguments.after(of(atom.receiver)))
    if isinstance(atom, Box):
        return _call_box(context, atom, arguments)
    if isinstance(atom, Plain) and atom.kind != "object":
        return NEVER
    if isinstance(atom, Plain) and not held(context.frame, *arguments.all()).level:
        return OBJECT
    return unknown(context, arguments)


def _native_method(context: Context, receiver: Atom, name: str, arguments: Arguments) -> Type:
    if isinstance(receiver, Tensor | Array):
        return frameworks.call_method(context, receiver, name, arguments)
    if isinstance(receiver, Plain):
        return libraries.call_scalar_method(context, receiver, name, arguments)
    assert isinstance(receiver, Box)
    if receiver.kind == "property":
        receiver.put(1, arguments.get(0) or NEVER)
        return of(receiver)
    if receiver.cls is not None:
        return attributes.call_inherited(context, receiver, name, arguments)
    if receiver.kind in CONTAINERS:
        return sequences.call_method(context, receiver, name, arguments)
    return unknown(context, arguments)


def _call_box(context: Context, box: Box, arguments: Arguments) -> Type:
    frame = context.frame
    if box.kind == "class":
        return classes.construct(context, box, arguments)
    if box.kind == "transform":
        return transforms.call(context, box, arguments)
    if box.kind == "staticmethod":
        return call(context, box.get(frame, 0), arguments)
    if box.kind == "partial":
        leading = [box.get(frame, position) for position in range(1, box.length or 1)]
        keywords = {key: box.get(frame, key) for key in box.fields if isinstance(key, str)}
        given = replace(arguments.after(*leading), keywords=keywords | arguments.keywords)
        return call(context, box.get(frame, 0), given)
    if box.kind == "opaque":
        absorb(context, box, held(frame, *arguments.all()) | context.guard_for(box))
        escape(context, *arguments.all())
        return of(box) | box.get(frame)
    if box.kind == "list" and box.name == "Sequential":
        flowing, previous = arguments.get(0) or arguments.assumed or ANYTHING, NEVER
        result = NEVER
        while flowing is not previous:
            result |= call(context, box.get(frame), Arguments([flowing]))
            previous, flowing = flowing, flowing | result
        return result
    if box.cls is not None:
        for name in ("__call__", *(("forward", "call") if classes.is_layer(box.cls) else ())):
            if classes.lookup(context, box.cls, name):
                return call(context, attributes.get(context, of(box), name), arguments)
    return unknown(context, arguments.after(of(box)))


def _follow(context: Context, function: Function, arguments: Arguments, fresh: Box | None) -> Type:
    is_decorator = context.step is not None and hasattr(context.step.statement, "decorator_list")
    in_passing = context.mode == "eager" and (is_decorator or arguments is _ANY_ARGUMENTS)
    if in_passing and not context.program.wanted(function.code):
        return ANYTHING
    if context.mode == "eager" and not context.program.follows(
        function.code, getattr(context.node, "lineno", 0)
    ):
        return unknown(context, arguments)
    bound = _bind(context, function, arguments)
    if bound is None or not all(value.atoms for value in bound.values()):
        return NEVER
    code, caller = function.code, context.frame
    lazy = code.is_generator
    for _ in range(2):  # Once it is known to fail under a `try`, what it writes is staged too.
        guard = context.guard | (context.staged(MAYBE) if lazy else NEVER)
        frame = context.program.frame(function, bound, context.mode, guard, context.node, fresh)
        context.may_fail(frame.fails.read(caller))
        if context.guard.level <= guard.level:
            break
    caller.callees.setdefault(context.node, []).append(frame)
    if isinstance(code.node, ast.AsyncFunctionDef):
        return ANYTHING
    if lazy:
        item = frame.cell(YIELDS).read(caller)
        return context.collection("iterator", item, Type((), item.level, item.why), function)
    result, source = frame.result.read(caller), strongest(*arguments.all())
    # The frame may be shared with another call, whose arguments its explanation would name.
    if result.dependence and source.dependence >= result.dependence and source.why:
        return result.because(source.why)
    return result


def _bind(context: Context, function: Function, arguments: Arguments) -> dict[str, Type] | None:
    """The type of each parameter, or None if there are too many arguments."""
    node = function.code.node
    assert isinstance(node, FunctionNode)
    signature, tracing, bound = node.args, arguments.tracing, {}
    positional, keywords = [*signature.posonlyargs, *signature.args], dict(arguments.keywords)
    unpacked, first_named = dict(arguments.unpacked), len(signature.posonlyargs)
    for position, parameter in enumerate([*positional, *signature.kwonlyargs]):
        name, by_position = parameter.arg, position < len(positional)
        value: Type | None
        if by_position and position < len(arguments.positional):
            value = arguments.positional[position]
        elif name in keywords and position >= first_named:
            value = keywords.pop(name)
        else:
            sources = [arguments.more if by_position else None, unpacked.get(None)]
            sources.append(unpacked.pop(name, None) if position >= first_named else None)
            value = union(filter(None, sources)) if any(sources) else None
        default = function.defaults[name].read(context.frame) if name in function.defaults else None
        traced = tracing and tracing.traces(arguments, position if by_position else None, name)
        if value is None and arguments.assumed is not None:
            assumed = arguments.assumed if tracing is None or traced else ANYTHING
            doubtful = arguments.cautious and not (tracing and tracing.transform.numbers)
            if doubtful and not _is_used_as_array(function, name):
                assumed = ANYTHING
            value = annotations.assume(context, function, parameter, default, assumed)
            traced = traced and (default is None or bool(value.tensors))
        if value is not None and tracing and traced:
            value = tracing.transform.traced(value)
        if value is not None and value.dependence:
            origin = f"`{name}` is {'a traced' if value.tensors else 'an unknown'} argument"
            text = f"it is passed as `{name}`" if value.why else origin
            value = value.because(Why(text, function.code.unit.filename, parameter, value.why))
        surely_given = name in arguments.keywords or position < len(arguments.positional)
        if default is not None and not surely_given:
            value = (value or NEVER) | default
        bound[name] = _without_counts(value or NEVER)
    too_many = len(arguments.positional) > len(positional) and not signature.vararg
    if too_many or (keywords and not signature.kwarg):
        return None
    unknown_extras = arguments.assumed is not None or tracing is not None
    if signature.vararg:
        extra = arguments.positional[len(positional) :]
        if arguments.more is None and not unknown_extras:
            bound[signature.vararg.arg] = context.tuple(extra, function)
        else:
            item = union([*extra, arguments.more or NEVER, ANYTHING if unknown_extras else NEVER])
            bound[signature.vararg.arg] = context.collection("tuple", item, tag=function)
    if signature.kwarg:
        box = context.new("dict", function)
        for name, value in keywords.items():
            sequences.add_entry(context, box, of(Plain("str", name)), value)
        for key, value in [*unpacked.items(), *[(None, ANYTHING)] * unknown_extras]:
            box.keys.add(STR)
            context.fill(box, key, value)
        bound[signature.kwarg.arg] = of(box)
    return bound


def _is_used_as_array(function: Function, name: str) -> bool:
    """The first argument of a compiled function is one by custom."""
    first = [p for p in function.code.scope.parameters if p != "self"][:1]
    return name in first or any(
        isinstance(node, ast.Attribute)
        and getattr(node.value, "id", None) == name
        and (node.attr in catalog.METHODS or node.attr in ("shape", "dtype"))
        for node in ast.walk(function.code.node)
    )


def _without_counts(value: Type) -> Type:
    """Calls that differ only in a number share a frame."""
    atom = value.only
    if isinstance(atom, Plain) and atom.kind == "int":
        return value.having([Plain(atom.kind)])
    return value


def unknown(context: Context, arguments: Arguments) -> Type:
    """A call of code that cannot be read: it may keep, change or call what it is given."""
    escape(context, *arguments.all())
    context.may_fail(MAYBE)
    return ANYTHING


def absorb(context: Context, box: Box, cause: Type) -> None:
    """A native object that meets something traced may give it back at any later time."""
    if cause.level:
        escape(context, of(box))


def escape(context: Context, *values: Type) -> None:
    pending = [atom for value in values for atom in value.atoms]
    while pending:
        atom = pending.pop()
        if isinstance(atom, Method) and isinstance(atom.function, str):
            pending.append(atom.receiver)
        elif isinstance(atom, Function | Method) or (
            isinstance(atom, Box) and atom.kind in ("partial", "transform")
        ):
            _call_from_anywhere(context, atom)
        elif isinstance(atom, Box) and not atom.escaped and atom.kind not in ("class", "module"):
            atom.escaped = True
            pending += atom.every.type.atoms
            if atom.kind not in ("tuple", "range"):
                atom.put(None, ANYTHING)
                atom.keys.add(ANYTHING)
                atom.size.add(MAYBE)


def _call_from_anywhere(context: Context, callee: Atom) -> None:
    if context.mode == "eager" and not isinstance(context.code.node, FunctionNode):
        return  # A decorator or a table of a module: that code is looked at on its own.
    outer, mode = context.condition, context.mode
    context.condition |= context.staged(MAYBE)
    context.mode = "converted" if mode == "converted" else "eager"
    result = call(context, of(callee), _ANY_ARGUMENTS)
    context.condition, context.mode = outer, mode
    escape(context, result.having(atom for atom in result.atoms if isinstance(atom, Box)))
