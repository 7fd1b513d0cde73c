"""Iteration, indexing, and the methods of the built-in containers."""

from collections.abc import Hashable
from typing import NamedTuple

from stagelift.analysis.types import attributes, calls, frameworks
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import CONTAINERS, SEQUENCES, Box, boxes, held, reachable
from stagelift.analysis.types.lattice import (
    ANYTHING,
    BOOL,
    INT,
    MAYBE,
    NEVER,
    NONE,
    NUMPY,
    OBJECT,
    STR,
    Array,
    Atom,
    Plain,
    Tensor,
    Type,
    derived,
    of,
    union,
)

SLICE = Plain("slice")


class Walk(NamedTuple):
    item: Type
    size: Type = NEVER  # the cause of how many items there are
    driver: Type = NEVER  # the cause of a staged loop over them, even if their number is fixed


def iterate(context: Context, value: Type) -> Walk:
    walks = [_walk(context, atom) for atom in value.atoms]
    item, size, driver = (union(walk[part] for walk in walks) for part in range(3))
    lengths = {getattr(atom, "length", None) for atom in value.atoms}
    if not value.is_tensor and (None in lengths or len(lengths) > 1):
        size |= value.choice
    size, driver = (c.because(c.why or value.why) if c.level else c for c in (size, driver))
    return Walk(derived(item, value), size, driver)


def _walk(context: Context, atom: Atom) -> Walk:
    frame = context.frame
    if isinstance(atom, Tensor):
        row = frameworks.combined(
            context, [atom], atom.shape[1:] if atom.shape else None, tree=atom.tree
        )
        return Walk(of(row), NEVER, MAYBE if atom.tree else of(atom).cause)
    if isinstance(atom, Array):
        return Walk(NUMPY)
    if isinstance(atom, Plain):
        return Walk({"str": STR, "bytes": INT, "object": OBJECT}.get(atom.kind, NEVER))
    if not isinstance(atom, Box):
        return Walk(ANYTHING, MAYBE)
    if iterator := attributes.special(context, atom, "__iter__"):
        if all(type(a) is Box and a.kind == "iterator" for a in iterator.atoms):
            return iterate(context, iterator)
        steps = (attributes.special(context, a, "__next__") for a in iterator.atoms)
        return Walk(union(step or ANYTHING for step in steps), MAYBE)
    if atom.kind == "iterator":
        context.resize(atom)
    if atom.kind in CONTAINERS:
        item = atom.keys.read(frame) if atom.kind == "dict" else atom.get(frame)
        return Walk(item, atom.size.read(frame), atom.driver.read(frame))
    if atom.kind == "opaque":
        return Walk(of(atom) | atom.get(frame), atom.size.read(frame))
    return Walk(ANYTHING, MAYBE)


def exact_items(context: Context, value: Type, length: int | None = None) -> list[Type] | None:
    """The items by position, if `value` is a tuple of one known length, or can be of `length`."""
    tuples = [box for box in boxes(value, "tuple") if box.length is not None]
    if length is None:
        if len(tuples) < len(value.atoms) or len({box.length for box in tuples}) != 1:
            return None
        length = tuples[0].length or 0
    others = iterate(context, value.having(value.atoms.difference(tuples)))
    rest = others.item.under(context.staged(others.size))
    fitting = [box for box in tuples if box.length == length]
    return [
        derived(union(box.get(context.frame, i) for box in fitting) | rest, value)
        for i in range(length)
    ]


def get_item(context: Context, container: Type, index: Type) -> Type:
    if not index.atoms:
        return NEVER
    cause = context.staged(held(context.frame, index))
    result = NEVER
    for atom in container.atoms:
        if isinstance(atom, Tensor):
            row = atom.shape[1:] if atom.shape and index.atoms == _ints(index) else None
            tree = atom.tree and not boxes(index, "tuple")
            inside = [t for part in reachable(context.frame, index) for t in part.tensors]
            result |= of(frameworks.combined(context, [atom, *inside], row, tree=tree))
        elif method := attributes.special(context, atom, "__getitem__", index):
            result |= method
        else:
            result |= _item(context, atom, index).under(cause)
            context.may_fail(cause)
    return derived(result, container)


def _ints(index: Type) -> set[Atom]:
    return {atom for atom in index.atoms if isinstance(atom, Plain) and atom.kind == "int"}


def _item(context: Context, atom: Atom, index: Type) -> Type:
    frame = context.frame
    if not isinstance(atom, Box) or atom.kind not in CONTAINERS:
        if isinstance(atom, Plain) and atom.kind == "bytes":
            return INT | of(atom)
        return of(atom) if boxes(of(atom), "class") else _walk(context, atom).item
    size, key = atom.size.read(frame), index.constant
    if atom.kind == "dict":
        return atom.get(frame, key).under(size)
    if atom.length is not None and isinstance(key, int):
        return atom.get(frame, key % atom.length) if -atom.length <= key < atom.length else NEVER
    item = atom.get(frame).under(size)
    if index.atoms == _ints(index) or index.is_tensor:
        return item
    vague = any(a is SLICE or a.level or a == Plain("object") for a in index.atoms)
    part = context.collection(atom.kind, item, size, "slice") if vague else NEVER
    return part if index.atoms == {SLICE} else part | item


