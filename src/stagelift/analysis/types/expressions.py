"""The type of each expression, and assignment to each kind of target."""

import ast
from collections.abc import Callable, Hashable
from typing import Any

from stagelift.analysis.accesses import CONSUMERS
from stagelift.analysis.scopes import SCOPE_TYPES, Comprehension, defaults
from stagelift.analysis.types import attributes, calls, narrowing, operators, sequences
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import Cell, boxes, held
from stagelift.analysis.types.lattice import (
    ANYTHING,
    BOOL,
    NEVER,
    NONE,
    STR,
    Array,
    Type,
    of,
    union,
)
from stagelift.analysis.types.names import literal
from stagelift.source import mangle

Variables = dict[Hashable, Type]


def join_variables(first: Variables, second: Variables) -> Variables:
    if first is second:
        return first
    get = first.get
    return first | {k: get(k, NEVER) | v for k, v in second.items() if get(k) is not v}


class Evaluator(Context):
    def evaluate(self, node: ast.AST) -> Type:
        handler = _HANDLERS.get(type(node))
        if self.step is None and type(node) in SCOPE_TYPES:
            handler = None  # Outside the function's steps, its scope has not been analysed.
        type_ = self.frame.types[node] = handler(self, node) if handler else ANYTHING
        return type_

    def test(self, node: ast.AST) -> Type:
        """Evaluate a condition, and give the cause of its outcome."""
        return self._truth(node, self.evaluate(node))

    def _truth(self, node: ast.AST, value: Type) -> Type:
        self.node = node
        cause = self.frame.decisions[node] = operators.truth(self, value)
        return cause

    def _Constant(self, node: ast.Constant) -> Type:
        return literal(node.value)

    def _Name(self, node: ast.Name) -> Type:
        value = self.read(node.id)
        if value.dependence and value.why is None:
            return self.note(value, f"`{node.id}` is {value}", node)
        return value

    def _NamedExpr(self, node: ast.NamedExpr) -> Type:
        value = self.evaluate(node.value)
        self.store(node.target, value)
        return value

    def _Attribute(self, node: ast.Attribute) -> Type:
        called = self.called
        owner = self.evaluate(node.value)
        self.node, self.called = node, called
        value = attributes.get(self, owner, mangle(node.attr, self.code.unit.class_name))
        if value.dependence and value.why is None:
            return self.note(value, f"the attribute `{node.attr}` is {value}")
        return value

    def _Subscript(self, node: ast.Subscript) -> Type:
        container, index = self.evaluate(node.value), self.evaluate(node.slice)
        self.node = node
        return sequences.get_item(self, container, index)

    def _Slice(self, node: ast.Slice) -> Type:
        bounds = [self.evaluate(part) for part in (node.lower, node.upper, node.step) if part]
        return of(sequences.SLICE).under(self.staged(union(bound.cause for bound in bounds)))

    def _BinOp(self, node: ast.BinOp) -> Type:
        chain = [node]  # A long sum nests to the left, deeper than recursion can go.
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            right = self.evaluate(link.right)
            self.node = link
            value = self.frame.types[link] = operators.binary(self, link.op, value, right)
        return value

    def _UnaryOp(self, node: ast.UnaryOp) -> Type:
        if isinstance(node.op, ast.Not):
            return BOOL.under(self.staged(self.test(node.operand)))
        operand = self.evaluate(node.operand)
        self.node = node
        return operators.unary(self, type(node.op).__name__, operand)

    def _Compare(self, node: ast.Compare) -> Type:
        left, result, cause = self.evaluate(node.left), NEVER, NEVER
        outer, before = self.condition, self.variables
        for position, (operator, operand) in enumerate(
            zip(node.ops, node.comparators, strict=True)
        ):
            if position:
                before = self.variables if position == 1 else before
                cause |= self.staged(self._truth(node, result))
                self.condition = outer | cause
            right = self.evaluate(operand)
            self.node = node
            result |= operators.compare(self, operator, left, right)
            left = right
        if len(node.ops) > 1:
            self.condition, self.variables = outer, join_variables(before, self.variables)
        return _chosen(result, cause)

    def _BoolOp(self, node: ast.BoolOp) -> Type:
        goes_on = isinstance(node.op, ast.And)
        outer, result, cause, exits = self.condition, NEVER, NEVER, Variables()
        for operand in node.values[:-1]:
            cause |= self.staged(self.test(operand))
            value = self.frame.types[operand]
            result |= value if goes_on else value.having(value.atoms - NONE.atoms)
            exits = join_variables(self.variables, exits)
            self.condition = outer | cause
            if not narrowing.narrow(self, operand, goes_on):
                break
        else:
            result |= self.evaluate(node.values[-1])
        self.condition, self.variables = outer, join_variables(exits, self.variables)
        return _chosen(result, cause)

    def _IfExp(self, node: ast.IfExp) -> Type:
        cause = self.staged(self.test(node.test))
        outer, before, result, after = self.condition, self.variables, NEVER, Variables()
        self.condition = outer | cause
        for arm, outcome in ((node.body, True), (node.orelse, False)):
            self.variables = before
            if narrowing.narrow(self, node.test, outcome):
                result |= self.evaluate(arm)
                after = join_variables(self.variables, after)
        self.condition, self.variables = outer, after or before
        return _chosen(result, cause)

    def _JoinedStr(self, node: ast.JoinedStr) -> Type:
        return STR.under(self.staged(held(self.frame, *map(self.evaluate, node.values))))

    def _FormattedValue(self, node: ast.FormattedValue) -> Type:
        parts = [self.evaluate(part) for part in (node.value, node.format_spec) if part]
        return STR.under(self.staged(held(self.frame, *parts)))

    def _items(self, nodes: list[ast.expr]) -> tuple[list[Type], Type | None, Type]:
        """The leading items, those from the first `*` of unknown length on, and its cause."""
        leading, rest, size = list[Type](), None, NEVER
        for node in nodes:
            if isinstance(node, ast.Starred):
                value = self.evaluate(node.value)
                self.node = node
                items = sequences.exact_items(self, value)
                if items is None:
                    walk = sequences.iterate(self, value)
                    items, rest, size = [walk.item], rest or NEVER, size | walk.size
            else:
                items = [self.evaluate(node)]
            if rest is None:
                leading += items
            else:
                rest |= union(items)
        return leading, rest, size

    def _Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Type:
        leading, rest, size = self._items(node.elts)
        self.node = node
        if isinstance(node, ast.Tuple) and rest is None:
            return self.tuple(leading)
        item = union(leading) | (rest or NEVER)
        if isinstance(node, ast.Set):
            size |= self.staged(held(self.frame, item))
        display = self.collection(type(node).__name__.lower(), item, size)
        boxes(display)[0].written = leading if rest is None else [ANYTHING]
        return display

    _List = _Set = _Tuple

    def _Dict(self, node: ast.Dict) -> Type:
        pairs = [
            (self.evaluate(key) if key else None, self.evaluate(value))
            for key, value in zip(node.keys, node.values, strict=True)
        ]
        self.node = node
        box = self.new("dict")
        for key, value in pairs:
            if key is None:
                sequences.copy_entries(self, value, box)
            else:
                sequences.add_entry(self, box, key, value)
        return of(box)

    def _ListComp(self, node: Comprehension) -> Type:
        saved = self.scope, self.condition, self.deferred
        iterable, size = self.evaluate(node.generators[0].iter), NEVER
        before = self.variables
        self.scope = self.code.unit.scopes.by_node[node]
        self.deferred |= isinstance(node, ast.GeneratorExp) and node is not self._consumed
        while True:  # A walrus can feed one trip's value to the next.
            start = self.variables
            for clause in node.generators:
                value = iterable if clause is node.generators[0] else self.evaluate(clause.iter)
                self.node = clause.iter
                walk = sequences.iterate(self, value)
                self.frame.loops[clause.iter] = walk.size | walk.driver
                size |= self.staged(walk.size)
                self.condition |= size
                self.store(clause.target, walk.item)
                for test in clause.ifs:
                    size |= self.staged(self.test(test))
                    self.condition |= size
                    narrowing.narrow(self, test, True)
            parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            results = [self.evaluate(part) for part in parts]
            self.variables = join_variables(start, self.variables)
            if not self.scope.nonlocals or self.variables == start:
                break
        self.scope, self.condition, self.deferred = saved
        self.node, self.variables = node, join_variables(before, self.variables)
        if isinstance(node, ast.DictComp):
            box = self.new("dict")
            sequences.add_entry(self, box, results[0].under(size), results[1].under(size))
            return of(box)
        if isinstance(node, ast.SetComp):
            size |= self.staged(held(self.frame, results[0]))
        kind = {ast.ListComp: "list", ast.SetComp: "set"}.get(type(node), "iterator")
        return self.collection(kind, results[0].under(size), size)

    _SetComp = _DictComp = _GeneratorExp = _ListComp
    _consumed: ast.AST | None = None  # the argument of the builtin that is being called

    def _Call(self, node: ast.Call) -> Type:
        self.called = node.func
        callee = self.evaluate(node.func)
        if node.args and getattr(node.func, "id", None) in CONSUMERS:
            self._consumed = node.args[0]
        leading, rest, _ = self._items(node.args)
        arguments = Arguments(leading, {}, rest)
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                arguments.keywords[keyword.arg] = value
            else:
                self.node = keyword
                sequences.unpack_keywords(self, value, arguments)
        self.node = node
        self.frame.guards[node] = self.guard
        self.frame.callees.pop(node, None)
        result = calls.call(self, callee, arguments)
        if result.dependence and result.why is None:
            name = getattr(node.func, "attr", getattr(node.func, "id", "this call"))
            return self.note(result, f"`{name}` gives {result}", node)
        return result

    def _Lambda(self, node: ast.Lambda) -> Type:
        return self.define(node)

    def _Await(self, node: ast.Await) -> Type:
        self.evaluate(node.value)
        return ANYTHING

    def _Yield(self, node: ast.Yield | ast.YieldFrom) -> Type:
        value, size = self.evaluate(node.value) if node.value else NONE, self.local_guard
        self.node = node
        if isinstance(node, ast.YieldFrom):
            walk = sequences.iterate(self, value)
            value, size = walk.item, size | walk.size
        self.frame.cell(calls.YIELDS).add(value.under(size))
        return ANYTHING

    _YieldFrom = _Yield

    def define(self, node: ast.FunctionDef | ast.Lambda) -> Type:
        function = self.frame.defined[node] = self.program.function(
            node, self.code.unit, self.frame
        )
        for parameter, default in defaults(node).items():
            function.defaults.setdefault(parameter.arg, Cell()).add(self.evaluate(default))
        return of(function)

    def decorate(self, node: ast.AST, value: Type) -> Type:
        for decorator in reversed(getattr(node, "decorator_list", ())):
            callee = self.evaluate(decorator)
            self.node = decorator
            value = calls.call(self, callee, Arguments([value]))
        return value

    def store(self, target: ast.AST, value: Type) -> None:
        self.frame.types[target] = value
        if isinstance(target, ast.Name):
            self.node = target
            self.bind(target.id, self.note(value, f"`{target.id}` is computed from it", target))
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            self.node = target
            attributes.put(self, owner, mangle(target.attr, self.code.unit.class_name), value)
        elif isinstance(target, ast.Subscript):
            container, index = self.evaluate(target.value), self.evaluate(target.slice)
            self.node = target
            self.frame.guards[target] = self.guard
            sequences.set_item(self, container, index, value)
            if isinstance(target.value, ast.Name) and Array in map(type, container.atoms):
                cause = self.staged(held(self.frame, index, value))
                self.bind(target.value.id, container.under(cause))
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target, value)

    def _unpack(self, target: ast.Tuple | ast.List, value: Type) -> None:
        self.node = target
        starred = any(isinstance(part, ast.Starred) for part in target.elts)
        items = None if starred else sequences.exact_items(self, value, len(target.elts))
        if items is None:
            walk = sequences.iterate(self, value)
            items = [walk.item.under(self.staged(walk.size))] * len(target.elts)
        for part, item in zip(target.elts, items, strict=True):
            if isinstance(part, ast.Starred):
                self.node = part
                self.store(part.value, self.collection("list", item, walk.size))
            else:
                self.store(part, item)


def _chosen(value: Type, cause: Type) -> Type:
    return value if value.is_tensor else value.under(cause)


_HANDLERS: dict[type, Callable[[Evaluator, Any], Type]] = {
    getattr(ast, name[1:]): handler
    for name, handler in vars(Evaluator).items()
    if name[1].isupper()
}
