"""Converted functions under `torch.compile`.

Dynamo does not read the converted code. When it reaches the call, the function is traced as for
export; its graph becomes one node of Dynamo's, and what it read becomes a guard. Its writes to
Python objects are undone, and handed to Dynamo to make on every call.
"""

from collections import deque
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch

from stagelift.backends.torch import private, reach, specs
from stagelift.backends.torch.capture import Lifting, capture
from stagelift.backends.torch.private_dynamo import Dynamo, cell_setter, comptime
from stagelift.backends.torch.reach import Guard, Place, Reach
from stagelift.errors import Location, StagingError
from stagelift.runtime.journal import IMMUTABLE, UNBOUND, CellSlot, Content, ContentSlot
from stagelift.runtime.session import Staged


def enter(run: Any, function: Any, arguments: Any, options: Any) -> Any:
    """Only Dynamo runs this. `_at_compile_time` reads its variables and sets `result`."""
    result = None
    comptime(_at_compile_time)
    return result


def _at_compile_time(context: Any) -> None:
    dynamo = Dynamo(context)
    dynamo.set_local("result", Call(dynamo).stage())


class Call:
    def __init__(self, dynamo: Dynamo) -> None:
        self.dynamo, self.reach = dynamo, Reach()
        self.variables: dict[int, tuple[Any, Any]] = {}  # Dynamo's, by the id of our object
        self.sources: dict[Place, Any] = {}
        self.roots: list[Place] = []
        self.writes: list[tuple[Any, ...]] = []
        self.function: Any = None

    def stage(self) -> Any:
        dynamo = self.dynamo
        if private.is_vmapping():
            self._refuse(
                "compiled code calls a converted function under `torch.vmap`",
                "convert the function that calls `torch.vmap`.",
            )
        run = dynamo.constant(dynamo.local("run"))
        self.function = self._object(dynamo.local("function"))
        arguments = tuple(map(self._object, dynamo.items(dynamo.local("arguments"))))
        options = {k: self._object(v) for k, v in dynamo.entries(dynamo.local("options")).items()}
        given = [
            v for v, _ in self.variables.values() if isinstance(v, torch.Tensor | torch.SymInt)
        ]
        results = []

        def call(lifting: Lifting) -> list[Any]:
            for value in given:
                lifting.add(value)
            try:
                with self.reach.watching():
                    results.append(run(self.function, arguments, options))
            finally:
                self._undo_writes()
            traced: dict[int, Any] = {}
            self._find_traced((results[0], [write[2:] for write in self.writes]), lifting, traced)
            return [value for value in traced.values() if value is not None]

        known = [value for value, _ in self.variables.values()]
        known += (place.value for place in self.reach.places.values())
        examples = [value for value in known if isinstance(value, torch.Tensor)]
        found = capture(call, self._fake_of, dynamo.fake_mode, examples)
        self._guard()
        outputs = dynamo.call_graph(found.graph, list(map(self._variable, found.inputs)))
        for value, variable in zip(found.outputs, outputs, strict=True):
            self.variables[id(value)] = value, variable
        for write, *rest in self.writes:
            dynamo.call(write, *map(self._variable, rest))
        return self._variable(results[0])

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        """Without `fullgraph`, Dynamo breaks its graph here and tries the call on its own."""
        code = getattr(getattr(self.function, "__func__", self.function), "__code__", None)
        self.dynamo.give_up(StagingError(cause, remedy, [Location.of(code)] if code else []))

    def _object(self, variable: Any) -> Any:
        """The object that the converted code gets for one of Dynamo's variables."""
        kind, found = self.dynamo.open(variable)
        if kind == "constant":
            return found
        if kind == "existing":
            value, source = found
            self.reach.add(value)
            place = self.reach.places[id(value)]
            if place.parent is not None or place in self.sources or place.is_namespace:
                self.dynamo.guard(source, lambda other: other is value, "is the same object")
            else:
                self.sources[place] = source
                self.roots.append(place)
            return value
        if kind == "container":
            rebuild, children = found
            value = rebuild(list(map(self._object, children)))
            self.reach.add(value)
        elif kind == "traced":
            value = found
        else:
            self._refuse(
                f"a {found} that compiled code has made or changed is passed to converted code",
                "convert the function that makes it too.",
            )
        self.variables[id(value)] = value, variable
        return value

    def _source(self, place: Place) -> Any:
        if place not in self.sources:
            parent = place.parent
            if parent is None or type(place.key) not in (int, str):
                self.sources[place] = self.dynamo.keep(place.value)
                if parent is not None:
                    value = place.value
                    self.dynamo.guard(
                        self._source(parent),
                        lambda holder: holder.get(place.key) is value,
                        "has the same item",
                    )
            else:
                base = self._source(parent)
                self.sources[place] = self.dynamo.step(base, parent.value, place)
        return self.sources[place]

    def _fake_of(self, value: Any) -> Any:
        return self.dynamo.fake(self._variable(value))

    def _variable(self, value: Any) -> Any:
        """Dynamo's variable for an object that the converted code was given or has made."""
        dynamo = self.dynamo
        if id(value) not in self.variables:
            if type(value) in IMMUTABLE or isinstance(value, torch.dtype | torch.device):
                return dynamo.literal(value)
            if isinstance(value, torch.Tensor | type | ModuleType):
                self.reach.add(value)
            if place := self.reach.places.get(id(value)):
                variable = dynamo.existing(value, self._source(place))
            else:
                variable = self._new(value)
            self.variables[id(value)] = value, variable
        return self.variables[id(value)][1]

    def _new(self, value: Any) -> Any:
        kind, dynamo = type(value), self.dynamo
        names, items = reach.attributes_of(value), reach.items_of(value)
        if kind in (tuple, list, torch.Size):
            return dynamo.sequence(kind, list(map(self._variable, value)))
        if kind in (FunctionType, MethodType, CellType) or (names is None and items is None):
            self._refuse(
                f"converted code gives a new {kind.__name__} to compiled code",
                "return tensors, numbers, strings, and containers or plain objects of them.",
            )
        if isinstance(value, tuple):
            return dynamo.call(_new_tuple, *map(self._variable, (kind, tuple(value))))
        pairs = [list(part.items()) if part else [] for part in (names, items)]
        if isinstance(value, dict) and (names or kind is dict):
            return dynamo.call(_new_dict, *map(self._variable, (kind, pairs[1])))
        if items is not None:
            return dynamo.call(_call, *map(self._variable, (kind, _contents(value))))
        return dynamo.call(_new_object, *map(self._variable, (kind, pairs[0])))

    def _find_traced(self, value: Any, lifting: Lifting, found: dict[int, Any]) -> None:
        known = id(value) in self.reach.places or id(value) in self.variables
        if type(value) in IMMUTABLE or id(value) in found or known:
            return
        if isinstance(value, Staged):
            self._refuse(
                "converted code stores a value whose type or length depends on traced values",
                "give it one type and shape on every path.",
            )
        is_traced = type(value) in specs.SYMBOLS or lifting.is_inside(value)
        found[id(value)] = value if is_traced else None
        for part in (reach.attributes_of(value), reach.items_of(value)):
            for child in (part or {}).values():
                self._find_traced(child, lifting, found)

    def _undo_writes(self) -> None:
        for place in list(self.reach.places.values()):
            value, (names, items) = place.value, self.reach.now(place)
            if reach.has_changed_content(place, value):
                self._refuse(
                    f"converted code changes a {type(value).__name__} from outside it, which "
                    "would happen only while compiling",
                    "use a tensor, a list or a dict, or change it through `stagelift.host_call`.",
                )
            for name in names.keys() | place.attributes.keys():
                old, new = place.attributes.get(name, UNBOUND), names.get(name, UNBOUND)
                if not reach.same(old, new) and type(value) not in reach.PARTS:
                    _restore(value, name, old)
                    self.writes.append(self._write_for(place, name, new))
            if items is not None and place.items is not None:
                old, new = ([*part, *part.values()] for part in (place.items, items))
                if len(old) != len(new) or not all(map(reach.same, old, new)):
                    is_dict = isinstance(value, dict)
                    self.writes.append((_refill, value, _contents(value)))
                    keys = tuple(place.items) if is_dict else None
                    content = Content(type(value), keys, tuple(place.items.values()))
                    ContentSlot(value, None, "").set(content)

    def _write_for(self, place: Place, name: str, new: Any) -> tuple[Any, ...]:
        holder = place.value
        if type(holder) is dict:
            return _set_item, holder, name, new
        if type(holder) is CellType:
            self.dynamo.guard(self._source(place), lambda cell: cell is holder, "is the same cell")
            self.reach.add(setter := cell_setter(holder))
            return _call, setter, new
        return (_delete, holder, name) if new is UNBOUND else (_set, holder, name, new)

    def _guard(self) -> None:
        for place in self.reach.places.values():
            if id(place.value) not in self.variables and self.dynamo.has_changed(place):
                self._refuse(
                    f"compiled code changes a {type(place.value).__name__}, and then calls "
                    "converted code that can read it",
                    "convert the function that makes the change too.",
                )
        for root in self.roots:
            self.dynamo.guard(self.sources[root], Guard(self.reach, root), "is as it was traced")
        shared = [(Guard(self.reach, place), place.value) for place in self.reach.namespaces]
        self.dynamo.guard(
            self.dynamo.keep(shared),
            lambda pairs: all(guard(value) for guard, value in pairs),
            "the globals and classes that converted code read are as they were",
        )


