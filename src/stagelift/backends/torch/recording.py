"""Records staged regions in the graph that PyTorch is tracing, and lowers them when it ends."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import lowering, markers, private
from stagelift.backends.torch.buffers import Buffers
from stagelift.backends.torch.editor import Editor, value, written
from stagelift.errors import Location
from stagelift.runtime.backend import Graph, Tensor, Tensors
from stagelift.runtime.session import callers, locate


class Trace(Graph):
    """Nodes that count as dropped from the graph, until they are moved to where they run."""

    def __init__(
        self, recording: "Recording", inputs: list[fx.Node], nodes: list[fx.Node], outputs: Tensors
    ) -> None:
        self.recording, self.inputs, self.nodes, self.outputs = recording, inputs, nodes, outputs
        self.last_inputs: Tensors = []  # that the runtime does not know of

    def __call__(self, inputs: Tensors) -> Tensors:
        recording = self.recording
        inputs = [*inputs, *self.last_inputs]
        for stand_in, given in zip(self.inputs, inputs, strict=True):
            node = recording.renamed[stand_in] = recording.node_of(given)
            node.meta["val"] = value(stand_in)  # whose memory the views in the body share
        for node in self.nodes:
            recording.last().append(node)
        recording.dropped.difference_update(self.nodes)
        recording.hidden.difference_update(_symbols_of(self.nodes))
        return self.outputs


class Recording:
    """The state that belongs to one tracer."""

    def __init__(self, tracer: Any) -> None:
        self.tracer, self.graph = tracer, tracer.graph
        self.for_onnx = torch.onnx.is_in_onnx_export()
        self.stands_alone = True  # the graph may be saved, and run on any input
        self.is_marked = self.is_batched = False
        self.dropped: set[fx.Node] = set()
        self.hidden: set[Any] = set()  # sizes that exist only inside regions that have ended
        self.implied: set[Any] = set()  # sizes of which a region has implied something
        self.renamed: dict[fx.Node, fx.Node] = {}
        self.snapshots: dict[int, tuple[Tensor, int, Tensor]] = {}
        self.codes: list[fx.Node] = []  # of the failures that are checked outside every region
        self.depth = self.writes = 0
        self.returned_checks: list[Any] | None = None  # where the caller raises, and not the graph
        self.latest: Any = None  # the last trace, and how its inputs grow
        self._token: Tensor = None
        self.lift: Callable[[Any], Any] = lambda tensor: tensor
        inputs = [value(node) for node in self.graph.find_nodes(op="placeholder")]
        self.adapt_to([tensor for tensor in inputs if isinstance(tensor, torch.Tensor)])
        self.buffers = Buffers(tracer)
        self.graph.create_node = self._create_node

    @property
    def is_jitted(self) -> bool:
        return self.returned_checks is not None

    def adapt_to(self, inputs: Tensors) -> None:
        """Python numbers go where the inputs are, and are as precise."""
        self.device = next(
            (t.device for t in inputs if t.device.type != "cpu"), torch.device("cpu")
        )
        double = any(tensor.dtype == torch.float64 for tensor in inputs)
        wide = double or torch.get_default_dtype() == torch.float64
        self.dtypes = {bool: "bool", int: "int64", float: "float64" if wide else "float32"}

    def _create_node(self, op: str, *arguments: Any, **options: Any) -> fx.Node:
        if op != "output":
            node = fx.Graph.create_node(self.graph, op, *arguments, **options)
            self.writes += bool(written(node))
            return node
        del self.graph.create_node, self.tracer.stagelift_recording
        output: fx.Node = self.graph.create_node(op, *arguments, **options)
        self._finish(output)
        return output

    def _finish(self, output: fx.Node) -> None:
        with self.graph.inserting_before(output):
            self.buffers.store(output)
        if not self.is_marked:
            return
        for old, new in self.renamed.items():
            old.replace_all_uses_with(new)
        buffers = set() if self.for_onnx else self.buffers.nodes()
        editor = Editor(self.graph, self.tracer.root, self.for_onnx, self.is_batched, buffers)
        with private.unrecorded(), private.local_facts(self.implied):
            if self.stands_alone:
                lowering.add_checks(editor, output, self.codes)
            lowering.lower(editor, self.dropped, self.implied, self.stands_alone, self.is_jitted)

    def last(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes)))  # type: ignore[no-any-return]

    def node_of(self, tensor: Tensor) -> fx.Node:
        return private.node_of(self.lift(tensor), self.tracer)

    def tag(self, tensor: Tensor, key: str, note: Any = True) -> Tensor:
        self.is_marked = True
        self.node_of(tensor).meta[key] = note
        return tensor

    def mark(self, marker: Any, *arguments: Any) -> fx.Node:
        self.is_marked = True
        node: fx.Node = self.tracer.create_node("call_function", marker, arguments, {})
        return node

    def open(self, marker: Any, *arguments: Any) -> fx.Node:
        node = self.mark(marker, *arguments)
        node.meta[markers.STACK] = stack()
        return node

    def close(self, first: fx.Node, *arguments: Any) -> fx.Node:
        node = self.mark(markers.end, *arguments)
        node.meta[markers.STACK] = first.meta[markers.STACK]
        self.hidden.update(_symbols_of(markers.between(first, node)))
        return node

    def join(self, marker: Any, place: fx.Node, *sides: fx.Node) -> Tensor:
        like = value(sides[0])
        with private.unrecorded():
            sizes = zip(like.shape, value(sides[-1]).shape, strict=True)
            tensor = like.new_empty(
                [a if str(a) == str(b) else private.new_size() for a, b in sizes]
            )
        private.track(tensor, self.mark(marker, place, *sides), self.tracer)
        return tensor

    def trace(self, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Trace:
        start = self.mark(markers.otherwise)
        self.dropped.add(start)
        stand_ins = [self.mark(markers.carried) for _ in inputs]
        self.dropped.update(stand_ins)
        for tensor, node in zip(inputs, stand_ins, strict=True):
            private.track(tensor, node, self.tracer)
        private.forget_values(self.tracer)
        snapshots, self.depth = dict(self.snapshots), self.depth + 1
        if inputs:  # A later trip may see what this one writes.
            self.snapshots = {}
        try:
            with private.local_facts(self.implied):
                outputs = function(inputs)
        finally:
            private.forget_values(self.tracer)
            self.snapshots, self.depth = snapshots, self.depth - 1
            nodes = markers.between(start, self.last().next)
            nodes = [n for n in nodes if n not in self.dropped and n.op != "placeholder"]
            self.dropped.update(nodes)
            self.hidden.update(_symbols_of(nodes))
        return Trace(self, stand_ins, nodes, outputs)

    def cond(self, test: Tensor, arms: Sequence[Callable[[], Tensors]], even_out: Any) -> Tensors:
        first = self.open(markers.branch, self.node_of(test))
        private.forget_values(self.tracer)
        if_true, middle = list(arms[0]()), self.mark(markers.otherwise)
        self.hidden.update(_symbols_of(markers.between(first, middle)))
        if_false, end = list(arms[1]()), self.close(first)
        undo = even_out(
            [if_true, if_false], lambda i: self.graph.inserting_before((middle, end)[i])
        )
        with self.graph.inserting_before(first):  # for the nodes of constants
            sides = [list(map(self.node_of, side)) for side in (if_true, if_false)]
        joins = [self.join(markers.merged, end, *pair) for pair in zip(*sides, strict=True)]
        return undo(joins)  # type: ignore[no-any-return]

    def while_loop(self, body: Callable[[Tensors], Tensors], state: Tensors) -> Tensors:
        starts = list(map(self.node_of, state))
        first = self.open(markers.loop)
        carried = [self.join(markers.carried, first, start, start) for start in starts]
        nodes = list(map(self.node_of, carried))
        for node, result in zip(nodes, body(carried), strict=True):
            node.update_arg(2, self.node_of(result))
        end = self.close(first, nodes[0])
        return [self.join(markers.final, end, node) for node in nodes]

    def token(self) -> Tensor:
        """A counter that each effect reads and writes. It is made at the start of the graph."""
        if self._token is None:
            start = next(node for node in self.graph.nodes if node.op != "placeholder")
            with self.graph.inserting_before(start):
                self._token = torch.zeros((), dtype=torch.int64, device=self.device)
        return self._token

    def after_effects(self, test: Tensor) -> Tensor:
        return test if self._token is None else test | (self._token < 0)

    def finish_effects(self) -> None:
        if self._token is not None:  # Otherwise the compiler would drop them as unused.
            private.assert_async(self._token >= 0, "a host call was lost")

    def snapshot(self, tensor: Tensor) -> Tensor:
        """The content that `tensor` has now. Asking twice gives one tensor, until any changes."""
        tensor = self.lift(tensor)
        known = self.snapshots.get(id(tensor))
        if known is None or known[1] != self.writes:
            read = (
                self.tag(tensor.detach(), markers.NUMBER) if tensor.is_floating_point() else tensor
            )
            copy = read.clone()
            self.tag(self.tag(copy, markers.OWN_COPY), markers.NUMBER)
            known = self.snapshots[id(tensor)] = tensor, self.writes, copy
        return known[2]


def _symbols_of(nodes: list[fx.Node]) -> list[Any]:
    return [symbol for node in nodes for symbol in node.meta.get("unbacked_bindings") or ()]


def stack() -> list[Location]:
    return list(itertools.islice(locate(callers()), 12))


def active() -> Recording | None:
    return getattr(getattr(private.proxy_mode(), "tracer", None), "stagelift_recording", None)


def current() -> Recording:
    tracer: Any = private.proxy_mode().tracer  # type: ignore[union-attr]
    if not hasattr(tracer, "stagelift_recording"):
        tracer.stagelift_recording = Recording(tracer)
    return tracer.stagelift_recording  # type: ignore[no-any-return]
