"""`for` in the interpreter: what it runs over decides whether it is unrolled or staged."""

import ast
from collections import deque
from types import GeneratorType
from typing import Any

from stagelift.analysis.scopes import walk_scope
from stagelift.runtime import (
    branching,
    failures,
    forms,
    host,
    indexing,
    numbers,
    regions,
    sequences,
    streams,
    tables,
)
from stagelift.runtime.journal import ABSENT, ContentSlot
from stagelift.runtime.session import both, here, is_staged, negate, refuse
from stagelift.staging import generators, protocols
from stagelift.staging.frame import Live
from stagelift.staging.loops import Statement, breaks
from stagelift.staging.trees import is_named_twice, is_temporary, returning

ROLL_ROWS_FROM = 4  # `Backend.roll_from`, where the framework's users expect a loop in the graph
GROW_FROM = 256  # trips from which such a loop is staged even if that makes a list's length traced
STACK_FROM = 9  # trips from which it pays to index a list or an array, rather than unroll
MAX_UNROLLED = 2000  # trips after a traced exit, from an iterator of unknown length
_END = object()


def iterator_for(node: ast.For, items: Any) -> Any:
    """A generator that has a name may be drawn from again, after a loop that leaves early."""
    found = protocols.iterable(items)
    is_new = found is not items
    may_be_visited = type(found) in (GeneratorType, enumerate, protocols.Stepped)
    if may_be_visited and (is_new or not is_named_twice(node.iter, node)):
        if not breaks(node.body) and ast.Return not in map(type, walk_scope(list(node.body))):
            found = generators.exhausted(found)
        elif is_temporary(node.iter) or is_new:
            found = generators.visited(found)
    return found if generators.is_generator(found) else iter(found)


