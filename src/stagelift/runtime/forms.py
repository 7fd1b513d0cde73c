"""The form of a value: which parts are fixed Python, and which a graph must carry.

`describe` gives the form of one value, and `Joiner.join` the form that covers two.
`layout.py` turns a value into a form's tensors and back.
"""

import dis
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from stagelift.runtime import blurring, choices, containers, numbers, text
from stagelift.runtime.backend import Parts, Spec, Tensor
from stagelift.runtime.journal import ABSENT, IMMUTABLE, UNBOUND, Journal
from stagelift.runtime.session import Staged, current, refuse


@dataclass(eq=False)
class Same:
    """One Python object on every path. It holds no tensor made inside the region."""

    value: Any


@dataclass(eq=False)
class Scalar:
    value: Any  # in every form, the value that was described; ABSENT in a joined form
    kind: type
    bounds: tuple[float, float]
    types: tuple[type, ...]  # as of a `Number`; if there are several, its rank is a leaf too


@dataclass(eq=False)
class Array:
    value: Any
    spec: Spec
    number: Scalar | None = None  # what it is on some paths, whose test is a leaf too


@dataclass(eq=False)
class Node:
    value: Any
    parts: Parts
    children: list["Form"]
    # Mutable objects from before the region, of which the merged value will be a copy.
    originals: tuple[Any, ...] = ()


@dataclass(eq=False)
class Options:
    value: Any
    forms: list["Form"]
    tests: list[Any]


@dataclass(eq=False)
class Run:
    """The last child of a list's node: any number of elements, up to `capacity`."""

    value: Any
    element: "Form"
    capacity: Any  # an int, or infinity for elements that are kept in list tensors
    growth: float = 0  # by how much one trip of the loop can lengthen it


Form = Same | Scalar | Array | Node | Options | Run
NOTHING = Same(ABSENT)


def used_whole(*_: object) -> NoReturn:
    raise refuse(
        "a list whose length depends on a traced value is used where the shape of the result "
        "would depend on data",
        "use `len`, indexing, `sum` or a loop over it, or fill an array of a fixed size.",
    )


class Segment(Staged):
    """Stands in a list for a traced number of elements, stacked leaf by leaf in `buffers`."""

    __slots__ = ("buffers", "capacity", "element", "length")

    def __init__(self, element: Form, buffers: list[Tensor], length: Any, capacity: Any) -> None:
        self.element, self.buffers, self.length, self.capacity = element, buffers, length, capacity

    @property
    def grows(self) -> bool:
        return bool(self.capacity == math.inf)

    __bool__ = __iter__ = __eq__ = __lt__ = __add__ = __radd__ = __mul__ = __rmul__ = used_whole
    __array__ = __jax_array__ = __getitem__ = used_whole


class Mismatch(Exception):
    def __init__(self, first: Form, second: Form, remedy: str = "") -> None:
        self.first, self.second, self.remedy, self.path = first, second, remedy, ""


def describe(value: Any, journal: Journal, depth: int = 0) -> Form:
    """The form of a value at the end of the region that `journal` belongs to."""
    if type(value) in IMMUTABLE and type(value) not in (str, slice):
        return Same(value)
    if id(value) in journal.held or depth > 50:
        return Same(value)
    if type(value) is FunctionType:
        return _describe_closure(value, journal, depth)
    form = expand(Same(value))
    if isinstance(form, Scalar) and type(form.value) is not numbers.Number:
        return Same(value)
    if isinstance(form, Node):
        if containers.is_mutable(value) and id(value) not in journal.born:
            return Same(value)
        inside = [describe(child, journal, depth + 1) for child in form.parts.children]
        if not containers.is_mutable(value) and all(type(child) is Same for child in inside):
            return Same(value)
        return Node(value, form.parts, inside)
    if isinstance(form, Options):
        return replace(form, forms=[describe(f.value, journal, depth + 1) for f in form.forms])
    return form


def _describe_closure(function: FunctionType, journal: Journal, depth: int) -> Form:
    """A function is carried as its variables if they hold tensors from the region."""
    parts = containers.split_closure(function, journal)
    inside = [
        Same(child) if callable(child) and depth > 3 else describe(child, journal, depth + 1)
        for child in parts.children
    ]
    if not any(True for child in inside for _ in tensors_in(child)):
        return Same(function)
    code = function.__code__
    writes = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF"}
    if not writes.isdisjoint(code.co_freevars):
        return Same(choices.Unusable(f"`{code.co_name}` keeps state from inside a staged region"))
    return Node(function, parts, inside)


def expand(form: Form) -> Form:
    """Open one level of a value that was being treated as a whole."""
    if type(form) is not Same:
        return form
    value, backend = form.value, current().backend
    value = numbers.scalar_of(value) if numbers.is_symbol(value) else value
    if type(value) in (*numbers.TYPES, numbers.Number) and (kind := numbers.kind_of(value)):
        return Scalar(value, kind, numbers.bounds_of(value), numbers.types_of(value))
    if backend.is_tensor(value) or _is_numeric_array(value):
        blur = blurring.blur_of(value)
        return Array(value, backend.spec(value), blur.form if blur else None)
    if type(value) is choices.Choice:
        tests, values = zip(*choices.options_of(value), strict=True)
        return Options(value, [Same(option) for option in values], list(tests))
    if type(value) is Segment:
        return Run(value, value.element, value.capacity)
    if parts := containers.split(value):
        originals = (value,) if containers.is_mutable(value) else ()
        return Node(value, parts, [Same(child) for child in parts.children], originals)
    return form


