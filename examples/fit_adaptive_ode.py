"""Fit a damped pendulum by gradient descent, through a solver that picks its own steps."""

import itertools

import jax
import jax.numpy as jnp

import stagelift

TIMES = (0.0, 0.5, 1.0, 2.0, 3.0)


def solve(f, y, t, end, tolerance=1e-4):
    """The Bogacki-Shampine pair of orders 3 and 2."""
    h = 0.1
    while t < end:
        h = min(h, end - t)
        k1 = f(y)
        k2 = f(y + h / 2 * k1)
        k3 = f(y + 3 * h / 4 * k2)
        proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        gap = h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - f(proposal) / 8)
        error = jax.lax.stop_gradient(jnp.abs(gap).max()) / tolerance
        if error <= 1:
            t, y = t + h, proposal
        elif h < 1e-6:
            raise RuntimeError(f"the step size collapsed at t = {t:.3f}")
        h *= min(5.0, max(0.2, 0.9 * error ** (-1 / 3)))
    return y


@stagelift.convert
def angles(parameters):
    def pendulum(y):
        pull = parameters["gravity"] * jnp.sin(y[0]) + parameters["damping"] * y[1]
        return jnp.array([y[1], -pull])

    y, seen = jnp.array([1.0, 0.0]), []
    for start, end in itertools.pairwise(TIMES):
        y = solve(pendulum, y, start, end)
        seen.append(y[0])
    return jnp.stack(seen)


def loss(parameters, observed):
    return jnp.mean((angles(parameters) - observed) ** 2)


def fit(observed, steps=200):
    parameters = {"gravity": jnp.float32(2.5), "damping": jnp.float32(0.1)}
    gradient = jax.jit(jax.grad(loss))
    for _ in range(steps):
        parameters = jax.tree.map(lambda p, g: p - g, parameters, gradient(parameters, observed))
    return parameters


def main():
    print(fit(angles({"gravity": 3.0, "damping": 0.4})))


if __name__ == "__main__":
    main()
