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


TARGETS = [Jit()]
