"""What helpers under `lru_cache` or `tf.function` hold: constants to a trace, not in its key."""

import functools
import gc
from collections.abc import Iterable
from typing import Any

from stagelift.compiling.calls import LRU_CACHE, TF_FUNCTION, Call
from stagelift.compiling.frameworks import compiler_for, framework_of, framework_of_value
from stagelift.identity.forms import Detail
from stagelift.identity.graph import GraphWalker


def _memos_of(call: Call) -> list[Any]:
    return [memo for memo in call.helpers(LRU_CACHE) if not framework_of(memo.__module__)]


def _has_traces(function: Any) -> bool:
    """Of a `tf.function`, which has one of its own for each instance that it is a method of."""
    each = function, *function._descriptor_cache.values()
    return any(one.experimental_get_tracing_count() for one in each)


def _table(memo: Any) -> tuple[dict[Any, Any], list[Any]]:
    """The arguments and the results that it holds, which only the garbage collector is shown."""
    parts = gc.get_referents(memo)
    end = max(n for n, part in enumerate(parts) if type(part) is dict and part is not vars(memo))
    table, links = parts[end], parts[1:end]  # With a size limit, each link is a key and a result.
    return table, links[1 :: len(links) // len(table)] if links and table else [*table.values()]


def _walk(values: list[Any], describe: Any = None) -> GraphWalker:
    walker = GraphWalker(Detail.NONE, describe)
    walker.value(values, lenient=True)
    return walker


def _describe_live(framework: str, value: Any) -> object:
    """The program reads such an array, as a PyTorch parameter, anew on every call."""
    compiler = compiler_for(framework)
    is_live = framework_of_value(value) == framework and not compiler.has_stand_in(value)
    return compiler.describe(value) if is_live else None


class Use:
    """Made before a trace, to learn which of the call's memos it turns to."""

    def __init__(self, call: Call) -> None:
        self._call, self._memos = call, _memos_of(call)
        self._before = [(memo.cache_info(), [*_table(memo)[0]]) for memo in self._memos]
        self.numbers: list[int] = []  # of the memos that were used
        self.keys: list[Any] = []  # for which they may have given a result from before the trace
        if any(map(_has_traces, call.helpers(TF_FUNCTION))):
            self.keys.append(tuple(call.objects()))

    def finish(self) -> None:
        for number, (memo, (before, keys)) in enumerate(
            zip(self._memos, self._before, strict=True)
        ):
            if (now := memo.cache_info()) != before:
                self.numbers.append(number)
                self.keys += keys * (now.hits > before.hits)
                if _walk(_table(memo)[1], self._describe_traced).inputs:
                    memo.cache_clear()  # Traced values must not outlive the trace.

    def _describe_traced(self, value: Any) -> bool | None:
        return bool(framework_of_value(value) and self._call.compiler.is_symbolic(value)) or None


class Remembered:
    """What a program assumes of the memos that its trace used."""

    def __init__(self, call: Call, numbers: Iterable[int], keys: Iterable[Any] = ()) -> None:
        self._numbers = list(numbers)
        self._memos = self._chosen(call)
        self._held = [_table(memo)[1] for memo in self._memos]
        self._describe = functools.partial(_describe_live, str(call.framework))
        walker = _walk(self._held, self._describe)
        walker.guards.complete &= not walker.inputs
        self._digest, self._is_untouched = walker.hasher.digest(), walker.guards.compile()
        # A memoized method gives each instance its own result, however alike two instances are.
        arguments = {id(part): part for key in keys if type(key) is tuple for part in key}
        handles = call.handles()
        self.owners = {handles[key]: part for key, part in arguments.items() if key in handles}

    def _chosen(self, call: Call) -> list[Any]:
        memos = _memos_of(call)
        return [memos[number] for number in self._numbers]

    @property
    def is_empty(self) -> bool:
        return not any(self._held)

    def suits(self, call: Call) -> bool:
        found = [*self._chosen(call), *call.resolve(self.owners)]
        return list(map(id, found)) == list(map(id, [*self._memos, *self.owners.values()]))

    def holds(self) -> bool:
        """A memo may gain results, unless it had none: then the program has its own for them."""
        for memo, held in zip(self._memos, self._held, strict=True):
            now = set(map(id, _table(memo)[1]))
            if not now.issuperset(map(id, held)) or (now and not held):
                return False
        if self._is_untouched():
            return True
        return _walk(self._held, self._describe).hasher.digest() == self._digest
