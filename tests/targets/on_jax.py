import jax
import jax.numpy as jnp

from tests.targets import Target


class Jit(Target):
    name = "jax"
    xp = jnp

    def tensor(self, array):
        return jnp.asarray(array)

    def stage(self, function, example):
        return jax.jit(function).lower(*example).compile()

    def gradient(self, function):
        def gradient(*arguments):
            floats = [i for i, a in enumerate(arguments) if a.dtype.kind == "f"]
            return jax.grad(function, floats)(*arguments)

        return gradient

    def wait(self):
        jax.effects_barrier()


class Lanes:
    """A graph under `vmap`. A call fills one lane; `together` takes a row of inputs for each."""

    def __init__(self, function, example):
        self.together = jax.jit(jax.vmap(function))
        self.single = self.together.lower(*(tensor[None] for tensor in example)).compile()

    def __call__(self, *arguments):
        results = self.single(*(tensor[None] for tensor in arguments))
        return jax.tree.map(lambda rows: rows[0], results)


class Vmap(Jit):
    name = "jax-vmap"

    def stage(self, function, example):
        return Lanes(function, example)


TARGETS = [Jit(), Vmap()]
