"""`try` and `with` in the interpreter. An exception on a traced path is state that they read."""

import ast
import contextlib
import dis
import sys
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from stagelift.analysis.scopes import walk_scope
from stagelift.errors import SourceError
from stagelift.runtime import branching, choices, containers, failures, regions
from stagelift.runtime.journal import UNBOUND
from stagelift.runtime.session import NoValue, current, local, negate, refuse
from stagelift.staging import calls, policy, protocols
from stagelift.staging.frame import Live
from stagelift.staging.plan import Handover, Plan, conversion_of

if TYPE_CHECKING:
    from stagelift.staging.interpreter import Interpreter

Action = Callable[[], Any]


def is_ours(error: BaseException | None) -> bool:
    """Whether an exception belongs to tracing, so that no handler of the user's may have it."""
    session = local.session
    if session is None or error is None:
        return False
    if isinstance(error, Handover | NoValue) or error is session.refusal:
        return True
    return session.backend.tracing_fault(error)


def _until_raised(frame: "Interpreter", action: Action) -> None:
    """Run `action`, and go on if every path through it raises what is caught here."""
    try:
        action()
    except NoValue:
        if frame.session.raised.get() is None:
            raise
    frame.note_raised()


def _caught(frame: "Interpreter", raised: containers.Raised, action: Action) -> None:
    frame.clear()
    frame.session.being_handled[id(raised.error)] = raised  # in case it is raised again
    failures.while_handling(raised.error, action)
    frame.session.being_handled.pop(id(raised.error), None)


def run_try(frame: "Interpreter", node: ast.Try) -> None:
    frame.taken()
    if not node.finalbody:
        return _try_except(frame, node)
    try:
        with _catching(frame, node, lambda _: True):
            _until_raised(frame, lambda: _try_except(frame, node))
    except BaseException as error:
        if is_ours(error) and not isinstance(error, NoValue):
            raise
        frame.clear()
        frame.block(node.finalbody)
        if isinstance(error, NoValue):
            raise
        return frame.guarded(lambda error=error: _throw(error), [node], list)  # type: ignore[misc]
    _cleanup(frame, lambda: frame.block(node.finalbody), node)
    return _release(frame)


def _throw(error: BaseException) -> None:
    raise error


@contextlib.contextmanager
def _catching(frame: "Interpreter", node: ast.AST, catches: Any) -> Any:
    frame.catch_sites.append(node)
    try:
        with frame.session.catching(catches):
            yield
    finally:
        frame.catch_sites.pop()


def _cleanup(frame: "Interpreter", action: Action, node: ast.AST) -> None:
    """Run `action` on every path. Unless it exits, the earlier exits then go on."""
    slots = *frame.exits, frame.session.raised
    saved = [slot.get() for slot in slots]
    frame.clear()
    action()
    frame.note_raised()
    frame.guarded(lambda: list(map(frame.set, slots, saved)), (), lambda: frame.following(node))


def _release(frame: "Interpreter") -> None:
    """Exceptions that no handler is left to catch become run-time errors."""
    for test, raised in failures.in_flight():
        if not failures.is_caught(raised.error):
            failures.fail(test, raised.error, raised.location)
            if test is True:
                frame.clear()
                raise NoValue
            _drop(frame, raised)


def _drop(frame: "Interpreter", raised: containers.Raised) -> None:
    slot = frame.session.raised
    rest = [(test, other) for test, other in failures.in_flight() if other is not raised]
    none = negate(branching.any_of(test for test, _ in rest))
    frame.set(slot, choices.Choice([*rest, (none, None)], slot.get()._origin) if rest else None)


