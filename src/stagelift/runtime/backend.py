"""The protocol through which a framework plugs in. A back end supplies primitives only."""

import functools
import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

Tensor = Any
Tensors = list[Tensor]


class Spec(NamedTuple):
    """The type of a tensor. Dtypes are NumPy's names, such as "float32"."""

    shape: tuple[Any, ...]  # a size that is not an int is known only when the graph runs
    dtype: Any
    weak: bool = False  # takes the dtype of the other operand, as a Python number does
    placement: Any = None  # how it lies on devices, which only the back end reads

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Parts(NamedTuple):
    """One level of a container. Two with equal keys have the same structure."""

    key: Hashable
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


class Graph(ABC):
    """A traced function from tensors to tensors. It may capture tensors of the outer trace."""

    @abstractmethod
    def __call__(self, inputs: Tensors) -> Tensors:
        """Add the operations to the current trace, without running the user's Python again."""


@dataclass(eq=False)
class Body:
    """An arm or a trip: `graph` on the first `reads` inputs, then `finish` on what that gives.

    A back end can just call it, or go on building in `graph`, which nothing else will use.
    """

    graph: Graph | None
    finish: Callable[[Tensors], Tensors]  # given the inputs themselves if there is no graph
    reads: int = 0

    def __call__(self, inputs: Sequence[Tensor] = ()) -> Tensors:
        if self.graph is None:
            return self.finish(list(inputs))
        return self.finish(self.graph(list(inputs[: self.reads])))


class Rows(NamedTuple):
    """The items of a value that a `for` loop can run over."""

    length: Any  # an int or a 0-d tensor
    item: Callable[[Any], Any]  # takes an int or a 0-d tensor that is in range


class Source(ABC):
    """An iterator that the graph advances."""

    @abstractmethod
    def advance(self) -> tuple[Tensor, Callable[[], Tensors]]:
        """The test that there was an item, and a function that gives its tensors if so."""

    @abstractmethod
    def build(self, tensors: Tensors) -> Any:
        """The item that is made of these tensors."""


