"""Make the edited function or model. The original is only read."""

import ast
import copy
import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from stagelift.editing.callables import layers_of
from stagelift.editing.forest import is_unrolled
from stagelift.editing.names import Names, stem
from stagelift.editing.nodes import Node
from stagelift.editing.objects import entry_method, is_model, is_torch, members, parts_of
from stagelift.editing.recipes import Blueprint, Recipe
from stagelift.editing.resolving import is_super, values_of
from stagelift.editing.structure import Line
from stagelift.errors import EditError

if TYPE_CHECKING:
    from stagelift.editing.tree import SymbolTree


class Plan:
    """Which trees under a root have to be compiled, and how their callers reach them.

    A method of the model is reached through a subclass. Anything else, such as a helper
    function, is *linked*: its caller gets the new version in a closure cell.
    """

    def __init__(self, root: "SymbolTree") -> None:
        self.root, self.forest = root, root.forest
        self.replaced = self.forest.attributes.replaced
        trees = self.forest.trees.values()
        self.calls: dict[SymbolTree, list[tuple[Node, Any, SymbolTree]]] = {root: []}
        self.dirty = {t for t in trees if t.edited}
        if self.dirty:
            self._follow_calls()
        added = [value for _, value in self.replaced.values()]
        self.held = parts_of(root.owner, *added) if root.owner is not None else {}

    def _follow_calls(self) -> None:
        callers: dict[SymbolTree, list[SymbolTree]] = {}
        for node in self.forest.walk(self.root, set()):
            for syntax, subtree in self.forest.calls_of(node):
                self.calls.setdefault(node.tree, []).append((node, syntax, subtree))
                self.calls.setdefault(subtree, [])
                callers.setdefault(subtree, []).append(node.tree)
        pending = list(self.dirty)
        while pending:
            new = set(callers.get(pending.pop(), ())) - self.dirty
            self.dirty |= new
            pending += new

    def is_method(self, tree: "SymbolTree") -> bool:
        return tree.callee.method is not None and id(tree.owner) in self.held

    def links(self, tree: "SymbolTree") -> list[tuple[Node, Any, "SymbolTree"]]:
        return [
            (node, syntax, subtree)
            for node, syntax, subtree in self.calls.get(tree, ())
            if subtree in self.dirty and (not self.is_method(subtree) or is_super(syntax))
        ]

    def source(self, tree: "SymbolTree") -> tuple[str, dict[str, "SymbolTree"]]:
        """A tree's text, and the subtree that each linked name in it stands for."""
        program, links = tree._program, self.links(tree)
        names = Names(program.variables.taken if links else ())
        named: dict[SymbolTree, str] = {}
        linked: dict[str, SymbolTree] = {}
        splices: dict[Line, list[tuple[int, int, str]]] = {}
        for node, callee, subtree in links:
            if len(values_of(node, callee)) > 1:
                raise EditError(f"{node} has several callees outside the model, and one was edited")
            plain = isinstance(callee, ast.Name) and callee.id not in program.declared
            if plain and not program.is_local(callee.id):
                linked[callee.id] = subtree
                continue
            if subtree not in named:
                named[subtree] = names.fresh(f"edited_{stem(subtree.function.__name__)}")
            linked[named[subtree]], text = subtree, named[subtree]
            if subtree.owner is not None and subtree.owner is tree.owner:
                text += f".__get__({program.namespace.receiver})"
            splices.setdefault(node._line, []).append((*node._line.span(callee), text))
        return program.source({line: _spliced(line, s) for line, s in splices.items()}), linked


def _spliced(line: Line, splices: list[tuple[int, int, str]]) -> str:
    source = line.source
    for start, end, text in sorted(splices, reverse=True):
        source = source[:start] + text + source[end:]
    return source


