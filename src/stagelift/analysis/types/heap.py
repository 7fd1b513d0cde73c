"""What outlives one step of one function: containers, objects and captured variables.

These only grow. Whoever read one is solved again when it does, which finds the fixed point
across calls, closures and recursion.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Protocol

from stagelift.analysis.types.lattice import MAYBE, NEVER, Atom, Type, union

if TYPE_CHECKING:
    from stagelift.analysis.types.program import Function
    from stagelift.analysis.types.transforms import Transform


class Reader(Protocol):
    def invalidate(self) -> None: ...


class Cell:
    __slots__ = ("readers", "type")

    def __init__(self, initial: Type = NEVER) -> None:
        self.type = initial
        self.readers: dict[Reader, None] = {}

    def read(self, reader: Reader) -> Type:
        self.readers[reader] = None
        return self.type

    def add(self, type_: Type) -> None:
        grown = self.type | type_
        if grown is not self.type:
            self.type = grown
            self.wake()

    def wake(self) -> None:
        for reader in self.readers:
            reader.invalidate()


SEQUENCES = frozenset({"list", "tuple", "set", "deque", "range", "view", "iterator"})
CONTAINERS = SEQUENCES | {"dict"}


class Box(Atom):
    """Every container or object that one place in the code makes, or one live object.

    Besides the containers, `kind` is "object", "class", "module", "opaque" (native, holding
    nothing traced until it escapes), or the name of a wrapper of the callable in field 0.
    """

    def __init__(self, kind: str, name: str = "") -> None:
        self.kind, self.name = kind, name
        self.fields: dict[Hashable, Cell] = {}  # by position, constant key or attribute
        self.rest = Cell()  # what may be under any key
        self.every = Cell()  # the fields and the rest together
        self.keys = Cell()
        self._listed = Cell()  # read by whoever must hear of a new field
        self.size = Cell()  # the cause of its length
        self.driver = Cell()  # the cause of a loop over it, such as the array that it walks
        self.length: int | None = None
        self.written: Sequence[Type] = ()  # the items of a list, as its display spells them
        self.escaped = False  # code that cannot be read holds it
        self.birth: tuple[object, frozenset[object]] | None = None  # frame and open regions
        self.seed: Callable[[Hashable], Type] | None = None  # the fields of a live object
        self.cls: Box | None = None
        self.own: set[Hashable] = set()  # attributes that surely hide the class's
        self.transform: Transform | None = None
        # Of a class: the others in lookup order, and what a generated constructor takes.
        self.bases: list[Atom] = []
        self.record: dict[str, Type] | None = None
        self.body: Function | None = None

    def field(self, key: Hashable) -> Cell:
        try:
            return self.fields[key]
        except KeyError:
            self._listed.wake()
            return self.fields.setdefault(key, Cell(self.seed(key) if self.seed else NEVER))

    def get(self, reader: Reader, key: Hashable = None) -> Type:
        """The value under `key`, or under any key if it is None."""
        if key is None:
            return self.every.read(reader)
        return self.field(key).read(reader) | self.rest.read(reader)

    def entries(self, reader: Reader) -> dict[Hashable, Type]:
        """The value under each key, and under None what may be under any."""
        self._listed.read(reader)
        return {key: cell.read(reader) for key, cell in [(None, self.rest), *self.fields.items()]}

    def put(self, key: Hashable, value: Type) -> None:
        (self.rest if key is None else self.field(key)).add(value)
        self.every.add(value)

    def describe(self, depth: int) -> str:
        if self.cls is not None:
            return self.cls.name
        if self.kind == "class":
            return f"type[{self.name}]"
        if self.kind not in CONTAINERS:
            return {"opaque": "object", "module": "module"}.get(self.kind, "callable")
        if depth > 2 or self.kind == "range" or not self.every.type.atoms:
            return self.kind
        if self.length is not None and self.length <= 8:
            parts = [self.field(i).type.describe(depth + 1) for i in range(self.length)]
        else:
            parts = [self.every.type.describe(depth + 1)] + ["..."] * (self.kind == "tuple")
        if self.kind == "dict":
            parts.insert(0, self.keys.type.describe(depth + 1))
        return f"{self.kind}[{', '.join(parts)}]"


def boxes(type_: Type, *kinds: str) -> list[Box]:
    return [a for a in type_.atoms if type(a) is Box and (not kinds or a.kind in kinds)]


def reachable(reader: Reader, *types: Type) -> list[Type]:
    """These types and those of all that they contain, at any depth."""
    found, seen = list(types), set()
    for type_ in found:
        for box in boxes(type_):
            if box not in seen and box.kind not in ("class", "module"):
                seen.add(box)
                found += (cell.read(reader) for cell in (box.every, box.keys, box.size))
                if box.seed is not None:
                    found.append(MAYBE)
    return found


def held(reader: Reader, *types: Type) -> Type:
    """The cause of anything computed from the whole of these values."""
    return union(type_.cause for type_ in reachable(reader, *types))
