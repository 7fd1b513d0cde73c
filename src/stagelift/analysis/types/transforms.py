"""`jit`, `vmap`, `convert` and the other wrappers that decide how a function runs."""

import ast
from dataclasses import dataclass, replace
from typing import NamedTuple

from stagelift.analysis.types import calls, frameworks, sequences
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import CONTAINERS, Box, boxes, reachable
from stagelift.analysis.types.lattice import (
    ANY,
    ANYTHING,
    MAYBE,
    NEVER,
    NONE,
    NUMBERS,
    OBJECT,
    Array,
    Atom,
    Library,
    Method,
    Plain,
    Tensor,
    Type,
    derived,
    of,
    union,
)
from stagelift.analysis.types.program import Function, Mode

_COMPILERS = frozenset({"jit", "pjit", "pmap", "filter_jit", "make_jaxpr", "checkpoint", "remat"})
_DERIVATIVES = frozenset({"grad", "value_and_grad", "jacfwd", "jacrev", "jacobian", "hessian"})
_TRANSPARENT = frozenset({"custom_jvp", "custom_vjp", "compact", "named_call"})
_LOOPS = frozenset({"scan", "while_loop", "fori_loop", "cond", "switch", "associative_scan"})


@dataclass(frozen=True)
class Transform:
    name: str
    framework: str = ""
    mode: Mode | None = None  # None leaves it as it is
    traces: bool = False  # makes its arguments tensors
    numbers: bool = False  # Python numbers among them too
    static: frozenset[int | str] | None = frozenset()  # positions and names; None if not known
    origin: ast.AST | None = None

    def traced(self, value: Type) -> Type:
        """What a function is given for `value`."""
        if self.static is None:
            return value.under(MAYBE)
        return Type(map(self._traced, value.atoms), value.level, value.why) | NEVER

    def _traced(self, atom: Atom) -> Atom:
        if isinstance(atom, Tensor):
            shape = None if self.mode == "mapped" else atom.shape
            return Tensor(atom.framework or self.framework, True, atom.grad, shape, atom.tree)
        if isinstance(atom, Array):
            return Tensor(self.framework, True)
        if not self.numbers:
            return atom
        if isinstance(atom, Plain) and atom.kind in NUMBERS:
            return Tensor(self.framework, True, shape=None if self.mode == "mapped" else ())
        if atom is ANY or (isinstance(atom, Box) and atom.kind in CONTAINERS and not atom.cls):
            return Tensor(self.framework, True, tree=True)
        return ANY if isinstance(atom, Box) and atom.cls and atom.cls.record else atom


# An installed package's decorator, which is taken to add only Python values to the arguments.
PASSING_ON = Transform("decorator")


class Tracing(NamedTuple):
    """A transform, and what it was given before partials and methods inside it added more."""

    transform: Transform
    positional: int
    keywords: frozenset[str]

    def traces(self, arguments: Arguments, position: int | None, name: str) -> bool:
        added = len(arguments.positional) - self.positional
        if name in arguments.keywords and name not in self.keywords:
            return False
        if position is not None and position < added:
            return False
        static = self.transform.static or ()
        return name not in static and (position is None or position - added not in static)


def recognize(context: Context, name: str, arguments: Arguments) -> Transform | None:
    root, last = name.partition(".")[0], name.rpartition(".")[2]
    framework, origin = frameworks.framework_of(name) or "", context.node

    def is_set(option: str, value: bool) -> bool:
        return arguments.keywords.get(option, NEVER).constant is value

    if root == "stagelift":
        if last in ("convert", "jit"):
            return Transform(last, mode="converted", traces=last == "jit", origin=origin)
        return Transform(last, mode="traced") if last == "do_not_convert" else None
    if framework == "jax" and last in _COMPILERS:
        static = _constants(
            context, arguments, "static_argnums", "static_argnames", "static_broadcasted_argnums"
        )
        return Transform(last, framework, "traced", True, "filter" not in last, static, origin)
    if framework and last == "vmap":
        axes = arguments.get(1, "in_axes") or arguments.get(1, "in_dims") or NEVER
        return Transform(last, framework, "mapped", True, True, _unmapped(context, axes), origin)
    if framework == "torch" and last == "compile":
        strict = is_set("fullgraph", True)
        return Transform(last, framework, "traced" if strict else None, strict, origin=origin)
    if framework == "tensorflow" and last == "function":
        strict = is_set("autograph", False)  # Otherwise TensorFlow converts it.
        return Transform(last, framework, "traced" if strict else None, strict, origin=origin)
    if last.removeprefix("filter_") in _DERIVATIVES and framework and "autograd" not in name:
        return Transform("grad", framework)
    return Transform(last, framework) if framework and last in _TRANSPARENT else None


