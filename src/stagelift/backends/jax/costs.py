"""Whether to run both arms of a branch and select, by what XLA on a CPU was measured to take."""

import math
from collections.abc import Sequence
from typing import Any

from stagelift.backends.jax.loop_rewrite import equations
from stagelift.backends.jax.private import jaxprs_in_params
from stagelift.runtime.backend import Spec


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their derivatives do not depend on their operands, and so cannot be NaN.
LINEAR = _names("add sub neg convert_element_type broadcast_in_dim reshape squeeze select_n")
_FUSED = LINEAR | _names(
    "mul max min abs sign and or not xor eq ne lt le gt ge is_finite integer_pow square floor ceil "
    "round clamp shift_left shift_right_arithmetic shift_right_logical stop_gradient iota slice "
    "dynamic_slice transpose rev copy pvary stagelift_gate stagelift_scale"
)
_SLOW_FUSED = _names(
    "div rem sqrt rsqrt cbrt exp exp2 expm1 log log1p tanh logistic sin cos tan pow erf atan2"
)
_UNFUSED = _names(
    "reduce_sum reduce_max reduce_min reduce_and reduce_or reduce_prod argmax argmin concatenate "
    "stack gather scatter scatter-add dynamic_update_slice pad cumsum"
)
CALLS = _names("jit pjit closed_call custom_jvp_call")

# In units of one simple operation on one element.
_BRANCH = 2000
_KERNEL = 300
_PASS_OVER_MEMORY = 6


def _size(variable: Any) -> float:
    return math.prod(n if isinstance(n, int) else 1024 for n in getattr(variable.aval, "shape", ()))


def _cost(jaxpr: Any) -> float:
    """Infinite for what is unsafe or unwise to run without need, such as a loop."""
    total = math.inf if jaxpr.effects else 0.0
    for equation in jaxpr.eqns:
        name, size = equation.primitive.name, max(map(_size, equation.outvars), default=0)
        if name in CALLS:
            total += sum(map(_cost, jaxprs_in_params(equation.params)))
        elif name in _FUSED or name in _SLOW_FUSED:
            total += size * (1 if name in _FUSED else 8)
        elif name in _UNFUSED:
            read = size if name == "gather" else max(size, *map(_size, equation.invars))
            total += _KERNEL + _PASS_OVER_MEMORY * 2 * read
        elif name == "dot_general":
            (axes, _), _ = equation.params["dimension_numbers"]
            total += _KERNEL + 2 * size * math.prod(equation.invars[0].aval.shape[a] for a in axes)
        else:
            return math.inf
    return total


def prefers_select(arms: Sequence[Any], results: Sequence[Spec]) -> bool:
    """A real branch ends fusion, and so costs a fixed amount plus a pass over its results."""
    elements = sum(math.prod(n if isinstance(n, int) else 1024 for n in s.shape) for s in results)
    return max(map(_cost, arms)) <= _BRANCH + _PASS_OVER_MEMORY * elements


def has_loop(jaxpr: Any) -> bool:
    return any(equation.primitive.name.endswith(("while", "scan")) for equation in equations(jaxpr))


def is_scalar_step(equation: Any) -> bool:
    return equation.primitive.name in _FUSED and max(map(_size, equation.invars), default=1) == 1


def is_cheap_to_repeat(once_more: Sequence[Any], every_trip: Sequence[Any]) -> bool:
    """Whether a loop gains by dropping its selects at the price of running these again."""
    simple = _FUSED | _SLOW_FUSED | _UNFUSED | CALLS
    light = all(equation.primitive.name in _FUSED for equation in every_trip)
    return light and all(equation.primitive.name in simple for equation in once_more)


def is_negligible(steps: Sequence[Any]) -> bool:
    free = (step.primitive.name == "stagelift_gate" or is_scalar_step(step) for step in steps)
    return len(steps) < 64 and all(free)


def gains_by_pairing(body: Any) -> bool:
    """Whether a trip is a cheap branch, so that two fuse into one pass over the state."""
    names = [equation.primitive.name for equation in equations(body)]
    return "select_n" in names and len(names) <= 32 and (_FUSED | CALLS).issuperset(names)