def set_item(context: Context, container: Type, index: Type, value: Type) -> None:
    cause = held(context.frame, index) | container.choice
    for atom in container.atoms:
        if attributes.special(context, atom, "__setitem__", index, value):
            continue
        if not isinstance(atom, Box) or atom.kind not in CONTAINERS:
            if not isinstance(atom, Tensor | Array):
                calls.escape(context, value, of(atom))
        elif atom.kind == "dict":
            if index.constant not in atom.own:
                context.resize(atom, cause)
                atom.keys.add(index.under(context.guard_for(atom)))
            context.write(atom, index.constant, value, cause)
        else:
            if SLICE in index.atoms:
                extend(context, atom, value, cause)
            if index.atoms != {SLICE}:
                context.write(atom, None, value, cause)


def add_entry(context: Context, box: Box, key: Type, value: Type) -> None:
    """Give a new dict an entry."""
    box.keys.add(key)
    box.size.add(context.staged(held(context.frame, key)))
    if key.constant is not None:
        box.own.add(key.constant)
    context.fill(box, key.constant, value)


def copy_entries(context: Context, source: Type, box: Box, changes: bool = False) -> None:
    """Put the entries of a mapping, or of a sequence of pairs, in the dict `box`."""
    frame, cause = context.frame, source.choice | (context.guard_for(box) if changes else NEVER)
    for other in boxes(source, "dict"):
        box.keys.add(other.keys.read(frame).under(cause))
        box.size.add(other.size.read(frame) | cause)
        for key, value in other.entries(frame).items():
            context.fill(box, key, value.under(cause))
    others = source.having(source.atoms.difference(boxes(source, "dict")))
    if others.atoms:
        walk = iterate(context, others)
        key, value = exact_items(context, walk.item, 2) or (NEVER, NEVER)
        if len(boxes(others, *SEQUENCES)) < len(others.atoms):
            key, value = ANYTHING, value | ANYTHING
        box.keys.add(key.under(cause))
        box.size.add(context.staged(walk.size | cause))
        context.fill(box, None, value.under(cause))


def unpack_keywords(context: Context, mapping: Type, arguments: Arguments) -> None:
    """Add what `**mapping` may pass."""
    dicts = boxes(mapping, "dict")
    others = get_item(context, mapping.having(mapping.atoms.difference(dicts)), STR)
    entries: list[tuple[Hashable, Type]] = [(None, others)]
    for box in dicts:
        cause = box.size.read(context.frame) | mapping.choice
        entries += ((key, value.under(cause)) for key, value in box.entries(context.frame).items())
    for key, value in entries:
        if value.atoms:
            arguments.unpacked[key] = arguments.unpacked.get(key, NEVER) | value


def extend(context: Context, box: Box, items: Type, cause: Type) -> None:
    walk = iterate(context, items)
    context.write(box, None, walk.item, cause)
    context.resize(box, cause | walk.size | (walk.item.cause if box.kind == "set" else NEVER))


def call_method(context: Context, box: Box, name: str, arguments: Arguments) -> Type:
    """A method of a built-in container."""
    frame, given = context.frame, arguments.all()
    if name == "copy":
        return of(box)  # An alias covers all that a copy can hold, since boxes only grow.
    if box.kind == "dict":
        return _dict_method(context, box, name, arguments)
    whole = context.staged(held(frame, of(box), *given))
    if name in ("append", "appendleft", "add", "insert") and given:
        chosen = held(frame, *given[: None if name == "add" else -1])
        context.write(box, None, given[-1], chosen)
        context.resize(box, chosen)
    elif name in ("extend", "extendleft", "update"):
        for items in given:
            extend(context, box, items, NEVER)
    elif name in ("pop", "popleft"):
        context.resize(box, held(frame, *given))
        return box.get(frame).under(box.size.read(frame))
    elif name in ("clear", "reverse", "rotate"):
        context.resize(box, held(frame, *given))
    elif name in ("sort", "remove", "discard"):
        key = arguments.keywords.get("key")
        order = calls.call(context, key, Arguments([box.get(frame)])) if key else NEVER
        context.resize(box, whole | held(frame, order))
    elif name in ("index", "count"):
        return INT.under(whole)
    elif name in ("issubset", "issuperset", "isdisjoint"):
        return BOOL.under(whole)
    elif name in ("union", "intersection", "difference", "symmetric_difference"):
        return context.collection("set", iterate(context, union([of(box), *given])).item, whole)
    else:
        return calls.unknown(context, arguments.after(of(box)))
    return NONE


def _dict_method(context: Context, box: Box, name: str, arguments: Arguments) -> Type:
    frame, key = context.frame, arguments.get(0)
    if name in ("keys", "values", "items"):
        keys, values = box.keys.read(frame), box.get(frame)
        item = (
            context.tuple([keys, values]) if name == "items" else keys if name == "keys" else values
        )
        return context.collection("view", item, box.size.read(frame))
    if name in ("get", "pop", "setdefault") and key is not None:
        default = arguments.get(1) or (NEVER if name == "pop" else NONE)
        if name == "pop":
            context.resize(box, held(frame, key))
        elif name == "setdefault":
            set_item(context, of(box), key, default)
        chosen = box.size.read(frame) | context.staged(held(frame, key))
        return (box.get(frame, key.constant) | default).under(chosen)
    if name == "update":
        for source in arguments.positional:
            copy_entries(context, source, box, changes=True)
        for keyword, value in arguments.keywords.items():
            set_item(context, of(box), of(Plain("str", keyword)), value)
        if arguments.more is None and arguments.more_keywords is None:
            return NONE
    return calls.unknown(context, arguments.after(of(box)))
