"""One call that the interpreter runs: its variables, its exits and the guard that they need.

`break`, `continue`, `return` and a caught `raise` are flags, which may be traced. The user's
expressions and simple statements are compiled one by one as *leaves* over the same cells.
"""

import ast
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from types import CellType, FunctionType
from typing import Any

from stagelift.analysis.cfg import Step
from stagelift.errors import Location
from stagelift.runtime import branching, containers, failures, numbers, regions, text
from stagelift.runtime.journal import ABSENT, UNBOUND, CellSlot, EntrySlot, Slot
from stagelift.runtime.looping import LoopVariables
from stagelift.runtime.regions import Need
from stagelift.runtime.session import Positioned, current, either
from stagelift.source.nesting import define
from stagelift.staging import linking
from stagelift.staging.expressions import Rewriter
from stagelift.staging.plan import Plan
from stagelift.staging.trees import FRAME, LOAD, VALUE, at, hook

Onward = Callable[[], Sequence[Step]]
_MOST_SHOWN = 100  # variables; each leaf takes time for each


def cells_of(holder: Any) -> dict[str, CellType]:
    return dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))


class Frame(Positioned):
    def __init__(self, plan: Plan, holder: Any) -> None:
        self.plan, self.session = plan, current()
        self.cells, self.globals = cells_of(holder), holder.__globals__
        self.node: ast.AST = plan.node  # what is running
        self.stop = regions.variable("an exit", False)  # skips the rest of the block
        self.broke = regions.variable("a `break`", False)  # and also ends the loop
        self.returned = regions.variable("a `return`", False)  # and every other loop
        self.result = regions.variable("the returned value", ABSENT)
        self.exits = self.stop, self.broke, self.returned, self.result
        self.loops: list[ast.AST] = []
        self.catch_sites: list[ast.AST] = []  # the `try` and `with` statements around `node`
        self._slots: dict[str, Slot] = {}

    def location(self) -> Location:
        return self.plan.source.locate(self.node)

    def slot(self, name: str) -> Slot:
        if name not in self._slots:
            key, label = self.plan.mangled(name), f"`{name}`"
            cell = self.cells.get(key)
            slot = CellSlot(cell, None, label) if cell else EntrySlot(self.globals, key, label)
            self._slots[name] = slot
        return self._slots[name]

    def locals(self) -> dict[str, Any]:
        values = {name: CellSlot(cell, None, "").get() for name, cell in self.cells.items()}
        return {name: value for name, value in values.items() if value is not UNBOUND}

    def leaf(
        self, key: Hashable, build: Callable[[Rewriter], list[ast.stmt]], value: Any = None
    ) -> Any:
        plan, key = self.plan, (key, self._for_debugger)
        if (code := plan.leaves.get(key)) is None:
            rewriter = Rewriter(plan, full=True, in_leaf=True)
            body = build(rewriter)
            names = dict.fromkeys(n for n in (*rewriter.names, *self._for_debugger) if n != VALUE)
            shared = [name for name in names if plan.mangled(name) in self.cells]
            scopes = (ast.Nonlocal, shared), (ast.Global, [n for n in names if n not in shared])
            body[:0] = [kind(some, **at(body[0])) for kind, some in scopes if some]
            function = define(getattr(plan.node, "name", "<lambda>"), (VALUE, FRAME), body)
            function.lineno, find = plan.node.lineno, partial(linking.find, sites=rewriter.sites)
            code = plan.leaves[key] = plan.compile(function, map(plan.mangled, shared), find)
        closure = tuple(self.cells[name] for name in code.co_freevars)
        try:
            return FunctionType(code, self.globals, None, None, closure)(value, self)
        except Exception as error:
            # To the leaf, the function's own variable is a free one.
            own = isinstance(error, NameError) and error.name in plan.locals
            if own and "free variable" in text.words_of(error):
                message = f"cannot access local variable {error.name!r} where it has no value"  # type: ignore[attr-defined]
                unbound = UnboundLocalError(message).with_traceback(error.__traceback__)
                unbound.__suppress_context__ = True
                failures.raise_unless_raised(unbound)
            if self.session.raised.get() is None:
                raise
            failures.raise_unless_raised(error)

    @cached_property
    def _for_debugger(self) -> tuple[str, ...]:
        """A leaf has only the variables that it names, but a person may ask for any."""
        wanted = ("bdb" in sys.modules or sys.gettrace()) and len(self.cells) <= _MOST_SHOWN
        return tuple(name for name in self.plan.locals if name in self.cells) if wanted else ()

    def value(self, node: ast.expr) -> Any:
        if type(node) is ast.Constant:
            return node.value
        return self.leaf((node, "value"), lambda r: [ast.Return(r.visit(node), **at(node))])

    def test(self, node: ast.expr, operand: ast.AST | None = None, given: Any = None) -> Any:
        """The truth of a condition, of which all up to `operand` may have been evaluated."""
        if type(node) is ast.Constant:
            return bool(node.value)
        if node is operand:
            return linking.find("truth")(given)

        def build(rewriter: Rewriter) -> list[ast.stmt]:
            rest = _rest_of(node, operand) if operand else node
            return [ast.Return(hook("truth", node, rewriter.condition(rest)), **at(node))]

        return self.leaf((node, "test", operand), build, given)

    def assign(self, target: ast.expr, value: Any) -> None:
        if type(target) is ast.Name:
            return regions.write(self.slot(target.id), value)
        self.watch(target)
        store = ast.Assign([target], ast.Name(VALUE, LOAD, **at(target)), **at(target))
        self.leaf((target, "assign"), lambda r: [r.visit(store)], value)
        return self.adopt_starred([target])

    def adopt_starred(self, targets: list[ast.expr]) -> None:
        """The list that `first, *rest = items` made is new, like any other."""
        if (journal := self.session.journal) is not None:
            for part in (part for target in targets for part in getattr(target, "elts", ())):
                if type(part) is ast.Starred and type(part.value) is ast.Name:
                    journal.adopt(self.slot(part.value.id).get())

    def watch(self, node: ast.AST) -> None:
        """Call before a leaf binds names: a region that another frame opened does not know them."""
        if self.session.journal is not None:
            for name in self.plan.assigned(node):
                self.session.journal.watch(self.slot(name))

    def set(self, slot: Slot, value: Any) -> None:
        if slot.get() is not value:
            if self.session.journal is not None:
                self.session.journal.watch(slot)
            slot.set(value)

    def flag(self, slot: Slot) -> Any:
        return branching.truth(slot.get())

    def clear(self) -> None:
        """Start code that only paths with no exit reach."""
        for slot, value in zip(self.exits, (False, False, False, ABSENT), strict=True):
            self.set(slot, value)
        self.set(self.session.raised, None)

    def note_raised(self) -> None:
        """An exception in flight is an exit from every block and loop."""
        if self.session.raised.get() is not None:
            raised = branching.any_of(test for test, _ in failures.in_flight())
            for slot in (self.stop, self.broke):
                self.set(slot, numbers.from_test(either(self.flag(slot), raised)))

    def guarded(self, action: Callable[[], Any], nodes: Iterable[ast.AST], onward: Onward) -> None:
        """Run `action`, which may assign what `nodes` do, on the paths that have not exited."""
        stop = self.flag(self.stop)
        if stop is False:
            action()
        if type(stop) is bool:
            return

        def skip() -> None:
            for slot in self.exits[:3]:
                if self.flag(slot) is True:
                    self.set(slot, True)

        def go_on() -> None:
            self.clear()
            action()

        branching.branch(stop, branching.Inert(skip), go_on, Live(self, nodes, onward))

    def following(self, node: ast.AST) -> Sequence[Step]:
        graph = self.plan.accesses.graph
        if node in graph.after:
            return [graph.after[node]]
        return graph.first[node].successors if node in graph.first else []

    def destinations(self, onward: Onward) -> list[Step]:
        """Where control can go from here, given the exits so far."""
        graph, raised = self.plan.accesses.graph, self.session.raised.get()
        stop, broke, returned, _ = (slot.get() for slot in self.exits)
        steps: list[Step] = []
        for node in self.catch_sites:
            if final := getattr(node, "finalbody", None):
                steps += [graph.first[final[0]]] if stop is not False or raised is not None else []
            if raised is not None:
                steps += [graph.first[handler] for handler in getattr(node, "handlers", ())]
                steps += [graph.after[node]] if type(node) is ast.With else []
        if type(raised) is not containers.Raised:
            if stop is not True:
                steps += onward()
            if self.loops and stop is not False and broke is not True:
                steps.append(graph.head[self.loops[-1]])
            if self.loops and broke is not False and returned is not True:
                steps.append(graph.after[self.loops[-1]])
        return steps


