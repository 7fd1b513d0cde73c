"""Buffers that an exported module assigns to."""

from typing import Any, NamedTuple

import torch
from torch import fx

from stagelift.backends.torch import markers, private
from stagelift.backends.torch.editor import is_tensor, value


class Buffer(NamedTuple):
    module: torch.nn.Module
    name: str
    tensor: torch.Tensor
    node: fx.Node
    version: int


class Buffers:
    """The buffers of the module being exported, as they were when converted code first ran."""

    def __init__(self, tracer: Any) -> None:
        root, self.tracer = getattr(tracer, "scope_root", None), tracer
        inputs = tracer.graph.find_nodes(op="placeholder")
        nodes = {private.storage_of(value(node)): node for node in inputs if is_tensor(node)}
        self.assigned: dict[fx.Node, torch.Tensor] = {}
        self.known = [
            Buffer(module, name, tensor, node, private.version_of(tensor))
            for module in (root.modules() if root else ())
            for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False)
            if (node := nodes.get(private.storage_of(tensor)))
        ]

    def nodes(self) -> set[fx.Node]:
        return {buffer.node for buffer in self.known}

    def note(self) -> None:
        """Call when converted code returns, while the module still holds what it was given."""
        for old in self.known:
            new = getattr(old.module, old.name, None)
            if not isinstance(new, torch.Tensor):
                continue
            if new is not old.tensor:
                shown = self.assigned[old.node] = new.detach()
            elif private.version_of(new) != old.version:
                shown = private.alias_at(old.node, self.tracer).detach()
                self.assigned.pop(old.node, None)
            else:
                continue
            # Export has noted the node last assigned, which may be inside a region.
            private.node_of(shown, self.tracer).meta[markers.KEPT] = True
            setattr(old.module, old.name, shown)
            private.set_buffer(old.module, old.name, new)

    def store(self, output: fx.Node) -> None:
        """A graph cannot rebind a buffer, so the last value assigned is copied into it."""
        values = {node: new.clone() for node, new in self.assigned.items()}
        storages = {private.storage_of(value(node)) for node in values}
        for result in filter(is_tensor, output.all_input_nodes):
            if private.storage_of(value(result)) in storages:
                tensor = private.alias_at(result, self.tracer)
                output.replace_input_with(result, private.node_of(tensor.clone(), self.tracer))
        for node, new in values.items():
            private.alias_at(node, self.tracer).copy_(new)
