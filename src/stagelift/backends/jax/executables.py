"""What `jit` needs from JAX. Loading an executable imports nothing else of the back end."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax._src import config, core
from jax._src.lax.linalg import initialize_lapack
from jax.experimental import serialize_executable

TAKES_NUMPY = True
RunTimeError = jax.errors.JaxRuntimeError


def describe(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.dtype.kind in "biufc" and not isinstance(value, np.ma.MaskedArray)
        return (value.dtype.str, value.shape) if is_numeric else None
    if isinstance(value, jax.core.Tracer):
        return repr(value.aval), value.weak_type
    if isinstance(value, jax.Array):
        return repr(value.aval), value.aval.weak_type, repr(value.sharding), _devices(value)
    return None


def _devices(array: Any) -> tuple[int, ...]:
    return tuple(device.id for device in array.sharding._device_assignment)


def signature(value: Any) -> list[str]:
    if isinstance(value, np.ndarray | np.generic):
        return ["{}.dtype", "{}.shape"]
    if isinstance(value, jax.core.Tracer):
        return ["{}.aval"]
    if hasattr(value, "_sharding") and isinstance(
        value.sharding, jax.sharding.SingleDeviceSharding
    ):
        return ["{}.aval", "{}._sharding._device"]  # Comparing shardings takes a microsecond.
    return ["{}.aval", "{}.sharding"]


def has_stand_in(value: Any) -> bool:
    return True


def is_symbolic(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_transformed() -> bool:
    return core.trace_ctx.trace is not core.eval_trace


def context() -> object:
    is_outermost = core.trace_state_strong_ref.value is core.eval_trace
    is_checked = config.debug_nans.value or config.debug_infs.value
    return config.trace_context(), config.default_prng_impl.value, is_outermost, is_checked


def settings() -> dict[str, str]:
    device = jax.devices()[0]
    options = dict(zip(config.trace_context_names(), config.trace_context(), strict=True))
    options["axis_env_state"] = sorted(map(str, core.trace_ctx.axis_env.axis_sizes.items()))
    names = "default_prng_impl", "disable_most_optimizations", "optimization_level"
    names += "memory_fitting_level", "exec_time_optimization_effort", "memory_fitting_effort"  # type: ignore[assignment]
    options |= {f"jax_{name}": getattr(jax.config, f"jax_{name}", None) for name in names}
    options |= {"XLA_FLAGS": os.environ.get("XLA_FLAGS"), "tracing": is_transformed()}
    return {
        "the version of `jax` and `jaxlib`": f"{jax.__version__} {jaxlib.version.__version__}",
        "the device": f"{device.device_kind} {device.client.platform_version} {jax.device_count()}",
        **{f"a setting of JAX, `{name}`,": repr(value) for name, value in options.items()},
    }


def steps_aside() -> bool:
    return bool(config.disable_jit.value or config.debug_nans.value or config.debug_infs.value)


def error_code(array: Any) -> int:
    return int(np.asarray(array))


def trace(body: Callable[..., list[Any]], inputs: list[Any]) -> Any:
    from stagelift.backends.jax.compiling import Traced

    return Traced(body, inputs)


def save(compiled: Any) -> Any:
    """None for a program that calls the host."""
    loaded = compiled._executable._unloaded_executable
    if loaded is None or loaded.host_callbacks:
        return None
    data, inputs, outputs = serialize_executable.serialize(compiled)
    devices = compiled.runtime_executable().local_devices()
    return data, inputs.num_leaves, outputs.num_leaves, devices[0].platform, [d.id for d in devices]


def load(saved: Any) -> Any:
    data, inputs, outputs, platform, numbers = saved
    if b"lapack_" in data:  # JAX does this while it lowers, and would crash without.
        initialize_lapack()  # type: ignore[no-untyped-call]
    trees = jax.tree.structure(((0,) * inputs, {})), jax.tree.structure([0] * outputs)
    devices = {device.id: device for device in jax.devices(platform)}
    chosen = [devices[number] for number in numbers]
    return quickest(serialize_executable.deserialize_and_load(data, *trees, platform, chosen))


def quickest(compiled: Any) -> Any:
    """The native callable, which `Compiled.__call__` only passes its arguments on to."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled
