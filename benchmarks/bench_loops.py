"""Staged loops and branches on JAX, against the same programs written by hand with `lax`."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import stagelift
from benchmarks.harness import Row, once, race


def with_break(x, target):
    for step in range(100_000):
        residual = target - x
        if jnp.abs(residual).max() < 1e-3:
            break
        x = x + 0.004 * residual
    return x, step


def with_return(x, target):
    while True:
        new = x + 0.004 * (target - x)
        if jnp.abs(new - x).max() < 4e-6:
            return new
        x = new


def break_by_hand(x, target):
    def go(state):
        return (state[1] < 99_999) & ~(jnp.abs(target - state[0]).max() < 1e-3)

    return lax.while_loop(go, lambda s: (s[0] + 0.004 * (target - s[0]), s[1] + 1), (x, 0))


def return_by_hand(x, target):
    def step(state):
        new = state[0] + 0.004 * (target - state[0])
        return new, jnp.abs(new - state[0]).max() < 4e-6

    return lax.while_loop(lambda state: ~state[1], step, (x, False))[0]


def cheap_branch(x, levels):
    for level in levels:
        if level > 0:
            x = x * 0.9 + level
        else:
            x = x - 0.5 * level
    return x


def cheap_by_hand(x, levels):
    def step(x, level):
        return lax.cond(level > 0, lambda: x * 0.9 + level, lambda: x - 0.5 * level), None

    return lax.scan(step, x, levels)[0]


def costly_branch(x, levels):
    for level in levels:
        x = jnp.tanh(x @ x) if level > 1.5 else x * 0.99
    return x


def costly_by_hand(x, levels):
    def step(x, level):
        return lax.cond(level > 1.5, lambda: jnp.tanh(x @ x), lambda: x * 0.99), None

    return lax.scan(step, x, levels)[0]


def long_loop(x):
    for _ in range(800):
        x = jnp.tanh(x) * 0.9 + 0.1
    return x


def power_iteration(x):
    matrix = jnp.eye(len(x)) + jnp.outer(x, x)
    for _ in range(800):
        x = matrix @ x
        x /= jnp.linalg.norm(x)
    return x


def long_by_hand(x):
    return lax.fori_loop(0, 800, lambda _, x: jnp.tanh(x) * 0.9 + 0.1, x)


def against(work, ours, theirs, arguments, must_reach):
    functions = jax.jit(stagelift.convert(ours)), jax.jit(theirs)
    results = [jax.tree.leaves(function(*arguments))[0] for function in functions]
    np.testing.assert_allclose(*results, 1e-3, 1e-3)
    times = race(*(lambda f=f: jax.block_until_ready(f(*arguments)) for f in functions))
    return Row(work, "hand-written `lax`", *times, must_reach)


def nested(x, depth):
    for _ in range(10):
        x = nested(x, depth - 1) if depth > 1 else x * 0.9
        if x < 1:
            break
    return x


def first_call(function, x):
    return once(lambda: jax.jit(lambda x: function(x))(x).block_until_ready())


def run():
    # XLA hands a program to another thread if its operations, each counted once, pass a threshold.
    # That takes 50 µs, and would fall on one side alone where two programs lie either side of it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    for size, (ours, theirs) in itertools.product(
        (1, 64, 4096, 262_144), [(with_break, break_by_hand), (with_return, return_by_hand)]
    ):
        work = f"Loop with `{ours.__name__[5:]}`, {size:,} elements"
        yield against(work, ours, theirs, (jnp.zeros(size), jnp.ones(size)), 0.95)
    levels = jnp.asarray(np.random.default_rng(0).normal(size=1000), jnp.float32)
    speedups = []
    for size in (8, 128, 2048, 65_536):
        work = f"Cheap branch in a loop, {size:,} elements"
        row = against(work, cheap_branch, cheap_by_hand, (jnp.ones(size), levels), 0.95)
        speedups.append(row.speedup)
        yield row
    mean = statistics.geometric_mean(speedups)
    yield Row("Cheap branches, geometric mean", "hand-written `lax`", 1 / mean, 1, 1.8, "×")  # noqa: RUF001
    for size in (16, 128):
        work = f"Branch with one costly side, {size} by {size}"
        yield against(work, costly_branch, costly_by_hand, (jnp.eye(size), levels), 0.95)

    def trace(depth):
        converted = stagelift.convert(nested)
        return lambda: jax.make_jaxpr(lambda x: converted(x, depth))(5.0)

    times = race(*map(trace, range(1, 7)), rounds=3)
    yield Row("Trace `break` loops nested 6 deep", "twice 5 deep", times[5], 2 * times[4], 1)
    yield Row("The same", "32 times 1 deep", times[5], 32 * times[0], 1)
    x = jnp.ones(16)
    for name, program in ("three operations", long_loop), ("power iteration", power_iteration):
        ways = *[stagelift.convert(program)] * 3, program
        *ours, theirs = np.min([[first_call(f, x) for f in ways] for _ in range(3)], 0)
        yield Row(f"First call of an 800-step loop: {name}", "`jax.jit`", min(ours), theirs, 30)
    ways = stagelift.convert(long_loop), long_by_hand
    times = race(*(lambda f=f: first_call(f, x) for f in ways), rounds=5)
    yield Row("First call of an 800-step loop: three operations", "hand-written `lax`", *times)
