"""Reading and writing attributes."""

import functools
from dataclasses import replace

from stagelift.analysis.types import calls, catalog, classes, frameworks
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import CONTAINERS, Box, held
from stagelift.analysis.types.lattice import (
    ANYTHING,
    BOOL,
    INT,
    NEVER,
    NONE,
    STR,
    Array,
    Atom,
    Library,
    Method,
    Plain,
    Tensor,
    Type,
    derived,
    of,
)
from stagelift.analysis.types.program import Function

_MAX_OWNERS = 16  # A loop that takes several attributes would multiply a library's names.
_REPLACING = ("_replace", "replace")  # of named tuples, and of the dataclasses of Flax and Chex


def get(context: Context, owner: Type, name: str) -> Type:
    value, is_crowded = NEVER, len(owner.atoms) > _MAX_OWNERS
    for atom in owner.atoms:
        value |= ANYTHING if is_crowded and isinstance(atom, Library) else _get(context, atom, name)
    if name in catalog.METADATA and all(type(a) is Tensor for a in owner.atoms):
        return value
    why = value.why if value.why and value.tensors else owner.why
    return derived(value, owner).because(why) if owner.dependence else value


def _get(context: Context, atom: Atom, name: str) -> Type:
    if isinstance(atom, Library):
        return frameworks.member(context, atom, name)
    if isinstance(atom, Tensor | Array):
        return frameworks.attribute(context, atom, name)
    if isinstance(atom, Plain):
        if atom.kind in ("object", "slice"):
            return of(Plain("object"))
        if name in ("real", "imag", "numerator", "denominator"):
            return of(Plain({"bool": "int", "complex": "float"}.get(atom.kind, atom.kind)))
        return NEVER if atom.kind == "None" else of(Method(Plain(atom.kind), name))
    if name in ("__name__", "__qualname__"):
        return STR
    if not isinstance(atom, Box):
        return ANYTHING
    if atom.kind == "opaque":
        return of(atom) | atom.get(context.frame)
    if atom.kind == "module":
        found = atom.get(context.frame, name)
        return found if found.atoms else ANYTHING
    if atom.kind == "class":
        return _bound(context, classes.lookup(context, atom, name), None, atom) or ANYTHING
    if atom.kind == "super":
        return _inherited(context, atom, name)
    if atom.cls is not None:
        return _of_instance(context, atom, atom.cls, name)
    if atom.kind == "range" and name in ("start", "stop", "step"):
        return INT.under(atom.size.read(context.frame))
    if atom.kind == "property" and name == "setter":
        return of(Method(atom, name))
    return of(Method(atom, name)) if atom.kind in CONTAINERS else ANYTHING


def _of_instance(context: Context, box: Box, cls: Box, name: str) -> Type:
    value = box.get(context.frame, name)
    if name == "__class__":
        return of(cls)
    if name == "__dict__":
        return calls.unknown(context, Arguments([of(box)]))
    if name not in box.own:
        value |= _bound(context, classes.lookup(context, cls, name), box, cls) or NEVER
    if value.atoms:
        return value
    if name in _REPLACING and cls.record:
        return of(Method(box, name))
    if name == "training" and classes.is_layer(cls):
        return BOOL
    if fallback := special(context, box, "__getattr__", STR):
        return fallback
    if not classes.has_foreign_base(cls):
        return NEVER
    is_method = name in catalog.LAYER_METHODS or not classes.is_layer(cls)
    return of(Method(box, name)) if is_method and context.node is context.called else ANYTHING


def _inherited(context: Context, proxy: Box, name: str) -> Type:
    result = NEVER
    for start in proxy.get(context.frame, 0).atoms:
        for receiver in proxy.get(context.frame, 1).atoms:
            if not isinstance(receiver, Box) or not isinstance(start, Box):
                return ANYTHING
            cls = receiver.cls or receiver
            found = classes.lookup(context, cls, name, after=start)
            bound = _bound(context, found, receiver if receiver.cls else None, cls)
            result |= bound or of(Method(receiver, name))
    return result