def _try_except(frame: "Interpreter", node: ast.Try) -> None:
    if not node.handlers or frame.enters(node.orelse):
        return frame.block(node.orelse if node.handlers else node.body)

    def handler_for(error: BaseException) -> ast.ExceptHandler | None:
        for handler in node.handlers:
            kinds = BaseException if handler.type is None else frame.value(handler.type)
            try:
                raise error
            except kinds:
                return handler
            except BaseException:
                continue
        return None

    def handle(handler: ast.ExceptHandler, error: BaseException) -> None:
        if handler.name:
            regions.write(frame.slot(handler.name), error)
        try:
            frame.block(handler.body)
        finally:
            if handler.name:
                regions.write(frame.slot(handler.name), UNBOUND)

    try:
        with _catching(frame, node, lambda error: handler_for(error) is not None):
            _until_raised(frame, lambda: frame.block(node.body))
    except BaseException as error:
        trace = error.__traceback__
        found = None if is_ours(error) else handler_for(error)
        error.__traceback__ = trace
        if found is None:
            raise
        frame.clear()
        return handle(found, error)
    pending = [(test, raised, handler_for(raised.error)) for test, raised in failures.in_flight()]
    graph, thrown = frame.plan.accesses.graph if pending else None, len(frame.session.thrown)

    def onward() -> list[Any]:
        blocks = [*(handler for _, _, handler in pending if handler), *node.finalbody[:1]]
        later = [graph.first[block] for block in blocks] if graph else []
        return [*frame.following(node), *later]

    frame.catch_sites.append(node)  # Its handlers have yet to read their variables.
    try:
        _until_raised(frame, lambda: frame.block(node.orelse))
        while pending:
            test, raised, found = pending.pop()
            if found is not None:
                frame.node = found
                branching.branch(
                    test,
                    lambda r=raised, h=found: _caught(frame, r, lambda: handle(h, r.error)),  # type: ignore[misc]
                    branching.constant(None),
                    Live(frame, [found], onward),
                )
                _narrow(frame, node, raised, thrown)
    finally:
        frame.catch_sites.pop()
    return None


def _narrow(frame: "Interpreter", node: ast.AST, handled: containers.Raised, since: int) -> None:
    """Forget an exception that no path has any longer, and exits that only it stood for."""
    # What a handler raises from the same line may have been merged with it.
    again = (type(handled.error), handled.location) in frame.session.thrown[since:]
    if type(frame.session.raised.get()) is choices.Choice and not again:
        _drop(frame, handled)
    if frame.session.raised.get() is None and not has_exit(node):
        frame.clear()


def has_exit(node: ast.AST) -> bool:
    return any(isinstance(n, ast.Return | ast.Break | ast.Continue) for n in walk_scope([node]))


def run_try_star(frame: "Interpreter", node: Any) -> None:
    """Runs natively, as one leaf. Python forbids exits from its handlers."""
    if has_exit(node):
        raise refuse(
            "a `try` with `except*` holds an exit and follows a traced condition",
            "move the `try` into a function of its own.",
        )
    frame.watch(node)
    frame.leaf(node, lambda rewriter: [rewriter.visit(node)])


class Managed:
    """A context manager that stays open while its frame is handed over."""

    def __init__(self, manager: Any) -> None:
        self.manager = manager
        self.enter, self.exit = (protocols.special(manager, n) for n in ("__enter__", "__exit__"))
        if self.enter is None or self.exit is None:
            with manager:  # raises Python's own error
                pass

    def __enter__(self) -> Any:
        result = calls.callee(self.enter)()
        if local.session is not None:
            local.session.managers.append(self)
        return result

    def __exit__(self, *info: Any) -> Any:
        session = local.session
        if session is not None:
            if session.handover is not None:
                return False
            self.leave_native()
        leave, self.manager, self.enter, self.exit = self.exit, None, None, None
        return calls.callee(leave)(*info) and not is_ours(info[1])

    def leave_native(self) -> None:
        if self in (managers := current().managers):
            managers.remove(self)

    def swallows(self, error: BaseException) -> bool:
        """Whether `__exit__` may stop this exception."""
        if isinstance(self.manager, contextlib.suppress):
            return isinstance(error, vars(self.manager)["_exceptions"])
        generator = getattr(self.manager, "gen", None)
        if hasattr(generator, "gi_code"):
            return dis.opmap["CHECK_EXC_MATCH"] in generator.gi_code.co_code[::2]  # type: ignore[union-attr]
        return _may_give_true(getattr(self.exit, "__func__", None))

    def ending(self) -> list[Any]:
        """The user's code that runs on the way out: an `__exit__`, or a generator."""
        if hasattr(generator := getattr(self.manager, "gen", None), "gi_code"):
            plan = (None, *generator.gi_code.co_consts)[-1]  # type: ignore[union-attr]
            return plan.body if type(plan) is Plan else []
        function = getattr(self.exit, "__func__", None)
        if (
            type(function) is FunctionType
            and policy.owner_of_function(function) is policy.Owner.USER
        ):
            with contextlib.suppress(SourceError):
                return conversion_of(function).plan.body
        return []


