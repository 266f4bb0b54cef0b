"""Proximal policy optimization (Schulman et al., 2017), in any environment of gymnax."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
from flax import nnx

import trainer

Batch = dict[str, jax.Array]


class Agent(nnx.Module):
    """A policy that is categorical or Gaussian, as the actions call for, and a value function."""

    def __init__(self, spec: trainer.DataSpec, rngs: nnx.Rngs, width: int = 64) -> None:
        def perceptron(outputs: int, gain: float) -> nnx.Module:
            sizes = (
                (spec.example["x"].size, width, 2**0.5),
                (width, width, 2**0.5),
                (width, outputs, gain),
            )
            first, second, last = (
                nnx.Linear(a, b, kernel_init=nnx.initializers.orthogonal(scale), rngs=rngs)
                for a, b, scale in sizes
            )
            return nnx.Sequential(first, jnp.tanh, second, jnp.tanh, last, jnp.float32)

        actions = spec.outputs or 1
        is_discrete = spec.example["action"].dtype == jnp.int32
        self.actor = perceptron(actions, 0.01)
        self.critic = perceptron(1, 1.0)
        self.log_scale = None if is_discrete else nnx.Param(jnp.zeros(actions))

    def __call__(self, x: jax.Array) -> jax.Array:
        """The likeliest action."""
        return self.actor(x).argmax(-1) if self.log_scale is None else self.actor(x)

    def draw(self, x: jax.Array, key: jax.Array) -> jax.Array:
        output = self.actor(x)
        if self.log_scale is None:
            return jax.random.categorical(key, output)
        return output + jnp.exp(self.log_scale[...]) * jax.random.normal(key, output.shape)

    def judge(self, x: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The action's log-probability, and the policy's entropy."""
        if self.log_scale is None:
            logs = jax.nn.log_softmax(self.actor(x))
            chosen = (logs * jax.nn.one_hot(action, logs.shape[-1])).sum(-1)
            return chosen, -(jnp.exp(logs) * logs).sum(-1)
        logs = jax.scipy.stats.norm.logpdf(action, self.actor(x), jnp.exp(self.log_scale[...]))
        return logs.sum(-1), (self.log_scale[...] + jnp.log(2 * jnp.pi * jnp.e) / 2).sum()

    def value(self, x: jax.Array) -> jax.Array:
        return self.critic(x)[..., 0]


