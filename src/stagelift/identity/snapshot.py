"""The digest of a function as it is now, with a quick test of whether that still holds."""

import functools
import importlib.machinery
import itertools
import os
import re
import sys
from collections.abc import Callable, Mapping

from blake3 import blake3

from stagelift.identity.files import file_digest, named_files
from stagelift.identity.forms import IMPORTERS, OBSERVED_BY, Detail, digest_of, encode
from stagelift.identity.graph import GraphWalker
from stagelift.identity.origins import PYTHON, is_users
from stagelift.identity.settings import changed_settings
from stagelift.identity.values import SCALARS, Describe
from stagelift.source.modules import is_installed_file
from stagelift.source.versions import annotations_of

_FORMAT = 1
_ADDRESS = r" at 0x\w+"
# These call the functions that they are given without acting on names or docstrings.
INCURIOUS = {
    *("python", "stagelift", "numpy", "jax", "jaxlib", "torch", "tensorflow"),
    *("flax", "equinox", "optax", "ml_dtypes", "tqdm"),
}


def fingerprint(function: Callable[..., object]) -> str:
    """A digest of what `function` means, with the code, values and files that it reaches."""
    if not callable(function):
        raise TypeError(f"fingerprint takes a function, not {type(function).__name__}")
    call = Snapshot(function).call({})
    return digest_of((call.key, sorted(call.surroundings().items())), 32)


class Snapshot:
    """All that a function depends on, apart from files, at one moment.

    A value for which `describe_input` returns something other than None counts by that
    description, is not read, and is listed in `inputs`. With `bound`, the function's own
    defaults are left out, because every call will be digested with all of its arguments.
    `arguments` and `keywords`, as for `call`, make one call a part of the snapshot.
    """

    def __init__(
        self,
        function: object,
        describe_input: Describe | None = None,
        bound: bool = False,
        arguments: Mapping[str, object] | None = None,
        keywords: frozenset[str] = frozenset(),
    ) -> None:
        self._function, self._describe_input, self._bound = function, describe_input, bound
        self.walker = self._walk(arguments or {}, Detail.NONE, keywords)
        self.digest = self.walker.hasher.digest()

    @property
    def inputs(self) -> list[object]:
        """In an order that is the same for all snapshots with this digest."""
        return self.walker.inputs

    @functools.cached_property
    def is_current(self) -> Callable[[], bool]:
        """A quick test. True means that nothing changed; after False, take a new snapshot."""
        return self.walker.guards.compile()

    def call(
        self, arguments: Mapping[str, object], keywords: frozenset[str] = frozenset()
    ) -> "CallDigest":
        """Digest a call. `arguments` are by label; `keywords` are those that went to `**kwargs`."""
        base, values = self.walker, tuple(arguments.values())
        plain = not keywords and SCALARS.issuperset(map(type, values))
        if plain and OBSERVED_BY.keys().isdisjoint(values):
            return CallDigest(self.digest + encode(values), arguments, base)
        walker = GraphWalker(base.keep, self._describe_input)
        walker.seen_before = base.seen
        walker.keywords |= keywords
        walker.emit(self.digest)
        for label, value in arguments.items():
            walker.part(label, value)
        walker.drain()
        if walker.observed_details() != base.keep or walker.imported_more:
            # Code among the arguments can see details of the function that were left out.
            walker = self._walk(arguments, walker.observed, keywords)
        else:
            _write_names(walker, base)
        return CallDigest(walker.hasher.digest(), arguments, base, walker)

    def _walk(
        self, arguments: Mapping[str, object], keep: Detail, keywords: frozenset[str] = frozenset()
    ) -> GraphWalker:
        function = self._function
        while True:
            walker = GraphWalker(keep, self._describe_input)
            walker.keywords |= keywords
            walker.label = "the function"
            walker.by_version(PYTHON, "builtins", _FORMAT, sys.flags.optimize)
            if self._bound and is_users(function):
                walker.function(function, with_defaults=False)
            else:
                walker.code_or_value(function)
            walker.drain()
            for label, value in arguments.items():
                walker.part(label, value)
            walker.drain()
            # An import can change what was already read, as when it fills a registry.
            if walker.observed_details() == keep and not walker.imported_more:
                _write_names(walker)
                return walker
            keep = walker.observed


