"""Which live objects an expression can stand for. No code of the user's runs."""

import ast
from typing import TYPE_CHECKING, Any

from stagelift.editing.flow import writes_seen_by
from stagelift.editing.objects import UNKNOWN, bound, class_attribute, is_torch
from stagelift.editing.structure import Access, InnerAccess, Line, accesses_in
from stagelift.source import mangle

if TYPE_CHECKING:
    from stagelift.editing.nodes import Node
    from stagelift.editing.program import Program

_MAX_ASSIGNMENTS = 32  # followed for one question


def callees_of(node: "Node") -> list[Any]:
    if node.kind != "call":
        return []
    return list({id(value): value for value in values_of(node, node._syntax.func)}.values())


def values_of(node: "Node", syntax: Any) -> list[Any]:
    """The values of an expression in a node's line, with UNKNOWN for those that cannot be told."""
    return _Resolver(node._program).values(node._line, syntax)


def read_at(line: Line, syntax: Any) -> Access | None:
    operands = (operand for node in line.nodes for operand in node._operands)
    return next((o for o in operands if isinstance(o, Access) and o.syntax is syntax), None)


def is_super(syntax: Any) -> bool:
    """Whether an expression is an attribute of `super()`."""
    match syntax:
        case ast.Attribute(ast.Call(ast.Name("super"), [] | [ast.Name(), ast.Name()])):
            return True
    return False


class _Resolver:
    def __init__(self, program: "Program") -> None:
        self.program, self.namespace = program, program.namespace
        self.attributes = program.namespace.attributes
        self.budget = _MAX_ASSIGNMENTS

    def values(self, line: Line, syntax: Any) -> list[Any]:
        match syntax:
            case ast.Constant(value):
                return [value]
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return [-value]
            case ast.Name(name):
                return self._variable(line, syntax, name)
            case ast.Attribute() if is_super(syntax):
                return [self._inherited(syntax)]
            case ast.Attribute(base, name):
                if self._is_rebound(f"{getattr(base, 'id', '')}.{name}"):
                    return [UNKNOWN]
                name = mangle(name, self.program.class_name)
                return [self.attributes.get(owner, name) for owner in self.values(line, base)]
            case ast.Subscript(base, key):
                return [v for c in self.values(line, base) for v in self._select(line, c, key)]
            case ast.IfExp(_, body, orelse):
                return self.values(line, body) + self.values(line, orelse)
            case ast.Tuple(parts) | ast.List(parts):
                return [tuple(self._one(line, part) for part in parts)]
            case ast.Call(ast.Attribute(function, "__get__"), [instance]):
                return [bound(self._one(line, function), self._one(line, instance))]
            case ast.Call():
                return [self._iteration(line, syntax)]
        return [UNKNOWN]

    def _one(self, line: Line, syntax: Any) -> Any:
        values = self.values(line, syntax)
        return values[0] if len(values) == 1 else UNKNOWN

    def _is_rebound(self, name: str) -> bool:
        return any(w.kind == "bind" for w in accesses_in(self.program.root, name, written=True))

    def _variable(self, line: Line, syntax: Any, name: str) -> list[Any]:
        read = read_at(line, syntax) if name != self.namespace.receiver else None
        if read is None or not (isinstance(read, InnerAccess) or self.program.is_local(name)):
            return [UNKNOWN if self._is_rebound(name) else self.namespace.lookup(name)]
        found: list[Any] = []
        for write in writes_seen_by(read):
            self.budget -= 1
            if self.budget < 0 or write.kind != "bind":
                return [*found, UNKNOWN]
            found += self._written(write)
        return found or [UNKNOWN]

    def _written(self, write: Access) -> list[Any]:
        node, line = write.node, write.node._line
        if isinstance(write, InnerAccess):
            assert node._outer is not None
            loop = next(g for g in node._outer._syntax.generators if g.target is node._syntax)
        else:
            loop = line.syntax
        if isinstance(loop, ast.For | ast.comprehension):
            targets = [loop.target]
            values = [v for c in self.values(line, loop.iter) for v in self._elements(c)]
        elif isinstance(loop, ast.Assign):
            targets, values = loop.targets, self.values(line, loop.value)
        else:
            return [UNKNOWN]
        holder = next((t for t in targets if write.syntax in ast.walk(t)), None)
        return [_unpack(holder, value, write.syntax) for value in values]

    def _inherited(self, syntax: Any) -> Any:
        owner, arguments = self.namespace.owner, syntax.value.args
        start = self.namespace.lookup(arguments[0].id if arguments else "__class__")
        if start not in type(owner).__mro__:
            return UNKNOWN
        return bound(class_attribute(type(owner), syntax.attr, after=start), owner)

    def _select(self, line: Line, container: Any, key: Any) -> list[Any]:
        items = self.attributes.items(container)
        if items is None:
            return [UNKNOWN]
        values = list(items.values())
        if isinstance(key, ast.Slice):
            ends: list[Any] = [
                part and self._one(line, part) for part in (key.lower, key.upper, key.step)
            ]
            exact = all(end is None or type(end) is int for end in ends) and ends[2] != 0
            return [tuple(values[slice(*ends)] if exact else [*values, UNKNOWN])]
        index = self._one(line, key)
        if type(index) is int and index not in items and 0 in items:
            index += len(items)
        if isinstance(index, int | str):
            return [items.get(index, UNKNOWN)]
        return [*values, UNKNOWN]

    def _elements(self, container: Any) -> list[Any]:
        items = self.attributes.items(container)
        if items is None:
            return [UNKNOWN]
        keyed = isinstance(container, dict) or is_torch(container, "nn.ModuleDict")
        return list(items if keyed else items.values())

    def _iteration(self, line: Line, call: Any) -> Any:
        """The items that one of the usual ways to loop over layers gives, as a tuple."""
        if isinstance(call.func, ast.Attribute):
            container, method = self._one(line, call.func.value), call.func.attr
            items = self.attributes.items(container)
            if method in ("children", "named_children") and is_torch(container):
                items = self.attributes.children(container)
            if items is not None and method in ("values", "children"):
                return tuple(items.values())
            if items is not None and method in ("items", "named_children"):
                return tuple(items.items())
            return UNKNOWN
        function = self._one(line, call.func)
        if not call.args or all(function is not f for f in (enumerate, zip, reversed, list, tuple)):
            return UNKNOWN
        columns = [self._elements(self._one(line, argument)) for argument in call.args]
        if function is zip:
            rows = range(max(map(len, columns)))
            return tuple(tuple(c[i] if i < len(c) else UNKNOWN for c in columns) for i in rows)
        if function is enumerate:
            return tuple((UNKNOWN, item) for item in columns[0])
        return tuple(columns[0][:: -1 if function is reversed else 1])


def _unpack(target: Any, value: Any, wanted: Any) -> Any:
    """The part of `value` that an assignment to `target` gives to the name `wanted`."""
    if target is wanted:
        return value
    parts = getattr(target, "elts", ())
    if isinstance(value, list | tuple) and len(parts) == len(value):
        for part, item in zip(parts, value, strict=True):
            if wanted in ast.walk(part):
                return _unpack(part, item, wanted)
    return UNKNOWN
