"""The process-wide settings of libraries that change what their functions return."""

import sys
from collections.abc import Callable, Set
from typing import Any

_FORMATTERS = {"str", "repr", "format", "array2string", "array_str", "array_repr"}


def _decimal(decimal: Any) -> tuple[object, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax


def _numpy(numpy: Any) -> tuple[object, ...]:
    options = numpy.get_printoptions()
    return tuple(options[name] for name in ("precision", "threshold", "linewidth", "suppress"))


def _jax(jax: Any) -> tuple[object, ...]:
    config = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision, config.jax_default_prng_impl


def _torch(torch: Any) -> tuple[object, ...]:
    casts = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    precision = torch.get_float32_matmul_precision()
    return str(torch.get_default_dtype()), precision, torch.is_grad_enabled(), *casts


# Defaults are left out, so that it does not matter whether the library is imported yet.
_SETTINGS: dict[str, tuple[Callable[[Any], tuple[object, ...]], tuple[object, ...]]] = {
    "decimal": (_decimal, (28, "ROUND_HALF_EVEN", -999999, 999999)),
    "numpy": (_numpy, (8, 1000, 75, False)),
    "jax": (_jax, (False, None, "threefry2x32")),
    "torch": (_torch, ("torch.float32", "highest", True, False, False)),
}


def changed_settings(libraries: Set[str], words: Set[str]) -> dict[str, str]:
    """By label, the settings of `libraries` that are not the default ones."""
    changed = {}
    for name, (read, default) in _SETTINGS.items():
        if name in libraries and name in sys.modules:
            if name == "numpy" and words.isdisjoint(_FORMATTERS):
                continue
            if (current := read(sys.modules[name])) != default:
                changed[f"a setting of `{name}`"] = repr(current)
    return changed
