"""Rewrite a function's tree so that only what its behaviour depends on is left."""

import ast
import inspect
import re
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from blake3 import blake3

from stagelift.analysis.scopes import (
    Function,
    Scope,
    Scopes,
    bound_name,
    inner_parts,
    parameters,
    type_parameters,
    walk_scope,
)
from stagelift.errors import SourceError
from stagelift.identity.forms import (
    IMPORTERS,
    VARIABLES,
    Detail,
    Form,
    Import,
    Reference,
    bytecode_form,
    encode,
)
from stagelift.source import FunctionSource, mangle, source_of

_IN_THE_TREE = VARIABLES | Detail.DOCSTRINGS | Detail.ANNOTATIONS | Detail.TEXT
_STRETCH = 200  # levels that are encoded at once, since `encode` has a limit
_COSMETIC_FIELDS = ("kind", "type_comment")
# The messages of these errors quote the names of functions and variables.
_QUOTING_ERRORS = {"BaseException", "Exception", "TypeError", "NameError", "UnboundLocalError"}
# As in `frame.query("a > @limit")`, which looks `limit` up in its caller.
_TEXT_EVALUATORS = {"query", "eval", "evaluate", "from_formula", "ols", "glm", "dmatrix"}

_forms: weakref.WeakKeyDictionary[CodeType, dict[Detail, Form]] = weakref.WeakKeyDictionary()


def form_of(function: FunctionType, keep: Detail = Detail.NONE) -> Form:
    """The canonical form of `function`, with the details in `keep` left in it.

    Its own decorators, defaults and annotations are not there: they count by their values.
    """
    keep &= _IN_THE_TREE
    known = _forms.setdefault(function.__code__, {})
    if keep in known:
        return known[keep]
    try:
        form = _Rewriter(source_of(function), function.__code__, keep).run()
    except (SourceError, RecursionError):
        form = bytecode_form(function.__code__)
    if Detail.TEXT not in keep:  # Equal code objects can have different comments.
        known[keep] = form
    return form


