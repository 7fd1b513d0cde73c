"""Which scope each name belongs to. Names are as written: private ones are not mangled."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
ScopeNode = Function | ast.ClassDef | Comprehension | ast.Module

# Builtins through which code can read its locals without naming them.
REFLECTIVE = frozenset({"locals", "vars", "dir", "eval", "exec"})


@dataclass(eq=False)
class Scope:
    node: ScopeNode
    parent: "Scope | None"
    children: list["Scope"] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    # Name -> the nodes that bind or delete it here, in source order.
    bindings: dict[str, list[ast.AST]] = field(default_factory=dict)
    reads: list[ast.Name] = field(default_factory=list)
    globals: set[str] = field(default_factory=set)
    nonlocals: set[str] = field(default_factory=set)

    def is_local(self, name: str) -> bool:
        return name in self.bindings and name not in self.globals and name not in self.nonlocals

    @property
    def locals(self) -> list[str]:
        return [name for name in self.bindings if self.is_local(name)]

    def owner(self, name: str) -> "Scope | None":
        """The scope whose variable `name` is here, or None for one outside the analysed tree."""
        scope: Scope | None = self
        while scope is not None:
            if scope is self or not isinstance(scope.node, ast.ClassDef):
                if name in scope.globals:
                    return self._module()
                if scope.is_local(name):
                    return scope
            scope = scope.parent
        return None

    def _module(self) -> "Scope | None":
        if self.parent is not None:
            return self.parent._module()
        return self if isinstance(self.node, ast.Module) else None

    def walk(self) -> Iterator["Scope"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def outer_reads(self) -> list[ast.Name]:
        """The reads, here and in inner scopes, of variables that belong further out."""
        inner = set(self.walk())
        return [read for s in self.walk() for read in s.reads if s.owner(read.id) not in inner]

    def outer_writes(self) -> set[str]:
        """The names further out that this scope or an inner one binds."""
        inner = set(self.walk())
        return {name for s in inner for name in s.bindings if s.owner(name) not in inner}


class Scopes:
    """The scopes of a function, class or module, the root's included.

    Outside functions, a definition that `waits` is left out until `of` is asked for it.
    """

    def __init__(self, root: ScopeNode, waits: Callable[[Any], bool] = lambda node: False) -> None:
        self.by_node: dict[ast.AST, Scope] = {}
        self._waits, self._parents = waits, dict[ast.AST, Scope]()
        self.root = self._enter(root, None, may_wait=True)

    def of(self, node: ScopeNode) -> Scope:
        return self.by_node.get(node) or self._enter(node, self._parents[node])

    def _enter(self, node: ScopeNode, parent: Scope | None, may_wait: bool = False) -> Scope:
        scope = self.by_node[node] = Scope(node, parent)
        may_wait &= not isinstance(node, Function)
        if parent is not None:
            parent.children.append(scope)
        if isinstance(node, Function):
            for parameter in parameters(node):
                scope.parameters.append(parameter.arg)
                scope.bindings[parameter.arg] = [parameter]
        child: Any
        for child in walk_scope(inner_parts(node)):
            kind = type(child)
            if kind is ast.Name and type(child.ctx) is ast.Load:
                scope.reads.append(child)
            elif kind in _BINDERS and (name := bound_name(child)):
                scope.bindings.setdefault(name, []).append(child)
            elif kind is ast.AugAssign and isinstance(child.target, ast.Name):
                scope.reads.append(child.target)
            elif kind is ast.Global:
                scope.globals.update(child.names)
            elif kind is ast.Nonlocal:
                scope.nonlocals.update(child.names)
            elif kind is ast.NamedExpr and isinstance(node, Comprehension):
                self._bind_outside(scope, child.target)
            if kind not in SCOPE_TYPES:
                continue
            if may_wait and self._waits(child):
                self._parents[child] = scope
            else:
                self._enter(child, scope, may_wait)
        return scope

    @staticmethod
    def _bind_outside(scope: Scope, target: ast.Name) -> None:
        """A walrus in a comprehension binds in the scope around it."""
        while isinstance(scope.node, Comprehension) and scope.parent is not None:
            scope.nonlocals.add(target.id)
            scope = scope.parent
        scope.bindings.setdefault(target.id, []).append(target)


SCOPE_TYPES = frozenset({*Function.__args__, *Comprehension.__args__, ast.ClassDef})
_BINDERS = frozenset(
    {
        *(ast.Name, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.alias),
        *(ast.ExceptHandler, ast.MatchAs, ast.MatchStar, ast.MatchMapping),
    }
)


def parameters(node: Function) -> list[ast.arg]:
    a = node.args
    return [p for p in (*a.posonlyargs, *a.args, a.vararg, *a.kwonlyargs, a.kwarg) if p]


def defaults(node: Function) -> dict[ast.arg, ast.expr]:
    a = node.args
    positional = zip(reversed(a.posonlyargs + a.args), reversed(a.defaults), strict=False)
    pairs = (*positional, *zip(a.kwonlyargs, a.kw_defaults, strict=True))
    return {parameter: value for parameter, value in pairs if value}


def bound_name(node: ast.AST) -> str | None:
    """The name that `node` binds or deletes in the scope where it stands."""
    if isinstance(node, ast.Name):
        return None if type(node.ctx) is ast.Load else node.id
    if type(node) not in _BINDERS:
        return None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.rest if isinstance(node, ast.MatchMapping) else getattr(node, "name", None)


def outer_parts(node: ScopeNode) -> list[ast.AST]:
    """The parts of a definition that the scope around it evaluates."""
    if isinstance(node, Comprehension):
        return [node.generators[0].iter]
    if isinstance(node, ast.ClassDef):
        return [*node.decorator_list, *type_parameters(node), *node.bases, *node.keywords]
    if isinstance(node, ast.Module):
        return []
    parts = [*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults]
    parts += [p.annotation for p in parameters(node)] + [getattr(node, "returns", None)]
    return [part for part in (*parts, *type_parameters(node)) if part is not None]


def type_parameters(node: ast.AST) -> list[ast.AST]:
    """They count as no scope of their own, so a read of one passes for a read of an outer name."""
    return getattr(node, "type_params", [])


def inner_parts(node: ScopeNode) -> list[ast.AST]:
    """The parts of a definition that its own scope evaluates."""
    if isinstance(node, Comprehension):
        first, *others = node.generators
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        return [first.target, *first.ifs, *others, *results]
    return [node.body] if isinstance(node, ast.Lambda) else list(node.body)


def walk_scope(roots: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Every node under `roots` that their scope evaluates, in source order.

    An inner definition is yielded with its outer parts, and is not entered.
    """
    pending: list[Any] = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        kind = type(node)
        if kind in SCOPE_TYPES:
            pending += reversed(outer_parts(node))
        elif kind is ast.Attribute:
            pending.append(node.value)
        elif kind is ast.Call:
            pending += (*node.keywords[::-1], *node.args[::-1], node.func)
        elif kind is not ast.Name and kind is not ast.Constant:
            for name in reversed(node._fields):
                value = getattr(node, name, None)
                if type(value) is list:
                    pending += [item for item in reversed(value) if isinstance(item, ast.AST)]
                elif isinstance(value, ast.AST) and value._fields:
                    pending.append(value)


def own_nodes(roots: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that one call of a function evaluates, those of its comprehensions included."""
    for node in walk_scope(roots):
        yield node
        if isinstance(node, Comprehension):
            yield from own_nodes(inner_parts(node))
