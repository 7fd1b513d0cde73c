"""Slice sampling, where each draw steps out and shrinks for as long as the density demands."""

import jax
import jax.numpy as jnp

import stagelift


class Draws:
    def __init__(self, key):
        self.key = key

    def uniform(self, low=0.0, high=1.0):
        self.key, key = jax.random.split(self.key)
        return jax.random.uniform(key, minval=low, maxval=high)


def log_gamma_density(x, shape=3.0):
    if x <= 0:
        return -jnp.inf
    return (shape - 1) * jnp.log(x) - x


def transition(log_density, x, draws, width=1.0):
    level = log_density(x) + jnp.log(draws.uniform())
    left = x - draws.uniform(high=width)
    right = left + width
    while log_density(left) > level:
        left -= width
    while log_density(right) > level:
        right += width
    while True:
        proposal = draws.uniform(left, right)
        if log_density(proposal) >= level:
            return proposal
        if proposal < x:
            left = proposal
        else:
            right = proposal


@stagelift.convert
def chain(key, length=500):
    draws, x, samples = Draws(key), 1.0, jnp.zeros(length)
    for i in range(length):
        x = transition(log_gamma_density, x, draws)
        samples = samples.at[i].set(x)
    return samples


def sample(chains=16):
    return jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), chains))


def main():
    samples = sample()
    print(f"mean {samples.mean():.2f} and variance {samples.var():.2f}; both should be near 3")


if __name__ == "__main__":
    main()