def _flatten(node: object, depth: int = 0) -> object:
    """Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_flatten(item, depth) for item in node]
    if isinstance(node, ast.Constant):
        return ("Constant", node.value)
    if isinstance(node, ast.AST):
        given = [(name, v) for name, v in ast.iter_fields(node) if v is not None and v != []]
        flat = (type(node).__name__, *[(n, _flatten(v, (depth + 1) % _STRETCH)) for n, v in given])
        return blake3(encode(flat)).digest() if depth == _STRETCH - 1 else flat
    return node


class _Rewriter:
    """Builds the new tree as a copy, and fills in the form on the way."""

    def __init__(self, source: FunctionSource, code: CodeType, keep: Detail) -> None:
        self.source, self.code, self.keep = source, code, keep
        self.form = Form()
        self.scopes = Scopes(source.node)
        self.scope_of: dict[ast.AST, Scope] = {}
        self.callees: set[ast.AST] = set()
        self.imported: dict[tuple[Scope | None, str], list[Import]] = {}
        self.numbers: dict[tuple[Scope, str], str] = {}
        self.members: set[ast.alias] = set()  # of `from module import member`
        self.evaluates_text = False
        for scope in self.scopes.root.walk():
            for node in walk_scope(inner_parts(scope.node)):
                self.scope_of[node] = scope
                if isinstance(node, ast.Call):
                    self.callees.add(node.func)
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    self.members.update(node.names if isinstance(node, ast.ImportFrom) else ())
                    for name, what in _imports(node):
                        self.imported.setdefault((scope.owner(name), name), []).append(what)
                        self.form.imports.append(what)

    def run(self) -> Form:
        form, root = self.form, self.scopes.root
        form.tree = self.function(self.source.node)
        if "__class__" in self.code.co_freevars:
            form.refer(Reference("__class__"))
        if self.evaluates_text:
            form.lists_locals = True
            for word in sorted(set(re.findall(r"[^\W\d]\w*", " ".join(form.strings)))):
                form.refer(Reference(word))
        form.writes = root.outer_writes()
        form.renamed = [(name, number) for (_, name), number in self.numbers.items()]
        form.only_forwards, form.own_parameters = self.only_forwards(), len(root.parameters)
        details: list[object] = [self.code.co_flags & inspect.CO_ITERABLE_COROUTINE]
        if Detail.TEXT in self.keep:
            details += [self.source.text, self.code.co_firstlineno]
        form.digest = blake3(encode((_flatten(form.tree), details))).digest()
        return form

    def copy(self, node: Any) -> Any:
        if isinstance(node, list):
            items = [self.copy(item) for item in node]
            return [item for item in items if not isinstance(item, ast.Pass)] or items[:1]
        if not isinstance(node, ast.AST) or not node._fields:
            return node
        return getattr(self, f"on_{type(node).__name__}", self.rebuild)(node)

    def rebuild(self, node: ast.AST, **changed: object) -> Any:
        fields = {
            name: changed[name] if name in changed else self.copy(value)
            for name, value in ast.iter_fields(node)
        }
        return type(node)(**fields | {name: None for name in _COSMETIC_FIELDS if name in fields})

    # Names

    def private(self, scope: Scope | None, name: str) -> str:
        while scope is not None and not isinstance(scope.node, ast.ClassDef):
            scope = scope.parent
        return mangle(name, getattr(scope.node, "name", None) if scope else self.source.class_name)

    def variable(self, scope: Scope, name: str, written: bool = True) -> str:
        owner = scope.owner(name)
        if owner is None:
            return self.form.refer(Reference(self.private(scope, name), written=written))
        if isinstance(owner.node, ast.ClassDef):
            if not written:  # Before a class binds a name, it reads the global.
                self.form.refer(Reference(self.private(scope, name)))
            return f"attribute_{name}"
        number = self.numbers.setdefault((owner, name), f"v{len(self.numbers)}")
        return f"{number}_{name}" if Detail.LOCALS in self.keep else number

    def chain(self, node: ast.Name | ast.Attribute, call: ast.Call | None = None) -> ast.expr:
        """`a.b.c`. One that starts outside the function becomes a single reference."""
        attributes: list[str] = []
        root: ast.expr = node
        scope = self.scope_of.get(node, self.scopes.root)
        while isinstance(root, ast.Attribute):
            if root.attr not in ("__name__", "__qualname__") or not _is_a_class(root.value):
                self.form.note_attribute(root.attr)
            attributes.insert(0, self.private(scope, root.attr))
            root = root.value
        written = not isinstance(node.ctx, ast.Load)
        if isinstance(root, ast.Name):
            owner = scope.owner(root.id)
            keywords = tuple(k.arg or "**" for k in call.keywords) if call else ()
            use = Reference(root.id, tuple(attributes), call is not None, keywords, written)
            imports = self.imported.get((owner, root.id), [])
            found = [self.form.refer(use._replace(root=what)) for what in imports]
            if owner is None:
                use = use._replace(root=self.private(scope, root.id))
                return ast.Name(self.form.refer(use), node.ctx)
            name = "_".join([self.variable(scope, root.id, written and not attributes), *found])
            if len(imports) == len(owner.bindings[root.id]) == 1 and not written:
                return ast.Name(name, node.ctx)  # The reference says what the attributes are.
            result: ast.expr = ast.Name(name, root.ctx)
        else:
            result = self.copy(root)
        for attribute in attributes:
            result = ast.Attribute(result, attribute, node.ctx)
        return result

    on_Name = on_Attribute = chain

    def uses(self, owner: Scope, name: str) -> Iterator[ast.Name]:
        for scope in owner.walk():
            yield from (r for r in scope.reads if r.id == name and scope.owner(name) is owner)

    def is_forwarded(self, scope: Scope | None, name: str) -> bool:
        """Whether `name` is a `*args` or `**kwargs` that is only ever unpacked into calls."""
        if scope is None or not isinstance(scope.node, Function):
            return False
        variadic = scope.node.args.vararg, scope.node.args.kwarg
        unpacked: set[ast.AST] = set()
        for call in ast.walk(scope.node) if scope.bindings[name][-1] in variadic else ():
            if isinstance(call, ast.Call):
                unpacked.update(a.value for a in call.args if isinstance(a, ast.Starred))
                unpacked.update(k.value for k in call.keywords if k.arg is None)
        return bool(unpacked) and unpacked.issuperset(self.uses(scope, name))

    def only_forwards(self) -> bool:
        """Whether the function takes `*args, **kwargs` and passes them on with nothing added."""
        root = self.scopes.root
        if not root.parameters or not all(self.is_forwarded(root, p) for p in root.parameters):
            return False
        passed = [[*c.args, *c.keywords] for c in ast.walk(root.node) if isinstance(c, ast.Call)]
        names = ([getattr(getattr(a, "value", None), "id", "") for a in each] for each in passed)
        return all(n == root.parameters or set(n).isdisjoint(root.parameters) for n in names)

    def rebinding(self, node: ast.AST, field: str = "name") -> Any:
        name = bound_name(node)
        return self.rebuild(node, **{field: name and self.variable(self.scope_of[node], name)})

    on_MatchAs = on_MatchStar = rebinding

    def on_MatchMapping(self, node: ast.MatchMapping) -> Any:
        return self.rebinding(node, "rest")

    def on_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        caught = {n.id for n in ast.walk(node.type or ast.Pass()) if isinstance(n, ast.Name)}
        if node.name and caught & _QUOTING_ERRORS and _may_read_message(node):
            self.form.observes |= VARIABLES
        return self.rebinding(node)

    def on_alias(self, node: ast.alias) -> ast.alias:
        name = self.variable(self.scope_of[node], bound_name(node) or "")
        if node in self.members:
            return ast.alias("member", name)  # It counts by its value, through a reference.
        whole = node.asname is not None and "." in node.name
        return ast.alias(f"{node.name}.itself" if whole else node.name, name)

    def on_Global(self, node: ast.Global) -> ast.stmt:
        return ast.Pass()

    def on_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return ast.Nonlocal([self.variable(self.scope_of[node], name) for name in node.names])

    # Calls

    def on_Call(self, node: ast.Call) -> ast.Call:
        scope, callee = self.scope_of.get(node, self.scopes.root), node.func
        func = self.chain(callee, node) if isinstance(callee, ast.Name | ast.Attribute) else None
        if isinstance(callee, ast.Name) and callee.id in ("vars", "dir") and not node.args:
            self.form.lists_locals = True
        if isinstance(callee, ast.Attribute) and callee.attr in _TEXT_EVALUATORS and node.args:
            self.evaluates_text = True
        if getattr(callee, "attr", getattr(callee, "id", "")) in IMPORTERS:
            for text in (a.value for a in node.args[:1] if isinstance(a, ast.Constant)):
                self.form.refer(Reference(Import(str(text))))
        outer = isinstance(func, ast.Name) and func.id.startswith("g")
        inner = self.inner_function(scope, callee.id) if isinstance(callee, ast.Name) else None
        keywords = []
        for position, keyword in enumerate(node.keywords):
            name, value = keyword.arg, keyword.value
            if name is None:
                if not (
                    isinstance(value, ast.Name)
                    and self.is_forwarded(scope.owner(value.id), value.id)
                ):
                    self.form.observes |= Detail.PARAMETERS
            elif outer:
                name = f"k{position}"  # The reference holds the name.
            elif inner and name in _by_keyword(inner):
                name = self.variable(self.scopes.by_node[inner], name)
            else:
                self.form.keywords.add(name)
                name = f"named_{name}"
            keywords.append(ast.keyword(name, self.copy(value)))
        return ast.Call(func or self.copy(callee), self.copy(node.args), keywords)

    def inner_function(self, scope: Scope, name: str) -> Function | None:
        """The inner `def` that `name` surely stands for."""
        owner = scope.owner(name)
        if owner is None or isinstance(owner.node, ast.ClassDef):
            return None
        first, *others = owner.bindings[name]
        if others or any(name in inner.nonlocals for inner in owner.walk()):
            return None
        if not isinstance(first, ast.FunctionDef | ast.AsyncFunctionDef):
            return None
        return None if first.decorator_list else first

    def on_Constant(self, node: ast.Constant) -> ast.Constant:
        if isinstance(node.value, str):
            self.form.note_string(node.value)
        return ast.Constant(node.value)

    def on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        """Note the string as a template for `format`, since it may be the name of a file."""
        self.form.attributes.add("format")
        self.form.strings.add("".join(map(_template, node.values)))
        return self.rebuild(node)

    # Definitions

    def on_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.Constant) and Detail.DOCSTRINGS not in self.keep:
            return ast.Pass()
        return self.rebuild(node)

    def on_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if isinstance(self.scope_of[node].node, ast.ClassDef):
            return self.rebuild(node)
        if node.value is None:
            return ast.Pass() if isinstance(node.target, ast.Name) else self.rebuild(node)
        return ast.Assign([self.copy(node.target)], self.copy(node.value))

    def on_TypeAlias(self, node: ast.AST) -> Any:
        """An alias knows its name, and a type parameter hides a variable of the same name."""
        self.form.lists_locals = True
        return self.rebuild(node)

    def on_TypeVar(self, node: ast.AST) -> Any:
        is_own = node in type_parameters(self.source.node)
        return self.rebuild(node) if is_own else self.on_TypeAlias(node)

    on_ParamSpec = on_TypeVarTuple = on_TypeVar

    def on_ClassDef(self, node: ast.ClassDef) -> Any:
        return self.rebuild(
            node, name=f"{self.variable(self.scope_of[node], node.name)}_{node.name}"
        )

    def function(self, node: Function) -> Any:
        scope, is_root = self.scopes.by_node[node], node is self.source.node
        decorated = not is_root and bool(getattr(node, "decorator_list", ()))
        annotated = decorated or (not is_root and Detail.ANNOTATIONS in self.keep)
        self.form.parameters += scope.parameters

        def parameter(old: ast.arg | None) -> Any:
            annotation = self.copy(old.annotation) if old and annotated else None
            return old and ast.arg(self.variable(scope, old.arg), annotation)

        old = node.args
        new = {p: parameter(p) for p in parameters(node)}
        arguments = ast.arguments(
            [new[p] for p in old.posonlyargs],
            [new[p] for p in old.args],
            old.vararg and new[old.vararg],
            [new[p] for p in old.kwonlyargs],
            [None] * len(old.kwonlyargs) if is_root else self.copy(old.kw_defaults),
            old.kwarg and new[old.kwarg],
            [] if is_root else self.copy(old.defaults),
        )
        if isinstance(node, ast.Lambda):
            if not is_root:
                self.form.handed_out.append(("<lambda>", tuple(scope.parameters), None))
            return self.rebuild(node, args=arguments)
        name = "f"
        if not is_root:
            around = self.scope_of[node]
            name = self.variable(around, node.name)
            name += f"_{node.name}" if Detail.NAMES in self.keep else ""
            if decorated or not self.callees.issuperset(self.uses(around, node.name)):
                described = node.name, tuple(scope.parameters), ast.get_docstring(node)
                self.form.handed_out.append(described)
        return self.rebuild(
            node,
            name=name,
            args=arguments,
            body=self.copy(node.body),
            decorator_list=[] if is_root else self.copy(node.decorator_list),
            returns=self.copy(node.returns) if annotated else None,
        )

    on_FunctionDef = on_AsyncFunctionDef = on_Lambda = function


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    for alias in node.names:
        if isinstance(node, ast.Import):
            what = Import(alias.name, binds_package=alias.asname is None)
        else:
            what = Import(node.module or "", node.level, alias.name)
        yield bound_name(alias) or "", what


def _template(piece: Any) -> str:
    if isinstance(piece, ast.Constant):
        return str(piece.value)
    spec = "".join(map(_template, piece.format_spec.values)) if piece.format_spec else ""
    return f"{{:{spec}}}"


def _by_keyword(node: Function) -> list[str]:
    return [p.arg for p in (*node.args.args, *node.args.kwonlyargs)]


def _may_read_message(handler: ast.ExceptHandler) -> bool:
    harmless: set[ast.AST | None] = set()
    for node in ast.walk(handler):  # A parent comes before its children.
        if isinstance(node, ast.Raise):
            harmless |= {node.exc, node.cause}
        elif isinstance(node, ast.Attribute) and node.attr == "__class__":
            harmless.add(node.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("type", "isinstance"):
            harmless.update(node.args)
        elif isinstance(node, ast.Name) and node.id == handler.name and node not in harmless:
            return True
    return False


def _is_a_class(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "type"
    return isinstance(node, ast.Attribute) and node.attr == "__class__"
