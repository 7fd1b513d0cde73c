"""The warm call: generated code that repeats a fingerprint's reads, and collects the inputs.

Arrays are tested by type and containers by content, so new weights in a new dictionary match.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from stagelift.compiling.calls import Call
from stagelift.identity.forms import encode
from stagelift.identity.guards import MISSING, Read, attribute_code, define, read, same
from stagelift.identity.known_types import recipe_for
from stagelift.identity.values import SCALARS

MISS = object()
Matcher = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # gives the call's result, or MISS

_COMPARABLE = SCALARS | {tuple, frozenset, slice, range, MethodType}
_UNPACKED = 48  # Longer runs of constants are compared in one call.
_TEMPLATE = """
def matcher(args, kwargs):
    try:
        {}
    except (LookupError, AttributeError, ValueError, RuntimeError):
        return MISS
    return finish({})
"""


def _equal(new: Any, old: Any, is_copy: bool = False) -> bool:
    """Whether no code could tell two constants, or two copies of a content, apart."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if type(old) is dict and is_copy:
        return _equal([*new.items()], [*old.items()], is_copy)
    if type(old) is tuple or (type(old) is list and is_copy):
        return len(new) == len(old) and all(map(_equal, new, old, itertools.repeat(is_copy)))
    if type(old) is MethodType:
        return new.__self__ is old.__self__ and new.__func__ is old.__func__
    if type(old) is slice or type(old) is range:
        return _equal((new.start, new.stop, new.step), (old.start, old.stop, old.step))
    if type(old) is frozenset:
        return _equal(tuple(new), tuple(old))
    return type(old) in SCALARS and encode(new) == encode(old)


def _content(value: Any) -> Any:
    """Such as an array's digest. The objects in it are tested by reads of their own."""
    return recipe_for(type(value)).content(value)  # type: ignore[union-attr, arg-type]


def build_matcher(
    call: Call, finish: Callable[..., Any], operands: Sequence[Any], tests: Sequence[Any]
) -> Callable[[], Matcher] | None:
    """Calls `finish` on what stands where `operands` do now, if each of `tests` is as it is now.

    It comes uncompiled, or not at all if the call has read something that can change unseen.
    """
    guards = call.snapshot.walker.guards
    contents = [(value, _content(value)) for value in guards.volatile]
    if not guards.complete or not all(_equal(_content(v), old, True) for v, old in contents):
        return None
    writer = _Writer(call)
    writer.unpack("args", call.args)
    writer.entries("kwargs", dict, tuple(call.kwargs), tuple(call.kwargs.values()))
    for test in tests:
        writer.require(f"{writer.constant(test)}() == {writer.constant(test())}")
    for place in guards.places().values():
        writer.read(place)
    for value in call.inputs:
        if id(value) in call.pinned:
            writer.array(writer.name(value), value)
    for value, content in contents:
        writer.require(f"equal(content({writer.name(value)}), {writer.constant(content)}, True)")
    if len(mutable := writer.mutable) > 1:  # Sharing that is new would change what writes do.
        writer.require(f"len({{{', '.join(f'id({name})' for name in mutable)}}}) == {len(mutable)}")
    source = _TEMPLATE.format(
        "\n        ".join(writer.lines), ", ".join(map(writer.name, operands))
    )
    helpers = {"same": same, "equal": _equal, "read": read, "content": _content}
    namespace = writer.constants | helpers | {"MISS": MISS, "finish": finish}
    return functools.partial(define, "matcher", source, namespace)


class _Writer:
    def __init__(self, call: Call) -> None:
        self.call, self.walker = call, call.snapshot.walker
        self.inputs = set(map(id, call.inputs))
        self.covered = self.walker.plain | set(map(id, self.walker.guards.volatile))
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # by id: the variable that stands for an object
        self.mutable: list[str] = []
        self.count = 0

    def constant(self, value: object) -> str:
        self.constants[name := f"c{id(value):x}"] = value
        return name

    def name(self, value: object) -> str:
        if id(value) not in self.names:
            self.names[id(value)] = self.constant(value)
        return self.names[id(value)]

    def variable(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return MISS")

    def is_open(self, value: Any) -> bool:
        """Whether another object could take the place of `value`, because all of it is tested."""
        key, kind = id(value), type(value)
        if kind is tuple:
            return not SCALARS.issuperset(map(type, value))
        if key in self.call.pinned or key not in self.walker.seen:
            return False
        return kind in (list, dict, set) or key in self.inputs or key in self.covered

    def match(self, found: str, value: Any, is_namespace: bool = False) -> None:
        """Test that the expression `found` gives a value that is as good as `value`."""
        if not (is_namespace or self.is_open(value)):
            old = self.constant(value)
            comparable = type(value) in _COMPARABLE
            return self.require(f"{found} is {old}" + comparable * f" or equal({found}, {old})")
        if id(value) in self.names:
            return self.require(f"{found} is {self.names[id(value)]}")
        name = found if found.isidentifier() else self.variable()
        self.lines += [f"{name} = {found}"] * (name != found)
        if type(value) is not tuple:
            self.names[id(value)] = name
        if id(value) in self.inputs:
            return self.array(name, value)
        if not is_namespace:
            self.require(f"type({name}) is {self.constant(type(value))}")
        if isinstance(value, tuple):
            self.unpack(name, tuple(value))
        elif not is_namespace:
            self.mutable.append(name)
        return None

    def array(self, name: str, value: Any) -> None:
        tests = [f"type({name}) is {self.constant(type(value))}"]
        for expression in self.call.compiler.signature(value):
            old = self.constant(eval(expression.format("value"), {"value": value}))
            tests.append(f"((t := {expression.format(name)}) is {old} or t == {old})")
        self.require(" and ".join(tests))

    def unpack(self, items: str, values: tuple[Any, ...]) -> None:
        if not values:
            return self.require(f"not {items}")
        if len(values) > _UNPACKED and not any(map(self.is_open, values)):
            old = self.constant(values)
            return self.require(f"same({items}, {old}) or equal(tuple({items}), {old})")
        names = [self.variable() for _ in values]
        self.lines.append(f"{', '.join(names)}, = {items}")
        for name, value in zip(names, values, strict=True):
            self.match(name, value)
        return None

    def entries(self, mapping: str, base: type, keys: Any, values: Any) -> None:
        if not keys:
            return self.require(f"not {mapping}")
        listed = f"{self.constant(base)}.keys({mapping})"
        if {str}.issuperset(map(type, keys)):
            self.require(f"[*{listed}] == {self.constant(list(keys))}")
        else:
            self.require(f"equal(tuple({listed}), {self.constant(keys)})")
        return self.unpack(f"{self.constant(base)}.values({mapping})", values)

    def read(self, place: Read) -> None:
        kind, holder, key, value = place
        name = self.name(holder)
        if kind == "entries":
            self.entries(self.name(vars(holder)) if isinstance(holder, type) else name, key, *value)
        elif kind == "contents":
            self.unpack(name, value)
        elif kind == "item" and value is MISSING:
            self.require(f"{key!r} not in {name}")
        elif kind == "item":
            self.match(f"{name}[{key!r}]", value)
        elif key == "__defaults__" and value is None:
            return  # New defaults cannot change a call that needed none.
        elif key != "__class__" or name in self.constants:
            self.match(attribute_code(name, key, value), value, is_namespace=key == "__dict__")
