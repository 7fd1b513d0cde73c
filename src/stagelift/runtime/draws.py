"""Draws from `random` and `np.random`, which in a staged region become host calls."""

import copy
import pickle
import random
from typing import Any

import numpy as np

from stagelift.runtime import effects, host, regions
from stagelift.runtime.session import current, here, refuse

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_STATE_BYTES = 8192  # holds any pickled generator
_PICKS = frozenset({"choice", "choices", "sample"})
_STATE_CHANGES = frozenset({"seed", "setstate", "set_state"})


def note_seeded(generator: Any) -> Any:
    """Each run of the graph must start this generator from the state that it has now."""
    current().generators[id(generator)] = generator, regions.variable("a generator's state", None)
    return generator


def of_global_generator(function: Any) -> Any:
    """The method behind one of `np.random`'s functions that is not itself a method."""
    for name, method in (("seed", "seed"), ("sample", "random_sample"), ("ranf", "random_sample")):
        if function is getattr(np.random, name):
            return getattr(np.random.rand.__self__, method)  # type: ignore[attr-defined]
    return None


def draw(method: Any, /, *arguments: Any, **options: Any) -> Any:
    """A call of a method of a random number generator."""
    session, generator, name = current(), method.__self__, method.__name__
    if not effects.is_deferred(generator, (arguments, options)):
        if name in _STATE_CHANGES:
            note_seeded(generator)
        if not (session.sees_tensors and session.backend.calls_host and session.in_loop()):
            return method(*arguments, **options)
    try:
        like = None if name in _STATE_CHANGES else _trial(generator, name, arguments, options)
    except LookupError:
        if not effects.is_deferred(generator, (arguments, options)):
            return method(*arguments, **options)
        raise refuse(
            f"the result of `{name}` on a random generator has no type that a graph can hold",
            "draw numbers, use the framework's own random numbers, or `stagelift.host_call`.",
        ) from None
    effects.leave_to_host(generator)
    if (key := (draw, id(generator))) not in session.at_end:
        session.at_end[key] = _Untouched(generator)
    untouched: Any = session.at_end[key]
    if id(generator) not in session.generators:
        return host.call(untouched.draw, (name, *arguments), options, like)
    state = session.generators[id(generator)][1]
    if state.get() is None:
        state.set(_packed(generator))

    def step(packed: Any, /, *arguments: Any, **options: Any) -> Any:
        running = pickle.loads(packed.tobytes())
        return getattr(running, name)(*arguments, **options), _packed(running)

    likes = like, np.zeros(_STATE_BYTES, np.uint8)
    result, packed = host.call(step, (state.get(), *arguments), options, likes, pure=True)
    regions.write(state, packed)
    return result


class _Untouched:
    """Checks that code which is not converted has not drawn ahead of the graph."""

    __slots__ = ("generator", "location", "state")

    def __init__(self, generator: Any) -> None:
        self.generator, self.location = generator, here()
        self.state: bytes | None = _state_of(generator)

    def draw(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        self.state = None  # A framework may run a host call at once, as under `grad` alone.
        return getattr(self.generator, name)(*arguments, **options)

    def __call__(self) -> None:
        if self.state not in (None, _state_of(self.generator)):
            raise refuse(
                "this line draws when the graph runs, but later code that is not converted draws "
                "from the same generator while tracing",
                "make the later draw through `stagelift.host_call`, or from another generator.",
                [self.location] if self.location else None,
            )


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):  # A subclass may not pickle, or have no state.
        return pickle.dumps(random.Random.getstate(generator))
    return pickle.dumps(generator)


def _packed(generator: Any) -> Any:
    return np.frombuffer(pickle.dumps(generator).ljust(_STATE_BYTES, b"\0"), np.uint8)


def _trial(generator: Any, name: str, arguments: Any, options: Any) -> Any:
    """A result of the right type, from a copy of the generator and made-up arguments."""
    backend = current().backend
    tensors, finish = host.to_host((arguments, options), shown=False)
    specs = [backend.spec(tensor) for tensor in tensors]
    if options.get("out") is not None:
        raise LookupError

    def attempt(whole: int) -> Any:
        # An array of floats may be probabilities.
        fills = (whole if "int" in s.dtype else 1 / (1, *s.shape)[-1] for s in specs)
        made = [np.full(s.shape, fill, s.dtype) for s, fill in zip(specs, fills, strict=True)]
        given, named = finish(made)
        if (
            name in _PICKS
            and given
            and len(set(map(type, np.ravel(np.array(given[0], object))))) > 1
        ):
            raise LookupError
        return getattr(copy.deepcopy(generator), name)(*given, **named)

    try:
        first, second = attempt(1), attempt(2)
    except ValueError as error:
        raise LookupError from error
    if np.asarray(first).dtype.kind not in "biuf" or np.shape(first) != np.shape(second):
        raise LookupError
    return first
