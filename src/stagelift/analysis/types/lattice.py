"""Types: unions of atoms, with how far the choice among them depends on traced values."""

import ast
import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

Verdict = Literal["python", "unknown", "staged"]
VERDICTS: tuple[Verdict, ...] = ("python", "unknown", "staged")
PYTHON, UNKNOWN, STAGED = range(3)  # levels, which index VERDICTS
_LEVEL = operator.attrgetter("level")
NUMBERS = ("bool", "int", "float", "complex")  # each one widens to the next


class Why(NamedTuple):
    """One link of the chain from a value back to the argument that it depends on."""

    text: str
    filename: str
    node: ast.AST
    parent: "Why | None"

    def chain(self) -> Iterator["Why"]:
        link: Why | None = self
        while link is not None:
            yield link
            link = link.parent


class Atom:
    """One alternative of a union."""

    __slots__ = ()
    level: ClassVar[int] = PYTHON

    @property
    def family(self) -> Hashable:
        """A union holds one atom of each family."""
        return self

    def merge(self, other: "Atom") -> "Atom":
        return self

    def describe(self, depth: int) -> str:
        return "callable"


class Unknown(Atom):
    """Any value, traced or not."""

    level = UNKNOWN

    def describe(self, depth: int) -> str:
        return "unknown"


@dataclass(frozen=True, slots=True)
class Plain(Atom):
    """None, a number or a string. The kind "object" is any value that holds nothing traced."""

    kind: str
    constant: int | str | None = None

    @property
    def family(self) -> Hashable:
        return self.kind

    def merge(self, other: Atom) -> Atom:
        return Plain(self.kind)

    def describe(self, depth: int) -> str:
        return self.kind


@dataclass(frozen=True, slots=True)
class Array(Atom):
    """A NumPy value, or a number read from one."""

    whole: bool = False  # surely an array, and not a scalar

    @property
    def family(self) -> Hashable:
        return Array

    def merge(self, other: Atom) -> Atom:
        return Array()

    def describe(self, depth: int) -> str:
        return "numpy.ndarray"


Shape = tuple[int | str, ...]
_TENSOR_NAMES = {"jax": "jax.Array", "torch": "torch.Tensor", "tensorflow": "tf.Tensor"}


@dataclass(frozen=True, slots=True)
class Tensor(Atom):
    framework: str = ""  # empty where it could be any
    traced: bool = False  # comes from the trace, where others may be constants made before it
    grad: bool = False  # a torch tensor that needs a gradient
    shape: Shape | None = None
    tree: bool = False  # or a container of tensors, as an argument of `jit` can be
    level = STAGED

    @property
    def family(self) -> Hashable:
        return self.framework, self.tree

    def merge(self, other: Atom) -> Atom:
        assert isinstance(other, Tensor)
        shape = self.shape if self.shape == other.shape else None
        traced, grad = self.traced or other.traced, self.grad or other.grad
        return Tensor(self.framework, traced, grad, shape, self.tree)

    def describe(self, depth: int) -> str:
        name = _TENSOR_NAMES.get(self.framework, "Tensor")
        return f"{name} tree" if self.tree else name


@dataclass(frozen=True, slots=True)
class Library(Atom):
    """Something imported, by its full dotted name. "()" follows a class to name an instance."""

    name: str

    def describe(self, depth: int) -> str:
        if self.name.endswith("()"):
            return self.name[:-2].rpartition(".")[2]
        return self.name.removeprefix("builtins.")


class ForeignLibrary(Library):
    """One that is neither Python's own nor a framework's, and so may be a user's tensor."""

    __slots__ = ()
    level = UNKNOWN


@dataclass(frozen=True, slots=True)
class Method(Atom):
    """A bound method: of a class that can be read, or a native one by its name."""

    receiver: Atom
    function: Atom | str


