"""A toy framework: immutable tensors on NumPy, and functions that are traced once and replayed."""

import operator

import numpy as np

tracing = []  # the programs that are being traced, innermost last


class NeedsValue(TypeError):
    """A traced tensor was used where its content is needed."""


def narrowed(value):
    array = np.asarray(value)
    return array.astype({"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype))


class Tensor:
    """A traced tensor holds zeros until its program runs."""

    __array_priority__ = 100  # NumPy's operators give way to ours

    def __init__(self, value, is_traced=False):
        self.value, self.is_traced = narrowed(value), is_traced
        self.shape, self.ndim, self.dtype = self.value.shape, self.value.ndim, self.value.dtype

    def __deepcopy__(self, memo):
        return self

    def __array__(self, dtype=None, copy=None):
        if self.is_traced:
            raise NeedsValue("the content of a traced tensor is not known yet")
        return np.array(self.value, dtype)

    def item(self):
        return np.asarray(self).item()

    def __getitem__(self, key):
        return apply(lambda array, *parts: array[parts], self, *np.index_exp[key])

    def __len__(self):
        return len(self.value)

    def __iter__(self):
        return (self[i] for i in range(len(self)))


def _concrete(builtin):
    return lambda self, *rest: builtin(np.asarray(self)[()], *rest)


def _operator(function):
    def method(*operands):
        known = all(isinstance(x, Tensor | int | float | np.ndarray | np.generic) for x in operands)
        return apply(function, *operands) if known else NotImplemented

    return method


for _builtin in (bool, int, float, round, format, repr, operator.index):
    setattr(Tensor, f"__{_builtin.__name__}__", _concrete(_builtin))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Tensor, f"__{_name}__", _operator(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Tensor, f"__{_name}__", _operator(_function))
    setattr(Tensor, f"__r{_name}__", _operator(lambda a, b, f=_function: f(b, a)))


def _value(operand):
    if isinstance(operand, list):
        return list(map(_value, operand))
    return operand.value if isinstance(operand, Tensor) else operand


def record(function, operands, examples):
    """Add a step, from the operands' values to a list of arrays like `examples`."""
    results = [Tensor(np.zeros_like(_value(example)), is_traced=True) for example in examples]
    tracing[-1].steps.append((function, operands, results))
    return results


def apply(function, *operands, **options):
    """A NumPy function of tensors."""

    def step(*values):
        with np.errstate(all="ignore"):
            return [narrowed(function(*values, **options))]

    result = step(*map(_value, operands))
    return record(step, operands, result)[0] if tracing else Tensor(*result)


class Program:
    def __init__(self, function, examples):
        """Trace `function`, from a list of tensors to a list of tensors."""
        self.inputs = [Tensor(np.zeros_like(_value(x)), is_traced=True) for x in examples]
        self.steps = []
        tracing.append(self)
        try:
            self.outputs = function(list(self.inputs))
        finally:
            tracing.pop()

    def run(self, *values):
        for tensor, value in zip(self.inputs, values, strict=True):
            tensor.value = value
        for function, operands, results in self.steps:
            for tensor, value in zip(results, function(*map(_value, operands)), strict=True):
                tensor.value = value
        return _value(self.outputs)


def jit(function, *examples):
    """Trace `function` once. The result gives a flat list of arrays."""

    def flat(value):
        if isinstance(value, dict):
            value = [value[key] for key in sorted(value)]
        is_nested = isinstance(value, tuple | list)
        return [leaf for item in value for leaf in flat(item)] if is_nested else [value]

    def run(*arguments):
        try:
            return program.run(*map(narrowed, arguments))
        except IndexError as error:
            raise RuntimeError(f"IndexError: {error}") from error

    program = Program(lambda inputs: flat(function(*inputs)), examples)
    return run


def __getattr__(name):
    """Every NumPy function, as in `minigraph.tanh`."""
    if name.startswith("_") or not callable(function := getattr(np, name, None)):
        raise AttributeError(name)
    return lambda *operands, **options: apply(function, *operands, **options)
