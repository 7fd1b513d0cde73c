"""Every name of PyTorch's that is not public. The rest of the back end goes through these."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from stagelift.errors import StagingError

TESTED = "2.13"


def unsupported(missing: Exception) -> StagingError:
    return StagingError(
        f"torch {torch.__version__} lacks an internal that staging needs ({missing})",
        f"install torch {TESTED}, which stagelift is tested with.",
    )


try:
    from torch._higher_order_ops.cond import cond_op as cond_op
    from torch._higher_order_ops.while_loop import while_loop_op as while_loop_op
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        DynamicOutputShapeException,
    )
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.fx.experimental import proxy_tensor, symbolic_shapes
    from torch.utils import _pytree
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    function_modes = torch._C._len_torch_function_stack
    dispatch_modes = torch._C._len_torch_dispatch_stack
    transform_depth = torch._C._functorch.get_dynamic_layer_stack_depth
    is_batched = torch._C._functorch.is_batchedtensor
    proxy_mode = proxy_tensor.get_proxy_mode
    assert_async = torch.ops.aten._assert_async.msg
    CALL_WITH_HOOKS = torch.nn.Module._call_impl
    SET_GRAD = torch._C._set_grad_enabled
    _FAKE = torch._C._TorchDispatchModeKey.FAKE
    DATA_DEPENDENT = (
        symbolic_shapes.GuardOnDataDependentSymNode,
        DataDependentOutputException,
        DynamicOutputShapeException,
    )
except (ImportError, AttributeError) as error:
    raise unsupported(error) from error


def fake_mode() -> Any:
    return torch._C._get_dispatch_mode(_FAKE)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Operations on fake tensors, which only work out types."""
    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        yield


def node_of(value: Any, tracer: Any) -> fx.Node:
    node: fx.Node = tracer.create_arg(tracer.unwrap_proxy(value))
    return node


def track(value: Any, node: fx.Node, tracer: Any) -> None:
    """Make `node` the one that computes `value`."""
    proxy_tensor.track_tensor_tree(value, fx.Proxy(node, tracer), constant=None, tracer=tracer)


def is_constant(tensor: Any) -> bool:
    return type(tensor) is FakeTensor and tensor.constant is not None


def forget_values(tracer: Any) -> None:
    """Drop what the tracer knows of tensors' contents, which a staged region may change."""
    mode = fake_mode()
    mode.epoch += 1  # so that `.item()` gives a new symbol
    constants = mode.fake_tensor_converter.constant_storage_mapping
    for references in constants.values():
        for tensor in (reference() for reference in references):
            if tensor is not None:
                tensor.constant = None
                if (slot := tracer.tensor_tracker.get(tensor)) is not None:
                    slot.constant = None
    constants.clear()


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def declared_writes(node: fx.Node) -> list[Any]:
    """The arguments that the operator's schema says it writes to."""
    if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
        return []
    return [
        node.args[i] if i < len(node.args) else node.kwargs.get(argument.name)
        for i, argument in enumerate(node.target._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def out_of_place(operator: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`; None if there is no such operator."""
    name = operator.overloadpacket.__name__
    plain = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    found = getattr(getattr(torch.ops.aten, plain, None), operator._overloadname, None)
    return None if found is operator else found


def graph_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    return fx.GraphModule(root, graph)


def fixed_value(symbol: Any) -> Any:
    """The Python value of a symbolic size or test, if no input can change it; else None."""
    expression, environment = symbol.node.expr, symbol.node.shape_env
    if expression.free_symbols:
        # PyTorch reasons as if no dynamic size were 1, yet an exported program takes that size.
        ranges = {name: environment.var_to_range[name] for name in expression.free_symbols}
        for name, known in ranges.items():
            if known.lower == 2 and known.upper > 2:
                ranges[name] = ValueRanges(1, known.upper)
        bounds = bound_sympy(expression, ranges)
        if not bounds.is_singleton():
            return None
        expression = bounds.lower
    return symbol.node.pytype(expression)


def retarget(node: fx.Node, target: Any, arguments: Any, op: str = "call_function") -> None:
    """Change what a node does, keeping its name and the graph's index of nodes."""
    index = node.graph._find_nodes_lookup_table
    index.remove(node)
    node.op, node.target, node.args = op, target, tuple(arguments)
    index.insert(node)


def is_empty(tensor: torch.Tensor) -> bool:
    return symbolic_shapes.statically_known_true(tensor.numel() == 0)


def bounds_of(size: Any) -> tuple[float, float]:
    known = size.node.shape_env.bound_sympy(size.node.expr)
    low, high = float(known.lower), float(known.upper)
    exact = size.node.expr.is_Symbol  # The bounds of the rest take no size to be 0 or 1.
    return (0 if low == 2 else low, high) if exact else (-math.inf, math.inf)


def pytree_parts(value: Any) -> tuple[list[Any], Any] | None:
    """The children of a container that is in PyTorch's registry, and its structure."""
    if not (type(value) in _pytree.SUPPORTED_NODES or _pytree.is_structseq_instance(value)):
        return None
    return _pytree.tree_flatten(value, is_leaf=lambda child: child is not value)


def call_hooked(module: torch.nn.Module) -> Any:
    """What `module(...)` runs: `forward`, or the method that also runs the hooks."""
    if type(module)._call_impl is CALL_WITH_HOOKS and not has_hooks(module):
        return module.forward
    return module._call_impl


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_hooks, module._forward_pre_hooks
    own += module._backward_hooks, module._backward_pre_hooks  # type: ignore[assignment]
    return any(own) or bool(torch.nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def state_of(module: torch.nn.Module) -> list[Any]:
    return [module._parameters, module._buffers, module._modules]


def assume(fact: Any) -> None:
    torch._check(fact)  # type: ignore[no-untyped-call]


def unpatched(function: Any) -> Any:
    """The builtin, where `function` is what export puts in the place of `min` or `max`."""
    return function.keywords.get("real_callable") if type(function) is functools.partial else None
