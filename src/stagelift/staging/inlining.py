"""The native form as it is compiled: the commonest hooks are skipped for plain Python values."""

import ast
from typing import Any

from stagelift.staging.native import NativeForm
from stagelift.staging.plan import MARK
from stagelift.staging.trees import LOAD, STORE, at, changed, hook

_ON_SCALARS = frozenset({"abs", "int", "float", "bool", "round", "min", "max", "range", "str"})
_ON_CONTAINERS = frozenset({"len", "isinstance"})
_METHODS = frozenset({"append", "pop", "add", "get", "items", "keys", "values", "setdefault"})


def _is_small(node: Any, subscripts: int = 1) -> bool:
    """Whether an expression is cheap to write twice, and runs no code that could tell."""
    while type(node) is ast.Attribute:
        node = node.value
    if type(node) is ast.Subscript:
        return subscripts > 0 and _is_small(node.value, subscripts - 1) and _is_flat(node.slice)
    return type(node) is ast.Name


def _is_flat(node: Any) -> bool:
    if type(node) is ast.BinOp:
        return _is_simple(node.right) and (_is_simple(node.left) or _is_flat(node.left))
    return _is_simple(node.operand if type(node) is ast.UnaryOp else node)


def _is_simple(node: Any) -> bool:
    return type(node) is ast.Name or type(node) is ast.Constant


def _may_make_stand_in(node: ast.stmt) -> bool:
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
        return False
    makers = ast.Call | ast.IfExp | ast.BoolOp | ast.comprehension
    return node.value is not None and any(isinstance(n, makers) for n in ast.walk(node.value))


