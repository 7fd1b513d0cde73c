"""Runs a function's statements from the first traced condition on, staging what depends on it."""

import ast
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from stagelift.runtime import branching, failures
from stagelift.runtime.journal import ABSENT
from stagelift.runtime.session import NoValue, current, refuse
from stagelift.staging import chains, for_loops, handlers, iterables, loops, patterns
from stagelift.staging.expressions import Rewriter
from stagelift.staging.frame import Frame, Live
from stagelift.staging.plan import Handover, Plan, Site
from stagelift.staging.trees import at, changed

_NOTHING_TO_RUN = (ast.Pass, ast.Global, ast.Nonlocal)


class Interpreter(Frame):
    def __init__(self, plan: Plan, holder: Any) -> None:
        super().__init__(plan, holder)
        # When taking over: the statements still to enter, innermost first, and what they hold.
        self.path: list[ast.AST] = []
        self.held: list[Any] = []
        self.handover: Handover | None = None
        self.on_yield = self.session.on_yield

    def finish(self) -> Any:
        self.block(self.plan.body)
        self.node = self.plan.body[-1]
        if self.flag(self.stop) is False:
            return None
        self.guarded(lambda: self._leave(None), (), list)
        if self.result.get() is ABSENT:
            raise NoValue
        return self.result.get()

    def resume(self, handover: Handover) -> Any:
        site = handover.site
        self.handover, self.path, self.node = handover, [site.node], site.node
        while self.path[-1] is not site.zone and self.path[-1] in self.plan.parents:
            self.path.append(self.plan.parents[self.path[-1]])
        self.held = [self.cells[name].cell_contents for name in reversed(site.held)]
        if site.zone is None:
            return self.finish()
        self.block([site.zone])
        if self.stop.get() is not False and self.session.raised.get() is None:
            raise refuse(
                "a `break`, `continue` or `return` that follows a traced condition leaves a "
                "statement in a generator, an `except` block or a `finally` block",
                "set a flag and act on it outside that block, or return a list.",
            )
        return None

    def enters(self, statements: list[Any]) -> bool:
        """Whether the point of taking over is among `statements`."""
        return bool(self.path) and self.path[-1] in statements

    def taken(self) -> tuple[Any, Any]:
        """The operand that native code stopped at and its value, if this statement is the one."""
        if self.handover is None or self.path:
            return None, None
        handover, self.handover = self.handover, None
        return handover.site.operand, handover.value

    def block(self, statements: list[ast.stmt]) -> None:
        done = statements.index(self.path.pop()) if self.path else 0  # type: ignore[arg-type]

        def run() -> None:
            nonlocal done
            start, done = done, len(statements)  # An exception ends the block.
            for position in range(start, len(statements)):
                self.execute(statements[position])
                self.note_raised()
                if self.stop.get() is not False:
                    done = position + 1
                    return

        # One guard for each stretch between exits, so that regions do not nest ever deeper.
        while done < len(statements) and self.stop.get() is not True:
            self.node = statements[done]
            self.guarded(run, statements[done:], lambda: self.following(statements[done - 1]))
            self.note_raised()

    def execute(self, node: Any) -> None:
        self.node = node
        if self.handover is not None and self.handover.site.operand is node:
            self.taken()  # Native code has run it.
        elif method := _STATEMENTS.get(type(node)):
            method(self, node)
        elif not isinstance(node, _NOTHING_TO_RUN):
            self._simple(node)

    def then(self, node: ast.AST, action: Callable[[], Any]) -> None:
        """The rest of a statement, unless the part that has been evaluated raised."""
        self.note_raised()
        self.guarded(action, [node], lambda: self.following(node))

    def _simple(self, node: Any) -> None:
        self.watch(node)
        if self.session.catchers and self.plan.assigned(node) and (targets := _targets(node)):
            # The value may raise on some paths, which then keep what the targets hold.
            value = self.leaf((node, "new value"), lambda rewriter: _new_value(rewriter, node))
            return self.then(node, lambda: list(map(self.assign, targets, [value] * len(targets))))
        self.leaf(node, lambda rewriter: [rewriter.visit(node)])
        return self.adopt_starred(node.targets if type(node) is ast.Assign else [])

    def arm(self, statements: list[ast.stmt]) -> Callable[[], None]:
        def run() -> None:
            self.block(statements)

        bare = ast.Pass | ast.Break | ast.Continue
        inert = all(isinstance(s, bare) or _returns_constant(s) for s in statements)
        return branching.Inert(run) if inert else run

    def branch(self, node: ast.AST, test: Any, then: Any, otherwise: Any) -> None:
        def run() -> None:
            variables = (
                None if type(test) is bool else Live(self, [node], lambda: self.following(node))
            )
            stay = self._staying_at(node)
            branching.branch(test, stay(then), stay(otherwise), variables)

        self.then(node, run)

    def _staying_at(self, node: ast.AST) -> Callable[[Any], Any]:
        """Errors in merging the arms belong to the line of the branch."""

        def wrap(arm: Callable[[], Any]) -> Any:
            def run() -> None:
                arm()
                self.node = node

            return branching.Inert(run) if type(arm) is branching.Inert else run

        return wrap

    def _if(self, node: ast.If) -> None:
        if self.path:
            return self.block(node.body if self.enters(node.body) else node.orelse)
        if len(chain := chains.of_if(node)) > chains.LONG:
            tests = [partial(self.test, link.test, *self.taken()) for link in chain]
            links = [chains.Link(n, [n.test], t, n.body) for n, t in zip(chain, tests, strict=True)]
            return chains.run(self, links, chain[-1].orelse)
        test = self.test(node.test, *self.taken())
        return self.branch(node, test, self.arm(node.body), self.arm(node.orelse))

    def _assert(self, node: ast.Assert) -> None:
        if sys.flags.optimize:
            return
        test = self.test(node.test, *self.taken())
        failing = changed(node, test=ast.Constant(False, **at(node)))

        def fail() -> None:
            self.leaf(node, lambda rewriter: [rewriter.visit(failing)])

        constant = node.msg is None or type(node.msg) is ast.Constant
        self.branch(
            node, test, branching.constant(None), branching.Inert(fail) if constant else fail
        )

    def _return(self, node: ast.Return) -> None:
        value = node.value and self.value(node.value)
        self.then(node, lambda: self._leave(value))

    def _expression(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Yield | ast.YieldFrom):
            return self._simple(node)
        value = node.value.value and self.value(node.value.value)

        def give() -> None:
            each = iterables.visit if type(node.value) is ast.YieldFrom else None
            stop = branching.truth(each(value, self.on_yield) if each else self.on_yield(value))
            leave = branching.Inert(lambda: self._leave(None))
            self.branch(node, stop, leave, branching.constant(None))

        return self.then(node, give)

    def _leave(self, value: Any) -> None:
        for slot, new in zip(self.exits, (True, True, True, value), strict=True):
            self.set(slot, new)

    def _break(self, node: ast.Break) -> None:
        self.set(self.stop, True)
        self.set(self.broke, True)

    def _continue(self, node: ast.Continue) -> None:
        self.set(self.stop, True)


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.AugAssign | ast.AnnAssign):
        return [node.target] if node.value and type(node.target) is ast.Name else []
    return node.targets if type(node) is ast.Assign else []


