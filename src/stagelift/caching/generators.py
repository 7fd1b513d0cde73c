"""The global random generators, which a call both reads and changes when it draws from them."""

import pickle
import sys
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from blake3 import blake3

UNSEEDED = "unseeded"


class _Generator(NamedTuple):
    get: Callable[[Any], object]
    set: Callable[[Any, Any], object]
    is_seeded: Callable[[Any], bool]  # False if its state came from the system's entropy
    seeders: tuple[str, ...]


_GENERATORS = {
    "random": _Generator(
        lambda module: module.getstate(),
        lambda module, state: module.setstate(state),
        lambda module: True,  # There is no telling.
        ("random.seed",),
    ),
    "numpy.random": _Generator(
        lambda module: module.get_state(legacy=False),
        lambda module, state: module.set_state(state),
        lambda module: getattr(module.get_bit_generator().seed_seq, "entropy", 0) >> 64 == 0,
        ("numpy.random.seed", "numpy.random.mtrand.seed"),
    ),
    "torch": _Generator(
        lambda module: module.get_rng_state().numpy(),
        lambda module, state: module.set_rng_state(module.tensor(state)),
        lambda module: module.initial_seed() >> 32 == 0,
        ("torch.manual_seed", "torch.random.manual_seed"),
    ),
}
_SEEDERS_OF_ALL = ("set_seed", "seed_everything", "set_random_seed")


def _loaded(name: str) -> Any:
    """The module, unless it is absent or another thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def states(libraries: Set[str], uses_packages: bool) -> dict[str, bytes]:
    """Packages draw from NumPy and torch for their results, but from `random` only for delays."""
    names = [n for n in _GENERATORS if (n in libraries if n == "random" else uses_packages)]
    loaded = ((name, module) for name in names if (module := _loaded(name)))
    return {name: pickle.dumps(_GENERATORS[name].get(module), 4) for name, module in loaded}


def restore(saved: Mapping[str, bytes]) -> None:
    for name, state in saved.items():
        if module := _loaded(name):
            _GENERATORS[name].set(module, pickle.loads(state))


def digest(name: str, state: bytes = b"") -> str:
    """Any draw from an unseeded generator is as good as another, so all its states are one."""
    module, generator = _loaded(name), _GENERATORS[name]
    if module is None or not generator.is_seeded(module):
        return UNSEEDED
    return blake3(state or pickle.dumps(generator.get(module), 4)).hexdigest(16)


def is_seeded_by(name: str, words: Set[str]) -> bool:
    return not words.isdisjoint((*_GENERATORS[name].seeders, *_SEEDERS_OF_ALL))
