"""Traces for `jit`, and compiles the graph and its gradient with AOTInductor, loops included."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_export_module
from torch._inductor import cpp_builder, exc
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from stagelift.backends.torch import executables, hosting, private, recording, specs
from stagelift.backends.torch.capture import Lifting, capture
from stagelift.backends.torch.gradients import is_random
from stagelift.errors import StagingError
from stagelift.runtime.backend import Tensors
from stagelift.runtime.session import refuse

_OPTIONS = {"fallback_random": True}  # so that a seed gives the numbers that eager code draws
_GRAD: Any = vars(torch.Tensor.__base__)["grad"]
_ON_GRADIENTS = torch.Tensor.backward, torch.autograd.backward, _GRAD.__get__, _GRAD.__set__
_ON_GRADIENTS += (torch.Tensor.register_hook, torch.Tensor.retain_grad)  # type: ignore[assignment]


class _WithoutGradients(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function in _ON_GRADIENTS:
            raise refuse(
                "a jitted PyTorch function cannot run a backward pass, hook one or use `.grad`",
                "return the loss, and call `.backward()` and the optimizer outside.",
            )
        return function(*arguments, **options or {})


class Traced:
    messages = ()

    def __init__(self, body: Callable[..., Tensors], inputs: Tensors) -> None:
        self.inputs, self.reports = inputs, list[Any]()
        mode = private.new_fake_mode()

        def fake_of(tensor: Any) -> Any:
            with mode, torch.inference_mode(False), torch.enable_grad():
                fake = executables.blank(tensor).requires_grad_(tensor.requires_grad)
                return fake if tensor.is_leaf else fake.clone()

        def is_output(value: Any) -> bool:
            return isinstance(value, torch.Tensor) or type(value) in specs.SYMBOLS

        def call(lifting: Lifting) -> Tensors:
            checks = recording.current().returned_checks = []
            with _WithoutGradients():
                outputs = list(body(inputs, is_output))
            for code, operands, reports in checks:
                outputs, self.reports = [*outputs, code, *operands], reports
            return [specs.convert(v, specs.spec_of(v)) for v in map(lifting.lift, outputs)]

        self.captured = capture(call, fake_of, mode, inputs)

    def compile(self) -> tuple[Any, Any]:
        _require_compiler()
        known = set(map(id, self.inputs))
        unseen = [tensor for tensor in self.captured.inputs if id(tensor) not in known]
        inputs = [*self.inputs, *unseen]
        saved = _Program(self.captured, inputs).compile()
        run = executables.load(saved)
        if unseen or any(map(_is_host_call, _nodes(self.captured.graph))):
            return lambda *given: run(*given, *unseen), None
        return run, saved


class _Program:
    def __init__(self, captured: Any, inputs: Tensors) -> None:
        positions = {id(tensor): i for i, tensor in enumerate(inputs)}
        self.graph, self.used = captured.graph, [positions[id(t)] for t in captured.inputs]
        self.examples = [_example(tensor) for tensor in inputs]
        self.wanted = [t.requires_grad and torch.is_grad_enabled() for t in inputs]
        self.written = self._find_written()
        self.is_random = any(map(is_random, _nodes(self.graph)))
        self.has_gradient: list[bool] = []
        self.gets_gradient: list[bool] = []

    def _find_written(self) -> list[int]:
        given = [self.examples[i] for i in self.used]
        with torch.no_grad():
            _, signature = aot_export_module(self.graph, given, trace_joint=False)
        names = set(signature.user_inputs_to_mutate.values())
        return [
            i for i, name in zip(self.used, signature.user_inputs, strict=True) if name in names
        ]

    def forward(self, *inputs: Any) -> Tensors:
        given = [t.clone() if i in self.written else t for i, t in enumerate(inputs)]
        outputs = self.graph(*(given[i] for i in self.used))
        # Each is a tensor of its own, as the caller may go on to change it.
        return [t.clone() for t in (*outputs, *(given[i] for i in self.written))]

    def backward(self, *given: Any) -> Tensors:
        count = len(self.wanted)
        inputs = [t.detach().requires_grad_(w) for t, w in zip(given, self.wanted, strict=False)]
        with torch.enable_grad():
            outputs = self.forward(*inputs)
        self.has_gradient = [output.requires_grad for output in outputs]
        ends = [output for output in outputs if output.requires_grad]
        if not given[count:]:  # This run only finds the types of the seeds.
            return ends
        sources = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(ends, sources, given[count:], allow_unused=True))
        gradients = [next(found) if wanted else None for wanted in self.wanted]
        self.gets_gradient = [gradient is not None for gradient in gradients]
        # With the outputs kept, no draw is dropped, and so each gives what it gave before.
        kept = [output.detach() for output in outputs] if self.is_random else []
        return [t.clone() for t in (*gradients, *kept) if t is not None]

    def compile(self) -> executables.Saved:
        backward = None
        if any(self.wanted):
            results = _traced(self.backward, self.examples).graph.output_node().args[0]
            ends = [node.meta["val"] for node in results]
            seeds = [torch.zeros(end.shape, dtype=end.dtype, device=end.device) for end in ends]
            backward = self._compiled_backward([*self.examples, *seeds]) if seeds else None
        forward = _compiled(_traced(self.forward, self.examples), self.examples)
        flags = self.has_gradient, self.gets_gradient, self.is_random
        return executables.Saved(forward, self.written, backward, *flags)

    def _compiled_backward(self, examples: Tensors) -> bytes | executables.Driven:
        graph = _traced(self.backward, examples)
        for node in filter(_is_host_call, _nodes(graph)):
            if len(node.args[3]) > 1:
                raise StagingError(
                    "a jitted PyTorch function uses the result of a host call and is "
                    "differentiated, but its backward pass would call the host again",
                    "make the call outside and pass the result in, or use `torch.no_grad()`.",
                )
            node.update_arg(0, hosting.register(lambda *arrays: ()))
            node.graph.owning_module.recompile()
        return _compiled(graph, examples)


def _example(tensor: Any) -> Any:
    with torch.inference_mode(False):
        return executables.blank(tensor)


def _traced(function: Callable[..., Tensors], examples: Tensors) -> Any:
    mode = private.new_fake_mode()
    with torch.inference_mode(False), mode:
        return make_fx(lambda *given: function(*given), tracing_mode="real")(
            *map(_example, examples)
        )


def _compiled(graph: Any, examples: Tensors) -> bytes | executables.Driven:
    """AOTInductor can neither keep a loop's trips for a gradient nor make our host calls."""
    nodes = _nodes(graph)
    needs_python = any("stack_output" in str(n.target) or _is_host_call(n) for n in nodes)
    return _driven(graph) if needs_python else _packaged(graph, examples)