def _new_value(rewriter: Rewriter, node: Any) -> list[ast.stmt]:
    value = (
        rewriter.visit(node).value if type(node) is ast.AugAssign else rewriter.visit(node.value)
    )
    return [ast.Return(value, **at(node))]


def _returns_constant(node: ast.stmt) -> bool:
    return type(node) is ast.Return and (node.value is None or type(node.value) is ast.Constant)


_STATEMENTS: dict[type, Callable[[Interpreter, Any], None]] = {
    ast.Expr: Interpreter._expression,
    ast.If: Interpreter._if,
    ast.Assert: Interpreter._assert,
    ast.Return: Interpreter._return,
    ast.Break: Interpreter._break,
    ast.Continue: Interpreter._continue,
    ast.While: lambda frame, node: loops.While(frame, node).run(),
    ast.For: lambda frame, node: for_loops.For(frame, node).run(),
    ast.Try: lambda frame, node: handlers.run_try(frame, node),
    ast.TryStar: lambda frame, node: handlers.run_try_star(frame, node),
    ast.With: lambda frame, node: handlers.run_with(frame, node),
    ast.Match: lambda frame, node: patterns.run_match(frame, node),
}


def interpret(site: Site, holder: Any) -> Any:
    """Run a whole function, whose parameters are bound."""
    frame = Interpreter(site.plan, holder)
    if (journal := frame.session.journal) is not None:
        for name in frame.cells.keys() & site.plan.locals:
            journal.born[id(frame.cells[name])] = frame.cells[name]
        if keywords := site.plan.node.args.kwarg:
            journal.adopt(frame.slot(keywords.arg).get())
    return frame.finish()


def resume(holder: Any) -> Any:
    session = current()
    handover, session.handover = session.handover, None
    handover.__traceback__ = None
    frame = Interpreter(handover.site.plan, holder)
    if handover.site.zone is None or handover.__context__ is None:
        return frame.resume(handover)
    return failures.while_handling(handover.__context__, lambda: frame.resume(handover))