def _only_cleans_up(body: list[Any]) -> bool:
    """Whether a generator does the same after its `yield` with an exception as without."""
    last = body[-1]
    if type(last) is ast.With or (type(last) is ast.Try and not last.handlers):
        return _only_cleans_up(last.body)
    return type(last) is ast.Expr and type(last.value) is ast.Yield


def _may_give_true(function: Any) -> bool:
    if type(function) is not FunctionType or calls.is_framework(function):
        return False
    try:
        body: list[Any] = conversion_of(function).plan.body
    except SourceError:
        return True
    results = [node.value for node in walk_scope(body) if type(node) is ast.Return and node.value]
    return any(type(result) is not ast.Constant or result.value for result in results)


def run_with(frame: "Interpreter", node: ast.With, position: int = 0) -> None:
    if position == len(node.items):
        return frame.block(node.body)
    item, resumed = node.items[position], bool(frame.path)
    frame.taken()
    managed = frame.held.pop() if resumed else Managed(frame.value(item.context_expr))
    value = None if resumed else managed.__enter__()
    managed.leave_native()

    def inside() -> None:
        if item.optional_vars and not resumed:
            frame.assign(item.optional_vars, value)
        run_with(frame, node, position + 1)

    return frame.then(node, lambda: _run_managed(frame, node, managed, inside))


def _run_managed(frame: "Interpreter", node: ast.With, managed: Managed, inside: Action) -> None:
    leave, reusable = managed.exit, not hasattr(managed.manager, "gen")
    ending = managed.ending()
    indifferent = not reusable and bool(ending) and _only_cleans_up(ending)

    def is_shown(error: BaseException) -> bool:
        """Whether this exception may change what the manager does on the way out."""
        minds = managed.swallows(error) or (bool(ending) and not indifferent)
        if minds and not reusable:
            raise refuse(
                f"a {type(error).__name__} that depends on a traced value would reach a "
                "context manager that is a generator, and may change what it does",
                "put all that follows its `yield` in a `finally` block, or use a `try` statement "
                "or a class with `__exit__`.",
            )
        return minds

    def catches(error: BaseException) -> bool:
        if managed.swallows(error):
            return is_shown(error)
        # What it does on the way to a run-time error counts only if it can have an effect.
        return (reusable or indifferent) and ast.Call in map(type, walk_scope(ending))

    try:
        with _catching(frame, node, catches):
            _until_raised(frame, inside)
    except NoValue:
        managed.__exit__(None, None, None)
        raise
    except BaseException:
        if not managed.__exit__(*sys.exc_info()):
            raise
        return frame.clear()
    frame.node = node
    pending = [(test, r) for test, r in failures.in_flight() if is_shown(r.error)]
    others = negate(branching.any_of(test for test, _ in pending))
    variables, thrown = Live(frame, (), lambda: frame.following(node)), len(frame.session.thrown)

    def plainly() -> None:
        _cleanup(frame, lambda: managed.__exit__(None, None, None), node)

    def offer(raised: containers.Raised) -> None:
        def action() -> None:
            stopped = branching.truth(calls.callee(leave)(type(raised.error), raised.error, None))
            branching.branch(stopped, branching.constant(None), lambda: _throw(raised.error))

        _caught(frame, raised, action)

    branching.branch(others, plainly, branching.constant(None), variables)
    for test, raised in pending:
        branching.branch(test, lambda r=raised: offer(r), branching.constant(None), variables)  # type: ignore[misc]
        _narrow(frame, node, raised, thrown)
    return _release(frame)
