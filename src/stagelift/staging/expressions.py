"""Rewrites expressions and simple statements so that they can take traced values.

The light form covers what traced values need outside staged regions. The full form, for code
inside them, also sees every attribute, operator, store and new object. Neither changes the tree.
"""

import ast
import functools
from collections.abc import Callable, Iterable
from typing import Any

from stagelift.analysis.accesses import CONSUMERS, may_stop_drawing, only_iterated
from stagelift.analysis.scopes import bound_name
from stagelift.staging.plan import MARK, Plan, Site
from stagelift.staging.trees import (
    FRAME,
    LOAD,
    at,
    changed,
    function_of,
    hook,
    is_named_twice,
    is_slice,
    is_temporary,
    suspends,
)

_EMIT, _ITEM, _SOURCE = "sl_emit__", "sl_item__", "sl_source__"
_READS_FRAME = frozenset({"super", "locals", "globals", "vars", "dir", "eval", "exec"})
# A graph may know these only when it runs.
_ON_KIND = frozenset({"shape", "get_shape", "ndim", "__class__"})
_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_OPERATORS |= {ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul"}
_OPERATORS |= {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.Invert: "invert"}
_OPERATORS |= {ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_OPERATORS |= {ast.Eq: "eq", ast.NotEq: "ne"}
_DIVISIONS = ast.Div, ast.FloorDiv, ast.Mod
_DEFINITION = frozenset({"__code__", "__defaults__", "__kwdefaults__"})
_RELATIONS = {ast.Is: "is_", ast.IsNot: "is_not", ast.In: "in_", ast.NotIn: "not_in"}


class Rewriter:
    def __init__(self, plan: Plan, full: bool, in_leaf: bool = False) -> None:
        self.plan, self.full, self.in_leaf = plan, full, in_leaf
        self.sites: list[Site] = []
        self.names: list[str] = []  # every name met so far, in order
        self.moved: list[str] = []  # variables that a walrus now binds from inside a thunk
        self._thunks = 0
        self._visitors = _visitors_of(type(self))  # type: ignore[arg-type]

    def visit(self, node: Any) -> Any:
        method = self._visitors.get(type(node))
        return method(self, node) if method else self.inside(node)

    def inside(self, node: Any) -> Any:
        fields = {}
        for name in node._fields:
            value = getattr(node, name, None)
            if type(value) is list:
                fields[name] = [self.visit(v) if isinstance(v, ast.AST) else v for v in value]
            elif isinstance(value, ast.AST) and value._fields:
                fields[name] = self.visit(value)
        return changed(node, **fields)

    def site(self, node: Any, site: Site) -> ast.Constant:
        self.sites.append(site)
        return ast.Constant(f"{MARK}{len(self.sites) - 1}", **at(node))

    def cells(self, node: Any, names: Iterable[str]) -> ast.Lambda:
        """A lambda that is never called: its closure holds the variables."""
        place = at(node)
        # To name either of these would give the function a `__class__` variable.
        wanted = (n for n in names if n not in ("super", "__class__") or n in self.plan.free)
        loads: list[ast.expr] = [ast.Name(name, LOAD, **place) for name in dict.fromkeys(wanted)]
        return function_of((), ast.Tuple(loads, LOAD, **place))

    def thunk(self, node: Any, visit: Callable[[Any], ast.expr] | None = None) -> ast.Lambda:
        self._thunks += 1
        body = (visit or self.visit)(node)
        self._thunks -= 1
        return function_of((), body)

    def made(self, node: Any, value: ast.expr) -> ast.expr:
        # A thunk may turn out to be the arm of a staged branch.
        return hook("made", node, value) if self.full or self._thunks else value

    def _needs_frame(self, *nodes: ast.AST) -> bool:
        """Whether these would mean something else inside a lambda."""
        if self.plan.suspends and any(map(suspends, nodes)):
            return True
        if self.in_leaf or not self.plan.is_reflective:
            return False
        names = {getattr(n, "id", None) for node in nodes for n in ast.walk(node)}
        return not names.isdisjoint(_READS_FRAME - {"super", "globals"})

    def decided(self, node: ast.expr) -> ast.expr:
        """A condition that cannot be staged where it stands."""
        return hook("decided", node, self.condition(node))

    def condition(self, node: Any) -> ast.expr:
        """An expression whose truth alone matters."""
        if type(node) is ast.BoolOp and not self._needs_frame(node):
            return self._chain(node, node.values, self._truth)
        if type(node) is ast.IfExp and not self._needs_frame(node):
            arms = (self.thunk(arm, self._truth) for arm in (node.body, node.orelse))
            return hook("if_", node, self.condition(node.test), *arms)
        return self.visit(node)  # type: ignore[no-any-return]

    def _truth(self, node: Any) -> ast.expr:
        return hook("as_bool", node, self.condition(node))

    def _chain(self, node: ast.BoolOp, values: list[Any], visit: Any) -> ast.expr:
        if len(values) == 1:
            return visit(values[0])  # type: ignore[no-any-return]
        half = len(values) // 2 if len(values) > 8 else 1  # so that a long one does not nest deep
        first = self._chain(node, values[:half], visit)
        rest = self.thunk(values[-1], lambda _: self._chain(node, values[half:], visit))
        return hook("and_" if type(node.op) is ast.And else "or_", node, first, rest)

    def _Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def _Name(self, node: ast.Name) -> ast.expr:
        self.names.append(node.id)
        if self.full and type(node.ctx) is ast.Load:
            return hook("bound", node, node)
        return node

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        if self._needs_frame(*node.values[1:]):
            return self.inside(node)
        return self._chain(node, node.values, self.visit)

    def _IfExp(self, node: ast.IfExp) -> Any:
        if self._needs_frame(node.body, node.orelse):
            return changed(self.inside(node), test=self.decided(node.test))
        test = self.condition(node.test)
        return hook("if_", node, test, self.thunk(node.body), self.thunk(node.orelse))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if type(node.op) is ast.Not:
            return hook("not_", node, self.condition(node.operand))
        if not self.full or type(node.operand) is ast.Constant:
            return self.inside(node)
        return hook("unary", node, self._name_of(node, node.op), self.visit(node.operand))

    @staticmethod
    def _name_of(node: Any, operator: ast.AST, prefix: str = "") -> ast.Constant:
        kind: Any = type(operator)
        return ast.Constant(prefix + (_OPERATORS.get(kind) or _RELATIONS[kind]), **at(node))

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # A long sum nests to the left, deeper than this could recurse.
        while type(chain[-1].left) is ast.BinOp:
            chain.append(chain[-1].left)
        result = self.visit(chain[-1].left)
        watched = any(map(_may_be_singular, chain))
        watched |= any(map(_may_call_numpy, (chain[-1].left, *(link.right for link in chain))))
        for link in reversed(chain):
            right = self.visit(link.right)
            if self.full and len(chain) < 100:
                call = hook("binary", link, self._name_of(link, link.op), result, right)
                result = self.made(link, call)
            elif watched and len(chain) < 100:
                result = hook("watched", link, self._name_of(link, link.op), result, right)
            else:
                result = changed(link, left=result, right=right)
        return result

    def _Compare(self, node: ast.Compare) -> Any:
        kind: Any = type(node.ops[0])
        if len(node.ops) > 1 and not self._needs_frame(*node.comparators[1:]):
            first = self.visit(node.left), self.visit(node.comparators[0])
            names = " ".join(str(self._name_of(node, op).value) for op in node.ops)
            later = map(self.thunk, node.comparators[1:])
            return hook("chained", node, ast.Constant(names, **at(node)), *first, *later)
        displays = any(isinstance(n, ast.Tuple | ast.List) for n in (node.left, *node.comparators))
        if len(node.ops) > 1 or not (self.full or displays or kind in _RELATIONS):
            return self.inside(node)
        operands = self.visit(node.left), self.visit(node.comparators[0])
        if kind in _RELATIONS:
            return hook(_RELATIONS[kind], node, *operands)
        return hook("binary", node, self._name_of(node, node.ops[0]), *operands)

    def resumed(self, node: Any, value: ast.expr) -> ast.expr:
        """A generator can go on in any region, which must see its writes to outer variables."""
        for name in self.plan.declared:
            value = hook("watch", node, value, self.cells(node, [name]))
        return value

    def _Yield(self, node: Any) -> Any:
        return self.resumed(node, self.inside(node))

    def _YieldFrom(self, node: ast.YieldFrom) -> Any:
        source = hook("delegated", node, self.visit(node.value))
        return self.resumed(node, changed(node, value=source))

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        if not (self._thunks or self.in_leaf):
            return self.inside(node)
        self.names.append(node.target.id)
        self.moved.append(node.target.id)
        return hook("assign", node, self.cells(node, [node.target.id]), self.visit(node.value))

    def _Attribute(self, node: ast.Attribute) -> Any:
        value = self.visit(node.value)
        if node.attr in _DEFINITION and type(node.ctx) is not ast.Load:
            value = hook("redefined", node, value)
        if not self.full and (node.attr not in _ON_KIND or type(node.ctx) is not ast.Load):
            return changed(node, value=value)
        if type(node.ctx) is not ast.Load:
            return changed(node, value=hook("target", node, value))
        return hook(
            "attribute", node, value, ast.Constant(self.plan.mangled(node.attr), **at(node))
        )

    def _Subscript(self, node: ast.Subscript) -> Any:
        value, key = self.visit(node.value), self.visit(node.slice)
        if not self.full and type(getattr(key, "value", None)) is str:
            return changed(node, value=value)
        if type(node.ctx) is ast.Load:
            item = hook("getitem", node, value, key)
            return self.made(node, item) if self.full or type(node.slice) is ast.Slice else item
        return changed(node, value=hook("target", node, value), slice=key)

    def _Slice(self, node: ast.Slice) -> Any:
        match node:
            case ast.Slice(ast.Name(start), ast.BinOp(ast.Name(same), ast.Add(), size), None):
                if start == same and not isinstance(size, ast.Call | ast.NamedExpr):
                    return hook("window", node, self.visit(node.lower), self.visit(size))
        parts = (
            part or ast.Constant(None, **at(node)) for part in (node.lower, node.upper, node.step)
        )
        return hook("slice", node, *map(self.visit, parts))

    def _Starred(self, node: ast.Starred) -> Any:
        if type(node.ctx) is ast.Load:
            name = "iterable" if self.full else "spread_out"
            return changed(node, value=hook(name, node, self.visit(node.value)))
        return self.inside(node)

    def _List(self, node: Any) -> Any:
        loads = type(getattr(node, "ctx", LOAD)) is ast.Load
        return self.made(node, self.inside(node)) if loads else self.inside(node)

    _Dict = _Set = _List

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts: list[Any] = list(node.values)
        for i, part in enumerate(parts):
            if type(part) is ast.FormattedValue:
                value = hook("shown", part.value, self.visit(part.value))
                spec = part.format_spec and self.inside(part.format_spec)
                parts[i] = changed(part, value=value, format_spec=spec)
        return hook("as_text", node, changed(node, values=parts))

    def _Interpolation(self, node: Any) -> Any:
        self.mention(node.format_spec)
        return changed(node, value=self.visit(node.value))

    def mention(self, node: ast.AST | None) -> None:
        for part in ast.walk(node) if node else ():
            if type(part) is ast.Name:
                self.names.append(part.id)
            elif type(part) is ast.Nonlocal:
                self.names += part.names

    def _Lambda(self, node: Any) -> Any:
        """An inner function stays as it is, and is converted if it is called."""
        self.mention(node)
        return node

    _TypeAlias = _Lambda

    def _FunctionDef(self, node: Any) -> Any:
        self.names.append(node.name)
        self.mention(node)
        decorators = [hook("callee", d, self.visit(d)) for d in node.decorator_list]
        return changed(node, decorator_list=decorators)

    _AsyncFunctionDef = _ClassDef = _FunctionDef

    def _alias(self, node: ast.alias) -> Any:
        self.names.append(bound_name(node) or "")
        return node

    def _Expr(self, node: ast.Expr) -> Any:
        if type(node.value) is ast.Call:
            return changed(node, value=self._Call(node.value, "callee_for_effect"))
        if type(node.value) is ast.BoolOp and not self._needs_frame(node):
            last, place = node.value.values[-1], at(node)

            def operand(part: Any) -> ast.expr:
                """No value is kept, so the paths need not agree on one."""
                if part is not last:
                    return self._truth(part)
                pair = ast.Tuple([self.visit(part), ast.Constant(False, **place)], LOAD, **place)
                return ast.Subscript(pair, ast.Constant(1, **place), LOAD, **place)

            return changed(node, value=self._chain(node.value, node.value.values, operand))
        return self.inside(node)

    def _AnnAssign(self, node: ast.AnnAssign) -> Any:
        # A function never evaluates its variables' annotations.
        if node.value is None:
            self.mention(node)
            return ast.Pass(**at(node)) if self.in_leaf else node
        return ast.Assign([self.visit(node.target)], self.visit(node.value), **at(node))

    def _Assign(self, node: ast.Assign) -> Any:
        result = self.inside(node)
        unpacks = len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List)
        if unpacks and (self.full or type(node.value) is not ast.Tuple):
            result.value = hook("iterable" if self.full else "spread_out", node.value, result.value)
        return result

    def _AugAssign(self, node: ast.AugAssign) -> Any:
        if not self.full or type(node.target) is not ast.Name:
            return self.inside(node)
        old, name = self.visit(changed(node.target, ctx=LOAD)), self._name_of(node, node.op)
        new = hook("in_place", node, name, old, self.visit(node.value))
        return ast.Assign([node.target], self.made(node, new), **at(node))

    def _Call(self, node: ast.Call, resolver: str = "callee") -> Any:
        name, first = getattr(node.func, "id", None), node.args[0] if node.args else None
        if name in _READS_FRAME or (name == "type" and len(node.args) == 3):
            return self._frame_call(node, name)
        mark = len(self.names)
        function = hook(resolver, node.func, self.visit(node.func))
        consumes = name in CONSUMERS and type(first) is ast.GeneratorExp and self._can_stage(first)
        draws, iterated = may_stop_drawing(node), only_iterated(node)

        def argument(given: Any) -> Any:
            if consumes and given is first:
                return self.visitor(given, not draws) if self.full else self.inline(given)
            if given not in iterated:
                return self.visit(given)
            return self.drawn(given, False) if draws else self.looped_over(given)

        arguments = list(map(argument, node.args))
        keywords = [self.visit(keyword) for keyword in node.keywords]
        call = changed(node, func=function, args=arguments, keywords=keywords)
        return (
            self._staged_or(node, call, mark)
            if consumes and not self.full
            else self.made(node, call)
        )

    def drawn(self, node: Any, to_the_end: bool) -> Any:
        """The items of a loop, where nothing can draw from them after it."""
        is_range = getattr(getattr(node, "func", None), "id", None) == "range"
        wanted = (to_the_end or is_temporary(node)) and not is_range and not is_slice(node)
        return hook("visited", node, self.visit(node)) if wanted else self.looped_over(node)

    def looped_over(self, node: Any) -> Any:
        if not is_slice(node):
            return self.visit(node)
        return self.made(node, hook("rows", node, self.visit(node.value), self.visit(node.slice)))

    def _frame_call(self, node: ast.Call, name: str) -> Any:
        place, first = at(node), self.plan.first_parameter
        self.names.append(name)
        call = changed(self.inside(changed(node, func=ast.Constant(None))), func=node.func)
        if name == "exec":
            call.func = hook("outside_regions", node, node.func)
        if name == "super" and not node.args and first and "__class__" in self.plan.free:
            self.names += ["__class__", first]
            if self.in_leaf or self._thunks:
                call.args = [ast.Name(n, LOAD, **place) for n in ("__class__", first)]
        elif name in ("locals", "vars", "dir") and not node.args:
            frame = ast.Name(FRAME, LOAD, **place) if self.in_leaf else ast.Constant(None, **place)
            return hook("without_ours", node, node.func, call, frame)
        elif (
            name in ("eval", "exec") and len(node.args) == 1 and self.in_leaf and not node.keywords
        ):
            frame = ast.Name(FRAME, LOAD, **place)
            call.args.append(ast.Starred(hook("namespaces", node, frame), LOAD, **place))
        return call

    def _can_stage(self, node: Any) -> bool:
        """A closure made in a comprehension must share one variable with all of its trips."""
        parts = list(ast.walk(node.elt))
        used_at_once = {part.func for part in parts if type(part) is ast.Call}
        used_at_once |= {p.value for p in parts if type(p) is ast.keyword and p.arg == "key"}
        kept = (part for part in parts if type(part) is ast.Lambda and part not in used_at_once)
        late = type(node.elt) is ast.GeneratorExp or any(kept)
        return not late and not self._needs_frame(node)

    def _staged_or(self, node: Any, inline: ast.expr, mark: int) -> ast.expr:
        place, site = at(node), self.site(node, Site(self.plan, node))
        staged = hook("staged", node, site, self.cells(node, self.names[mark:]))
        either = ast.BoolOp(ast.Or(), [staged, ast.Tuple([inline], LOAD, **place)], **place)
        return ast.Subscript(either, ast.Constant(0, **place), LOAD, **place)

    def _ListComp(self, node: ast.ListComp) -> Any:
        mark = len(self.names)
        if not self._can_stage(node):
            return self.inline(node)
        if self.full:
            return self.made(node, hook("collect", node, self.visitor(node, True)))
        return self._staged_or(node, self.inline(node), mark)

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        mark, inline = len(self.names), self.inline(node)
        if not self._can_stage(node) or suspends(node):
            return inline
        site = self.site(node, Site(self.plan, node))
        return hook("expression", node, inline, site, self.cells(node, self.names[mark:]))

    def inline(self, node: Any) -> Any:
        """A comprehension that Python runs."""
        return self.made(node, self.inside(node))

    def _SetComp(self, node: Any) -> Any:
        return self.inline(node)

    _DictComp = _SetComp

    def _comprehension(self, node: ast.comprehension) -> Any:
        source = self.looped_over(node.iter)
        source = source if node.is_async else hook("iterable", node.iter, source)
        tests = [self.decided(test) for test in node.ifs]
        return changed(node, target=self.visit(node.target), iter=source, ifs=tests)

    def visitor(self, node: Any, to_the_end: bool = False) -> ast.expr:
        """A comprehension as a function that gives each item to a callback, until it says stop."""
        place, first = at(node), node.generators[0]

        def source(clause: ast.comprehension) -> ast.expr:
            return self.drawn(clause.iter, to_the_end and not is_named_twice(clause.iter, node))  # type: ignore[no-any-return]

        at_once = source(first)  # as Python evaluates it, before the call's other arguments
        self._thunks += 1
        body: ast.expr = ast.Call(
            ast.Name(_EMIT, LOAD, **place), [self.visit(node.elt)], [], **place
        )
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = hook("when", test, self.condition(test), function_of((), body))
            if type(clause.target) is ast.Name:
                step = function_of([clause.target.id], body)
            else:
                item = ast.Tuple([ast.Name(_ITEM, LOAD, **place)], LOAD, **place)
                once = ast.ListComp(body, [ast.comprehension(clause.target, item, [], 0)], **place)
                step = function_of(
                    [_ITEM], ast.Subscript(once, ast.Constant(0, **place), LOAD, **place)
                )
            items = ast.Name(_SOURCE, LOAD, **place) if clause is first else source(clause)
            body = hook("each", clause.iter, items, step)
        self._thunks -= 1
        visitor = hook("Visitor", node, function_of([_EMIT], body))
        return ast.Call(function_of([_SOURCE], visitor), [at_once], [], **place)


def _may_be_singular(node: ast.BinOp) -> bool:
    """Whether it may divide by zero, or take a root."""
    if type(node.op) is ast.Pow:
        constant = node.right.operand if type(node.right) is ast.UnaryOp else node.right
        return type(getattr(constant, "value", None)) is float
    return type(node.op) in _DIVISIONS and type(node.right) is not ast.Constant


def _may_call_numpy(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name("np" | "numpy" | "onp"))):
            return True
    return False


@functools.cache
def _visitors_of(rewriter: Any) -> dict[type, Callable[[Rewriter, Any], Any]]:
    """The method `_Name` handles `ast.Name`, and so on."""
    names = (name[1:] for name in dir(rewriter) if name[1:2].isupper() or name in _LOWERCASE)
    return {getattr(ast, n): getattr(rewriter, f"_{n}") for n in names if hasattr(ast, n)}


_LOWERCASE = "_alias", "_comprehension"
