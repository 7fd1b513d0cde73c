"""One call as `jit` sees it: its framework, its inputs, and a key for everything else."""

import platform
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from stagelift.caching.binding import Binder
from stagelift.compiling.frameworks import Compiler, compiler_for, framework_of, framework_of_value
from stagelift.compiling.modules import call_module
from stagelift.errors import Location, StagingError
from stagelift.identity import Snapshot
from stagelift.identity.forms import digest_of
from stagelift.identity.guards import Read
from stagelift.identity.known_types import class_name
from stagelift.identity.libraries import without_own_wrappers
from stagelift.identity.values import CODE, SCALARS

# Names an object in a way that holds for every call with the same key, in any process.
Handle = tuple[str, int]
Static = frozenset[int | str]  # positions and names of arguments
LRU_CACHE, TF_FUNCTION = "functools._lru_cache_wrapper", "tensorflow.Function"


class Call:
    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], static: Static
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._labelled, self._keywords = Binder(function, ()).bind(args, kwargs)
        self.subject = args[0] if function is call_module else function  # as the user knows it
        fixed = [value for place, value in (*enumerate(args), *kwargs.items()) if place in static]
        self._by_value = set(map(id, _leaves(fixed)))
        given = {id(leaf): leaf for leaf in _leaves([args, kwargs]) if type(leaf) not in SCALARS}
        self._given = given.keys()
        self.framework = next(filter(None, map(_framework_of_array, given.values())), None)
        self.snapshot = self._look()
        if self.framework is None:
            self.framework = self._framework_in_use()
            self.snapshot = self._look() if self.framework else self.snapshot
        self.pinned = self._pinned()
        unreachable = {id(value) for value in self.replaced() if id(value) in self.pinned}
        if constants := unreachable | self._remembered():
            self._by_value |= constants
            self.snapshot = self._look()
            self.pinned = self._pinned()
        self.digest = self.snapshot.call({})

    def _look(self) -> Snapshot:
        return Snapshot(self.function, self._describe, True, self._labelled, self._keywords)

    def _describe(self, value: Any) -> object:
        if id(value) in self._by_value:
            return None
        if framework := framework_of_value(value):
            wanted = self.framework in (None, framework)
            return compiler_for(framework).describe(value) if wanted else None
        if type(value).__module__ != "numpy" or not self.framework or not self.compiler.TAKES_NUMPY:
            return None
        # Code may compute on other NumPy arrays in a precision that the framework lacks, or use
        # them as shapes, so those stay constants.
        is_weights = getattr(value, "ndim", 0) and value.dtype.char in "ef"
        return self.compiler.describe(value) if is_weights or id(value) in self._given else None

    def _framework_in_use(self) -> str | None:
        walker = self.snapshot.walker
        found = {framework_of_value(value) for value in walker.inputs}
        found = found or set(map(framework_of, walker.libraries)) - {None}
        if len(found) > 1 or (not found and walker.guards.volatile):
            raise self.refusal(
                "`jit` compiles with the framework of the arguments, and these show none",
                "pass a JAX, PyTorch or TensorFlow array.",
            )
        return next(iter(found), None)

    def helpers(self, kind: str) -> list[Any]:
        """Those of this class, in an order that is the same for every call with this key."""
        found = (v for v in self.snapshot.walker.opened if class_name(type(v)) == kind)
        return list({id(helper): helper for helper in found}.values())

    def objects(self) -> list[Any]:
        """The instances that a helper may know by identity. A jitted module is new each time."""
        others = {id(self.subject), *map(id, self.inputs)}
        seen = (value for key, (_, value) in self.snapshot.walker.seen.items() if key not in others)
        return [value for value in seen if not isinstance(value, (*CODE, tuple, list, dict, set))]

    def _remembered(self) -> set[int]:
        """The inputs that a helper with a cache of its own captures, and may hold on to."""

        def captured_by(helpers: list[Any]) -> list[Any]:
            return Snapshot(helpers, self._describe).inputs if helpers and self.inputs else []

        compiled = self.helpers(TF_FUNCTION)
        owners = [v for v in self.objects() if _has_method(v, compiled)] if compiled else []
        # A variable is read anew on each call of a compiled function.
        kept = [v for v in captured_by(compiled + owners) if self.compiler.has_stand_in(v)]
        return set(map(id, kept + captured_by(self.helpers(LRU_CACHE))))

    def _pinned(self) -> set[int]:
        """The objects that are also held where no read has seen them, as by a `partial`."""
        walker, pinned = self.snapshot.walker, self._unseen_by(self.reads)
        kept = (walker.seen[key][1] for key in pinned - set(map(id, self.inputs)))
        if not self.inputs or all(isinstance(value, CODE) for value in kept):
            return pinned
        # What was read may be a copy, as `__reduce__` makes. Then a second look finds another.
        again = self._look().walker.guards.reads
        lasting = {id(read.holder) for read in again}
        return self._unseen_by([read for read in self.reads if id(read.holder) in lasting])

    def _unseen_by(self, reads: list[Read]) -> set[int]:
        walker, pinned = self.snapshot.walker, set[int]()
        visits = Counter([*walker.seen, *walker.repeats])
        while True:
            pending, opened = [*self.args, *self.kwargs.values()], set(pinned)
            pending += (value for read in reads for value in values_of(read))
            for value in pending:
                if issubclass(type(value), tuple) and id(value) not in opened:
                    pending += tuple.__iter__(value)
                    opened.update({id(value)} & visits.keys())
            if (found := set(visits - Counter(map(id, pending)))) <= pinned:
                return pinned
            pinned |= found

    @property
    def compiler(self) -> Compiler:
        return compiler_for(self.framework)

    @property
    def inputs(self) -> list[Any]:
        return self.snapshot.inputs

    @property
    def reads(self) -> list[Read]:
        return self.snapshot.walker.guards.reads

    def replaced(self) -> list[Any]:
        return [value for value in self.inputs if self.compiler.has_stand_in(value)]

    def identify(self) -> tuple[str, dict[str, str]]:
        """The key, and what went into it by label."""
        settings = self.compiler.settings() | _machine()
        places = "".join(read.kind[0] for read in self.reads)  # Handles count them.
        key = digest_of(("jit", self.digest.key, list(settings.items()), places), 32)
        return key, self.digest.parts() | settings

    def has_changed(self) -> bool:
        return self._look().digest != self.snapshot.digest

    def handles(self) -> dict[int, Handle]:
        """Of the objects that were there before the call, by their ids."""
        walker = self.snapshot.walker
        opened = {id(value): ("opened", n) for n, value in enumerate(walker.opened)}
        return opened | {key: ("seen", n) for key, (n, _) in walker.seen.items()}

    def resolve(self, handles: Iterable[Handle]) -> list[Any]:
        walker = self.snapshot.walker
        lists = {"seen": [value for _, value in walker.seen.values()], "opened": walker.opened}
        return [
            lists[kind][n] if kind in lists else getattr(self.reads[n], kind) for kind, n in handles
        ]

    def refusal(self, cause: str, remedy: str) -> StagingError:
        code = getattr(without_own_wrappers(self.subject), "__code__", None)
        return StagingError(cause, remedy, [Location.of(code)] if code else [])


def values_of(read: Read) -> tuple[Any, ...]:
    if read.kind in ("item", "attribute"):
        return (read.value,)
    return read.value[1] if read.kind == "entries" else read.value  # type: ignore[no-any-return]


def _has_method(value: object, helpers: list[Any]) -> bool:
    members = (member for base in type(value).__mro__ for member in vars(base).values())
    return not set(map(id, helpers)).isdisjoint(map(id, members))


def _leaves(root: object) -> Iterator[Any]:
    pending, seen = [root], set[int]()
    for value in pending:
        if not isinstance(value, tuple | list | dict):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value


def _framework_of_array(value: object) -> str | None:
    framework = framework_of_value(value)
    return framework if framework and compiler_for(framework).describe(value) else None


@cache
def _machine() -> dict[str, str]:
    """Executables use all of the processor's instructions, and a store may be shared."""
    core = sys.modules.get("numpy._core._multiarray_umath")
    features = (core or sys.modules["numpy.core._multiarray_umath"]).__cpu_features__
    digest = digest_of(sorted(features.items()), 4)
    return {"the processor": f"{sys.platform} {platform.machine()} {digest}"}
