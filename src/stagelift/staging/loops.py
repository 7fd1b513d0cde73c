"""`while` and `for` in the interpreter: Python trips first, then one loop in the graph."""

import ast
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from stagelift.analysis.cfg import Step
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
from stagelift.runtime.journal import ABSENT, ContentSlot, Slot
from stagelift.runtime.looping import Loop, LoopOptions
from stagelift.runtime.regions import Need
from stagelift.runtime.session import both, here, is_staged, negate, refuse
from stagelift.staging import generators, protocols
from stagelift.staging.expressions import is_temporary, returning
from stagelift.staging.frame import Live
from stagelift.staging.native import has_options

if TYPE_CHECKING:
    from stagelift.staging.interpreter import Interpreter

ROLL_ROWS_FROM = 4  # `Backend.roll_from`, where the framework's users expect a loop in the graph
GROW_FROM = 256  # trips from which such a loop is staged even if that makes a list's length traced
STACK_FROM = 9  # trips from which it pays to index a list or an array, rather than unroll
MAX_UNROLLED = 2000  # trips after a traced exit, from an iterator of unknown length
MAX_CHECKED_TRIPS = 100  # Python trips of a `while` that may each raise on a traced path
_END = object()


def _breaks(nodes: Iterable[ast.AST]) -> bool:
    """Whether these hold a `break` out of the loop around them."""
    return any(
        type(node) is ast.Break
        or _breaks(
            node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
        )
        for node in nodes
        if not isinstance(node, ast.expr)
    )


def iterator_for(node: ast.For, items: Any) -> Any:
    """A generator that has a name may be drawn from again, after a loop that leaves early."""
    found = protocols.iterable(items)
    if type(found) in (GeneratorType, enumerate, protocols.Stepped):
        if not _breaks(node.body) and ast.Return not in map(type, walk_scope(list(node.body))):
            found = generators.exhausted(found)
        elif is_temporary(node.iter) or found is not items:
            found = generators.visited(found)
    return found if generators.is_generator(found) else iter(found)


class _Carried(Live):
    def __init__(self, loop: "_Statement") -> None:
        super().__init__(loop.frame, [*loop.node.body, loop.header], loop.onward)
        self.loop, self.counters = loop, [loop.counter] if loop.counts else []
        self.counters += loop.pending
        self.slots = [*self.slots, *self.counters]

    def need(self, slot: Slot) -> Need:
        unread = slot is self.frame.stop or (slot is self.frame.broke and not self.loop.node.orelse)
        return Need.DEAD if unread else super().need(slot)

    def need_at_start(self, slot: Slot) -> Need:
        if slot not in self.names:
            return Need.LIVE if slot in self.counters else Need.DEAD
        return self.need_before(slot, self.loop.head().successors[:1])