class PPO:
    """Takes `length` steps in each of `envs` environments, and passes over them `epochs` times."""

    def __init__(
        self,
        batch_size: int,
        env: str = "CartPole-v1",
        envs: int = 8,
        length: int = 32,
        epochs: int = 20,
        discount: float = 0.98,
        gae_lambda: float = 0.8,
        clip: float = 0.2,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        reward_scale: float = 1.0,
        episodes: int = 128,
    ) -> None:
        if envs * length % batch_size:
            raise trainer.InputError("run.batch_size must divide task.envs * task.length.")
        self.env, self.params = gymnax.make(env)
        self.envs = envs
        self.length = length
        self.epochs = epochs
        self.discount = discount
        self.gae_lambda = gae_lambda
        self.clip = clip
        self.value_weight = value_weight
        self.entropy_weight = entropy_weight
        self.reward_scale = reward_scale
        self.episodes = episodes
        self.updates = epochs * envs * length // batch_size
        self.modes = {"return": "max"}
        self.space = self.env.action_space(self.params)
        x = jax.eval_shape(self.reset, jax.random.key(0))[0]
        is_discrete = hasattr(self.space, "n")
        action = jax.ShapeDtypeStruct(self.space.shape, jnp.int32 if is_discrete else jnp.float32)
        self.spec = trainer.DataSpec(
            {"x": x, "action": action}, self.space.n if is_discrete else action.size
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, Any]:
        x, state = self.env.reset(key, self.params)
        return x.ravel(), jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), state)

    def bounded(self, action: jax.Array) -> jax.Array:
        return action if hasattr(self.space, "n") else action.clip(self.space.low, self.space.high)

    def act(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[jax.Array, Any, Batch]:
        """One step of one environment, which begins a new episode by itself."""
        action = self.bounded(action)
        x, moved, reward, ended, cut, info = self.env.step(key, state, action, self.params)
        moved = jax.tree.map(lambda new, old: new.astype(old.dtype), moved, state)
        seen = {"reward": jnp.float32(reward).sum(), "ended": ended, "over": ended | cut}
        return x.ravel(), moved, seen | {"reached": info["final_observation"].ravel()}

    def init(self, key: jax.Array) -> dict[str, Any]:
        x, state = jax.vmap(self.reset)(jax.random.split(key, self.envs))
        count = self.envs * self.length
        rollout = {n: jnp.zeros((count, *a.shape), a.dtype) for n, a in self.spec.example.items()}
        rollout |= {name: jnp.zeros(count) for name in ("log_chance", "advantage", "target")}
        order = jnp.zeros(self.epochs * count, jnp.int32).reshape(self.updates, -1)
        return {"x": x, "state": state, "rollout": rollout, "order": order}

    def collect(self, carry: dict[str, Any], model: Agent, key: jax.Array) -> dict[str, Any]:
        def advance(now: Any, key: jax.Array) -> tuple[Any, Batch]:
            x, state = now
            keys = jax.random.split(key, 1 + self.envs)
            action = model.draw(x, keys[0])
            after, state, seen = jax.vmap(self.act)(keys[1:], state, action)
            return (after, state), seen | {"x": x, "action": action}

        def look_back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
            error, is_over = step
            advantage = error + self.discount * self.gae_lambda * ~is_over * later
            return advantage, advantage

        keys = jax.random.split(key, self.length + self.epochs)
        (x, state), seen = jax.lax.scan(advance, (carry["x"], carry["state"]), keys[: self.length])
        value = model.value(seen["x"])
        # An episode that was only cut off still has a future.
        future = self.discount * ~seen["ended"] * model.value(seen["reached"])
        error = self.reward_scale * seen["reward"] + future - value
        _, advantage = jax.lax.scan(look_back, 0 * value[0], (error, seen["over"]), reverse=True)
        rollout = {name: seen[name] for name in ("x", "action")}
        rollout["log_chance"] = model.judge(seen["x"], seen["action"])[0]
        rollout |= {"advantage": advantage, "target": advantage + value}
        order = jax.vmap(lambda key: jax.random.permutation(key, value.size))(keys[self.length :])
        flat = {name: a.reshape(value.size, *a.shape[2:]) for name, a in rollout.items()}
        return {"x": x, "state": state, "rollout": flat, "order": order.reshape(self.updates, -1)}

    def prepare(self, carry: dict[str, Any], batch: Batch, model: Agent, step: jax.Array) -> Any:
        rows = carry["order"][step % self.updates]
        batch = {name: array[rows] for name, array in carry["rollout"].items()}
        advantage = batch["advantage"]
        return carry, batch | {
            "advantage": (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        }

    def loss(self, model: Agent, batch: Batch) -> trainer.Loss:
        log_chance, entropy = model.judge(batch["x"], batch["action"])
        ratio = jnp.exp(log_chance - batch["log_chance"])
        clipped = ratio.clip(1 - self.clip, 1 + self.clip)
        gain = jnp.minimum(ratio * batch["advantage"], clipped * batch["advantage"])
        error = (model.value(batch["x"]) - batch["target"]) ** 2
        losses = self.value_weight * error - gain - self.entropy_weight * entropy
        return trainer.Loss(losses, metrics={"entropy": entropy, "clipped": ratio != clipped})

    def predict(self, model: Agent, batch: Batch) -> jax.Array:
        return self.bounded(model(batch["x"]))

    def evaluate(self, model: Agent, batch: Batch, key: jax.Array) -> Batch:
        def play(episode: jax.Array) -> jax.Array:
            def advance(now: Any, key: jax.Array) -> tuple[Any, jax.Array]:
                x, state, is_over = now
                x, state, seen = self.act(key, state, model(x))
                return (x, state, is_over | seen["over"]), seen["reward"] * ~is_over

            keys = jax.random.split(
                jax.random.fold_in(key, episode), 1 + self.params.max_steps_in_episode
            )
            return jax.lax.scan(advance, (*self.reset(keys[0]), False), keys[1:])[1].sum()

        return {"return": jax.vmap(play)(batch["episode"])}
