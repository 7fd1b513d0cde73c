"""REINFORCE on an environment that is an ordinary class, with episodes of any length."""

import jax
import jax.numpy as jnp

import stagelift


class Corridor:
    """A cart must reach the right end before it falls off the left one."""

    def __init__(self, position):
        self.position, self.velocity = position, 0.0

    def observe(self):
        return jnp.array([self.position, self.velocity, 1.0])

    def step(self, action):
        self.velocity = 0.8 * self.velocity + (0.1 if action == 1 else -0.1)
        self.position += self.velocity
        if self.position > 1:
            return 1.0, True
        if self.position < -1:
            return -1.0, True
        return -0.01, False


@stagelift.convert
def episode(weights, key, horizon=50, discount=0.98):
    """The policy-gradient loss of one episode, and its total reward."""
    key, start = jax.random.split(key)
    world = Corridor(jax.random.uniform(start, minval=-0.5, maxval=0.5))
    log_probabilities, rewards = [], []
    for _ in range(horizon):
        key, draw = jax.random.split(key)
        logits = jax.nn.log_softmax(world.observe() @ weights)
        action = jax.random.categorical(draw, logits)
        reward, done = world.step(action)
        log_probabilities.append(logits[action])
        rewards.append(reward)
        if done:
            break
    loss = to_go = 0.0
    for log_probability, reward in zip(reversed(log_probabilities), reversed(rewards), strict=True):
        to_go = reward + discount * to_go
        loss -= log_probability * to_go
    return loss, sum(rewards)


@jax.jit
def improve(weights, key):
    batch = jax.vmap(jax.grad(episode, has_aux=True), in_axes=(None, 0))
    gradients, totals = batch(weights, jax.random.split(key, 64))
    return weights - 0.2 * gradients.mean(0), totals.mean()


def train(steps=30):
    weights, history = jnp.zeros((3, 2)), []
    for key in jax.random.split(jax.random.key(0), steps):
        weights, total = improve(weights, key)
        history.append(float(total))
    return history


def main():
    history = train()
    print(f"mean reward: {history[0]:.2f} at first, {history[-1]:.2f} after training")


if __name__ == "__main__":
    main()
