"""Source text that stands for a live value inside a function."""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from stagelift.editing.names import is_variable, stem
from stagelift.editing.objects import UNKNOWN, Attributes, is_torch
from stagelift.editing.program import Program
from stagelift.errors import EditError


def refer(program: Program, value: Any, name: str = "") -> str:
    """A literal, a name that the function can already see, or a new name."""
    if _is_literal(value):
        return repr(value)
    namespace = program.namespace
    if is_torch(namespace.owner) and (is_torch(value) or is_torch(value, "Tensor")):
        return _member(program, value, name)
    if is_torch(value) and is_torch(program.tree.forest.root.owner):
        raise EditError(
            f"{program.location}: `{program.location.function}` is not a method, so the model "
            f"could not hold the {type(value).__name__}; put it in the method that calls this one"
        )
    known = program.references.get(id(value)) or _visible_name(program, value, name)
    if known is None or program.is_local(known.partition(".")[0]):
        label = name or getattr(value, "__name__", None)
        known = program.fresh_variable(label if isinstance(label, str) else type(value).__name__)
        program.history.put(namespace.added, known, value)
    program.history.put(program.references, id(value), known)
    return known


def _is_literal(value: object) -> bool:
    if type(value) is tuple or type(value) is list:
        return all(map(_is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str, bytes)


def _visible_name(program: Program, value: object, name: str) -> str | None:
    namespace = program.namespace
    own_name = getattr(value, "__name__", "")
    if not isinstance(own_name, str) or not own_name:
        return name if name and namespace.lookup(name) is value else None
    outer = {known: namespace.lookup(known) for known in namespace.outer_names()}
    names = [known for known in (name, own_name, *outer) if outer.get(known, UNKNOWN) is value]
    names += (
        f"{known}.{own_name}"
        for known, module in outer.items()
        if isinstance(module, ModuleType) and vars(module).get(own_name) is value
    )
    return next((n for n in names if is_variable(n.partition(".")[0]) and n[:2] != "__"), None)


def _member(program: Program, value: object, name: str) -> str:
    """Make a module or a tensor part of the model, so that it trains, saves and moves with it."""
    namespace = program.namespace
    owner, attributes = namespace.owner, namespace.attributes
    for path, member in _members(attributes, owner, str(namespace.receiver)):
        if member is value:
            return path
    label = name or stem(type(value).__name__)
    attribute = program.fresh_variable(label)
    while hasattr(owner, attribute) or (id(owner), attribute) in attributes.replaced:
        attribute = program.fresh_variable(label)
    program.history.put(attributes.replaced, (id(owner), attribute), (owner, value))
    return f"{namespace.receiver}.{attribute}"


def _members(attributes: Attributes, module: Any, path: str) -> Iterator[tuple[str, object]]:
    added = [name for owner, name in attributes.replaced if owner == id(module)]
    names = dict.fromkeys([*module._modules, *module._parameters, *module._buffers, *added])
    for position, name in enumerate(names):
        member = attributes.get(module, name)
        inner = member_path(module, path, name, position if name in module._modules else None)
        yield inner, member
        if is_torch(member):
            yield from _members(attributes, member, inner)


def member_path(module: Any, path: str, name: str, position: int | None) -> str:
    if is_variable(name) and not name.startswith("__"):
        return f"{path}.{name}"
    if position is not None and (
        is_torch(module, "nn.Sequential") or is_torch(module, "nn.ModuleList")
    ):
        return f"{path}[{position}]"
    return f"getattr({path}, {name!r})"
