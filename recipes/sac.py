"""Soft actor-critic (Haarnoja et al., 2018) on a pendulum: a task with state, three losses."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Batch = dict[str, jax.Array]
LENGTH = 200  # The steps in an episode.


def reset(key: jax.Array) -> jax.Array:
    """A pendulum's angle from upright, and its speed."""
    return jax.random.uniform(key, (2,), minval=-1) * jnp.array([jnp.pi, 1])


def observe(state: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(state[..., 0]), jnp.sin(state[..., 0]), state[..., 1]], axis=-1)


def swing(state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next state and the reward, as in Gymnasium's Pendulum-v1. Actions run from -1 to 1."""
    angle, speed, torque = state[..., 0], state[..., 1], 2 * action[..., 0]
    cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
    return jnp.stack([angle + 0.05 * speed, speed], axis=-1), -cost


class Agent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 64) -> None:
        def perceptron(inputs: int, outputs: int) -> nnx.Module:
            sizes = (inputs, width), (width, width), (width, outputs)
            first, second, last = (nnx.Linear(*size, rngs=rngs) for size in sizes)
            return nnx.Sequential(first, nnx.relu, second, nnx.relu, last)

        self.actor = perceptron(3, 2)
        self.critics = nnx.List([perceptron(3 + 1, 1) for _ in range(2)])
        self.log_temperature = nnx.Param(jnp.zeros(()))

    def __call__(self, observation: jax.Array) -> jax.Array:
        """The likeliest action."""
        return jnp.tanh(self.actor(observation)[..., :1])

    def explore(self, observation: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An action drawn from a squashed Gaussian, and its log-probability."""
        mean, log_scale = jnp.split(self.actor(observation), 2, axis=-1)
        log_scale, noise = log_scale.clip(-10, 2), jax.random.normal(key, mean.shape)
        raw = mean + jnp.exp(log_scale) * noise
        squashing = 2 * (jnp.log(2) - raw - nnx.softplus(-2 * raw))
        return jnp.tanh(raw), (jax.scipy.stats.norm.logpdf(noise) - log_scale - squashing).sum(-1)

    def values(self, observation: jax.Array, action: jax.Array) -> jax.Array:
        inputs = jnp.concatenate([observation, action], axis=-1)
        return jnp.concatenate([critic(inputs) for critic in self.critics], axis=-1)


class Pendulum:
    """Takes one step in the environment for each update, and draws the batch from its replay."""

    def __init__(self, batch_size: int, replay: int = 20_000, episodes: int = 100) -> None:
        self.batch_size, self.size, self.episodes = batch_size, replay, episodes
        self.modes = {"return": "max"}

    def init(self, key: jax.Array) -> dict[str, Any]:
        shapes = {"x": (3,), "action": (1,), "reward": (), "next_x": (3,)}
        replay = {name: jnp.zeros((self.size, *shape)) for name, shape in shapes.items()}
        return {"state": reset(key), "replay": replay}

    def prepare(
        self, carry: dict[str, Any], batch: Batch, model: Agent, key: jax.Array, step: jax.Array
    ) -> tuple[dict[str, Any], Batch]:
        action_key, reset_key, replay_key = jax.random.split(key, 3)
        x = observe(carry["state"])
        action, _ = model.explore(x, action_key)
        state, reward = swing(carry["state"], action)
        seen = {"x": x, "action": action, "reward": reward, "next_x": observe(state)}
        replay = {
            name: a.at[step % self.size].set(seen[name]) for name, a in carry["replay"].items()
        }
        state = jnp.where((step + 1) % LENGTH == 0, reset(reset_key), state)
        rows = jax.random.randint(
            replay_key, (self.batch_size,), 0, jnp.minimum(step + 1, self.size)
        )
        return {"state": state, "replay": replay}, {name: a[rows] for name, a in replay.items()}

    def evaluate(self, model: Agent, batch: Batch, key: jax.Array) -> Batch:
        starts = jax.vmap(lambda episode: reset(jax.random.fold_in(key, episode)))(batch["episode"])
        _, rewards = jax.lax.scan(lambda s, _: swing(s, model(observe(s))), starts, length=LENGTH)
        return {"return": rewards.sum(axis=0)}


def critic_loss(
    model: Agent, batch: Batch, targets: Any, key: jax.Array, discount: float = 0.99
) -> jax.Array:
    """An episode is only ever cut off, so every step has a future."""
    slow = targets["slow"]  # Its critics lag; its actor and temperature are the live ones.
    action, log_chance = slow.explore(batch["next_x"], key)
    future = slow.values(batch["next_x"], action).min(axis=1)
    wanted = batch["reward"] + discount * (future - jnp.exp(slow.log_temperature[...]) * log_chance)
    return (model.values(batch["x"], batch["action"]) - wanted[:, None]) ** 2


def actor_loss(model: Agent, batch: Batch, key: jax.Array) -> jax.Array:
    """Only the actor moves, although the loss passes through the critics."""
    action, log_chance = model.explore(batch["x"], key)
    value = model.values(batch["x"], action).min(axis=1)
    return jnp.exp(model.log_temperature[...]) * log_chance - value


def temperature_loss(
    model: Agent, batch: Batch, key: jax.Array, entropy: float = -1.0
) -> jax.Array:
    return -model.log_temperature[...] * (model.explore(batch["x"], key)[1] + entropy)