class Type:
    """What an expression can give.

    `level` says whether the value was chosen by a staged condition; a number for which it was
    is a promoted one. `dependence` counts the atoms too. A type with no atoms is that of code
    that gives no value, and also stands for a cause: a dependence with no value of its own.
    """

    __slots__ = ("atoms", "dependence", "level", "why")

    def __init__(self, atoms: Iterable[Atom], level: int = PYTHON, why: Why | None = None) -> None:
        self.atoms = frozenset(atoms)
        self.level = dependence = level
        for atom in self.atoms:
            if atom.level > dependence:
                dependence = atom.level
        self.dependence: int = dependence
        self.why = why

    def __eq__(self, other: object) -> bool:
        return type(other) is Type and self.atoms == other.atoms and self.level == other.level

    def __hash__(self) -> int:
        return hash(self.atoms) + self.level

    def __or__(self, other: "Type") -> "Type":
        """The join. It is `self`, the same object, if `other` adds nothing."""
        if other.level <= self.level and other.atoms <= self.atoms:
            return self
        if not self.atoms and not self.level:
            return other
        atoms, level = merged(self.atoms | other.atoms), max(self.level, other.level)
        if level == self.level and atoms == self.atoms:
            return self
        return Type(atoms, level, strongest(self, other).why)

    @property
    def verdict(self) -> Verdict:
        """ "python" only if the value itself is never traced; a container's items may be."""
        return VERDICTS[self.dependence] if self.atoms else "unknown"

    @property
    def cause(self) -> "Type":
        return Type((), self.dependence, self.why) if self.dependence else NEVER

    @property
    def choice(self) -> "Type":
        """The cause of which alternative this is, whatever tensors hold."""
        level = max(self.level, UNKNOWN if ANY in self.atoms else PYTHON)
        return Type((), level, self.why) if level else NEVER

    @property
    def only(self) -> Atom | None:
        return next(iter(self.atoms)) if len(self.atoms) == 1 else None

    @property
    def constant(self) -> int | str | None:
        atom = self.only
        return atom.constant if type(atom) is Plain and not self.level else None

    @property
    def tensors(self) -> list[Tensor]:
        return [atom for atom in self.atoms if type(atom) is Tensor]

    @property
    def is_tensor(self) -> bool:
        staged = self.dependence == STAGED and bool(self.atoms)
        return staged and all(type(a) is Tensor and not a.tree for a in self.atoms)

    def under(self, cause: "Type") -> "Type":
        """This value, where `cause` decides that it is the one."""
        if cause.dependence <= self.level or not self.atoms:
            return self
        return Type(self.atoms, cause.dependence, strongest(self, cause).why)

    def having(self, atoms: Iterable[Atom]) -> "Type":
        kept = merged(frozenset(atoms))
        return Type(kept, self.level, self.why) if kept else NEVER

    def because(self, why: Why | None) -> "Type":
        return Type(self.atoms, self.level, why)

    def describe(self, depth: int = 0) -> str:
        names = set()
        for atom in self.atoms:
            name = atom.describe(depth)
            if self.level and not atom.level:
                word = "promoted" if name in NUMBERS else "staged"
                name = f"{word} {name}" if self.level == STAGED else f"maybe {word} {name}"
            names.add(name)
        return " | ".join(sorted(names, key=lambda n: (n == "unknown", "None" in n, n))) or "never"

    def __repr__(self) -> str:
        return self.describe()


def merged(atoms: frozenset[Atom]) -> frozenset[Atom]:
    if len(atoms) < 2:
        return atoms
    families: dict[Hashable, Atom] = {}
    for atom in atoms:
        other = families.setdefault(atom.family, atom)
        if other is not atom:
            families[atom.family] = other.merge(atom)
    return atoms if len(families) == len(atoms) else frozenset(families.values())


def strongest(*types: Type) -> Type:
    """The first of those that depend most on traced values, which best explains a result."""
    best = NEVER
    for type_ in types:
        if type_.dependence > best.dependence or (
            type_.dependence == best.dependence and best.why is None
        ):
            best = type_
    return best


def union(types: Iterable[Type]) -> Type:
    result = NEVER
    for type_ in types:
        result |= type_
    return result


def derived(result: Type, *operands: Type) -> Type:
    """The result of an operation: staged if an operand is, and explained by them."""
    source = strongest(*operands)
    if not source.dependence or not result.atoms:
        return result
    level = max(map(_LEVEL, operands))
    if not result.dependence and not level:
        return result
    level = PYTHON if result.is_tensor else max(result.level, level)
    return Type(result.atoms, level, strongest(result, source).why)


def of(*atoms: Atom) -> Type:
    return Type(atoms)


ANY = Unknown()
NEVER, ANYTHING, MAYBE = of(), of(ANY), Type((), UNKNOWN)
NONE, BOOL, INT, FLOAT, STR, OBJECT = (
    of(Plain(kind)) for kind in ("None", "bool", "int", "float", "str", "object")
)
NUMPY = of(Array())
