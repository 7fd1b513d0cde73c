"""Beam search over a small recurrent language model, which stops once no open beam can win."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import stagelift

VOCABULARY, HIDDEN, END = 12, 16, 0


@dataclass
class Hypothesis:
    tokens: jax.Array
    length: int
    score: float


def make_model(key):
    shapes = {"embed": (VOCABULARY, HIDDEN), "mix": (HIDDEN, HIDDEN), "out": (HIDDEN, VOCABULARY)}
    keys = jax.random.split(key, len(shapes))
    return {
        name: jax.random.normal(k, shapes[name]) / 2 for name, k in zip(shapes, keys, strict=True)
    }


@stagelift.convert
def beam_search(model, first_token, width=3, max_length=16):
    tokens = jnp.zeros((width, max_length), int).at[:, 0].set(first_token)
    scores = jnp.full(width, -jnp.inf).at[0].set(0.0)
    state = jnp.zeros((width, HIDDEN))
    best = None
    for t in range(1, max_length):
        state = jnp.tanh(state @ model["mix"] + model["embed"][tokens[:, t - 1]])
        totals = scores[:, None] + jax.nn.log_softmax(state @ model["out"])
        for beam in range(width):
            if best is None or totals[beam, END] > best.score:
                best = Hypothesis(tokens[beam], t, totals[beam, END])
        scores, chosen = jax.lax.top_k(totals.at[:, END].set(-jnp.inf).ravel(), width)
        if scores[0] < best.score:
            break
        beams, words = divmod(chosen, VOCABULARY)
        tokens, state = tokens[beams].at[:, t].set(words), state[beams]
    return best.tokens, best.length, best.score


def main():
    decode = jax.jit(jax.vmap(beam_search, in_axes=(None, 0)))
    for tokens, length, score in zip(
        *decode(make_model(jax.random.key(0)), jnp.arange(1, 7)), strict=True
    ):
        print(f"{score:6.2f}", tokens[:length])


if __name__ == "__main__":
    main()
