"""Every name of PyTorch's that is not public. The rest of the back end goes through these."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from stagelift.errors import StagingError

TESTED = "2.13"
# What calling a module reads from it.
MODULE_STATE = ("forward", "_call_impl", "_modules", "_parameters", "_buffers", "_forward_hooks")
MODULE_STATE += ("_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # type: ignore[assignment]


def unsupported(missing: Exception) -> StagingError:
    return StagingError(
        f"torch {torch.__version__} lacks an internal that staging needs ({missing})",
        f"install torch {TESTED}, which stagelift is tested with.",
    )


try:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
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
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    function_modes = torch._C._len_torch_function_stack
    transform_depth = torch._C._functorch.get_dynamic_layer_stack_depth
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
    *_, innermost = plain(tensor)
    return int(innermost.untyped_storage()._cdata)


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


def fixed_value(symbol: Any) -> Any:
    """The Python value of a symbolic size or test, if no input can change it; else None."""
    bounds = _bounds(symbol, 1)
    return symbol.node.pytype(bounds.lower) if bounds.is_singleton() else None


def _bounds(symbol: Any, least: int) -> Any:
    """PyTorch reasons as if no dynamic size were below 2, yet an exported program takes those."""
    expression, environment = symbol.node.expr, symbol.node.shape_env
    ranges = {name: environment.var_to_range[name] for name in expression.free_symbols}
    for name, known in ranges.items():
        if known.lower == 2 and known.upper > 2 and not environment.is_unbacked_symint(name):
            ranges[name] = ValueRanges(least, known.upper)
    return bound_sympy(expression, ranges)


def retarget(node: fx.Node, target: Any, arguments: Any, op: str = "call_function") -> None:
    """Change what a node does, keeping its name and the graph's index of nodes."""
    index = node.graph._find_nodes_lookup_table
    index.remove(node)
    node.op, node.target, node.args = op, target, tuple(arguments)
    index.insert(node)


def is_empty(tensor: torch.Tensor) -> bool:
    return symbolic_shapes.statically_known_true(tensor.numel() == 0)


def bounds_of(size: Any) -> tuple[float, float]:
    if type(size) is int:
        return size, size
    known = _bounds(size, 0)
    return float(known.lower), float(known.upper)


def depends_on_data(size: Any) -> bool:
    return bool(symbolic_shapes.free_unbacked_symbols(size))


@contextlib.contextmanager
def local_facts(found: set[Any]) -> Iterator[None]:
    """Forget what operations imply of earlier data-dependent sizes, and note them in `found`.

    After `if len(found): found[0]`, PyTorch would assert on every path that there is an item.
    """
    known, implied = fake_mode().shape_env, set[Any]()
    ranges = {s: bounds for s, bounds in known.var_to_range.items() if known.is_unbacked_symint(s)}
    checks = {symbol: [*known.deferred_runtime_asserts.get(symbol, ())] for symbol in ranges}
    axioms, replaced = set(known.axioms), set(known.replacements)
    try:
        yield
    finally:
        for symbol, before in checks.items():
            for check in known.deferred_runtime_asserts.get(symbol, [])[len(before) :]:
                implied.update(check.expr.free_symbols & ranges.keys())
        if implied:
            found |= implied
            known.var_to_range.update(ranges)
            known.deferred_runtime_asserts.update(checks)
            for symbol in ranges.keys() - replaced:
                known.replacements.pop(symbol, None)
            for axiom in known.axioms.keys() - axioms:
                if symbolic_shapes.free_unbacked_symbols(axiom) <= ranges.keys():
                    del known.axioms[axiom]
            known.num_deferred_runtime_asserts += 1  # These void the caches.
            known._replacements_version_counter += 1
            known._update_version_counter()
            for cached in (known._inner_evaluate_expr, known.guard_or_defer_runtime_assert):
                cached.cache_clear()


def new_size() -> Any:
    """A size that only the running graph knows. The next node that is tracked defines it."""
    environment = fake_mode().shape_env
    size = environment.create_unbacked_symint()
    environment.constrain_symbol_range(size.node.expr, 0, int_oo)
    return size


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


def set_buffer(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Assign without running the hooks that watch assignments."""
    module._buffers[name] = tensor


def state_of(module: torch.nn.Module) -> list[Any]:
    return [module._parameters, module._buffers, module._modules]


def assume(fact: Any) -> None:
    """Tell the tracer a fact about sizes, in a way that later passes over the graph also see."""
    if type(fact) is not bool:
        torch._check(fact)  # type: ignore[no-untyped-call]
        torch.ops.aten._assert_scalar(fact, "a size is out of its range")


def unpatched(function: Any) -> Any:
    """The builtin, where `function` is what export puts in the place of `min` or `max`."""
    return function.keywords.get("real_callable") if type(function) is functools.partial else None


def is_tracked(tensor: torch.Tensor, tracer: Any) -> bool:
    return tensor in tracer.tensor_tracker


def map_leaves(function: Any, tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Leave every mode and transform, as for code that runs before any tracing."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(function_modes())]
    try:
        with _disable_current_modes(), temporarily_clear_interpreter_stack():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def make_graph(function: Any) -> fx.GraphModule:
    """Trace a function of no arguments as export would. It must be called in a fake mode."""
    return proxy_tensor.make_fx(function, pre_dispatch=True, _error_on_data_dependent_ops=False)()


def is_compiling() -> bool:
    return torch.compiler._is_compiling_flag


def is_vmapping() -> bool:
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in stack)


def new_fake_mode() -> Any:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), static_shapes=True)


def has_example(symbol: Any) -> bool:
    return bool(symbol.node.has_hint())


def flatten(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = _pytree.tree_flatten(tree)
    return leaves, structure.unflatten


def plain(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """`tensor`, and each that a transform has wrapped inside it."""
    yield tensor
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        yield (tensor := torch._C._functorch.get_unwrapped(tensor))


def needs_grad(tensor: torch.Tensor) -> bool:
    return any(layer.requires_grad for layer in plain(tensor))


def size_from_inputs(size: Any, sources: dict[Any, Any], combine: Any) -> Any:
    """Build a sum of products of symbols from `sources`; None for any other expression."""

    def build(expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if not (expression.is_Add or expression.is_Mul):
            return sources[expression]()
        function = operator.add if expression.is_Add else operator.mul
        return functools.reduce(functools.partial(combine, function), map(build, expression.args))

    try:
        return build(size.node.expr)
    except KeyError:
        return None


def symbols_in(size: Any) -> set[Any]:
    return set() if type(size) is int else set(size.node.expr.free_symbols)


def expression_of(size: Any) -> Any:
    return size.node.expr


def alias_at(node: fx.Node, tracer: Any) -> Any:
    """A tensor that stands for `node`."""
    with unrecorded():
        tensor = node.meta["val"].detach()
    kept = dict(node.meta)
    track(tensor, node, tracer)
    node.meta = kept
    return tensor


def required_grad(node: fx.Node) -> bool:
    return bool(getattr(node.meta.get("tensor_meta"), "requires_grad", False))
