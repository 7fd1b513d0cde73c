"""Traces a converted call into a graph of its own, where PyTorch is not recording one for us."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from stagelift.backends.torch import private, recording
from stagelift.backends.torch.updates import Updates
from stagelift.runtime.backend import Tensor, Tensors


class Lifting(TorchFunctionMode):
    """Makes each outside tensor an input of the graph, when it is first used."""

    def __init__(self, fake_of: Callable[[Any], Any], outer: Any) -> None:
        self.fake_of, self.outer, self.state = fake_of, outer, recording.current()
        self.fakes: dict[int, Any] = {}
        self.inputs: list[Any] = []
        self.last: Any = None

    def is_inside(self, tensor: Tensor) -> bool:
        if type(tensor) is not private.FakeTensor or id(tensor) in self.fakes:
            return False
        return self.outer is None or not private.is_tracked(tensor, self.outer.tracer)

    def lift(self, value: Any) -> Any:
        if id(value) in self.fakes:
            return self.fakes[id(value)]
        if not isinstance(value, torch.Tensor) or self.is_inside(value):
            return value
        return value if value.is_meta else self.add(value)  # Fakes are made from meta tensors.

    def add(self, value: Any) -> Any:
        with private.outside_trace():
            fake = self.fakes[id(value)] = self.fake_of(value)
        graph = self.state.graph
        with graph.inserting_after(self.last) if self.last else graph.inserting_before(None):
            self.last = graph.placeholder(f"input_{len(self.inputs)}")
        self.inputs.append(value)
        private.track(fake, self.last, self.state.tracer)
        return fake

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if self.state is not recording.active():
            return function(*arguments, **options or {})
        given, named = private.map_leaves(self.lift, (arguments, options or {}))
        result = function(*given, **named)
        # An operation in place gives its receiver back.
        return arguments[0] if arguments and result is given[0] else result


@dataclass
class Capture:
    """`graph(*inputs)` computes the tensors that `outputs` stand for."""

    graph: Any = None
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def capture(
    call: Callable[[Lifting], Tensors], fake_of: Callable[[Any], Any], mode: Any, examples: Tensors
) -> Capture:
    """`call` gives the traced values that are wanted, and `fake_of` an input's fake in `mode`."""
    found, outer = Capture(), private.proxy_mode()

    def traced() -> Tensors:
        state = recording.current()
        state.stands_alone = torch.compiler.is_exporting()
        state.adapt_to(examples)
        with Lifting(fake_of, outer) as lifting, Updates():
            state.lift, found.inputs = lifting.lift, lifting.inputs
            found.outputs = call(lifting)
            state.finish_effects()
        return found.outputs

    with private.outside_trace(), mode:
        graph: fx.GraphModule = private.make_graph(traced)
    found.graph = graph
    return found