def _rest_of(node: Any, operand: ast.AST) -> Any:
    if node is operand:
        return ast.Name(VALUE, LOAD, **at(node))
    if type(node) is ast.UnaryOp:
        return ast.UnaryOp(node.op, _rest_of(node.operand, operand), **at(node))
    first = next(i for i, value in enumerate(node.values) if operand in ast.walk(value))
    values = [_rest_of(node.values[first], operand), *node.values[first + 1 :]]
    return ast.BoolOp(node.op, values, **at(node))


class Live(LoopVariables):
    """The variables that some statements assign, and whether later code reads them."""

    def __init__(self, frame: Frame, nodes: Iterable[ast.AST], onward: Onward) -> None:
        self.frame, self.onward = frame, onward
        self.names = {frame.slot(n): n for node in nodes for n in frame.plan.assigned(node)}
        self.slots = [*self.names, *frame.exits]

    def need(self, slot: Slot) -> Need:
        if slot not in self.names:
            return Need.LIVE
        return self.need_before(slot, self.frame.destinations(self.onward))

    def need_before(self, slot: Slot, steps: Sequence[Step]) -> Need:
        plan, name = self.frame.plan, self.names[slot]
        if plan.is_reflective or not plan.accesses.scope.is_local(name):
            return Need.LIVE
        if any(plan.liveness.is_live_before(step, name) for step in steps):
            return Need.LIVE
        return Need.CAPTURED if name in plan.accesses.captured else Need.DEAD
