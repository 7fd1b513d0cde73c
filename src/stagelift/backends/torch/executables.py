"""What `jit` needs from PyTorch. Loading a forward pass imports neither Dynamo nor Inductor."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

TAKES_NUMPY = False
RunTimeError = RuntimeError
_C: Any = torch._C


class Driven(NamedTuple):
    """A Python module that Inductor has written. Its kernels are in Inductor's own cache."""

    source: str
    constants: dict[str, Any]


class Saved(NamedTuple):
    """The forward program gives the outputs, then the new content of each input in `written`."""

    forward: bytes | Driven
    written: list[int]
    # The backward one takes the inputs, and the gradient of each output that `has_gradient`.
    backward: bytes | Driven | None
    has_gradient: list[bool]
    gets_gradient: list[bool]  # of the inputs
    is_random: bool


def describe(value: Any) -> object:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) and not is_symbolic(value):
        return None
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        return None
    state = value.requires_grad, value.requires_grad and value.is_leaf, value.is_conj()
    layout = value.shape, value.stride(), value.dtype, value.device
    own = vars(value) if vars(value) and not is_symbolic(value) else None
    return str((type(value).__name__, layout, state)), own


def signature(value: Any) -> list[str]:
    rare = ["{}.is_leaf"] * value.requires_grad + ["{}.is_conj()"] * value.is_complex()
    usual = "shape", "stride()", "dtype", "device", "requires_grad", "__dict__ or None"
    return [*(f"{{}}.{name}" for name in usual), *rare]


def has_stand_in(value: Any) -> bool:
    return False  # The tracer notices each tensor as it is used.


def is_symbolic(value: Any) -> bool:
    return type(value).__name__ in ("FakeTensor", "FunctionalTensor", "SymInt", "SymBool")


def is_transformed() -> bool:
    return False


def context() -> object:
    return (
        steps_aside(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        _C._get_deterministic_algorithms(),
        _C._get_float32_matmul_precision(),
        _C._is_any_autocast_enabled() and _autocast(),
    )


def _autocast() -> object:
    return [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]


def settings() -> dict[str, str]:
    names = "gradient mode", "default type", "threads", "determinism", "precision", "autocast"
    options = zip(names, context()[1:], strict=True)  # type: ignore[index]
    cards = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    variables = sorted(item for item in os.environ.items() if _is_inductors(item[0]))
    return {
        "the version of `torch`": f"{torch.__version__} {torch.version.git_version}",
        "the device": " ".join(cards) if torch.cuda.is_initialized() else "cpu",  # type: ignore[no-untyped-call]
        "a setting of Inductor": repr(variables),
        **{f"a setting of PyTorch, {name},": repr(value) for name, value in options},
    }


def _is_inductors(variable: str) -> bool:
    return variable.startswith("TORCHINDUCTOR_") and "CACHE" not in variable


def steps_aside() -> bool:
    return bool(
        _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or _C._functorch.get_dynamic_layer_stack_depth()
        or _C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def error_code(array: Any) -> int:
    return array.item()  # type: ignore[no-any-return]


def trace(body: Callable[..., list[Any]], inputs: list[Any]) -> Any:
    from stagelift.backends.torch.building import Traced

    return Traced(body, inputs)


def _loaded(package: bytes | Driven) -> Callable[[Sequence[Any]], list[Any]]:
    if isinstance(package, Driven):
        from torch._inductor.codecache import PyCodeCache

        module: Any = PyCodeCache.load(package.source)
        vars(module).update(package.constants)
        return lambda inputs: list(module.call(list(inputs)))
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "program.pt2"), "wb") as file:
            file.write(package)
        return _C._aoti.AOTIModelPackageLoader(path, "model", False, 1, -1).run  # type: ignore[no-any-return]


def load(saved: Saved) -> Callable[..., list[Any]]:
    forward = _loaded(saved.forward)
    if saved.backward:
        forward = _differentiable(
            saved, forward, functools.cache(functools.partial(_loaded, saved.backward))
        )
    if not saved.written:
        return lambda *inputs: forward(inputs)

    def run(*inputs: Any) -> list[Any]:
        _check_unshared(inputs, saved.written)
        outputs, count = forward(inputs), len(saved.written)
        for position, new in zip(saved.written, outputs[-count:], strict=True):
            old = inputs[position]
            with torch.set_grad_enabled(
                new.requires_grad and not (old.is_leaf and old.requires_grad)
            ):
                old.copy_(new)
        return outputs[:-count]

    return run


def _check_unshared(inputs: Sequence[Any], written: list[int]) -> None:
    storages = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    if any(storages[i] and storages.count(storages[i]) > 1 for i in written):
        from stagelift.errors import StagingError

        raise StagingError(
            "a jitted function changes in place a tensor that shares memory with another input",
            "pass a `.clone()` of one of them.",
        )


def _generators(inputs: Sequence[Any]) -> list[Any]:
    cards = {tensor.device.index for tensor in inputs if tensor.is_cuda}
    return [torch.default_generator, *(torch.cuda.default_generators[card] for card in cards)]


def blank(tensor: Any) -> Any:
    """An executable relies on strides, which `clone` does not always keep."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def _differentiable(saved: Saved, forward: Any, load_backward: Any) -> Any:
    """The backward pass computes the forward one again, with the same random numbers."""

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            generators = _generators(inputs) if saved.is_random else []
            ctx.states = [(generator, generator.get_state()) for generator in generators]
            kept = (blank(t).copy_(t) if i in saved.written else t for i, t in enumerate(inputs))
            ctx.save_for_backward(*kept)
            outputs = forward(inputs)
            pairs = zip(outputs, saved.has_gradient, strict=True)
            ctx.mark_non_differentiable(*(output for output, flag in pairs if not flag))
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *given: Any) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "the gradient of a jitted PyTorch function cannot be differentiated again; "
                    "call the function itself where `create_graph=True` is needed"
                )
            pairs = zip(given, saved.has_gradient, strict=True)
            seeds = [seed.contiguous() for seed, flag in pairs if flag]
            now = [(generator, generator.get_state()) for generator, _ in ctx.states]
            try:
                for generator, state in ctx.states:
                    generator.set_state(state)
                found = iter(load_backward()([*ctx.saved_tensors, *seeds]))
            finally:
                for generator, state in now:
                    generator.set_state(state)
            return tuple(next(found) if flag else None for flag in saved.gets_gradient)

    return lambda inputs: list(Compiled.apply(*inputs))  # type: ignore[no-untyped-call]