class InlinedForm(NativeForm):
    _deferred = 0  # inside a comprehension, which can bind no temporary and may run in a region

    @property
    def _may_inline(self) -> bool:
        return not (self.full or self._deferred or self._thunks)

    def _kept(self, value: Any, name: str = "sl_kept__") -> tuple[ast.expr, ast.expr]:
        """An expression that evaluates `value`, and one that gives its result again."""
        if _is_simple(value):
            return value, value
        place = at(value)  # One name serves, as it is read again before it is bound again.
        target = ast.Name(name, STORE, **place)
        return ast.NamedExpr(target, value, **place), ast.Name(name, LOAD, **place)

    @staticmethod
    def _quick(node: Any, checks: list[tuple[Any, str]], fast: Any, slow: Any) -> ast.expr:
        """`fast` if each value's type is in the set that is named, and otherwise `slow`."""
        place = at(node)
        tests: list[ast.expr] = [
            ast.Compare(
                hook("type", node, value),
                [ast.In()],
                [_shared(node, kinds)],
                **place,
            )
            for value, kinds in checks
        ]
        test = tests[0] if len(tests) == 1 else ast.BoolOp(ast.And(), tests, **place)
        return ast.IfExp(test, fast, slow, **place)

    def _three_way(self, value: Any, if_true: Any, if_false: Any, otherwise: Any) -> ast.expr:
        place, (first, again) = at(value), self._kept(value)
        result = otherwise(again)
        for operand, flag, arm in ((again, False, if_false), (first, True, if_true)):
            test = ast.Compare(operand, [ast.Is()], [ast.Constant(flag, **place)], **place)
            result = ast.IfExp(test, arm or ast.Constant(flag, **place), result, **place)
        return result  # type: ignore[no-any-return]

    def test(self, statement: ast.stmt, node: Any) -> Any:
        call = super().test(statement, node)
        if (
            type(call) is not ast.Call
            or self.full
            or type(node) not in (ast.Compare, ast.Name, ast.Subscript)
        ):
            return call
        return self._three_way(
            call.args[0], None, None, lambda v: changed(call, args=[v, *call.args[1:]])
        )

    def statement(self, node: Any) -> list[ast.stmt]:
        result, context = super().statement(node), self._context
        if self.full or context is None or context.zone or not _may_make_stand_in(node):
            return result
        check = ast.Expr(hook("after_statement", node, self._site(node, node)), **at(node))
        return [*result, ast.If(_shared(node, "is_wary"), [check], [], **at(node))]

    def _IfExp(self, node: ast.IfExp) -> Any:
        call = super()._IfExp(node)
        short = _is_short(node.body) and _is_short(node.orelse)
        if not (self._may_inline and short and type(call) is ast.Call):
            return call
        test, *thunks = call.args
        arms = self.visit(node.body), self.visit(node.orelse)
        return self._three_way(test, *arms, lambda v: changed(call, args=[v, *thunks]))

    def _Subscript(self, node: ast.Subscript) -> Any:
        plain = type(getattr(node.slice, "value", None)) is str
        if plain or not (self._may_inline and _is_small(node.value) and _is_flat(node.slice)):
            return super()._Subscript(node)
        value, key = self.visit(node.value), self.visit(node.slice)
        key, again = self._kept(
            key, "sl_outer__" if ast.Subscript in map(type, ast.walk(node.value)) else "sl_kept__"
        )
        value = self._quick(node, [(key, "KEYS")], value, hook("subscripted", node, value))
        return changed(node, value=value, slice=again)

    def _Compare(self, node: ast.Compare) -> Any:
        call, right = super()._Compare(node), node.comparators[0]
        if (
            type(call) is not ast.Call
            or len(node.ops) > 1
            or type(node.left) is not ast.Name
            or self.full
        ):
            return call
        checks = [(node.left, "SCALARS")]
        if isinstance(node.ops[0], ast.In | ast.NotIn) and type(right) is ast.Name:
            checks.append((right, "HASHED"))
        elif not all(type(item) is ast.Constant for item in getattr(right, "elts", [right])):
            return call
        return self._quick(node, checks, node, call)

    def _Call(self, node: ast.Call, resolver: str = "callee") -> Any:
        call, function = super()._Call(node, resolver), node.func
        names = [argument for argument in node.args if type(argument) is ast.Name]
        is_resolved = type(call) is ast.Call and type(call.func) is ast.Call
        if not self._may_inline or node.keywords or not is_resolved:
            return call
        if type(function) is ast.Attribute and type(function.value) is ast.Name:
            keyed = function.attr == "get" or (function.attr == "pop" and node.args)
            if function.attr not in _METHODS or (keyed and not _is_simple((*node.args, None)[0])):
                return call
            checks = [(function.value, "CONTAINERS")]
            checks += [(key, "KEYS") for key in names[:1] if keyed]
        elif type(function) is not ast.Name:
            return call
        elif function.id in self.plan.shadowed:
            return changed(call, func=_known_or(function, call.func))
        elif function.id in _ON_CONTAINERS and names and names[0] is node.args[0]:
            checks = [(names[0], "CONTAINERS" if function.id == "len" else "SCALARS")]
        elif function.id in _ON_SCALARS and all(map(_is_flat, node.args)):
            checks = [(name, "SCALARS") for name in _names_in(node.args)]
        else:
            return call
        quick = self._quick(function, checks, function, call.func) if checks else function
        return changed(call, func=quick)

    def inline(self, node: Any) -> Any:
        self._deferred += 1
        result = super().inline(node)
        self._deferred -= 1
        return result


def _shared(node: ast.AST, name: str) -> ast.expr:
    """Through its module: a set among its constants would make the code unhashable, for pdb."""
    return ast.Attribute(ast.Constant(MARK + "plain", **at(node)), name, LOAD, **at(node))


def _known_or(function: ast.Name, resolved: ast.expr) -> ast.expr:
    """The first step of `calls.callee`, which is most of the cost of a small recursive function."""
    place = at(function)
    known = ast.Attribute(_shared(function, "callees"), "get", LOAD, **place)
    found = ast.Call(known, [hook("id", function, function)], [], **place)
    return ast.BoolOp(ast.Or(), [found, resolved], **place)


def _names_in(nodes: list[ast.expr]) -> list[ast.Name]:
    found = (part for node in nodes for part in ast.walk(node) if type(part) is ast.Name)
    return list({name.id: name for name in found}.values())


def _is_short(node: Any) -> bool:
    nested = ast.IfExp | ast.BoolOp | ast.Lambda | ast.comprehension | ast.Yield | ast.Await
    return not any(isinstance(part, nested | ast.YieldFrom) for part in ast.walk(node))
