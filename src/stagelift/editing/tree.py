"""`edit` and the `SymbolTree` that it returns."""

import ast
import difflib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import TYPE_CHECKING, Any

from stagelift.editing import calls, dead_code, signature, statements, variables, views
from stagelift.editing.building import Builder
from stagelift.editing.callables import Callee
from stagelift.editing.forest import Forest
from stagelift.editing.history import Change
from stagelift.editing.namespace import Namespace
from stagelift.editing.nodes import Code, Node, Output
from stagelift.editing.objects import UNKNOWN
from stagelift.editing.operands import dotted_name
from stagelift.editing.patterns import Rule
from stagelift.editing.program import Program
from stagelift.editing.references import refer
from stagelift.editing.scanning import label_of
from stagelift.editing.text import parse_expression
from stagelift.errors import EditError, SourceError

if TYPE_CHECKING:
    from stagelift.analysis.types import Type


def edit(target: Callable[..., Any]) -> "SymbolTree":
    """Open a function, a method or a module as a graph to edit. `target` is never changed."""
    return Forest(SymbolTree, target).root


class SymbolTree:
    """One function's statements as nodes, with edges from reaching definitions.

    An edit of a node in a subtree can be asked of any tree above it. Each edit either leaves a
    valid program, or raises `EditError` and changes nothing.
    """

    def __init__(self, forest: Forest, callee: Callee, context: object, parent: Node | None):
        self.forest, self.callee = forest, callee
        self.context = context  # the object for which this function is edited
        self.parent = parent  # the call through which the subtree was first reached
        self.observers: list[Callable[[Change], object]] = []
        self._examples: tuple[Any, Any] = (), {}
        self._types: tuple[int, dict[Node, Type]] | None = None
        sheet, syntax, self.original_text = forest.text_of(callee)
        positional = [*syntax.args.posonlyargs, *syntax.args.args]
        receiver = positional[0].arg if positional and callee.owner is not None else None
        namespace = Namespace(callee.function, callee.owner, receiver, forest.attributes)
        self._program = Program(self, sheet, syntax, namespace, forest.history)

    def __repr__(self) -> str:
        return f"<SymbolTree {self.path or self.function.__qualname__}>"

    @property
    def function(self) -> FunctionType:
        return self._program.namespace.function

    @property
    def owner(self) -> Any:
        """The module or object whose method this is, or None."""
        return self.callee.owner

    @property
    def path(self) -> str:
        if self.parent is None:
            return ""
        siblings = self.parent.callees if not self.parent.erased else []
        index = next((i for i, callee in enumerate(siblings) if callee is self.owner), 0)
        return self.parent.path + (f"[{index}]" if len(siblings) > 1 else "")

    @property
    def edited(self) -> bool:
        return self._program.edited

    # Queries

    def nodes(self, *, recursive: bool = False) -> "Nodes":
        """The nodes in the order of evaluation. A loop over them skips any erased meanwhile."""
        if recursive:
            return Nodes(self.forest.walk(self, set()))
        return Nodes([node for line in self._program.lines() for node in line.nodes])

    def __getitem__(self, name: str) -> Node:
        """The node with this name, or with this `path` from here."""
        if not isinstance(name, str):
            raise TypeError(f"a node is looked up by name, not by {name!r}; see `nodes()`")
        node = self._program.named.get(name)
        if node is not None and not node.erased:
            return node
        prefix = f"{self.path}." if self.path else ""
        known = {n.path.removeprefix(prefix): n for n in self.nodes(recursive="." in name)}
        if name in known:
            return known[name]
        near = difflib.get_close_matches(name, known, n=5, cutoff=0.5)
        raise KeyError(f"no node {name!r}" + (f"; did you mean {', '.join(near)}?" if near else ""))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes())

    @property
    def inputs(self) -> list[Node]:
        return list(self._program.header.nodes)

    @property
    def outputs(self) -> list[Node]:
        """The `return` statements."""
        return [node for node in self.nodes() if node.kind == "output"]

    def subtrees(self) -> list["SymbolTree"]:
        """The trees of the model's modules, methods and helpers, at any depth."""
        found = dict.fromkeys(node.tree for node in self.nodes(recursive=True))
        return [tree for tree in found if tree is not self]

    def find(self, what: object) -> list[Node]:
        """The calls of a function, of an instance of a class, or of a name such as `"view"`.

        A function of the `operator` module finds that operator too.
        """
        return [node for node in self.nodes(recursive=True) if _is_call_of(node, what)]

    def assume_inputs(self, /, *args: object, **kwargs: object) -> None:
        """Infer `node.type` from these example arguments, and not from annotations alone."""
        self._examples, self._types = (args, kwargs), None

    def _type_of(self, node: Node) -> "Type":
        # Loading type inference takes longer than most edits do.
        from stagelift.analysis.types import infer
        from stagelift.editing.node_types import node_types

        version = self.forest.history.version
        if self._types is None or self._types[0] != version:
            built = self.build(share_weights=True)
            args, kwargs = self._examples
            self._types = version, node_types(self, edit(built), infer(built, *args, **kwargs))
        return self._types[1][node]

    # Edits

    def insert(
        self,
        what: object,
        /,
        *args: object,
        before: Node | None = None,
        after: Node | None = None,
        target: str | Sequence[str] | None = None,
        **kwargs: object,
    ) -> Node:
        """Insert source text, or a call of a function or module, whose result gets a new name."""
        anchor = before or after
        if anchor is None or (before and after):
            raise EditError("give exactly one of `before` and `after`")
        with self._editing("insert", anchor) as program:
            arguments = _arguments(args, kwargs)
            return statements.insert(program, what, arguments, anchor, bool(before), target)

    def apply(self, node: Node, callee: object, /, *args: object, **kwargs: object) -> Node:
        """Pass a node's value through a call, in place: `f(x)` becomes `callee(f(x), *args)`."""
        with self._editing("apply", node) as program:
            if isinstance(node._syntax, ast.arg | ast.AugAssign):
                variable = Code(node.targets[0])
                arguments = _arguments((variable, *args), kwargs)
                return statements.insert(program, callee, arguments, node, False, variable.source)
            return calls.apply(program, node, callee, _arguments(args, kwargs))

    def erase(self, *nodes: Node) -> None:
        """Erase statements, regions, clauses or inputs that nothing else uses."""
        with self.transaction():
            for tree in dict.fromkeys(_node(node).tree for node in nodes):
                own = [node for node in nodes if node.tree is tree]
                with self._editing("erase", own[0]) as program:
                    statements.erase(program, own)

    def bypass(self, node: Node, argument: int | str | None = None) -> None:
        """Remove a call or an operator, and let its users have its first argument, or this one."""
        with self._editing("bypass", node) as program:
            calls.bypass(program, node, argument)

    def replace(self, node: Node, new: object) -> Node:
        """Replace a node by another's value, by a call with the same arguments, or by source."""
        with self._editing("replace", node) as program:
            if not isinstance(new, str):
                return calls.replace(program, node, new)
            is_value = isinstance(node._syntax, ast.expr | ast.Assign | ast.AnnAssign | ast.Return)
            if node._outer or (is_value and _is_expression(new)):
                return calls.replace(program, node, Code(new))
            return statements.replace_statement(program, node, new)

    def set_module(self, node: Node, module: object) -> None:
        """Swap the sub-module that a node calls, under the same name and for all its callers."""
        with self._editing("set_module", node) as program:
            calls.set_module(program, node, module)

    def set_argument(self, node: Node, key: int | str, value: object) -> None:
        """Set or add an argument: a value, another node, one `output` of a node, or `Code`."""
        with self._editing("set_argument", node) as program:
            calls.set_argument(program, node, key, value)

    def set_target(self, node: Node, name: str, target: int | str = 0) -> None:
        """Rename a variable that a node binds, in everything that shares its value."""
        with self._editing("set_target", node) as program:
            variables.set_target(program, node, name, target)

    def redirect(self, old: Node | Output, new: object) -> None:
        """Give the users of `old` the value `new`, except those from which `new` is computed."""
        with self._editing("redirect", old.node if isinstance(old, Output) else old) as program:
            variables.redirect(program, old, new)

    def add_input(self, name: str, default: object = UNKNOWN) -> Node:
        with self._program.editing("add_input"):
            return signature.add_input(self._program, name, default)

    def add_output(self, value: object) -> None:
        """Make every `return` give this value too, as the last item of a tuple."""
        with self._program.editing("add_output"):
            signature.add_output(self._program, value)

    def wrap(
        self, nodes: Node | Sequence[Node], condition: object, otherwise: str | None = None
    ) -> Node:
        """Put consecutive statements under an `if`, or under a header such as `"with lock"`."""
        listed = [nodes] if isinstance(nodes, Node) else list(nodes)
        if not listed:
            raise EditError("there are no nodes to wrap")
        with self._editing("wrap", listed[0]) as program:
            return statements.wrap(program, listed, condition, otherwise)

    def remove_dead_code(self, *, pure: Collection[object] = ()) -> int:
        """Erase what no output or effect needs; `pure` adds callees and classes with no effect."""
        count = 0
        with self.transaction():
            for tree in (self, *self.subtrees()):
                with tree._program.editing("remove_dead_code"):
                    count += dead_code.remove_dead_code(tree._program, pure)
        return count

    def rewrite(self, pattern: Callable[..., Any], replacement: Callable[..., Any]) -> int:
        """Replace each match of `pattern`, here and in subtrees. Returns how many there were."""
        try:
            body = edit(replacement) if isinstance(replacement, FunctionType) else None
        except SourceError:
            body = None
        rule, count = Rule(edit(pattern), replacement, body), 0
        # Rewriting what the replacement itself calls could make it call itself for ever.
        spared = {tree.function for tree in (body, *body.subtrees())} if body else set()
        with self.transaction():
            for tree in (self, *self.subtrees()):
                if tree is self or tree.function not in spared:
                    with tree._program.editing("rewrite"):
                        count += rule.rewrite(tree._program)
        return count

    def refer(self, value: object) -> str:
        """Text that stands for any value in this function, for use in inserted source."""
        with self._program.editing("refer") as program:
            return refer(program, value)

    def transaction(self) -> AbstractContextManager[None]:
        """A `with` block whose edits all stand, or are all undone if it raises."""
        return self.forest.history.transaction()

    def observe(self, observer: Callable[[Change], object]) -> Callable[[], None]:
        """Hear of each change here and in subtrees, once it stands. Returns a way to stop."""
        self.observers.append(observer)
        return lambda: self.observers.remove(observer)

    def _editing(self, action: str, node: Node) -> AbstractContextManager[Program]:
        if _node(node)._present().tree.forest is not self.forest:
            raise EditError(f"{node} belongs to another tree")
        return node._program.editing(action)

    # Output

    def source(self) -> str:
        """The function's text, followed by that of each edited subtree."""
        return views.source(self)

    def diff(self) -> str:
        return views.diff(self)

    def table(self) -> str:
        """The nodes, with their providers and users."""
        return views.table(self)

    def draw(self) -> Any:
        """A `graphviz.Digraph`, which shows in a notebook. Dashed edges go back round a loop."""
        return views.draw(self)

    def build(self, *, share_weights: bool = False) -> Any:
        """The edited function, or a copy of the module whose weights are copies too."""
        return Builder(self, share_weights).build()


class Nodes(list[Node]):
    """A list whose iteration skips the nodes that have been erased since it was made."""

    def __iter__(self) -> Iterator[Node]:
        return filter(operator.attrgetter("_alive"), super().__iter__())


def _node(value: object) -> Node:
    if not isinstance(value, Node):
        raise EditError(f"expected a node, not {value!r}")
    return value


def _arguments(args: Sequence[object], kwargs: dict[str, object]) -> dict[int | str, object]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def _is_expression(source: str) -> bool:
    try:
        parse_expression(source)
    except EditError:
        return False
    return True


def _is_call_of(node: Node, what: object) -> bool:
    if node.kind == "operator":
        names = (label_of(node._syntax), f"{label_of(node._syntax)}_")
        return any(what is vars(operator).get(name, UNKNOWN) for name in names)
    if node.kind != "call":
        return False
    if isinstance(what, str):
        written = dotted_name(node._syntax.func) or getattr(node._syntax.func, "attr", "")
        return f".{written}".endswith(f".{what}")
    return any(
        callee is what
        or (isinstance(what, type) and isinstance(callee, what))
        or (hasattr(callee, "__func__") and (callee.__func__ is what or callee == what))
        for callee in node.callees
    )