class _Statement:
    header: ast.AST

    def __init__(self, frame: "Interpreter", node: Any) -> None:
        self.frame, self.node, self.session = frame, node, frame.session
        self.counter = regions.variable("the loop's position", 0)
        self.options, self.counts = LoopOptions(), False
        self.trips = 0  # made in Python
        self.pending: list[Slot] = []  # holds the item that a stream gave for the next trip

    def head(self) -> Step:
        return self.frame.plan.accesses.graph.head[self.node]

    def onward(self) -> Sequence[Step]:
        return [self.head()]

    def site(self) -> Any:
        return self.node, here()  # All comprehensions share one node, but not their line.

    def loop(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        frame, node = self.frame, self.node
        if frame.enters(node.orelse):
            return frame.block(node.orelse)
        if has_options(node):
            self.session.loop_options = self.options
            frame.value(node.body[0].value)
            self.options = self.session.loop_options
        frame.loops.append(node)
        try:
            self.loop()
        finally:
            frame.loops.pop()
        frame.node = node
        if self._only_returns():
            frame.set(frame.returned, True)

        def leave() -> None:
            frame.set(frame.stop, frame.returned.get())
            frame.set(frame.broke, frame.returned.get())

        def exhausted() -> None:
            frame.clear()
            frame.block(node.orelse)

        if not node.orelse:
            return leave()
        variables = Live(frame, node.orelse, lambda: frame.following(node))
        branching.branch(frame.flag(frame.broke), branching.Inert(leave), exhausted, variables)
        return None

    def _only_returns(self) -> bool:
        """Whether every path has left the loop by `return`, so that none goes on after it."""
        frame, test = self.frame, getattr(self.node, "test", None)
        left = frame.stop.get() is True or (type(test) is ast.Constant and bool(test.value))
        if not left or frame.result.get() is ABSENT or self.session.raised.get() is not None:
            return False
        return not _breaks(self.node.body)

    def body(self) -> Any:
        """Run the body, and give the test that it has not left the loop."""
        frame = self.frame
        frame.block(self.node.body)
        frame.node = self.node
        frame.set(frame.stop, frame.broke.get())
        return negate(frame.flag(frame.broke))

    def stage(self, step: Callable[[], Any], go: Any, bound: int | None, **settings: Any) -> None:
        limit = self.options.max_iterations
        left: Any = None if limit is None else limit - self.trips
        checked = left is not None and (bound is None or is_staged(left) or left < bound)
        self.counts |= checked
        error = RuntimeError(f"the loop ran past loop_options(max_iterations={limit})")

        def trip() -> Any:
            self.frame.clear()
            more = step()
            loop.may_stop |= self.frame.broke.get() is not False
            if checked:
                failures.fail_if(both(more, branching.truth(self.counter.get() >= left)), error)
            return more

        if checked:
            spent = branching.truth(left <= 0)
            failures.fail_if(both(go, spent), error)
            if spent is True:
                return None
            bound = bound if is_staged(left) else left
        invariants = self.options.invariants
        loop = Loop(trip, _Carried(self), self.site(), bound, invariants=invariants, **settings)
        return loop.run(go)

    def advance(self) -> Any:
        position = self.counter.get()
        self.frame.set(self.counter, position + 1)
        return position

    def attempt(self, action: Callable[[], None], purpose: str = "exit") -> bool:
        """Stage a loop that could also run in Python. Nothing is left of an attempt that fails."""
        session, site = self.session, (self.site(), purpose)
        if site in session.unrolled or session.refusal is not None:
            return False
        state = session.has_effects, session.interpret_all, dict(session.on_host), session.copies[:]
        session.attempts += 1
        try:
            action()
        except Exception:
            session.has_effects, session.interpret_all, session.on_host, session.copies = state
            session.refusal, self.frame.node = None, self.node
            session.unrolled.add(site)
            return False
        finally:
            session.attempts -= 1
        return True

    def was_staged(self) -> bool:
        """Nested loops would be traced twice per level if each made its first trip in Python."""
        session = self.session
        in_loop = any(region.is_loop for region in session.regions)
        return in_loop and (self.site(), "stopped") in session.sightings

    def note_stopped(self) -> None:
        self.session.sightings[self.site(), "stopped"] = 1


class While(_Statement):
    def onward(self) -> Sequence[Step]:
        return self.head().successors

    def _test(self, *taken: Any) -> Any:
        test = self.frame.test(self.node.test, *taken)
        self.frame.note_raised()
        return both(test, negate(self.frame.flag(self.frame.broke)))

    def _trip(self) -> Any:
        if self.counts:
            self.advance()
        alive = self.body()
        if type(self.node.test) is ast.Constant or alive is False:
            return alive
        if alive is True:
            return self._test()

        def test() -> Any:
            self.frame.clear()
            return self._test()

        return branching.conjunction(alive, test, Live(self.frame, [self.header], self.onward))

    def loop(self) -> None:
        frame, self.header = self.frame, self.node.test
        if frame.path:
            go = self._trip()
        else:
            go = self._test(*frame.taken())
            if go is True and (self.options.unroll is False or self.was_staged()):
                if self.attempt(lambda: self.stage(self._trip, True, None)):
                    return
                self.counts = False
        session, checked = self.session, 0
        while go is True:
            self.trips += 1
            checks, go = len(session.failures), self._trip()
            checked += len(session.failures) > checks
            # Perhaps only a traced error ever ends it.
            if go is True and checked == MAX_CHECKED_TRIPS:
                if self.attempt(lambda: self.stage(self._trip, True, None)):
                    return
                checked += 1
        if go is not False:
            self.note_stopped()
            self.stage(self._trip, go, None)


class For(_Statement):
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
            if is_staged(cursor.length):
                return self._stage(cursor, go)
            if self.options.unroll is False:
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
        return numbers.from_test(negate(self._trip(item)))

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
