"""Turn one line's syntax into nodes and accesses, in the order in which Python evaluates it."""

import ast
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from stagelift.analysis.accesses import CONSUMERS
from stagelift.analysis.scopes import (
    Comprehension,
    Scopes,
    bound_name,
    outer_parts,
    parameters,
    walk_scope,
)
from stagelift.editing.mutation import changed_by, shares_memory
from stagelift.editing.nodes import Kind, Node
from stagelift.editing.operands import always_evaluated, is_path, operands_of
from stagelift.editing.structure import Access, AccessKind, InnerAccess, Line
from stagelift.editing.text import Span
from stagelift.source.versions import TYPE_ALIAS

if TYPE_CHECKING:
    from stagelift.editing.program import Program

_COMPREHENSIONS = Comprehension.__args__
_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Subscript, ast.IfExp)
_KINDS: dict[type, Kind] = {
    ast.Call: "call",
    **dict.fromkeys(_OPERATORS, "operator"),
    **dict.fromkeys(_COMPREHENSIONS, "comprehension"),
}
_VALUED = frozenset({ast.Assign, ast.Expr, ast.AnnAssign})
_STATEMENT_KINDS: dict[type, Kind] = {
    ast.Assign: "assign",
    ast.AnnAssign: "assign",
    ast.AugAssign: "operator",
    ast.Return: "output",
}
# As in the `operator` module, where that differs from the syntax class.
_OPERATOR_NAMES = {
    **{"Mult": "mul", "MatMult": "matmul", "Div": "truediv", "USub": "neg", "UAdd": "pos"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor", "NotEq": "ne", "LtE": "le", "GtE": "ge"},
    **{"Subscript": "getitem", "IfExp": "select", "IsNot": "is_not", "NotIn": "not_in"},
}


def label_of(syntax: Any) -> str:
    """The word that a node's name starts with."""
    kind = type(syntax)
    if kind is ast.Call:
        function = syntax.func
        if type(function) is ast.Attribute:
            return function.attr
        match function:
            case ast.Subscript(ast.Name("self"), ast.Constant(int(position))):
                return str(position)  # as PyTorch names the layers of a Sequential
        while type(function) in (ast.Subscript, ast.Call):
            function = getattr(function, "func", None) or function.value
        return getattr(function, "attr", None) or getattr(function, "id", "call")
    if kind is ast.Assign and type(syntax.targets[0]) is ast.Name:
        return syntax.targets[0].id
    operator = syntax.ops[0] if kind is ast.Compare else getattr(syntax, "op", syntax)
    name = type(operator).__name__
    return _OPERATOR_NAMES.get(name) or name.lower()


class Scanner:
    """Scans lines for one program. A node in `marks` is taken over, not made anew."""

    def __init__(self, program: "Program", marks: dict[Span, Node], line_number: int = 0) -> None:
        self.program, self.marks = program, marks
        self.line_number = line_number  # for every node; 0 where the syntax has the true one
        self._fresh_name = program.node_names.fresh
        self.receiver = program.namespace.receiver
        self.created: list[Node] = []
        self.adopted: list[Node] = []
        self.rare: list[Access] = []  # deferred accesses and deletions
        self._inner: dict[str, InnerAccess] = {}  # the variables of enclosing comprehensions
        self._conditional = self._deferring = False
        self.accesses: list[Access]
        self.nodes: list[Node]
        self._discarded: ast.AST | None = None

    def scan(self, line: Line) -> None:
        self.line = line
        line.accesses = accesses = self.accesses = []
        line.nodes = self.nodes = []
        if line.form == "def":
            self._signature(line.syntax)
        elif line.form:
            self._header(line.syntax, line.form.split(" ")[0].rstrip(":*"))
        else:
            self._statement(line.syntax)
        if not line.form or not line.form.startswith(("for", "case")):
            line.second_phase = len(accesses)

    def _node(self, kind: Kind, syntax: Any, label: str, outer: Node | None) -> Node:
        line, node = self.line, None
        if self.marks:
            span = (line.start, line.end) if syntax is line.syntax else line.sheet.span(syntax)
            node = self.marks.pop(span, None)
        if node is None:
            number = self.line_number or getattr(syntax, "lineno", 0) or line.sheet.row(line.start)
            node = Node(self.program, self._fresh_name(label), number)
            self.created.append(node)
        else:
            self.program.history.keep(node, *Node.PLACEMENT)
            self.adopted.append(node)
        node.kind, node._line, node._syntax = kind, line, syntax
        node._outer, node._operands, node._writes = outer, [], ()
        if outer is not None:
            outer._operands.append(node)
        return node

    def _signature(self, syntax: ast.FunctionDef) -> None:
        for parameter in parameters(syntax):
            if parameter.arg != self.receiver:
                node = self._node("input", parameter, parameter.arg, None)
                self._write(parameter.arg, "bind", node, parameter)
                self.nodes.append(node)

    def _header(self, syntax: Any, keyword: Any) -> None:
        node = self._node(keyword, syntax, keyword, None)
        if keyword == "for":
            self._value(syntax.iter, node)
            self.line.second_phase = len(self.accesses)
            self._target(syntax.target, node)
        elif keyword == "with":
            for item in syntax.items:
                self._value(item.context_expr, node)
                if item.optional_vars:
                    self._target(item.optional_vars, node)
        elif keyword == "case":
            parts = list(walk_scope([syntax.pattern]))
            for part in parts:
                if isinstance(part, ast.Name):
                    self._value(part, node)
            self.line.second_phase = len(self.accesses)
            self._bind_all(parts, node)
            self._values([syntax.guard], node)
        else:
            self._values([getattr(syntax, f, None) for f in ("test", "subject", "type")], node)
            self._bind_all([syntax], node)
        self.nodes.append(node)

    def _statement(self, syntax: Any) -> None:
        kind = type(syntax)
        value: Any = syntax.value if kind in _VALUED else None
        self._discarded = value if kind is ast.Expr else None
        if node_kind := _KINDS.get(type(value)):
            node = self._node(node_kind, value, label_of(value), None)
            self._operands(value, node)
        else:
            node = self._node(
                _STATEMENT_KINDS.get(kind, "statement"), syntax, label_of(syntax), None
            )
            self._other_statement(syntax, node)
        if kind is ast.Assign:
            for target in syntax.targets:
                self._target(target, node)
        elif kind is ast.AnnAssign and value is not None:
            self._target(syntax.target, node)
        self.nodes.append(node)

    def _other_statement(self, syntax: Any, node: Node) -> None:
        match syntax:
            case ast.Assign(value=value) | ast.AnnAssign(value=value):
                self._values([value], node)
            case ast.AugAssign(target, _, value):
                plain = self._variable(target) is not None
                self._values([target] if plain else ast.iter_child_nodes(target), node)
                self._value(value, node)
                self._target(target, node) if plain else self._mutate(target, node)
            case ast.Delete(targets):
                for deleted in targets:
                    self._target(deleted, node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._definition(syntax, node)
                self._bind_all([syntax], node)
            case _ if isinstance(syntax, TYPE_ALIAS):
                self._later(list(ast.iter_child_nodes(syntax))[1:], node)
                self._target(vars(syntax)["name"], node)
            case ast.Import(names) | ast.ImportFrom(names=names):
                self._bind_all(names, node)
            case ast.Global(declared) | ast.Nonlocal(declared):
                self.program.declared.update(declared)
            case _:
                self._values(ast.iter_child_nodes(syntax), node)

    def _values(self, parts: Iterable[Any], node: Node, *, conditional: bool = False) -> None:
        before, self._conditional = self._conditional, self._conditional or conditional
        for part in parts:
            if part is not None:
                self._value(part, node)
        self._conditional = before

    def _value(self, syntax: Any, node: Node) -> None:
        """Scan an expression that `node` evaluates."""
        kind = type(syntax)
        if kind is ast.Name:
            self._read(syntax.id, node, syntax)
        elif kind is ast.Attribute:
            base = syntax.value
            if type(base) is not ast.Name:
                self._value(base, node)
            elif base.id != self.receiver:
                self._read(base.id, node, base)
            else:
                self._read(f"{base.id}.{syntax.attr}", node, syntax)
        elif kind in _KINDS:
            inner = self._node(_KINDS[kind], syntax, label_of(syntax), node)
            self._operands(syntax, inner)
            self.nodes.append(inner)
        elif kind is ast.NamedExpr:
            self._value(syntax.value, node)
            self._write(syntax.target.id, "bind", node, syntax.target)
        elif kind is ast.Lambda:
            self._definition(syntax, node)
        elif kind is ast.Dict:
            self._values(operands_of(syntax), node)
        elif kind is not ast.Constant:
            self._values(ast.iter_child_nodes(syntax), node)

    def _operands(self, syntax: Any, node: Node) -> None:
        kind = type(syntax)
        if kind is ast.Call:
            callee = syntax.func
            while type(callee) is ast.Subscript and is_path(callee):  # It only picks a layer.
                callee = callee.value
            self._value(callee, node)
            for argument in syntax.args:
                self._value(argument, node)
            for keyword in syntax.keywords:
                self._value(keyword.value, node)
            for changed in changed_by(syntax, syntax is self._discarded, self.program.namespace):
                self._mutate(changed, node)
        elif kind is ast.BinOp:
            self._value(syntax.left, node)
            self._value(syntax.right, node)
        elif kind in _COMPREHENSIONS:
            self._comprehension(syntax, node)
        else:
            parts = operands_of(syntax)
            certain = always_evaluated(syntax)
            self._values(parts[:certain], node)
            self._values(parts[certain:], node, conditional=True)

    def _comprehension(self, syntax: Any, node: Node) -> None:
        saved = self._inner, self._conditional, self._deferring
        around = node._outer._syntax if node._outer else None
        consumed = isinstance(around, ast.Call) and label_of(around) in CONSUMERS
        for generator in syntax.generators:
            loop = self._node("for", generator.target, "for", node)
            self._value(generator.iter, loop)
            self.nodes.append(loop)
            self._inner, self._conditional = dict(self._inner), True
            self._deferring |= type(syntax) is ast.GeneratorExp and not consumed
            for part in ast.walk(generator.target):
                if name := bound_name(part):
                    write = self._inner[name] = InnerAccess(name, "bind", loop, part, -1)
                    write.linked = []
                    loop._writes += (write,)
            self._values(generator.ifs, node)
        self._values([getattr(syntax, f, None) for f in ("key", "value", "elt")], node)
        self._inner, self._conditional, self._deferring = saved

    def _later(self, parts: list[Any], node: Node) -> None:
        before, self._deferring = self._deferring, True
        self._values(parts, node)
        self._deferring = before

    def _definition(self, syntax: Any, node: Node) -> None:
        self._values(outer_parts(syntax), node)
        scope = Scopes(syntax).root
        before, self._deferring = self._deferring, True
        for read in scope.outer_reads():
            if not scope.globals or read.id not in scope.globals:
                self._read(read.id, node, read)
        for name in sorted(scope.outer_writes() - {n for s in scope.walk() for n in s.globals}):
            self._write(name, "mutate", node, syntax)
        self._deferring = before

    def _target(self, syntax: Any, node: Node) -> None:
        kind = type(syntax)
        if kind is ast.Name and type(syntax.ctx) is ast.Store:
            self._write(syntax.id, "bind", node, syntax)
        elif kind is ast.Name:
            self._read(syntax.id, node, syntax)
            self._write(syntax.id, "unbind", node, syntax)
        elif kind is ast.Starred:
            self._target(syntax.value, node)
        elif kind is ast.Tuple or kind is ast.List:
            for element in syntax.elts:
                self._target(element, node)
        elif name := self._variable(syntax):
            self._write(name, "bind", node, syntax)
        else:
            self._values(ast.iter_child_nodes(syntax), node)
            self._mutate(syntax, node)

    def _variable(self, syntax: Any) -> str | None:
        match syntax:
            case ast.Name(name):
                return name
            case ast.Attribute(ast.Name(self.receiver), attribute):
                return f"{self.receiver}.{attribute}"
        return None

    def _mutate(self, syntax: Any, node: Node) -> None:
        """Record a change to the variable that holds an object or a part of it."""
        while (name := self._variable(syntax)) is None:
            if isinstance(syntax, ast.Attribute | ast.Subscript):
                syntax = syntax.value
            elif isinstance(syntax, ast.Call) and isinstance(syntax.func, ast.Attribute):
                # `x.view(-1).zero_()` changes `x`, but `x.clone().zero_()` does not.
                if not shares_memory(syntax.func.attr):
                    return
                syntax = syntax.func.value
            else:
                return
        if name != self.receiver and name not in self._inner:
            self._write(name, "mutate", node, syntax)

    def _bind_all(self, parts: Iterable[ast.AST], node: Node) -> None:
        for part in parts:
            if name := bound_name(part):
                self._write(name, "bind", node, part)

    def _read(self, name: str, node: Node, syntax: ast.AST) -> None:
        if self._inner and name in self._inner:
            inner = InnerAccess(name, "read", node, syntax, -1)
            inner.linked = [self._inner[name]]
            self._inner[name].linked.append(inner)
            node._operands.append(inner)
            return
        read = Access(name, "read", node, syntax, len(self.accesses))
        if self._deferring:
            read.deferred = True
            self.rare.append(read)
        self.accesses.append(read)
        node._operands.append(read)

    def _write(self, name: str, kind: AccessKind, node: Node, syntax: ast.AST) -> None:
        write = Access(name, kind, node, syntax, len(self.accesses))
        if self._conditional or self._deferring:
            write.certain, write.deferred = False, self._deferring
        if self._deferring or kind == "unbind":
            self.rare.append(write)
        self.accesses.append(write)
        node._writes += (write,)
