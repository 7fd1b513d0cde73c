"""Compares a module or function with its eager self: results, writes and gradients."""

import copy

import torch
from torch import nn

import stagelift
from tests.targets import leaves
from tests.targets.on_torch import onnx_runner


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def exported(model, example, **options):
    return torch.export.export(model, example, **options).module()


def decomposed(model, example, **options):
    return torch.export.export(model, example, **options).run_decompositions().module()


def compiled(model, example, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend, **options)


def in_onnx(model, example, **options):
    run = onnx_runner(model, example, **options)
    return lambda *tensors: [torch.as_tensor(array) for array in run(*tensors)]


def tensors(arguments):
    arguments = arguments if isinstance(arguments, tuple) else (arguments,)
    return tuple(torch.as_tensor(argument).clone() for argument in arguments)


def observe(run, holder, arguments, gradients):
    """The results of one call, then what it left in its arguments and buffers, and gradients."""
    leaves_ = [a.requires_grad_(gradients and a.is_floating_point()) for a in tensors(arguments)]
    given = [leaf.clone() for leaf in leaves_]
    results = [torch.as_tensor(leaf) for leaf in leaves(run(*given))]
    if not isinstance(holder, nn.Module):
        return results
    seen = [*results, *given, *(buffer for _, buffer in sorted(holder.named_buffers()))]
    if gradients:
        inputs = [*leaves_, *(parameter for _, parameter in sorted(holder.named_parameters()))]
        inputs = [tensor for tensor in inputs if tensor.requires_grad]
        total = sum((i + 1) * r.sum() for i, r in enumerate(results) if r.requires_grad)
        seen += torch.autograd.grad(total + 0 * leaves_[0].sum(), inputs, materialize_grads=True)
    return seen


def assert_agrees(model, *inputs, stage=decomposed, gradients=False, **options):
    model = model if isinstance(model, nn.Module) else Function(model)
    twin = stagelift.convert(copy.deepcopy(model))
    graph = stage(twin, tensors(inputs[0]), **options)
    holders = {in_onnx: (None, None), compiled: (model, twin)}.get(stage, (model, graph))
    for arguments in inputs:
        expected = observe(model, holders[0], arguments, gradients)
        got = observe(graph, holders[1], arguments, gradients)
        torch.testing.assert_close(
            got, expected, rtol=1e-4, atol=1e-5, msg=lambda said: f"on {arguments}: {said}"
        )
    return graph


def agrees(*inputs, **options):
    return lambda program: assert_agrees(program, *inputs, **options)
