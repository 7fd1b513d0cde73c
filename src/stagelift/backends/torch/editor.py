"""What the passes over a traced graph share: new nodes, and which nodes share memory."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.errors import StagingError

aten: Any = torch.ops.aten
_PROVENANCE = ("nn_module_stack", "stack_trace", "torch_fn", markers.STACK)
# These update running statistics, though their schemas do not say so: name -> (mean, flag).
_STATISTICS = {"batch_norm": (3, 5), "instance_norm": (3, 5), "native_batch_norm": (3, 5)}


def value(node: Any) -> Any:
    """The fake tensor or symbol that a node gives."""
    return node.meta.get("val")


def is_tensor(node: fx.Node) -> bool:
    return isinstance(value(node), torch.Tensor)


def is_float(node: fx.Node) -> bool:
    return is_tensor(node) and (value(node).is_floating_point() or value(node).is_complex())


def is_symbol(node: fx.Node) -> bool:
    return isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def tags(node: fx.Node) -> Any:
    return getattr(node.target, "tags", ())


def name_of(node: fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def statistics_written(node: fx.Node) -> list[Any]:
    mean, flag = _STATISTICS.get(name_of(node), (0, None))
    return [n for n in node.args[mean : mean + 2] if n] if flag and node.args[flag] else []


def written(node: fx.Node) -> list[fx.Node]:
    """The nodes whose tensors `node` changes."""
    found: list[fx.Node] = []
    if torch.Tag.inplace_view not in tags(node):
        fx.node.map_arg(private.declared_writes(node), found.append)
    return found + statistics_written(node)


def layout(node: fx.Node) -> str:
    tensor = value(node)
    return str((tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype))


def refusal(node: fx.Node, cause: str, remedy: str) -> StagingError:
    """An error at the staged code that `node` is in, or else follows."""
    while markers.STACK not in node.meta and node.op != "root":
        node = node.prev
    return StagingError(cause, remedy, node.meta.get(markers.STACK, ()))


@dataclass
class Editor:
    graph: fx.Graph
    root: torch.nn.Module  # holds what `get_attr` nodes name
    for_onnx: bool
    is_batched: bool  # it will run under `vmap`, in a trace
    buffers: set[fx.Node]  # the inputs that are buffers, and so never require a gradient
    needs_grad: set[fx.Node] = field(default_factory=set)
    may_need_grad: set[fx.Node] = field(default_factory=set)
    homes: dict[fx.Node, fx.Node] = field(default_factory=dict)
    written_homes: set[fx.Node] = field(default_factory=set)
    without_grad: set[fx.Node] = field(default_factory=set)  # nodes that run under `no_grad`
    place: Any = None  # new nodes go before this one

    def at(self, place: fx.Node) -> "Editor":
        self.place = place
        return self

    def node(self, target: Any, arguments: Any, result: Any, **options: Any) -> fx.Node:
        with self.graph.inserting_before(self.place):
            node = self.graph.call_function(target, tuple(arguments), options)
        neighbour = self.place
        while "nn_module_stack" not in neighbour.meta and neighbour.op != "root":
            neighbour = neighbour.prev
        node.meta.update({key: neighbour.meta[key] for key in _PROVENANCE if key in neighbour.meta})
        node.meta["val"] = result
        if self.place in self.without_grad:
            self.without_grad.add(node)
        for dependents in (self.needs_grad, self.may_need_grad):
            if is_float(node) and name_of(node) != "detach":
                if not dependents.isdisjoint(node.all_input_nodes):
                    dependents.add(node)
        return node

    def call(self, target: Any, *arguments: Any, **options: Any) -> fx.Node:
        given, named = fx.node.map_arg((arguments, options), value)
        node = self.node(target, arguments, target(*given, **named), **options)
        self.home(node)
        self.written_homes.update(map(self.home, written(node)))
        return node

    def join(self, marker: Any, *arguments: Any, like: fx.Node) -> fx.Node:
        return self.node(marker, arguments, self.blank(like))

    @staticmethod
    def blank(like: fx.Node) -> torch.Tensor:
        return value(like).new_empty(value(like).shape)  # type: ignore[no-any-return]

    def copy(self, node: fx.Node) -> fx.Node:
        copy = self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        copy.meta[markers.OWN_COPY] = True
        return copy

    def full(self, shape: list[Any], fill: Any, dtype: torch.dtype, like: fx.Node) -> fx.Node:
        return self.call(aten.full.default, shape, fill, dtype=dtype, device=value(like).device)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        same = value(node).dtype == dtype
        return node if same else self.call(aten._to_copy.default, node, dtype=dtype)

    def constant(self, node: fx.Node) -> fx.Node:
        """`node` with no gradient. Decomposition drops a `detach`, but not a view as integers."""
        dtype = value(node).dtype
        bits = self.call(aten.view.dtype, node, getattr(torch, f"int{torch.finfo(dtype).bits}"))
        return self.call(aten.view.dtype, bits, dtype)

    def sizes(self, node: fx.Node) -> list[Any]:
        return [
            size if type(size) is int else self.call(aten.sym_size.int, node, axis)
            for axis, size in enumerate(value(node).shape)
        ]

    def where(self, test: fx.Node, if_true: fx.Node, if_false: fx.Node) -> fx.Node:
        if value(if_true).dtype != torch.bool:
            return self.call(aten.where.self, test, if_true, if_false)
        chosen = self.call(aten.logical_and.default, test, if_true)  # ONNX cannot select bools.
        other = self.call(aten.logical_not.default, test)
        other = self.call(aten.logical_and.default, other, if_false)
        return self.call(aten.logical_or.default, chosen, other)

    def parent(self, node: fx.Node) -> fx.Node | None:
        """The node that `node` is a view of, or gives back as it is."""
        if not is_tensor(node) or node.target in markers.JOINS:
            return None
        call: Any = node.args[0] if node.target is operator.getitem else node
        storage = private.storage_of(value(node))
        inputs = filter(is_tensor, call.all_input_nodes)
        return next((n for n in inputs if private.storage_of(value(n)) == storage), None)

    def home(self, node: fx.Node) -> fx.Node:
        """The node that made the memory which `node` refers to."""
        if node not in self.homes:
            parent = self.parent(node)
            self.homes[node] = node if parent is None else self.home(parent)
        home = self.homes[node]
        return home if home is node else self.home(home)  # A home may have been replaced.

    def source(self, node: fx.Node) -> fx.Node | None:
        """Like `parent`, but still right after a pass has given the view a new home."""
        call: Any = node.args[0] if node.target is operator.getitem else node
        home = self.home(node)
        inputs = (n for n in (*written(call), *call.all_input_nodes) if self.home(n) is home)
        return None if node is home else next(inputs)

    def lineage(self, node: fx.Node) -> Iterator[fx.Node]:
        """`node`, and each of the views that lead to it from its home."""
        step: fx.Node | None = node
        while step is not None:
            yield step
            step = self.source(step)

    def is_whole(self, node: fx.Node) -> bool:
        """Whether `node` has the elements of its home, each in the same place."""
        return self.home(node) is node or layout(node) == layout(self.home(node))

    def again(self, view: fx.Node, source: fx.Node) -> fx.Node:
        """The view that `view` takes of its source, taken of another tensor."""
        old = self.source(view)
        call: Any = view.args[0] if view.target is operator.getitem else view
        given, named = fx.node.map_arg(
            (call.args, call.kwargs), lambda n: source if n is old else n
        )
        target = aten.reshape.default if call.target is aten.view.default else call.target
        result = self.call(target, *given, **named)
        return result if call is view else self.call(operator.getitem, result, view.args[1])

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def rehome(self, old: fx.Node, new: fx.Node) -> None:
        """Replace a node that has memory of its own."""
        self.homes[old] = self.home(new)
        if old in self.written_homes:
            self.written_homes.add(self.home(new))
        self.replace(old, new)

    def erase(self, nodes: list[fx.Node]) -> None:
        """Erase nodes that only each other use."""
        for node in nodes:
            node.args, node.kwargs = (), {}
        for node in nodes:
            self.graph.erase_node(node)