class For(Statement):
    is_rolled = False  # in the graph only for speed

    def loop(self) -> None:
        frame, self.header = self.frame, self.node.target
        if frame.path:
            return self._go_on(frame.held.pop(), self.body())
        operand, iterator = frame.taken()
        if operand is None:
            source = self.node.iter
            items = frame.leaf((source, "items"), lambda r: [returning(r.looped_over(source))])
            iterator = iterator_for(self.node, items)
            frame.note_raised()
        if type(iterator) is generators.Visitor:
            failures.unless_raised(lambda: iterator.visit(self._visited_trip))
            return frame.note_raised()
        go = negate(frame.flag(frame.broke))
        if feed := streams.feed(iterator):
            self._draw(feed, go)
            return self._spoil(iterator)
        cursor = sequences.describe(iterator) if go is True else None
        if cursor is not None:
            if is_staged(cursor.length) or self.options.unroll is False:
                return self._stage(cursor, go)
            if self.was_staged() and self._pays(cursor):
                if self.attempt(lambda: self._stage(cursor, go)):
                    return self._spoil(iterator)
            elif self.roll(iterator, cursor):
                return None
        return self._go_on(iterator, go)

    def _go_on(self, iterator: Any, go: Any) -> None:
        lists = sequences.lists_under(iterator)
        while go is True:
            if (item := self._next(iterator, lists)) is _END:
                return
            self.trips += 1
            go = self._trip(item)
        if go is False:
            return
        self.note_stopped()
        cursor = sequences.describe(iterator)
        if cursor is not None and type(cursor.length) is not int:
            self._stage(cursor, go)
        elif not (cursor and self._pays(cursor) and self.attempt(lambda: self._stage(cursor, go))):
            self._unroll(iterator, cursor is not None)
        self._spoil(iterator)

    def _next(self, iterator: Any, lists: list[Any]) -> Any:
        if self.session.interpret_all and any(map(sequences.has_segment, lists)):
            raise sequences.list_changed()
        return next(iterator, _END)

    def _spoil(self, iterator: Any) -> None:
        for source in sequences.sources(iterator):
            self.session.on_host[id(source)] = source, here()

    def _pays(self, cursor: sequences.Cursor) -> bool:
        if self.options.unroll or cursor.length is None:
            return cursor.length is None
        if cursor.is_counting or cursor.wants_graph:
            return bool(cursor.length >= 2)
        data = all(indexing.is_data(item) for whole in cursor.lists for item in whole)
        return cursor.length >= STACK_FROM and data

    def _trip(self, item: Any) -> Any:
        frame = self.frame
        frame.assign(self.node.target, item)
        frame.note_raised()
        return self.body()

    def _visited_trip(self, item: Any) -> Any:
        self.frame.clear()
        alive = self._trip(item)
        if self.session.journal is not None:  # The generator's regions would carry them all.
            variables = Live(self.frame, [self.node], self.onward)
            for slot in variables.names:
                if variables.need(slot) is regions.Need.DEAD:
                    self.frame.set(slot, ABSENT)
        return numbers.from_test(negate(alive))

    def _stage(self, cursor: sequences.Cursor, go: Any, **settings: Any) -> None:
        size, bound, check = cursor.length, cursor.bound, sequences.unchanged(cursor)
        self.counts = True

        def within(position: Any) -> Any:
            return size is None or branching.truth(position < size)

        def step() -> Any:
            position = self.advance()
            if is_staged(position) and bound is not None:
                position = numbers.Number(position.tensor, int, (0, bound - 1))
                if self.is_rolled:
                    position.table = tables.Table(position.tensor, lambda: range(bound))
            alive = self._trip(cursor.item(position))
            check()
            return both(alive, within(self.counter.get()))

        self.stage(step, both(go, within(0)), bound, exact=type(size) is int, **settings)

    def _draw(self, feed: streams.Feed, go: Any) -> None:
        pending = regions.variable("the next item", ABSENT)
        self.counts, self.pending = True, [pending]

        def pull() -> Any:
            test, token = feed.pull(self.counter.get())
            self.frame.set(pending, token)
            return test

        def step() -> Any:
            item = feed.item(self.advance(), pending.get())
            return branching.conjunction(self._trip(item), pull)

        self.stage(step, branching.conjunction(go, pull), feed.bound)

    def _keep_in_graph(self, iterator: Any, cursor: sequences.Cursor) -> bool:
        def may_promote(key: Any) -> bool:
            grows = cursor.length >= GROW_FROM and forms.has_list_tensors()
            return grows or type(key) is not ContentSlot or type(key.holder) is not list

        staged = self.attempt(lambda: self._stage(cursor, True, may_promote=may_promote))
        if staged:
            self._spoil(iterator)
        return staged

    def roll(self, iterator: Any, cursor: sequences.Cursor) -> bool:
        """Put a long loop over traced state in the graph, if that leaves Python's state alone."""
        frame, session, self.header = self.frame, self.session, self.node.target
        least = ROLL_ROWS_FROM if cursor.wants_graph else session.backend.roll_from
        if type(cursor.length) is not int or cursor.length < least or self.options.unroll:
            return False
        if cursor.wants_graph and cursor.length >= session.backend.roll_from:
            return self._keep_in_graph(iterator, cursor)
        names = {n.id for part in self.node.body for n in ast.walk(part) if type(n) is ast.Name}
        values = [frame.slot(name).get() for name in names]
        if not (cursor.has_rows or host.holds_staged(values, 200)) or not self._pays(cursor):
            return False

        def rolled() -> None:
            session.rolling += 1
            self.is_rolled = True
            try:
                self._stage(cursor, True, may_promote=lambda key: key is self.counter)
            finally:
                session.rolling -= 1
                self.is_rolled = False

        if not self.attempt(rolled, "speed"):
            return False
        if cursor.has_rows:
            self._spoil(iterator)
        else:
            deque(iterator, 0)
        return True

    def _unroll(self, iterator: Any, is_finite: bool) -> None:
        frame = self.frame
        is_finite |= hasattr(iterator, "__length_hint__")
        lists = sequences.lists_under(iterator)
        while (stop := frame.flag(frame.stop)) is not True:
            if stop is False or is_finite:
                item = self._next(iterator, lists)
            else:  # What a generator does on the way to its next item is also guarded.
                box: list[Any] = []
                pull = branching.Inert(lambda box=box: box.append(next(iterator, _END)))  # type: ignore[misc]
                branching.branch(stop, branching.constant(ABSENT), pull)
                item = box[0]
            frame.note_raised()
            if item is _END:
                return
            self.trips += 1
            if self.trips > MAX_UNROLLED and not is_finite:
                raise refuse(
                    f"a loop that a traced value stops draws over {MAX_UNROLLED} items from an "
                    "iterator, which a graph cannot advance",
                    "loop over a `range`, `itertools.count` or an array, or write a `while` loop.",
                )
            frame.guarded(lambda item=item: self._trip(item), [self.node], self.onward)  # type: ignore[misc]
