"""The JAX back end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagelift.backends.jax import (
    costs,
    devices,
    host,
    modules,
    private,
    singular,
    switch,
    wrappers,
)
from stagelift.backends.jax.gate import gated
from stagelift.backends.jax.loop import repeat, while_loop
from stagelift.backends.jax.loop_rewrite import replay
from stagelift.runtime import host_arrays, text
from stagelift.runtime.backend import Backend, Body, Graph, Parts, Spec, Tensor, Tensors
from stagelift.source.modules import package_of

_SPECIAL = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}
# `lax` traces several times faster than `jnp`, and these agree on operands of one type.
_QUICK: dict[str, Any] = {
    **{"add": lax.add, "subtract": lax.sub, "multiply": lax.mul},
    **{"less": lax.lt, "less_equal": lax.le, "greater": lax.gt, "greater_equal": lax.ge},
    **{"equal": lax.eq, "not_equal": lax.ne, "logical_not": lax.bitwise_not},
    **{"logical_and": lax.bitwise_and, "logical_or": lax.bitwise_or},
}
_ON_ARRAYS = frozenset(
    """dot vdot inner outer cross kron where clip interp polyval append isclose allclose isin
    array_equal convolve correlate searchsorted digitize linalg.solve linalg.lstsq""".split()  # noqa: SIM905
)
_ON_ONE_TRIANGLE = frozenset({"linalg.eigh", "linalg.eigvalsh", "linalg.cholesky"})
_FAULTS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.UnexpectedTracerError,
)


class JaxGraph(Graph):
    def __init__(self, jaxpr: Any, captured: Tensors) -> None:
        self.jaxpr, self.captured = jaxpr, captured

    def __call__(self, inputs: Tensors) -> Tensors:
        return self.run([*self.captured, *inputs])

    def run(self, operands: Tensors) -> Tensors:
        if devices.is_per_device():
            return replay(self.jaxpr, *operands)
        return list(jax.core.eval_jaxpr(self.jaxpr.jaxpr, (), *operands))


class _ShownArray(np.ndarray[Any, Any]):
    suffix = ""

    def __repr__(self) -> str:
        text = np.array2string(np.asarray(self), separator=", ", prefix="Array(")
        return f"Array({text}, dtype={self.dtype}{self.suffix})"


def _dtype(dtype: Any) -> Any:
    """A dtype's name, or the dtype itself for one that NumPy lacks, such as a random key's."""
    return dtype.name if isinstance(dtype, np.dtype) else dtype


class JaxBackend(Backend):
    name = "jax"
    packages = frozenset({"jax", "jaxlib", "flax", "equinox", "optax", "chex", "jaxtyping"})
    bookkeeping = modules.BOOKKEEPING
    tree_functions = tuple(
        function
        for name in ("map", "map_with_path", "reduce", "leaves", "flatten", "unflatten")
        for function in (getattr(jax.tree, name), getattr(jax.tree_util, f"tree_{name}"))
    )

    @property
    def default_dtypes(self) -> Mapping[type, str]:  # type: ignore[override]
        bits = 64 if jax.config.jax_enable_x64 else 32  # type: ignore[attr-defined]
        return {bool: "bool", int: f"int{bits}", float: f"float{bits}"}

    is_tracing = staticmethod(private.is_tracing)

    def is_tensor(self, value: object) -> bool:
        return issubclass(type(value), (jax.core.Tracer, jax.Array))

    def is_traced(self, value: Any) -> bool:
        # Under `grad` alone a tracer has a value, and Python can branch on it.
        return issubclass(type(value), jax.core.Tracer) and value.to_concrete_value() is None

    def spec(self, tensor: Tensor) -> Spec:
        if not self.is_tensor(tensor):
            return Spec(tuple(tensor.shape), _dtype(jax.dtypes.canonicalize_dtype(tensor.dtype)))
        aval = tensor.aval
        weak = aval.weak_type and aval.dtype != bool
        return Spec(aval.shape, _dtype(aval.dtype), weak, devices.placement_of(aval))

    def convert(self, value: Any, spec: Spec) -> Tensor:
        if self.is_tensor(value) and self.spec(value) == spec:
            return value
        return devices.place(self._cast(value, spec), spec.placement)

    def _cast(self, value: Any, spec: Spec) -> Tensor:
        if not isinstance(spec.dtype, str):
            return value if self.is_tensor(value) else jnp.zeros(spec.shape, spec.dtype)
        if not self.is_tensor(value):
            value = np.asarray(value).astype(jnp.dtype(spec.dtype))
        value = private.convert_element_type(value, jnp.dtype(spec.dtype), spec.weak)
        return value if value.shape == spec.shape else lax.broadcast(value, spec.shape)

    def common_spec(self, first: Spec, second: Spec) -> Spec | None:
        if first == second:
            return first
        placement = devices.joined(first.placement, second.placement)
        if first[:3] == second[:3]:
            return first._replace(placement=placement)
        if first.shape != second.shape or not all(type(s.dtype) is str for s in (first, second)):
            return None
        zeros = [(np.zeros((), jnp.dtype(s.dtype)), s.weak) for s in (first, second)]
        examples = [zero.item() if weak else zero for zero, weak in zeros]
        dtype, weak = jax.dtypes.result_type(*examples, return_weak_type_flag=True)
        return Spec(first.shape, _dtype(dtype), weak, placement)

    def apply(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        if function in _QUICK:
            return _QUICK[function](*arguments)
        if function == "where":
            return lax.select(*arguments) if arguments[0].shape == () else jnp.where(*arguments)
        if function in _SPECIAL:
            return getattr(jax.scipy.special, _SPECIAL[function])(*arguments)
        return self.numpy(function, *arguments, **options)

    def numpy(self, function: str, *arguments: Any, **options: Any) -> Tensor:
        try:
            home = jax.scipy if function.startswith("special.") else jnp
            found: Any = functools.reduce(getattr, function.split("."), home)
        except AttributeError:
            raise NotImplementedError(function) from None
        if function in _ON_ONE_TRIANGLE:  # JAX would take the mean of both.
            options = options | {"symmetrize_input": False}
        takes_lists = function.endswith(("stack", "concatenate", "array", "block", "select"))
        # NumPy takes a list for any array, and JAX for none. Later lists may be shapes or axes.
        is_ufunc = isinstance(getattr(np, function, None), np.ufunc)
        count = 0 if takes_lists else len(arguments) if is_ufunc or function in _ON_ARRAYS else 1
        arrays = (jnp.asarray(a) if type(a) in (list, tuple) else a for a in arguments[:count])
        return found(*arrays, *arguments[count:], **options)

    def take(self, tensor: Tensor, index: Tensor) -> Tensor:
        return lax.dynamic_index_in_dim(tensor, index, 0, False, allow_negative_indices=False)

    def window(self, tensor: Tensor, start: Tensor, size: int, axis: int) -> Tensor:
        return lax.dynamic_slice_in_dim(tensor, start, size, axis, allow_negative_indices=False)

    def put(self, tensor: Tensor, index: Tensor, row: Tensor) -> Tensor:
        kept = lax.select(index < tensor.shape[0], row, self.take(tensor, index))
        return lax.dynamic_update_index_in_dim(tensor, kept, index, 0, allow_negative_indices=False)

    def trace(self, function: Callable[[Tensors], Tensors], inputs: Sequence[Spec]) -> Graph:
        dtypes = [jnp.dtype(s.dtype) if type(s.dtype) is str else s.dtype for s in inputs]
        avals = [
            jax.core.ShapedArray(s.shape, d, s.weak) for s, d in zip(inputs, dtypes, strict=True)
        ]
        outer = private.trace_state()

        def run(*tensors: Tensor) -> Tensors:
            with modules.transparent_to_nnx(outer):
                return function(list(map(devices.place, tensors, (s.placement for s in inputs))))

        return JaxGraph(*private.trace(run, avals))

    def cond(self, test: Tensor, then: Body, otherwise: Body) -> Tensors:
        branch = devices.cond if devices.is_per_device() else switch.branch
        return list(branch(test, then, otherwise))

    def while_loop(self, body: Body, state: Tensors, bound: int | None) -> Tensors:
        return while_loop(lambda carry: body(list(carry)), state, bound)

    def repeat(self, body: Body, state: Tensors, trips: int) -> Tensors:
        if devices.is_per_device():  # A number may come to differ by device, which `scan` forbids.
            return self.while_loop(body, state, trips)
        go, *rest = state
        return [go, *repeat(lambda carry: body([go, *carry])[1:], rest, trips)]

    def prefers_select(self, arms: Sequence[Any], results: Sequence[Spec]) -> bool:
        return costs.prefers_select([arm.jaxpr.jaxpr for arm in arms], results)

    def speculate(self, arm: Any, test: Tensor, taken_if: bool) -> Tensors:
        if all(equation.primitive.name in costs.LINEAR for equation in arm.jaxpr.eqns):
            return list(arm([]))
        taken = test if taken_if else lax.bitwise_not(test)
        return list(arm.run(gated(taken, arm.captured)))

    def host_call(
        self,
        function: Callable[..., Sequence[Any]],
        active: Tensor,
        operands: Tensors,
        results: Sequence[Spec],
        pure: bool,
    ) -> Tensors:
        types = [jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in results]  # type: ignore[no-untyped-call]
        return host.host_call(function, active, operands, types, pure=pure)

    def check(
        self, code: Tensor, operands: Tensors, reports: Sequence[Any], outputs: Tensors
    ) -> Tensors:
        return host.check(code, operands, host.Raiser(reports), outputs)

    def tracing_fault(self, error: BaseException) -> bool:
        if type(error) is ValueError:  # NumPy's, for a traced value that is stored in an array
            return isinstance(error.__cause__, _FAULTS)
        return isinstance(error, _FAULTS) or (
            isinstance(error, TypeError | IndexError)
            and "Tracer" in text.words_of(error)
            and "NoneType" not in text.words_of(error)
        )

    def as_operand(self, scalar: Tensor, other: Tensor | None) -> Tensor:
        spec = self.spec(scalar)
        return self.convert(scalar, spec._replace(weak=spec.dtype != "bool"))

    def detached(self, tensor: Tensor, by_item: bool) -> Tensor:
        # Eager JAX cannot differentiate `float(x)` at all, so there a gradient differs from none.
        return lax.stop_gradient(tensor) if by_item else tensor

    def steep(self, python: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        return singular.call(python, left, right)

    def distinct(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def as_shown(self, array: Any, spec: Spec) -> Any:
        shown = np.asarray(array).view(_ShownArray)
        shown.suffix = ", weak_type=True" if spec.weak else ""
        return shown

    def converts(self, function: Any) -> bool:
        return function.__qualname__ in modules.CONTAINERS

    def callee(self, function: Any, resolve: Callable[[Any], Any]) -> Any:
        return (method := modules.plain_method(function)) and resolve(method)

    def adapt(self, callee: Any, convert: Callable[[Any], Any]) -> Any:
        modules.watch_linen_state()
        callee = modules.with_converted_method(callee, convert)
        owner = getattr(callee, "__self__", None)
        if getattr(callee, "__name__", "") == "__call__" and owner is not None:
            return callee if (new := wrappers.adapted(owner, convert)) is owner else new
        return wrappers.adapted(callee, convert)

    def call(self, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        modules.check_new_layer(function, options)
        return singular.call(function, *arguments, **options)

    def transforms(self, function: Any) -> bool:
        name = getattr(function, "__name__", "")
        return name in wrappers.TRANSFORMATIONS

    def adapt_module(self, module: Any, convert: Callable[[Any], Any]) -> Any:
        return modules.converted_module(module, convert) if modules.is_module(module) else None

    def state_of(self, value: object) -> Sequence[Any]:
        return modules.state_of(value)

    def manages(self, value: object) -> bool:
        return modules.is_managed(value)

    def split(self, value: object) -> Parts | None:
        package = package_of(type(value).__module__)
        if package not in self.packages or not jax.tree_util.is_tree_node(type(value)):
            return None
        children, tree = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
        return Parts(tree, children, functools.partial(jax.tree.unflatten, tree))


private.watch_constants(host_arrays.note_constant)
BACKEND = JaxBackend()
