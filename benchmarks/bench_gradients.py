"""The gradient of a loop of unknown length, against Equinox's checkpointed `while_loop`.

Neither is told the length. Equinox gets as many checkpoints as fit in the memory that ours takes.
"""

from functools import partial

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, race
from stagelift.backends.jax.loop import while_loop

# What a step does, and the shapes of its weights and its state.
STEPS = {
    "scalar": (lambda w, x: x + 1e-5 * jnp.sin(w * x), (), ()),
    "64-wide layer": (lambda w, x: x + 1e-5 * jnp.tanh(w @ x), (64, 64), (64,)),
    "1,024 values": (lambda w, x: x + 1e-5 * jnp.tanh(w * x), (1024,), (1024,)),
}


def ours(step, w, x, length):
    def body(carry):
        _, i, x = carry
        return [i + 1 < length, i + 1, step(w, x)]

    return while_loop(body, [length > 0, 0, x])[2].sum()


def theirs(checkpoints, step, w, x, length):
    return equinox.internal.while_loop(
        lambda carry: carry[0] < length,
        lambda carry: (carry[0] + 1, step(w, carry[1])),
        (0, x),
        kind="checkpointed",
        checkpoints=checkpoints,
    )[1].sum()


def compiled_gradient(loss, *arguments):
    return jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()


def memory(executable):
    return executable.memory_analysis().temp_size_in_bytes


def finish(executable, *arguments):
    return jax.block_until_ready(executable(*arguments))


def run():
    random = np.random.default_rng(0)
    for name, (step, *shapes) in STEPS.items():
        w, x = (jnp.asarray(random.normal(size=shape), jnp.float32) for shape in shapes)
        example = w, x, jnp.int32(0)
        staged = compiled_gradient(partial(ours, step), *example)
        few, more = (
            memory(compiled_gradient(partial(theirs, n, step), *example)) for n in (32, 96)
        )
        checkpoints = 32 + 64 * (memory(staged) - few) // (more - few)
        peer = compiled_gradient(partial(theirs, checkpoints, step), *example)
        against = f"Equinox, {checkpoints} checkpoints"
        for length in (10, 1_000, 100_000):
            calls = [partial(finish, f, w, x, jnp.int32(length)) for f in (staged, peer)]
            for got, wanted in zip(*(call() for call in calls)):
                np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3 * abs(wanted).max())
            times = race(*calls, rounds=15 if length < 100_000 else 3)
            yield Row(f"Gradient of {length:,} steps, {name}", against, *times, must_reach=1)
        sizes = memory(staged) / 1024, memory(peer) / 1024
        yield Row(f"Memory for that gradient, {name}", against, *sizes, unit="KiB")
