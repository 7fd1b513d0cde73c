"""Makes stagelift stage into minigraph. It has only the methods that every back end needs."""

import operator
from types import MappingProxyType

import numpy as np

import minigraph as mg
from stagelift.backends import Backend, Graph, Spec


def zeros(spec):
    return np.zeros(spec.shape, spec.dtype)


class Replay(Graph):
    def __init__(self, program):
        self.program = program

    def __call__(self, inputs):
        return mg.record(self.program.run, inputs, self.program.outputs)


class MinigraphBackend(Backend):
    name = "minigraph"
    packages = frozenset({"minigraph"})
    default_dtypes = MappingProxyType({bool: "bool", int: "int32", float: "float32"})

    def is_tracing(self):
        return bool(mg.tracing)

    def is_tensor(self, value):
        return type(value) is mg.Tensor

    def is_traced(self, value):
        return type(value) is mg.Tensor and value.is_traced

    def tracing_fault(self, error):
        return isinstance(error, mg.NeedsValue)

    def spec(self, tensor):
        return Spec(tensor.shape, mg.narrowed(np.zeros((), tensor.dtype)).dtype.name)

    def convert(self, value, spec):
        if self.is_tensor(value) and self.spec(value) == spec._replace(weak=False):
            return value
        return mg.apply(lambda x: np.broadcast_to(x, spec.shape).astype(spec.dtype), value)

    def common_spec(self, first, second):
        if first.shape != second.shape:
            return None
        return self.spec(zeros(first) + zeros(second))

    def apply(self, function, *arguments, **options):
        try:
            found = operator.attrgetter(function)(np)
        except AttributeError:
            raise NotImplementedError(function) from None
        return mg.apply(found, *arguments, **options)

    def take(self, tensor, index):
        return mg.apply(np.take, tensor, index, axis=0, mode="clip")

    def put(self, tensor, index, row):
        def replaced(array, index, row):
            copy = array.copy()
            copy[index : index + 1] = row
            return copy

        return mg.apply(replaced, tensor, index, row)

    def trace(self, function, inputs):
        return Replay(mg.Program(function, [zeros(spec) for spec in inputs]))

    def cond(self, test, then, otherwise):
        first, second = mg.Program(then, []), mg.Program(otherwise, [])
        return mg.record(lambda test: (first if test else second).run(), [test], first.outputs)

    def while_loop(self, body, state, bound):
        trip = mg.Program(body, state)

        def run(*values):
            while values[0]:
                values = trip.run(*values)
            return values

        return mg.record(run, state, state)

    def host_call(self, function, active, operands, results, pure):
        unused = [zeros(spec) for spec in results]

        def run(active, *values):
            given = function(*values) if active else unused
            return [np.asarray(x, spec.dtype) for x, spec in zip(given, results, strict=True)]

        return mg.record(run, [active, *operands], unused)

    def check(self, code, operands, reports, outputs):
        def run(code, *values):
            if code:
                raise RuntimeError(reports[code - 1](*values))
            return []

        mg.record(run, [code, *operands], [])
        return outputs


BACKEND = MinigraphBackend()