def _constants(context: Context, arguments: Arguments, *names: str) -> frozenset[int | str] | None:
    """The constants that these options list, or None if one is not written out."""
    items: list[Type] = []
    for option in filter(None, map(arguments.keywords.get, names)):
        listed = boxes(option, "list", "set")
        items += listed[0].written if listed else sequences.exact_items(context, option) or [option]
    constants = [item.constant for item in items if item != NONE]
    known = [c for c in constants if isinstance(c, str) or (c is not None and c >= 0)]
    return frozenset(known) if known == constants and arguments.more_keywords is None else None


def _unmapped(context: Context, axes: Type) -> frozenset[int | str] | None:
    items = sequences.exact_items(context, axes)
    if items is None:
        return frozenset() if not axes.atoms or axes.constant is not None else None
    return frozenset(position for position, item in enumerate(items) if item.constant is None)


def wrap(context: Context, transform: Transform, function: Type) -> Type:
    box = context.new("transform", transform.name)
    box.transform = transform
    box.put(0, function)
    context.program.wrappers.setdefault(box, context.frame)
    return of(box)


def apply(context: Context, name: str, arguments: Arguments) -> Type | None:
    """The result of a library's function that takes functions, or None if it is not one."""
    function = (
        arguments.get(0, "fun") if arguments.positional or "fun" in arguments.keywords else None
    )
    if transform := recognize(context, name, arguments):
        if function is not None:
            return wrap(context, transform, function)
        return partial(context, arguments.after(of(Library(name))))
    framework, last = frameworks.framework_of(name), name.rpartition(".")[2]
    if framework == "torch" and name.endswith(("export.export", "torch.export")) and function:
        wrap(context, Transform("export", framework, "traced", True, origin=context.node), function)
        return ANYTHING
    if framework and last in ("leaves", "tree_leaves") and function:
        return context.collection("list", _leaves(context, function))
    is_map = last in ("map", "tree_map", "map_structure") and "lax" not in name
    if not framework or not (is_map or last in _LOOPS or last == "map"):
        return None
    given = arguments.all()
    given += [box.get(context.frame) for part in given for box in boxes(part, "list", "tuple")]
    callees = union(part.having(filter(_is_callable, part.atoms)) for part in given)
    tree = of(frameworks.combined(context, [], framework=framework, tree=True))
    if is_map:
        leaves = [_leaves(context, tree) for tree in arguments.positional[1:]]
        more = arguments.more and _leaves(context, arguments.more)
        result = calls.call(context, callees, Arguments(leaves, more=more))
        return derived(tree if result.tensors else ANYTHING, result)
    body = Transform(last, framework, "traced", True, framework == "jax", origin=context.node)
    calls.call(context, wrap(context, body, callees), Arguments(assumed=tree))
    return derived(tree, *given)


def _leaves(context: Context, tree: Type) -> Type:
    parts = reachable(context.frame, tree)
    leaves = union(part.having(part.atoms.difference(boxes(part))) for part in parts)
    return leaves if leaves.tensors else leaves | ANYTHING


def _is_callable(atom: Atom) -> bool:
    return isinstance(atom, Function | Method) or bool(boxes(of(atom), "partial", "transform"))


def partial(context: Context, arguments: Arguments) -> Type:
    if arguments.more or arguments.more_keywords:
        return calls.unknown(context, arguments)
    box = context.new("partial", len(arguments.positional))
    box.length = len(arguments.positional)
    for key, value in (*enumerate(arguments.positional), *arguments.keywords.items()):
        box.put(key, value)
    return of(box)


def call(context: Context, box: Box, arguments: Arguments) -> Type:
    transform, outer = box.transform, context.mode
    assert transform is not None
    if transform.name == "do_not_convert":
        context.mode = "traced" if outer == "converted" else outer
    elif outer == "converted":
        context.program.converted.add(box)
    elif transform.mode and (outer, transform.mode) != ("traced", "mapped"):
        context.mode = transform.mode
    if transform is PASSING_ON and arguments.assumed is None:
        added = arguments.unpacked.get(None, NEVER) | OBJECT
        arguments = replace(arguments, unpacked=arguments.unpacked | {None: added})
    if transform.traces and arguments.tracing is None:
        tracing = Tracing(transform, len(arguments.positional), frozenset(arguments.keywords))
        arguments = replace(arguments, tracing=tracing)
    result = calls.call(context, box.get(context.frame, 0), arguments)
    context.mode = outer
    if transform.name == "grad" or (transform.traces and result.atoms):
        tree = not result.is_tensor or transform.name == "grad"
        operands = [t for part in reachable(context.frame, *arguments.all()) for t in part.tensors]
        tensor = frameworks.combined(context, operands, framework=transform.framework, tree=tree)
        return derived(of(tensor), result, *arguments.all())
    return result
