"""The PyTorch back end."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

from stagelift.backends.torch import (
    batching,
    custom,
    functions,
    markers,
    modules,
    operands,
    private,
    recording,
    specs,
    stretching,
    subscripts,
)
from stagelift.backends.torch.gradients import is_random
from stagelift.backends.torch.updates import Updates
from stagelift.runtime import failures, text
from stagelift.runtime.backend import Backend, Graph, Parts, Spec, Tensor, Tensors
from stagelift.runtime.session import current, local, refuse

_TensorBase = torch.Tensor.__base__  # `isinstance` is several times quicker without a metaclass


class TorchBackend(Backend):
    name = "torch"
    packages = frozenset({"torch"})
    takes_segments = True
    roll_from = 200  # PyTorch's loops are slower than straight code, and differentiate only once

    @property
    def calls_host(self) -> bool:  # type: ignore[override]
        return not recording.current().stands_alone

    @property
    def default_dtypes(self) -> Mapping[type, str]:  # type: ignore[override]
        return recording.current().dtypes

    def is_tracing(self) -> bool:
        if private.function_modes() and private.proxy_mode() is not None:
            return True
        if private.is_compiling():
            import_module("stagelift.backends.torch.compiling")
            return True
        return bool(private.transform_depth()) and private.is_vmapping()

    def enter(self, run: Callable[..., Any], function: Any, arguments: Any, options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from stagelift.backends.torch import compiling

            return compiling.enter(run, function, arguments, options)
        mode = private.proxy_mode()
        if private.is_vmapping() or (mode and not (mode.pre_dispatch and private.fake_mode())):
            return batching.enter(run, function, arguments, options)
        if mode is None:  # Another thread is compiling.
            return function(*arguments, **options)
        state = recording.current()
        with Updates():
            result = run(function, arguments, options)
        if local.session is None:
            state.buffers.note()
        return result

    def is_tensor(self, value: object) -> bool:
        return issubclass(type(value), _TensorBase)  # type: ignore[arg-type]

    def is_traced(self, value: object) -> bool:
        if type(value) in specs.SYMBOLS:
            return specs.is_open(value)
        return self.is_tensor(value) and not private.is_constant(value)

    def spec(self, tensor: Tensor) -> Spec:
        return specs.spec_of(tensor)

    def convert(self, value: Any, spec: Spec) -> Tensor:
        return specs.convert(value, spec)

    def common_spec(self, first: Spec, second: Spec) -> Spec | None:
        return specs.common_spec(first, second)

    def bounds(self, scalar: Tensor) -> tuple[float, float]:
        return specs.bounds(scalar)

    def snapshot(self, tensor: Tensor) -> Tensor:
        if type(tensor) in specs.SYMBOLS:
            return self.convert(tensor, self.spec(tensor))
        return recording.current().snapshot(tensor)

    def stretched(self, first: Spec, second: Spec, in_loop: bool, trips: int | None) -> Spec | None:
        return stretching.stretched(first, second, in_loop, trips)

    def apply(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        if function == "where":
            test, *sides = arguments
            return self.cond(test, lambda: sides[:1], lambda: sides[1:])[0]
        found = functions.ELEMENTWISE.get(function) or functions.OTHERS.get(function)
        if found is None:
            raise NotImplementedError(function)
        result = found(*arguments, **options)
        if function in ("stack", "concatenate"):
            recording.current().tag(result, markers.HOLDS, (0,))
        return result

    def numpy(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        if function in functions.ELEMENTWISE and not options:
            return functions.ELEMENTWISE[function](*map(operands.as_tensor, arguments))
        try:
            found = functions.OTHERS[function]
            inspect.signature(found).bind(*arguments, **options)
        except (KeyError, TypeError):
            raise NotImplementedError(function) from None
        except ValueError:  # A native function has no signature.
            pass
        data, many = arguments[0], function in ("stack", "concatenate")
        data = list(map(operands.as_tensor, data)) if many else operands.as_tensor(data)
        return found(data, *arguments[1:], **options)

    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        rows = tensor.index_select(0, index.clamp(0, tensor.shape[0] - 1).reshape(1))
        return recording.current().tag(rows, markers.HOLDS, (0,)).squeeze(0)

    def put(self, tensor: Tensor, index: Tensor, row: Tensor) -> Tensor:
        row = self.apply("where", index < tensor.shape[0], row, self.take(tensor, index))
        place = index.clamp(0, tensor.shape[0] - 1).reshape(1)
        changed = tensor.index_put([place], row.unsqueeze(0))
        return recording.current().tag(changed, markers.HOLDS, (0, 2))

    def trace(self, function: Callable[[Tensors], Tensors], inputs: Sequence[Spec]) -> Graph:
        trace = stretching.trace(function, inputs)
        if current().rolling and any(map(is_random, trace.nodes)):
            raise refuse("this loop draws random numbers", "unroll it.")
        return trace

    def cond(
        self, test: Tensor, then: Callable[[], Tensors], otherwise: Callable[[], Tensors]
    ) -> Tensors:
        return recording.current().cond(test, (then, otherwise), stretching.even_out)

    def while_loop(
        self, body: Callable[[Tensors], Tensors], state: Tensors, bound: int | None
    ) -> Tensors:
        return stretching.while_loop(body, state)

    def host_call(
        self,
        function: Callable[..., Sequence[Any]],
        active: Tensor,
        operands: Tensors,
        results: Sequence[Spec],
        pure: bool,
    ) -> Tensors:
        if self.calls_host:
            from stagelift.backends.torch import hosting

            return hosting.host_call(function, active, operands, results)
        raise refuse(
            "this line calls Python when the graph runs (a print, a log, a random draw or a host "
            "call), but an exported program runs without Python",
            "return the value and act on it outside, use PyTorch's own random numbers, or put the "
            "line under `if not torch.compiler.is_exporting():`.",
        )

    def check(
        self, code: Tensor, operands: Tensors, reports: Sequence[Any], outputs: Tensors
    ) -> Tensors:
        state = recording.current()
        if state.depth or (state.is_jitted and current().regions):
            failures.record(code)  # The enclosing region takes it to its own check.
        elif state.returned_checks is not None:
            state.returned_checks.append((code, operands, reports))
        else:
            for number, report in enumerate(reports, 1):
                private.assert_async(state.after_effects(code != number), report.text)
            state.codes.append(state.node_of(code))
        return outputs

    def tracing_fault(self, error: BaseException) -> bool:
        return isinstance(error, private.DATA_DEPENDENT) or (
            isinstance(error, RuntimeError) and ".numpy() is not supported" in text.words_of(error)
        )

    def as_operand(self, scalar: Tensor, other: Tensor | None) -> Tensor:
        return operands.Operand(scalar) if other is None else operands.beside(scalar, other)

    def on_symbols(self, builtin: Any, arguments: Sequence[Any]) -> Any:
        return operands.on_symbols(builtin, arguments)

    def getitem(self, tensor: Tensor, key: Any) -> Any:
        return subscripts.getitem(tensor, key)

    def setitem(self, tensor: Tensor, key: Any, value: Any) -> Any:
        return subscripts.setitem(tensor, key, value)

    def length(self, tensor: Tensor) -> Any:
        return tensor.shape[0] if self.is_traced(tensor.shape[0]) else len(tensor)

    def split(self, value: object) -> Parts | None:
        if type(value) is torch.Size:
            return Parts(torch.Size, value, tuple)
        if type(value).__module__ in ("builtins", "collections"):
            return None
        found = private.pytree_parts(value)
        return found and Parts(found[1], found[0], found[1].unflatten)

    def state_of(self, value: object) -> Sequence[Any]:
        return private.state_of(value) if isinstance(value, torch.nn.Module) else ()

    def converts(self, function: FunctionType) -> bool:
        return modules.converts(function)

    def callee(self, function: Any, resolve: Callable[[Any], Any]) -> Any:
        if builtin := private.unpatched(function):
            return resolve(builtin)
        return custom.callee(function) or modules.callee(function, resolve)

    def call(self, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return operands.call(function, arguments, options)

    def adapt_module(self, module: Any, convert: Callable[[Any], Any]) -> Any:
        return modules.adapt(module, convert)


BACKEND = TorchBackend()
