import contextlib
import types

import numpy as np
import onnx
import onnxruntime
import torch

import stagelift
from tests.targets import Target, leaves


def _lifted(function):
    """NumPy's functions take Python numbers too."""
    return lambda *arguments, **options: function(*map(torch.as_tensor, arguments), **options)


def _reduction(function):
    return lambda x, axis=None: function(x.reshape(-1), 0) if axis is None else function(x, axis)


xp = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("zeros", "arange", "stack", "where")},
    **{
        name: _lifted(getattr(torch, name))
        for name in "abs exp sqrt tanh log zeros_like ones_like maximum minimum".split()
    },
    **{name: _reduction(getattr(torch, name)) for name in ("sum", "mean", "any", "all", "argmax")},
    max=_reduction(torch.amax),
    min=_reduction(torch.amin),
    asarray=torch.as_tensor,
)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return tuple(map(torch.as_tensor, leaves(self.function(*arguments))))


class Gradient:
    """Staging applies to `function`; the gradient is taken of the staged graph."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        floats = [a.requires_grad_() for a in arguments if a.is_floating_point()]
        given = [a.clone() for a in arguments]  # A leaf cannot be changed in place.
        (result,) = leaves(self.function(*given))
        if not (isinstance(result, torch.Tensor) and result.requires_grad):
            return [torch.zeros_like(a) for a in floats]
        return torch.autograd.grad(result, floats, materialize_grads=True)


class Export(Target):
    """Decomposed, since export alone accepts aliases and writes that later steps reject."""

    name = "torch"
    xp = xp
    calls_host = False

    def tensor(self, array):
        return torch.from_numpy(np.array(array))

    def stage(self, function, example):
        if isinstance(function, Gradient):
            return Gradient(self.stage(function.function, example))
        return self.graph(Program(function).eval(), tuple(a.clone() for a in example))

    def graph(self, program, example):
        return torch.export.export(program, example).run_decompositions({}).module()

    def gradient(self, function):
        return Gradient(function)

    def numpy(self, value):
        return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def onnx_runner(model, example, **options):
    exported = torch.onnx.export(model, example, verbose=False, **options).model_proto
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return lambda *tensors: session.run(None, {n: t.numpy() for n, t in zip(names, tensors)})


@contextlib.contextmanager
def refusal_unwrapped():
    """PyTorch wraps a refusal in an error of its own, which must have the whole message."""
    try:
        yield
    except Exception as error:
        inner = error
        while inner and not isinstance(inner, stagelift.StagingError):
            inner = inner.__cause__ or inner.__context__
        if inner and inner.cause in str(error):
            raise inner from None
        raise


class Onnx(Export):
    name = "onnx"
    names_errors = False
    differentiates = "nothing"
    is_slow = True

    def graph(self, program, example):
        with refusal_unwrapped():
            return onnx_runner(program, example)


class Compiled(Exception):
    pass


class Compile(Export):
    name = "torch-compile"
    calls_host = True
    is_slow = True

    def graph(self, program, example):
        """Compiling takes a call, which is stopped before the graph runs."""
        stops = [Compiled]

        def backend(graph, inputs):
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

            def run(*tensors):
                if stops:
                    raise stops.pop()
                return compiled(*tensors)

            return run

        torch.compiler.reset()
        compiled = torch.compile(
            stagelift.convert(program.function), fullgraph=True, backend=backend
        )
        with refusal_unwrapped(), contextlib.suppress(Compiled):
            compiled(*example)
        stops.clear()
        return compiled


TARGETS = [Export(), Onnx(), Compile()]
