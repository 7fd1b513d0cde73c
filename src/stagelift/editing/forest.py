"""A tree and its subtrees: which calls open, and what they share."""

import ast
import contextlib
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

from stagelift.editing.callables import Callee, describe
from stagelift.editing.compiling import parse_function
from stagelift.editing.history import Change, History
from stagelift.editing.nodes import Node
from stagelift.editing.objects import Attributes, is_model, is_torch, parts_of
from stagelift.editing.operands import dotted_name
from stagelift.editing.references import member_path
from stagelift.editing.resolving import is_super, values_of
from stagelift.editing.text import Sheet
from stagelift.errors import EditError, SourceError
from stagelift.source import source_of
from stagelift.source.collector import collector_paused
from stagelift.source.modules import is_installed_file, package_of

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree


class Forest:
    """One tree per method of each object, and per helper function of each object that calls it."""

    def __init__(self, tree_class: type["SymbolTree"], target: object) -> None:
        self._tree_class = tree_class
        self.attributes = Attributes()
        self.history = History(self._announce)
        self.trees: dict[tuple[int, int], SymbolTree] = {}
        self._trees_of: dict[FunctionType, list[SymbolTree]] = {}
        self._sources: dict[FunctionType, tuple[Sheet, Any, str]] = {}
        callee = describe(target)
        self.root = self._open(callee, callee.owner, None)

    def _open(self, callee: Callee, context: object, parent: Node | None) -> "SymbolTree":
        try:
            with collector_paused():
                tree = self._tree_class(self, callee, context, parent)
        except RecursionError:
            raise EditError(
                f"`{callee.function.__qualname__}` is nested too deeply to edit"
            ) from None
        self.trees[id(context), id(callee.outer)] = tree
        self._trees_of.setdefault(callee.function, []).append(tree)
        return tree

    def text_of(self, callee: Callee) -> tuple[Sheet, Any, str]:
        """The sheet and the syntax to edit, and the original text."""
        function = callee.function
        if function not in self._sources:
            source = source_of(function)
            text, syntax = source.text, source.node
            first = (syntax.end_lineno or 0) - text.rstrip("\n").count("\n")
            sheet = Sheet(text if text.endswith("\n") else text + "\n", first)
            if isinstance(syntax, ast.Lambda):
                text = sheet.text[slice(*sheet.span(syntax))]
                body = sheet.text[slice(*sheet.span(syntax.body))]
                body = f"({body})" if "\n" in body or not _is_plain(syntax.body) else body
                definition = f"def _lambda({ast.unparse(syntax.args)}):\n    return {body}\n"
                sheet, syntax = _written_out(definition, syntax.lineno - 1)
            self._sources[function] = sheet, syntax, text
        sheet, syntax, text = self._sources[function]
        if is_unrolled(callee):
            # One node per layer, so that each can be found, replaced and erased.
            children = enumerate(self.attributes.children(callee.owner))
            calls = (member_path(callee.owner, "self", name, i) for i, name in children)
            body = "".join(f"        input = {call}(input)\n" for call in calls)
            definition = f"    def forward(self, input):\n{body}        return input\n"
            sheet, syntax = _written_out(definition, syntax.lineno)
        return sheet, syntax, text

    def _candidates(self, node: Node) -> Iterator[tuple[Any, Callee, object]]:
        """What a call reaches that could be edited: its syntax, and the object it is edited for.

        That is its callee, and what it is given to call, as in `checkpoint(self.block, x)`.
        """
        if node.kind != "call":
            return
        caller, program = node.tree, node._program
        given = (
            syntax
            for syntax in node._slots().values()
            if (name := dotted_name(syntax)) not in (None, program.namespace.receiver)
            and not program.is_local(name.partition(".")[0])
        )
        for syntax in (node._syntax.func, *given):
            values = values_of(node, syntax)
            for value in values:
                if not callable(value) or isinstance(value, type | BuiltinFunctionType):
                    continue
                try:
                    callee = describe(value)
                except EditError:
                    continue
                if callee.owner is None:
                    if len(values) == 1:
                        yield syntax, callee, caller.context
                elif callee.owner is caller.owner or is_model(callee.owner):
                    yield syntax, callee, callee.owner

    def is_edited(self, function: FunctionType) -> bool:
        return any(tree.edited for tree in self._trees_of.get(function, ()))

    def calls_of(self, node: Node, *, libraries: bool = False) -> list[tuple[Any, "SymbolTree"]]:
        """A call's subtrees, each with the syntax that names it.

        Functions of other installed modules open only on request.
        """
        found = []
        for syntax, callee, context in self._candidates(node):
            key = id(context), id(callee.outer)
            asked = libraries and syntax is node._syntax.func
            if key not in self.trees and (asked or _belongs_to_model(callee, node)):
                with contextlib.nullcontext() if asked else contextlib.suppress(SourceError):
                    self._open(callee, context, node)
            if key in self.trees:
                found.append((syntax, self.trees[key]))
        return found

    def walk(self, tree: "SymbolTree", seen: set["SymbolTree"]) -> Iterator[Node]:
        """Every node, each call followed by those of the subtrees not in `seen`."""
        seen.add(tree)
        for node in tree.nodes():
            yield node
            if node.kind == "call" and not node.erased:
                for _, subtree in self.calls_of(node):
                    if subtree not in seen:
                        yield from self.walk(subtree, seen)

    def holds(self, part: object) -> bool:
        """Whether an object is part of a model that has a tree here."""
        owners = [tree.owner for tree in self.trees.values() if tree.owner is not None]
        return any(owner is part for owner in owners) or id(part) in parts_of(*owners)

    def _announce(self, change: Change) -> None:
        tree: SymbolTree | None = change.tree
        while tree is not None:
            for observer in list(tree.observers):
                observer(change)
            tree = tree.parent.tree if tree.parent else None


def is_unrolled(callee: Callee) -> bool:
    return is_torch(callee.owner, "nn.Sequential") and (
        callee.function.__code__.co_qualname == "Sequential.forward"
        and callee.function.__code__.co_filename.endswith("container.py")
    )


def _is_plain(syntax: ast.AST) -> bool:
    return not isinstance(syntax, ast.NamedExpr | ast.Yield | ast.YieldFrom)


def _written_out(definition: str, first_line: int) -> tuple[Sheet, Any]:
    syntax, _ = parse_function(definition, "<edit>")
    return Sheet(definition, first_line), ast.increment_lineno(syntax, first_line - 2)


def _belongs_to_model(callee: Callee, caller: Node) -> bool:
    function = callee.function
    is_ours = package_of(function.__globals__.get("__name__")) == "stagelift"
    return (
        not (is_ours or is_installed_file(function.__code__.co_filename))
        or callee.is_owner
        or is_super(caller._syntax.func)
        or function.__globals__ is caller.tree.callee.function.__globals__
    )