def _packaged(graph: Any, examples: Tensors) -> bytes:
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # about PyTorch's own code
        program = torch.export.export(graph, tuple(examples))
        package = io.BytesIO()
        torch._inductor.aoti_compile_and_package(
            program, package_path=package, inductor_configs=dict(_OPTIONS)
        )
    return package.getvalue()


def _driven(graph: Any) -> executables.Driven:
    found: list[Any] = []

    def keep(*arguments: Any, **options: Any) -> Any:
        found.append(compile_fx_inner(*arguments, **options))
        return found[-1]

    uncached = torch._functorch.config.patch(enable_autograd_cache=False)  # A hit skips `keep`.
    with torch.inference_mode(False), torch.no_grad(), uncached:
        fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        compile_fx(graph, fakes, keep, dict(_OPTIONS))
    return executables.Driven(found[0].source_code, found[0].constants)


def _nodes(graph: Any) -> Sequence[Any]:
    return [node for module in graph.modules() for node in module.graph.nodes]


def _is_host_call(node: Any) -> bool:
    return getattr(node.target, "namespace", "") == "stagelift"


def _require_compiler() -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise StagingError(
            "compiling for PyTorch needs a C++ compiler, and none that works was found",
            "install g++ or clang++, or name one in the environment variable CXX.",
        ) from error