def as_text(form: Form, other: Form) -> Form:
    """A `str` that meets a string tensor becomes one, or a loop could lengthen it without end."""
    is_plain = type(form.value) is str and not text.is_deferred(form.value)
    if is_plain and isinstance(other, Array) and other.spec.dtype == "string":
        return Array(form.value, other.spec._replace(shape=()))
    return form


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcV"


def holds(spec: Spec, number: Scalar) -> bool:
    """Whether a dtype, which may be narrower than a promoted number's, has room for this one."""
    kind, (low, high) = numbers.dtype_kind(spec.dtype), number.bounds
    if kind is None or number.kind is bool or spec.dtype == current().backend.default_dtypes[kind]:
        return True
    if kind is int:
        info = np.iinfo(spec.dtype)
        limit = numbers.int_limit()
        return bool(info.min <= max(low, -limit - 1) and min(high, limit) <= info.max)
    if spec.dtype in ("float32", "float64"):
        return True
    # Every narrower float has 0, the infinities and small multiples of a half.
    return low == high and (math.isinf(low) or (abs(low) <= 4 and 2 * low % 1 == 0))


def tensors_in(form: Form) -> Iterator[Tensor]:
    """The tensors of a described value that may have been made inside its region."""
    if isinstance(form, Scalar):
        yield from filter(current().backend.is_tensor, (form.value.tensor, form.value.rank))
    elif isinstance(form, Array):
        blur = current().blurred[id(form.value)] if form.number else None
        held = (blur.test, blur.rank) if blur else (None, None)
        yield from filter(current().backend.is_tensor, (form.value, *held))
    elif isinstance(form, Run):
        yield from [*form.value.buffers, form.value.length]
    elif isinstance(form, Node):
        for child in form.children:
            yield from tensors_in(child)
    elif isinstance(form, Options):
        yield from form.tests
        for option in form.forms:
            yield from tensors_in(option)


def interchangeable(first: Any, second: Any) -> bool:
    if first is second:
        return True
    kind = type(first)
    if kind is not type(second):
        return False
    if kind is FunctionType:  # A `def` that ran again, over the same variables.
        return first.__code__ is second.__code__ and _captures(first) == _captures(second)
    if kind is float:
        return repr(first) == repr(second)
    return kind in (int, str, bytes, complex, range) and bool(first == second)


def _captures(function: FunctionType) -> list[int]:
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*map(id, function.__closure__ or ()), *map(id, defaults)]


def is_list(form: Form) -> bool:
    """Whether its length may be traced, as a list's or a deque's may."""
    return isinstance(form, Node) and getattr(form.parts.key, "kind", None) in (list, deque)


def split_tail(form: Node, fixed: int) -> tuple[list[Form], float]:
    """The forms of a list's elements after the first `fixed`, and how many there can be."""
    tail = [expand(c) if type(c.value) is Segment else c for c in form.children[fixed:]]
    elements = [child.element if isinstance(child, Run) else _opened(child) for child in tail]
    return elements, sum(child.capacity if isinstance(child, Run) else 1 for child in tail)


def _opened(form: Form) -> Form:
    """A segment outlives the region that made it, so its form must not hold a tensor itself."""
    if isinstance(form, Node):
        return replace(form, children=list(map(_opened, form.children)))
    if isinstance(form, Options):
        return replace(form, forms=list(map(_opened, form.forms)))
    return describe(form.value, Journal(None)) if type(form) is Same else form


def fixed_length(form: Node) -> int:
    runs = (i for i, c in enumerate(form.children) if type(c) is Run or type(c.value) is Segment)
    return next(runs, len(form.children))


def has_list_tensors() -> bool:
    session = current()
    return session.backend.list_spec(session.scalar_spec(int)) is not None


def is_collection(form: Form) -> bool:
    kind = getattr(form.parts.key, "kind", object) if isinstance(form, Node) else object
    return issubclass(kind, tuple | list | dict | deque)


def alternatives(form: Form) -> list[Form]:
    if type(form.value) is choices.Choice:
        form = expand(form)
    return form.forms if isinstance(form, Options) else [form]


def show(form: Form) -> str:
    """A form in words, for an error message."""
    form = expand(form)
    if isinstance(form, Scalar):
        constant = type(form.value) in numbers.KINDS
        return f"the number {form.value}" if constant else f"a Python {form.kind.__name__}"
    if isinstance(form, Array):
        return f"an array {form.spec} of shape {form.spec.shape}"
    if isinstance(form, Options):
        return " or ".join(map(show, form.forms))
    if isinstance(form, Run):
        return "a traced number of elements"
    if isinstance(form, Node):
        key = form.parts.key
        name = getattr(key, "kind", type(form.value)).__name__
        if name == "dict":
            return f"a dict with keys {list(key.names)}"  # type: ignore[attr-defined]
        if fixed_length(form) < len(form.children):
            return f"a {name} of traced length"
        return f"a {name} of {len(form.children)}" if is_collection(form) else f"a {name}"
    plain = type(form.value) in IMMUTABLE or form.value is UNBOUND
    return repr(form.value)[:60] if plain else f"a {type(form.value).__name__}"
