"""The native form of a function: its own statements, until the first traced condition."""

import ast
import dataclasses
import re
from typing import Any

from stagelift.analysis.scopes import bound_name
from stagelift.staging.expressions import Rewriter
from stagelift.staging.plan import MARK, Plan, Site
from stagelift.staging.trees import STORE, at, changed, hook, suspends

_HANDS_OVER = (ast.If, ast.While, ast.For, ast.With, ast.Try, ast.Match, ast.Assert)
_MARKED = re.compile(rf"""(['"]){MARK}(\w+)\1""")


def has_options(loop: ast.For | ast.While) -> bool:
    function = getattr(getattr(loop.body[0], "value", None), "func", None)
    name = getattr(function, "id", None) or getattr(function, "attr", "")
    return type(loop.body[0]) is ast.Expr and name.endswith("loop_options")


class NativeForm(Rewriter):
    """A *zone* is a run of statements that the interpreter can finish.

    That is the whole function where possible. In a generator, a handler or a `finally` block,
    whose state is in the native frame, each compound statement is a zone of its own.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, full=plan.suspends)
        self._context: Site | None = None  # the open zone, and what is held in it
        self._held = self._outer_held = 0  # the most variables used; those of outer zones
        self._exits = 0

    def function(self, interpreted: bool = False) -> Any:
        plan, node = self.plan, self.plan.node
        place: dict[str, Any] = at(node) | {
            "end_lineno": node.lineno,
            "end_col_offset": node.col_offset,
        }
        anchor = ast.Pass(**place)
        variables = [name for name in (*plan.locals, *plan.free) if name.isidentifier()]
        body: list[ast.stmt]
        if interpreted:
            start = self.site(anchor, Site(plan, None))
            body = [
                ast.Return(hook("interpret", anchor, start, self.cells(anchor, variables)), **place)
            ]
            self.moved += plan.locals
        elif plan.suspends:
            watch = ast.Expr(self.resumed(anchor, ast.Constant(None, **place)), **place)
            body = [watch, *self.block(plan.body)] if plan.declared else self.block(plan.body)
        else:
            self._context = Site(plan, None)
            body = self.block(plan.body)
            if any(isinstance(site.node, ast.stmt) and site.zone is None for site in self.sites):
                cells = self.cells(anchor, [*variables, *map(_held, range(self._held))])
                done: list[ast.stmt] = [ast.Return(None, **place)]
                body = [ast.Try(body, [self._catch(anchor, anchor)], done, [], **place)]
                body.append(ast.Return(hook("resume", anchor, cells), **place))
        # Never run: these keep each variable in the scope that it had.
        unreached: list[ast.stmt] = (
            [ast.Expr(self.cells(anchor, plan.free), **place)] if plan.free else []
        )
        if moved := [name for name in dict.fromkeys(self.moved) if name.isidentifier()]:
            unreached.append(ast.Delete([ast.Name(n, ast.Del(), **place) for n in moved], **place))
        if unreached:
            body.append(ast.If(ast.Constant(False, **place), unreached, [], **place))
        if isinstance(node, ast.Lambda):
            extra: dict[str, Any] = {"type_params": []}
            return ast.FunctionDef("<lambda>", node.args, body, [], **at(node), **extra)
        return changed(node, body=body, decorator_list=[], returns=None)

    @staticmethod
    def _catch(node: Any, action: ast.stmt) -> ast.ExceptHandler:
        return ast.ExceptHandler(
            ast.Constant(MARK + "Handover", **at(node)), None, [action], **at(node)
        )

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for node in statements:
            if self._context is None and isinstance(node, _HANDS_OVER) and not suspends(node):
                result += self._zone(node)
            else:
                result += self.statement(node)
        return result

    def _zone(self, node: ast.stmt) -> list[ast.stmt]:
        mark, self._context = len(self.names), Site(self.plan, None, zone=node)
        body, self._context = self.statement(node), None
        resume = ast.Expr(hook("resume", node, self.cells(node, self.names[mark:])), **at(node))
        return [ast.Try(body, [self._catch(node, resume)], [], [], **at(node))]

    def _outside_zone(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        context, self._context = self._context, None
        held = len(context.held) if context else 0
        self._outer_held += held
        result, self._context = self.block(statements), context
        self._outer_held -= held
        return result

    def statement(self, node: Any) -> list[ast.stmt]:
        if method := getattr(self, f"_on_{type(node).__name__}", None):
            return method(node)  # type: ignore[no-any-return]
        self._exits += isinstance(node, ast.Return | ast.Break)
        return [self.visit(node)]

    def _site(self, node: Any, operand: ast.AST | None = None) -> ast.Constant:
        context = self._context
        assert context is not None
        return self.site(node, Site(self.plan, node, operand, context.zone, context.held))

    def test(self, statement: ast.stmt, node: Any) -> Any:
        if type(node) is ast.Constant:
            return node
        if self._context is None:
            return self.decided(node)
        if type(node) is ast.BoolOp:
            return changed(node, values=[self.test(statement, value) for value in node.values])
        if type(node) is ast.UnaryOp and type(node.op) is ast.Not:
            return changed(node, operand=self.test(statement, node.operand))
        return hook("test", node, self.condition(node), self._site(statement, node))

    def _on_If(self, node: Any) -> list[ast.stmt]:
        test = self.test(node, node.test)
        return [
            changed(node, test=test, body=self.block(node.body), orelse=self.block(node.orelse))
        ]

    def _on_While(self, node: ast.While) -> list[ast.stmt]:
        return [*self._if_bounded(node), *self._on_If(node)]

    def _if_bounded(self, node: Any) -> list[ast.stmt]:
        if self._context is None or not has_options(node):
            return []
        return [ast.Expr(hook("before_loop", node, self._site(node)), **at(node))]

    def _on_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        return [
            changed(node, test=self.test(node, node.test), msg=node.msg and self.visit(node.msg))
        ]

    def _hold(self, node: Any, value: ast.expr) -> ast.expr:
        """Keep `value` where the interpreter can find it, until the caller restores `_context`."""
        if self._context is None:
            return value
        name = _held(self._outer_held + len(self._context.held))
        self._held = max(self._held, self._outer_held + len(self._context.held) + 1)
        self.names.append(name)
        self._context = dataclasses.replace(self._context, held=(*self._context.held, name))
        return ast.NamedExpr(ast.Name(name, STORE, **at(node)), value, **at(node))

    def _on_For(self, node: Any) -> list[ast.stmt]:
        context, before = self._context, self._if_bounded(node)
        source = self.looped_over(node.iter)
        mark, exits, call = len(self.names), self._exits, hook("iterable", node.iter, source)
        if context is not None:
            call = hook("iterate", node.iter, source, self._site(node, node.iter))
        site = self.sites[-1] if context else None
        source = self._hold(node.iter, call) if type(node) is ast.For else source
        target, body = self.visit(node.target), self.block(node.body)
        held, self._context = self._context, context
        after: list[ast.stmt] = []
        if site and held:
            site.has_exit = self._exits > exits
            call.args.append(self.cells(node.iter, () if site.has_exit else self.names[mark:]))
            name = ast.Name(held.held[-1], STORE, **at(node.iter))
            after.append(ast.Assign([name], ast.Constant(None, **at(name)), **at(name)))
        loop = changed(node, target=target, iter=source, body=body, orelse=self.block(node.orelse))
        return [*before, loop, *after]

    _on_AsyncFor = _on_For

    def _on_With(self, node: ast.With) -> list[ast.stmt]:
        mark, context, items = len(self.names), self._context, []
        for item in node.items:
            manager = hook("Managed", item.context_expr, self.visit(item.context_expr))
            target = item.optional_vars and self.visit(item.optional_vars)
            items.append(ast.withitem(self._hold(item.context_expr, manager), target))
        body, self._context = self.block(node.body), context
        return [*self._before_catching(node, mark), changed(node, items=items, body=body)]

    def _before_catching(self, node: ast.stmt, mark: int) -> list[ast.stmt]:
        if self._context is None:
            return []
        names = (name for name in self.names[mark:] if not name.startswith("sl_held"))
        look = hook("before_try", node, self._site(node), self.cells(node, names))
        return [ast.Expr(look, **at(node))]

    def _on_AsyncWith(self, node: ast.AsyncWith) -> list[ast.stmt]:
        return [changed(node, items=list(map(self.visit, node.items)), body=self.block(node.body))]

    def _handler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        self.names += filter(None, [node.name])
        kind = node.type and self.visit(node.type)
        return changed(node, type=kind, body=self._outside_zone(node.body))  # type: ignore[no-any-return]

    def _on_Try(self, node: ast.Try) -> list[ast.stmt]:
        mark, place = len(self.names), at(node)
        body, handlers = self.block(node.body), list(map(self._handler, node.handlers))
        orelse, final = self.block(node.orelse), self._outside_zone(node.finalbody)
        if handlers:
            handlers.insert(
                0, ast.ExceptHandler(hook("ours", node), None, [ast.Raise(**place)], **place)
            )
        if final and self._context is not None:
            final = [ast.If(hook("is_finishing", node), final, [], **place)]
        result = changed(node, body=body, handlers=handlers, orelse=orelse, finalbody=final)
        return [*self._before_catching(node, mark), result]

    def _on_TryStar(self, node: Any) -> list[ast.stmt]:
        blocks = {n: self._outside_zone(getattr(node, n)) for n in ("body", "orelse", "finalbody")}
        return [changed(node, handlers=list(map(self._handler, node.handlers)), **blocks)]

    def _on_Match(self, node: ast.Match) -> list[ast.stmt]:
        subject, cases, context = self.visit(node.subject), [], self._context
        if context is not None:
            subject = hook("subject", node.subject, subject, self._site(node, node.subject))
        if any(case.guard for case in node.cases):
            subject = self._hold(node.subject, subject)
        in_guard = self._context
        for case in node.cases:
            self.mention(case.pattern)
            self.names += filter(None, map(bound_name, ast.walk(case.pattern)))
            self._context = in_guard
            guard, self._context = case.guard and self.test(node, case.guard), context
            cases.append(changed(case, guard=guard, body=self.block(case.body)))
        return [changed(node, subject=subject, cases=cases)]


def _held(number: int) -> str:
    return f"sl_held{number}__"


def readable(form: NativeForm, tree: ast.AST) -> str:
    """The text of a native form, with the runtime's names under `sl` and sites by their line."""

    def name(match: re.Match[str]) -> str:
        if not match[2].isdigit():
            return f"sl.{match[2]}"
        site = form.sites[int(match[2])]
        return f"sl.line({(site.node or form.plan.node).lineno})"

    return _MARKED.sub(name, ast.unparse(tree).replace("def <lambda>", "def lambda_", 1)) + "\n"