def _bound(context: Context, found: Type | None, instance: Box | None, cls: Box) -> Type | None:
    """A class's attribute, as the descriptor protocol hands it out."""
    if found is None:
        return None
    result = NEVER
    for atom in found.atoms:
        kind = atom.kind if isinstance(atom, Box) else ""
        inner = atom.get(context.frame, 0) if isinstance(atom, Box) else NEVER
        if kind == "staticmethod":
            result |= inner
        elif kind == "classmethod":
            result |= of(*(Method(cls, function) for function in inner.atoms))
        elif instance is None:
            result |= of(atom)
        elif kind == "property":
            result |= calls.call(context, inner, Arguments([of(instance)]))
        elif isinstance(atom, Function) or kind == "transform":
            result |= of(Method(instance, atom))
        else:
            result |= special(context, atom, "__get__", of(instance), of(cls)) or of(atom)
    return result.under(found.choice) if found.level else result


def special(context: Context, atom: Atom, name: str, *arguments: Type) -> Type | None:
    """The result of a special method, if `atom` is an instance of a class that defines it."""
    if type(atom) is not Box or atom.cls is None:
        return None
    method = _bound(context, classes.lookup(context, atom.cls, name), atom, atom.cls)
    return method and calls.call(context, method, Arguments(list(arguments)))


def put(context: Context, owner: Type, name: str | None, value: Type) -> None:
    """Assign to an attribute, or to any if `name` is None."""
    for atom in owner.atoms:
        if not isinstance(atom, Box):
            calls.escape(context, value)
            continue
        if atom.kind == "opaque":
            calls.absorb(context, atom, held(context.frame, value) | context.guard_for(atom))
            continue
        found = classes.lookup(context, atom.cls, name) if atom.cls and name else None
        for descriptor in found.atoms if found else ():
            if isinstance(descriptor, Box) and descriptor.kind == "property":
                setter = descriptor.get(context.frame, 1)
                calls.call(context, setter, Arguments([of(atom), value]))
        special(context, atom, "__setattr__", STR, value)
        context.write(atom, name, value, owner.choice)


def call_inherited(context: Context, box: Box, name: str, arguments: Arguments) -> Type:
    """A method that an object gets from a class that cannot be read."""
    if name in _REPLACING and box.cls and box.cls.record:
        return classes.replaced(context, of(box), arguments)
    assert box.cls is not None
    unknown = functools.partial(calls.unknown, context, arguments.after(of(box)))
    if (framework := classes.framework_of(box.cls)) is not None:
        key, value = arguments.get(0, "name"), arguments.get(1)
        if name in ("register_buffer", "register_parameter", "add_module") and key and value:
            put(context, of(box), key.constant if isinstance(key.constant, str) else None, value)
        elif name in catalog.SAME_LAYER:
            return of(box)
        elif name == "apply":
            return _apply(context, box, arguments) if framework == "jax" else unknown()
        elif name in catalog.WEIGHT_LISTS:
            return context.collection("list", of(Tensor(framework)))
        elif name in ("param", "add_weight", "init"):
            return of(Tensor(framework, traced=context.mode != "eager", tree=True))
        return NONE if name == "__init__" else ANYTHING
    if name == "__init__" and not arguments.all():
        return NONE
    return unknown()


def _apply(context: Context, module: Box, arguments: Arguments) -> Type:
    """Flax's `module.apply(variables, ...)`."""
    keywords = {k: v for k, v in arguments.keywords.items() if k not in catalog.APPLY_OPTIONS}
    given = replace(arguments, positional=arguments.positional[1:], keywords=keywords)
    method, receiver = arguments.keywords.get("method"), of(module)
    if method is not None:
        named = isinstance(method.constant, str)
        receiver = get(context, receiver, str(method.constant)) if named else ANYTHING
    result = calls.call(context, receiver, given)
    if arguments.keywords.keys() & {"mutable", "capture_intermediates"}:
        return result | context.tuple([result, frameworks.guess(context, "jax", arguments)])
    return result