class Backend(ABC):
    name: str
    packages: frozenset[str]  # top-level packages whose code is called as it is
    default_dtypes: Mapping[type, str]  # for Python's bool, int and float
    calls_host = True  # whether `host_call` works
    roll_from = 32  # trips from which a loop with no traced exit is put in the graph, for speed
    skips_untaken = False  # whether `cond` and `while_loop` never run a path that is not taken
    stops_at_failure = False  # whether `stop_if` works; if not, `check` is used
    slices_by_data = False  # whether a slice of a tensor may have traced bounds
    takes_segments = False  # whether `call` deals with any list of traced length, or only its own
    composites: tuple[type, ...] = ()  # immutable values that `split` takes apart
    references: tuple[type, ...] = ()  # variables that are not tensors: `snapshot` reads them
    tree_functions: tuple[Any, ...] = ()  # that only hand on a tree's leaves, of whatever type
    bookkeeping: frozenset[str] = frozenset()  # attributes whose old value does on every path
    streams: tuple[type, ...] = ()  # iterables that `source` opens

    @abstractmethod
    def is_tracing(self) -> bool:
        """Asked on every call of a converted function, so it must be quick."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def is_traced(self, value: object) -> bool:
        """Whether `value` is a tensor, or a symbolic size, known only when the graph runs."""

    @abstractmethod
    def spec(self, tensor: Tensor) -> Spec:
        """The type of a tensor, or of the tensor that a NumPy value would become."""

    @abstractmethod
    def convert(self, value: Any, spec: Spec) -> Tensor:
        """Cast a tensor or NumPy value to `spec`, or fill `spec` with a Python number."""

    @abstractmethod
    def common_spec(self, first: Spec, second: Spec) -> Spec | None:
        """The type that holds both, or None where the shapes do not allow one."""

    @abstractmethod
    def apply(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        """Call the function with this NumPy name. Raise NotImplementedError if there is none.

        The runtime gives the operands of arithmetic, comparisons and `where` one dtype.
        """

    @abstractmethod
    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        """Row `index` of `tensor`. An index out of range may give any row, but must not fail."""

    @abstractmethod
    def put(self, tensor: Tensor, index: Tensor, row: Tensor) -> Tensor:
        """A copy of `tensor` with row `index` replaced. An index past the end changes nothing."""

    @abstractmethod
    def trace(self, function: Callable[[Tensors], Tensors], inputs: Sequence[Spec]) -> Graph:
        """Call `function` exactly once, on new tensors of these types, and record it."""

    @abstractmethod
    def cond(self, test: Tensor, then: Body, otherwise: Body) -> Tensors:
        """Both functions give the same types, and may be called any number of times."""

    @abstractmethod
    def while_loop(self, body: Body, state: Tensors, bound: int | None) -> Tensors:
        """Run `while state[0]: state = body(state)`. `bound` is a known limit on the trips."""

    @abstractmethod
    def host_call(
        self,
        function: Callable[..., Sequence[Any]],
        active: Tensor,
        operands: Tensors,
        results: Sequence[Spec],
        pure: bool,
    ) -> Tensors:
        """Call `function` on NumPy operands where `active`; in program order unless `pure`."""

    @abstractmethod
    def check(
        self, code: Tensor, operands: Tensors, reports: Sequence[Any], outputs: Tensors
    ) -> Tensors:
        """Fail at run time unless `code` is 0; otherwise give `outputs`.

        `reports[code - 1]` is a `failures.Report`: its `text` is the message without run-time
        values, and calling it on the NumPy operands gives the whole message.
        """

    @abstractmethod
    def tracing_fault(self, error: BaseException) -> bool:
        """Whether `error` says that a traced value was used where a concrete one is needed."""

    # The rest have defaults.

    def repeat(self, body: Body, state: Tensors, trips: int) -> Tensors:
        """A `while_loop` that is known to run exactly `trips` times."""
        return self.while_loop(body, state, trips)

    def prefers_select(self, arms: Sequence[Graph], results: Sequence[Spec]) -> bool:
        """Whether running both arms and selecting is safe, and faster than `cond`."""
        return False

    def speculate(self, arm: Graph, test: Tensor, taken_if: bool) -> Tensors:
        """Run an arm of a select, so that it adds nothing to a gradient where it is not taken."""
        return arm([])

    def as_operand(self, scalar: Tensor, other: Tensor | None) -> Tensor:
        """A promoted number, ready to combine with `other` as a Python number would."""
        return scalar

    def snapshot(self, tensor: Tensor) -> Tensor:
        """What `tensor` holds now, as Python would read it: later writes do not reach it."""
        return tensor

    def detached(self, tensor: Tensor, by_item: bool) -> Tensor:
        """A float that leaves a tensor, by `item` or by `float`, with eager's gradient: none."""
        return tensor

    def steep(self, python: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """The user's `/`, or `**` by a float: its slope may be infinite, and its result unused."""
        return python(left, right)

    def distinct(self, tensor: Tensor) -> Tensor:
        """An equal tensor that is another object, if operations can hand back their operands."""
        return tensor

    def stretched(self, first: Spec, second: Spec, in_loop: bool, trips: int | None) -> Spec | None:
        """A type with a size that varies, for two that have no `common_spec`."""
        return None

    def bounds(self, scalar: Tensor) -> tuple[float, float]:
        return -math.inf, math.inf

    def on_symbols(self, builtin: Any, arguments: Sequence[Any]) -> Any:
        """A builtin's result where it can stay a symbolic size; else NotImplemented."""
        return NotImplemented

    def getitem(self, tensor: Tensor, key: Any) -> Any:
        """`tensor[key]`, with stand-ins in `key`. NotImplemented leaves it to the runtime."""
        return NotImplemented

    def setitem(self, tensor: Tensor, key: Any, value: Any) -> Any:
        return NotImplemented

    def numpy(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        """A user's call of a NumPy function, whose operands may be of any mix of types."""
        return self.apply(function, *arguments, **options)

    def window(self, tensor: Tensor, start: Tensor, size: int, axis: int) -> Tensor:
        """`size` entries along `axis`, from a traced `start`. It must not fail out of range."""
        index = self.spec(start)
        last = self.convert(self.spec(tensor).shape[axis] - size, index)
        start = self.apply("minimum", self.apply("maximum", start, self.convert(0, index)), last)
        steps = self.convert(np.arange(size), index._replace(shape=(size,)))
        return self.numpy("take", tensor, self.apply("add", steps, start), axis=axis)

    def length(self, tensor: Tensor) -> Any:
        """The size of the first axis: an int, or a 0-d tensor where it is not known yet."""
        return len(tensor)

    def rows(self, value: Any) -> Rows | None:
        """For a value whose loops belong in the graph. By default a tensor's rows are `take`n."""
        return None

    def source(self, stream: Any) -> Source:
        """Start to iterate over one of `streams`."""
        raise NotImplementedError

    def list_spec(self, row: Spec) -> Spec | None:
        """The type of a tensor that holds any number of rows, if the framework has one.

        `convert` makes an empty one from 0, `take` reads it, and `put` at its end lengthens it.
        """
        return None

    def stop_if(self, test: Tensor | bool, message: str) -> None:
        """Fail at run time if `test` holds: after every earlier effect, and before any later.

        The message may show traced values: see `text.take_apart` and `text.without_values`.
        """
        raise NotImplementedError

    def attribute(self, tensor: Tensor, name: str) -> Any:
        """An attribute that converted code reads from a traced tensor."""
        return getattr(tensor, name)

    def rejects_none(self, error: BaseException) -> bool:
        """Whether `error` says that an operand is None, which it may be on some paths only."""
        return False

    def storage(self, value: Any) -> Any:
        """The list or dict behind one of the framework's wrappers; otherwise `value`."""
        return value

    def manages(self, value: object) -> bool:
        """Whether what the framework writes to `value` while tracing stands on every path."""
        return False

    def as_shown(self, array: Any, spec: Spec) -> Any:
        """A NumPy array that prints as the framework's eager tensor would."""
        return array

    def split(self, value: object) -> Parts | None:
        """The parts of an immutable container of the framework's own."""
        return None

    def state_of(self, value: object) -> Sequence[Any]:
        """The mutable objects inside `value` that the framework's own code may write to."""
        return ()

    def excludes(self, function: Any) -> bool:
        """Whether the framework's own mark says not to convert `function`."""
        return False

    def converts(self, function: FunctionType) -> bool:
        """Whether one of the framework's own functions leads to the user's, and is converted."""
        return False

    def callee(self, function: Any, resolve: Callable[[Any], Any]) -> Any:
        """What to call in place of a method or a callable object; None for the usual choice."""
        return None

    def enter(self, run: Callable[..., Any], function: Any, arguments: Any, options: Any) -> Any:
        """Call a converted `function` for the framework, through `run(function, *rest)`."""
        return run(function, arguments, options)

    def call(self, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Make a call that converted code makes to the framework."""
        return function(*arguments, **options)

    def adapt_module(self, module: Any, convert: Callable[[Any], Any]) -> Any:
        """What `convert` gives for one of the framework's modules; None for anything else."""
        return None

    def transforms(self, function: Any) -> bool:
        """Whether the framework's `function` only calls its first argument, as `vmap` does."""
        return False

    def adapt(self, callee: Any, convert: Callable[[Any], Any]) -> Any:
        """A stand-in for one of the framework's callables that converts the user code inside."""
        return callee


# A back end loads only once the user has imported its framework, which is its key here and the
# name of its entry point.
_BUILT_IN = {n: f"stagelift.backends.{n}.backend:BACKEND" for n in ("jax", "torch", "tensorflow")}
ENTRY_POINTS = "stagelift.backends"
_backends: list[Backend] = []
by_name: dict[str, Backend] = {}
_modules_seen = 0


def register_backend(backend: Backend) -> None:
    """Make `backend` stage converted code whenever its framework is tracing.

    It is asked before those that are known already, and replaces one of the same name.
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend takes an instance of Backend, not {backend!r}")
    _backends[:] = [backend, *(other for other in _backends if other.name != backend.name)]
    by_name[backend.name] = backend


def tracing_backend() -> str | None:
    """The name of the back end whose framework is tracing."""
    for backend in _backends:
        if backend.is_tracing():
            return backend.name
    if len(sys.modules) == _modules_seen:
        return None
    return next((backend.name for backend in _load_backends() if backend.is_tracing()), None)


# What `torch.compiler.assume_constant_result` sets: Dynamo calls this rather than reading it.
tracing_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def adapt_module(module: Any, convert: Callable[[Any], Any]) -> Any:
    if type(module) is FunctionType:
        return None
    backends = itertools.chain(list(_backends), _load_backends())
    adapted = (backend.adapt_module(module, convert) for backend in backends)
    return next((found for found in adapted if found is not None), None)


def _load_backends() -> Iterator[Backend]:
    """Load one at a time, so that a trace by a built-in one never waits for the search."""
    global _modules_seen
    for find in (_BUILT_IN.items, _installed):
        for framework, place in find():
            if framework in sys.modules:
                backend = resolve_name(place)
                if not isinstance(backend, Backend):
                    raise TypeError(f"the entry point {place} is not an instance of Backend")
                if backend.name not in by_name:
                    by_name[backend.name] = backend
                    _backends.append(backend)
                    yield backend
    _modules_seen = len(sys.modules)


@functools.cache
def _installed() -> list[tuple[str, str]]:
    from importlib.metadata import entry_points  # slow to import

    return [(point.name, point.value) for point in entry_points(group=ENTRY_POINTS)]