def _write_names(walker: GraphWalker, *others: GraphWalker) -> None:
    """Write the names that turn out to matter, now that all the code is known."""
    walkers = (*others, walker)
    curious = any(package.name not in INCURIOUS for w in walkers for package in w.packages)
    # A package may act on the types of a class's fields. These can lead to more classes.
    for cls in itertools.chain(*(w.classes for w in walkers)) if curious else ():
        walker.annotations(cls)
        walker.drain()
    keywords = set().union(*(w.keywords for w in walkers))
    handed_out = set().union(*(w.handed_out for w in walkers))
    exposed = handed_out.union(*(w.open_to_keywords for w in walkers))
    shown = curious or any("repr" in w.words for w in walkers)
    every = curious or Detail.PARAMETERS in walker.keep

    def counts(parameter: str) -> bool:  # A string may name it, as in `static_argnames`.
        return every or parameter in keywords or any(parameter in w.strings for w in walkers)

    names: list[object] = []
    for function, form in (pair for w in walkers for pair in w.functions):
        # Where all of a function's callers are known, their keywords count by position.
        first = 0 if id(function) in exposed else form.own_parameters
        names.append([(i, p) for i, p in enumerate(form.parameters) if i >= first and counts(p)])
        names.append(form.handed_out if curious else [f[0] for f in form.handed_out if shown])
        if id(function) in handed_out and shown:
            described = function.__doc__, re.sub(_ADDRESS, "", str(annotations_of(function)))
            names.append((function.__qualname__, described if curious else None))
    # Two variables with equal values differ once one of them is assigned.
    variables = [variable for w in walkers for variable in w.variables]
    written = set().union(*(w.written for w in walkers))
    walker.emit(names, [(i, variables.index(v)) for i, v in enumerate(variables) if v in written])


class CallDigest:
    """The key of one call, and what went into it."""

    def __init__(
        self, digest: bytes, arguments: Mapping[str, object], *walkers: GraphWalker
    ) -> None:
        self._arguments, self._walkers = arguments, walkers
        first, last = walkers[0], walkers[-1]
        self.words = first.words if first is last else first.words | last.words
        self.libraries = first.libraries if first is last else first.libraries | last.libraries
        self._settings = changed_settings(self.libraries, self.words)
        if self._settings:
            digest += encode(list(self._settings.items()))
        self.key = blake3(digest).hexdigest()

    def uses_packages(self) -> bool:
        return self.imports_by_name() or any(w.packages - {PYTHON} for w in self._walkers)

    def reaches(self, wrapper: object) -> bool:
        return any(id(wrapper) in walker.wrappers for walker in self._walkers)

    def strings(self) -> set[str]:
        found = {value for value in self._arguments.values() if type(value) is str}
        return found.union(*[walker.strings for walker in self._walkers])

    def files(self) -> dict[str, str]:
        """The files that the call's strings and paths name now. They are not in the key."""
        first, last, values = self._walkers[0], self._walkers[-1], self._arguments.values()
        if first is last and not (first.strings or first.paths or str in map(type, values)):
            return {}
        fillers = [value for value in values if type(value) is int or type(value) is str]
        found = named_files(self.strings(), first.paths | last.paths, fillers)
        # A helper under `lru_cache` may have read its variables before anyone was watching.
        return found | self._variables() if "_lru_cache_wrapper" in self.words else found

    def _variables(self) -> dict[str, str]:
        is_asked = not self.words.isdisjoint(("environ", "getenv"))
        names = self.strings() & os.environ.keys() if is_asked else ()
        return {f"variable {n}": digest_of(os.environ[n]) for n in names}

    def imports_by_name(self) -> bool:
        return "sys.modules" in self.words or not self.words.isdisjoint(IMPORTERS)

    def surroundings(self) -> dict[str, str]:
        """The files, environment variables and modules that the call's strings may name."""
        found, strings = self.files() | self._variables(), self.strings()
        for name in filter(str.isidentifier, strings) if self.imports_by_name() else ():
            spec = importlib.machinery.PathFinder.find_spec(name)
            if spec and spec.origin and not is_installed_file(spec.origin):
                found[f"module {name}"] = file_digest(spec.origin)
        return found

    def parts(self) -> dict[str, str]:
        """A short digest of each argument, function, global and package, by its label."""
        parts = {
            label: digest_of(value, 6)
            for label, value in self._arguments.items()
            if type(value) in SCALARS
        }
        for walker in self._walkers:
            parts |= walker.parts
            parts |= {f"the version of `{name}`": version for name, version in walker.packages}
        return parts | self._settings
