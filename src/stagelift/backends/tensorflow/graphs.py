"""Branches and loops. A region's own graph becomes the arm or the body, and is never copied."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from stagelift.backends.tensorflow import ordering, private, tensors
from stagelift.errors import StagingError
from stagelift.runtime.backend import Body, Graph, Spec, Tensor, Tensors
from stagelift.runtime.session import current, here


class RegionGraph(Graph):
    def __init__(self, function: Callable[[Tensors], Tensors], inputs: Sequence[Spec]) -> None:
        self.graph = private.new_graph(is_loop=bool(inputs))
        with private.tracing_into(self.graph):
            self.inputs = [tensors.placeholder(spec) for spec in inputs]
            self.outputs = function(list(self.inputs))

    def __call__(self, inputs: Tensors) -> Tensors:
        assert private.default_graph() is self.graph, "it can only be built on, not replayed"
        return self.outputs


def _region_of(body: Body, inputs: Sequence[Spec]) -> RegionGraph:
    if isinstance(body.graph, RegionGraph):
        return body.graph
    return RegionGraph(lambda _: [], inputs)


def cond(test: Tensor, then: Body, otherwise: Body) -> Tensors:
    graphs = []
    for body in (then, otherwise):
        graph = _region_of(body, ()).graph
        with graph.as_default():
            outputs = body()
            private.close(graph, [], outputs or [test])  # Effects need a result to wait for them.
        graphs.append(graph)
    results = private.cond(test, *graphs)
    ordering.note_control_flow(results[0].op, graphs)
    return results[: len(outputs)]


def while_loop(body: Body, state: Tensors, bound: int | None) -> Tensors:
    session = current()
    region = _region_of(body, [tensors.spec_of(tensor) for tensor in state])
    with region.graph.as_default():
        outputs, inputs = body(region.inputs), list(region.inputs)
        for first, later in list(zip(state, outputs, strict=True))[len(inputs) :]:
            shape = first.shape.most_specific_compatible_shape(later.shape)
            unread = later if later.dtype is tf.variant else tf.TensorSpec(shape, later.dtype)
            inputs.append(tensors.placeholder(tensors.spec_of(unread)))
        private.close_body(region.graph, inputs, outputs, session.scalar(1))
    xla = private.in_xla()
    counting = session.scalar(0), session.scalar(bound if xla and bound is not None else -1)
    results = private.while_loop(region.graph, [*counting, *state])
    ordering.note_control_flow(results[0].op, [region.graph])
    return _without_gradients(results) if xla and bound is None else results


def _without_gradients(results: Tensors) -> Tensors:
    location = here()
    error = StagingError(
        "XLA keeps a loop's trips for the gradient in buffers of a fixed size, and this loop "
        "has no bound",
        "bound it with `stagelift.loop_options(max_iterations=...)` as its first statement.",
        [location] if location else [],
    )
    return [private.without_gradient(t, error) if t.dtype.is_floating else t for t in results]