class Builder:
    def __init__(self, root: "SymbolTree", share_weights: bool, outer: tuple[object, ...] = ()):
        self.plan, self.share_weights = Plan(root), share_weights
        self.outer = (*outer, root.owner)  # the models whose builds are waiting for this one
        self.recipes: dict[SymbolTree, Recipe] = {}

    def build(self) -> Any:
        root = self.plan.root
        callee = root.callee
        if callee.owner is None:
            return self._recipe(root).make({})
        if callee.method is None:
            return MethodType(self._recipe(root).make({}), callee.owner)
        model = self._model(callee.owner)
        return model if callee.is_owner else getattr(model, callee.method)

    def _recipe(self, tree: "SymbolTree") -> Recipe:
        if tree not in self.recipes:
            recipe = self.recipes[tree] = Recipe.starting_from(tree.callee.outer)
            recipe.text, linked = self.plan.source(tree)
            recipe.defaults |= tree._program.defaults
            recipe.values |= tree._program.namespace.added
            for name, subtree in linked.items():
                if subtree.owner is None or subtree.owner is tree.owner:
                    recipe.values[name] = self._recipe(subtree)
                elif any(subtree.owner is model for model in self.outer):
                    raise EditError(f"{tree.parent} calls back into the model from outside it")
                else:
                    recipe.values[name] = Builder(subtree, self.share_weights, self.outer).build()
        return self.recipes[tree]

    def _model(self, original: Any) -> Any:
        plan = self.plan
        edited: dict[int, list[SymbolTree]] = {}
        for tree in list(plan.forest.trees.values()):
            if plan.is_method(tree) and (tree.edited or plan.links(tree)):
                edited.setdefault(id(tree.owner), []).append(tree)
        changing = {*edited, *(owner for owner, _ in plan.replaced)}
        copies: dict[int, Any] = {}
        clone = _cloner(original, copies, changing, self.share_weights)
        model = clone(original)
        for (owner, name), (_, value) in plan.replaced.items():
            if owner in copies:
                parts = {*parts_of(value), *map(id, value.parameters() if is_torch(value) else ())}
                # A new module stays the caller's own object, unless that would tie the two models.
                tied = not (parts.isdisjoint(changing) and parts.isdisjoint(copies))
                _attach(copies[owner], name, clone(value) if tied else value)
        for owner, trees in edited.items():
            methods = {str(t.callee.method): self._recipe(t) for t in trees if _differs(plan, t)}
            if owner in copies and methods:
                layers = next((len(t.owner) for t in trees if is_unrolled(t.callee)), None)
                blueprint = Blueprint.extending(type(copies[owner]), methods, layers)
                object.__setattr__(copies[owner], "__class__", blueprint.made)
        return model


def _differs(plan: Plan, tree: "SymbolTree") -> bool:
    """False for a tree whose only edits were to swap modules."""
    text, linked = plan.source(tree)
    return bool(linked) or text != tree._program.opened_text


def _attach(owner: Any, name: str, value: Any) -> None:
    if not is_torch(owner):
        object.__setattr__(owner, name, value)
    elif is_torch(value, "Tensor") and not is_torch(value, "nn.Parameter"):
        owner.register_buffer(name, value, persistent=False)
    else:
        setattr(owner, name, value)
        if is_torch(value) and not owner.training:
            value.eval()


def _cloner(
    model: Any, copies: dict[int, Any], changing: set[int], share_weights: bool
) -> Callable[[Any], Any]:
    if entry_method(model) == "call":  # Keras would copy by saving and loading.
        return lambda part: _copy_paths(part, copies, {*changing, id(model)})
    copies |= {key: part for key, part in parts_of(model).items() if _is_function(part)}
    for module in model.modules() if is_torch(model) else ():
        _keep_uncopied(module, model, copies, share_weights)

    def clone(part: Any) -> Any:
        try:
            return copy.deepcopy(part, copies)
        except (TypeError, RuntimeError) as error:
            raise EditError(f"cannot copy this {type(part).__name__}: {error}") from error

    return clone


def _is_function(part: Any) -> bool:
    """A decorated function, such as `jax.nn.relu`, is shared as a plain one is."""
    *wrappers, inner = layers_of(part)
    has_state = any(isinstance(layer, functools.partial) or is_torch(layer) for layer in wrappers)
    return bool(wrappers) and isinstance(inner, FunctionType) and not has_state


def _keep_uncopied(module: Any, model: Any, copies: dict[int, Any], share_weights: bool) -> None:
    if share_weights:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            copies[id(tensor)] = tensor
    for name, value in (*vars(module).items(), *module._buffers.items()):
        if is_torch(value, "Tensor") and not value.is_leaf:  # `deepcopy` refuses these.
            copies.setdefault(id(value), value.detach().clone())
        elif name.endswith("_hooks") and isinstance(value, dict) and "state_dict" not in name:
            # A hook that reports to an outside object must still report to that one.
            for hook in value.values():
                target = getattr(hook, "__self__", hook)
                if not (is_torch(target) and any(target is part for part in model.modules())):
                    copies[id(hook)] = hook


def _copy_paths(part: Any, copies: dict[int, Any], changing: set[int]) -> Any:
    """Copy the objects in `changing` and whatever holds them, and share the rest."""
    if id(part) in copies or not (isinstance(part, list | tuple | dict) or is_model(part)):
        return copies.get(id(part), part)
    copies[id(part)] = part
    inner = {key: _copy_paths(value, copies, changing) for key, value in members(part)}
    if id(part) in changing or any(inner[key] is not value for key, value in members(part)):
        if is_model(part):
            copies[id(part)] = object.__new__(type(part))
            vars(copies[id(part)]).update(inner)
        else:
            plain = tuple if isinstance(part, tuple) else list
            copies[id(part)] = inner if isinstance(part, dict) else plain(inner.values())
    return copies[id(part)]
