import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

GAIN, SHIFT, FLOOR, CEILING, POWER = 2.0, 0.5, -1.0, 4.0, 2
STEPS, BLOCKS, WIDTH = 200, 24, 32


def scaled(x):
    return x * GAIN + SHIFT


def bounded(x):
    return jnp.clip(x, FLOOR, CEILING)


def raised(x):
    return x**POWER


def small(x):
    return raised(bounded(scaled(x)))


def solve(A, b):
    assert jnp.all(jnp.diag(A) > 0), "the diagonal must be positive"
    x = jnp.zeros_like(b)
    for _ in range(STEPS):
        r = b - A @ x
        size = jnp.linalg.norm(r)
        if size < 1e-3:
            break
        x += 0.1 * r / size if size > 1 else 0.1 * r
    return jnp.sum(x * x)


def solve_by_hand(A, b):
    """A `while_loop` has no gradient, and a callback would keep it out of JAX's cache."""
    checkify.check(jnp.all(jnp.diag(A) > 0), "the diagonal must be positive")

    def step(x, _):
        r = b - A @ x
        size = jnp.linalg.norm(r)
        move = lambda: x + lax.cond(size > 1, lambda: 0.1 * r / size, lambda: 0.1 * r)
        return lax.cond(size < 1e-3, lambda: x, move), None

    x, _ = lax.scan(step, jnp.zeros_like(b), length=STEPS)
    return jnp.sum(x * x)


def loss(blocks, x):
    for block in blocks:
        h = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        x = x + jax.nn.gelu(h @ block["up"] + block["bias"]) @ block["down"]
    return jnp.mean(x * x)


def train(blocks, x):
    value, gradient = jax.value_and_grad(loss)(blocks, x)
    return value, jax.tree.map(lambda w, g: w - 0.01 * g, blocks, gradient)


def first_result(program, whose):
    """Seconds from having the inputs to having the result, with stagelift's imports."""
    rng = np.random.default_rng(0)
    array = lambda *shape: jax.device_put(rng.normal(size=shape).astype("f4") / 8)
    if program == "solver":
        arguments = jax.device_put(np.eye(16, dtype="f4") * 2), array(16)
    else:
        shapes = {"bias": (4 * WIDTH,), "down": (4 * WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH)}
        blocks = [{name: array(*shape) for name, shape in shapes.items()} for _ in range(BLOCKS)]
        arguments = blocks, array(8, WIDTH)
    start = time.perf_counter()
    if whose == "ours":
        import stagelift

        result = stagelift.jit(jax.grad(solve, 1) if program == "solver" else train)(*arguments)
    elif program == "solver":
        error, result = jax.jit(checkify.checkify(jax.grad(solve_by_hand, 1)))(*arguments)
        error.throw()
    else:
        result = jax.jit(train)(*arguments)
    jax.block_until_ready(result)
    return time.perf_counter() - start
