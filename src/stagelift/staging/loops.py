"""What all loops share in the interpreter, and `while`: Python trips, then one graph loop."""

import ast
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from stagelift.analysis.cfg import Step
from stagelift.runtime import branching, failures, regions
from stagelift.runtime.journal import ABSENT, Slot
from stagelift.runtime.looping import Loop, LoopOptions
from stagelift.runtime.regions import Need
from stagelift.runtime.session import both, here, is_staged, negate
from stagelift.staging.frame import Live
from stagelift.staging.native import has_options

if TYPE_CHECKING:
    from stagelift.staging.interpreter import Interpreter
MAX_CHECKED_TRIPS = 100  # Python trips of a `while` that may each raise on a traced path


def breaks(nodes: Iterable[ast.AST]) -> bool:
    """Whether these hold a `break` out of the loop around them."""
    return any(
        type(node) is ast.Break
        or breaks(
            node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
        )
        for node in nodes
        if not isinstance(node, ast.expr)
    )


class _Carried(Live):
    def __init__(self, loop: "Statement") -> None:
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


class Statement:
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
        frame.note_raised()  # A trip that raised on every path had no chance to.
        variables = Live(frame, node.orelse, lambda: frame.following(node))
        branching.branch(frame.flag(frame.broke), branching.Inert(leave), exhausted, variables)
        return None

    def _only_returns(self) -> bool:
        """Whether every path has left the loop by `return`, so that none goes on after it."""
        frame, test = self.frame, getattr(self.node, "test", None)
        left = frame.stop.get() is True or (type(test) is ast.Constant and bool(test.value))
        if not left or frame.result.get() is ABSENT or self.session.raised.get() is not None:
            return False
        return not breaks(self.node.body)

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
        flags = session.has_effects, session.interpret_all
        records = dict(session.on_host), session.copies[:], dict(session.at_end)
        session.attempts += 1
        try:
            action()
        except Exception:
            session.has_effects, session.interpret_all = flags
            session.on_host, session.copies, session.at_end = records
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


class While(Statement):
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