def _contents(value: Any) -> list[Any]:
    return list(value.items() if isinstance(value, dict) else value)


def _restore(holder: Any, name: str, old: Any) -> None:
    if type(holder) is CellType:
        CellSlot(holder, None, "").set(old)
    elif type(holder) is dict:
        holder.pop(name) if old is UNBOUND else holder.update({name: old})
    else:
        base: Any = type if isinstance(holder, type) else object
        base.__delattr__(holder, name) if old is UNBOUND else base.__setattr__(holder, name, old)


# Dynamo runs the rest.


def _set(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, type | ModuleType):
        setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)  # The class's own `__setattr__` has had its say.


def _delete(holder: Any, name: str) -> None:
    delattr(holder, name)


def _set_item(holder: Any, key: Any, value: Any) -> None:
    holder[key] = value


def _call(function: Any, value: Any) -> Any:
    return function(value)


def _refill(holder: Any, contents: list[Any]) -> None:
    holder.clear()
    holder.extend(contents) if isinstance(holder, list | deque) else holder.update(contents)


def _new_tuple(kind: Any, items: Any) -> Any:
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _new_dict(kind: Any, pairs: Any) -> Any:
    return dict(pairs) if kind is dict else kind(**dict(pairs))


def _new_object(kind: Any, pairs: Any) -> Any:
    made = object.__new__(kind)
    for name, value in pairs:
        object.__setattr__(made, name, value)
    return made
