"""Deep Q-learning (Mnih et al., 2015), with the environment and its replay inside the step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.config.errors import RecipeError, suggestion
from trainer.config.schema import Count, Fraction
from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, DataSpec
from trainer.core.engine.protocols.task import Loss
from trainer.core.kits.rl.environment import Environment, Outcome

Policy = Callable[[jax.Array], jax.Array]
Targets = Mapping[str, Policy]


class Carry(NamedTuple):
    """The environments as they stand, and a ring of `filled` transitions, written at `position`."""

    observations: jax.Array
    states: Any
    replay: Batch
    position: jax.Array
    filled: jax.Array


@dataclass(eq=False)
class DQN:
    """Each update first takes `steps_per_update` steps in each of `envs` environments.

    Before the first, the replay gets `warmup` random transitions. Exploration falls in a line
    from `epsilon_start` to `epsilon_end` over `epsilon_steps` updates.
    """

    env: Any
    target: str | None = None
    discount: Fraction = 0.99
    double: bool = False
    envs: Count = 1
    steps_per_update: Count = 10
    buffer_size: Count = 10_000
    warmup: Count | None = None
    epsilon_start: Fraction = 1.0
    epsilon_end: Fraction = 0.05
    epsilon_steps: Count = 25_000
    eval_episodes: Count = 64
    batch_size: int = 64
    spec: DataSpec | None = None
    batched = True

    def __post_init__(self) -> None:
        if self.spec:
            raise RecipeError("data: the dqn task makes its own. Remove [data].")
        if max(self.envs * self.steps_per_update, self.warmup or 0) > self.buffer_size:
            raise RecipeError(
                "task.buffer_size: must be at least warmup, and envs x steps_per_update."
            )
        self._env = Environment(self.env)
        self.modes = {"return": "max"}
        self.episodes = self.eval_episodes
        observation, _ = jax.eval_shape(self._env.reset, jax.eval_shape(jax.random.key, 0))
        example = {"x": jax.ShapeDtypeStruct(observation.shape, observation.dtype)}
        self.spec = DataSpec(example, self._env.actions)

    def init(self, key: jax.Array) -> Carry:
        reset_key, play_key = jax.random.split(key)
        observations, states = jax.vmap(self._env.reset)(jax.random.split(reset_key, self.envs))
        wanted = self.warmup or self.buffer_size
        (observations, states), transitions = self._play(
            observations, states, None, 1.0, play_key, -(-wanted // self.envs)
        )
        replay = jax.tree.map(
            lambda a: (
                jnp.zeros((self.buffer_size, *a.shape[1:]), a.dtype).at[:wanted].set(a[:wanted])
            ),
            transitions,
        )
        return Carry(
            observations, states, replay, jnp.int32(wanted % self.buffer_size), jnp.int32(wanted)
        )

    def prepare(
        self, carry: Carry, batch: Batch, model: Model, key: jax.Array, step: jax.Array
    ) -> tuple[Carry, Batch]:
        play_key, sample_key = jax.random.split(key)
        epsilon = optax.linear_schedule(self.epsilon_start, self.epsilon_end, self.epsilon_steps)
        (observations, states), transitions = self._play(
            carry.observations, carry.states, model, epsilon(step), play_key, self.steps_per_update
        )
        count = self.envs * self.steps_per_update
        places = (carry.position + jnp.arange(count)) % self.buffer_size
        replay = jax.tree.map(lambda ring, new: ring.at[places].set(new), carry.replay, transitions)
        filled = jnp.minimum(carry.filled + count, self.buffer_size)
        sample = _below(filled, jax.random.bits(sample_key, (self.batch_size,), jnp.uint32))
        carry = Carry(
            observations, states, replay, (carry.position + count) % self.buffer_size, filled
        )
        return carry, jax.tree.map(lambda ring: ring[sample], replay)

    def loss(self, model: Model, batch: Batch, targets: Targets) -> Loss:
        ahead = self._target(targets)(batch["next_x"]).astype(jnp.float32)
        chooser = model(batch["next_x"]) if self.double else ahead
        # Only a true end has no future: an episode cut off by its time limit would have gone on.
        future = jnp.where(batch["terminated"], 0, _pick(ahead, chooser.argmax(axis=1)))
        q = _pick(model(batch["x"]).astype(jnp.float32), batch["action"])
        return Loss(optax.squared_error(q, batch["y"] + self.discount * future), metrics={"q": q})

    def evaluate(self, model: Model, batch: Batch, targets: Targets, key: jax.Array) -> Loss:
        """The return of each episode under the greedy policy, and its mean loss."""
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch["episode"])

        def act(observations: jax.Array, states: Any, time: Any) -> tuple[Outcome, Batch]:
            actions = model(observations).argmax(axis=1)
            step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, time + 1)
            outcome = jax.vmap(self._env.step)(step_keys, states, actions)
            return outcome, _transitions(observations, actions, outcome)

        def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            time, observations, states, running, returns, losses, steps = loop
            outcome, transitions = act(observations, states, time)
            loss = self.loss(model, transitions, targets).values
            returns = returns + running * outcome.reward
            losses = losses + running * loss
            going = running & ~(outcome.terminated | outcome.truncated)
            return time + 1, *outcome[:2], going, returns, losses, steps + running

        zeros = jnp.zeros(len(keys))
        start = 0, *jax.vmap(self._env.reset)(keys), zeros == 0, zeros, zeros, zeros
        *_, returns, losses, steps = jax.lax.while_loop(
            lambda loop: loop[3].any() & (loop[0] < self._env.time_limit), advance, start
        )
        return Loss(losses / steps, metrics={"return": returns})

    def _play(
        self,
        observations: jax.Array,
        states: Any,
        model: Policy | None,
        epsilon: Any,
        key: jax.Array,
        steps: int,
    ) -> tuple[tuple[jax.Array, Any], Batch]:
        """Take epsilon-greedy steps; returns where the environments stand, and what happened."""
        # All the randomness is drawn at once, which is far quicker than drawing it step by step.
        words = jax.random.bits(key, (steps, self.envs, 4), jnp.uint32)
        explore = (words[..., 0] >> 8) / 2**24 < epsilon
        random_actions = _below(self._env.actions, words[..., 1])
        step_keys = jax.random.wrap_key_data(words[..., 2:], impl="threefry2x32")

        def act(standing: tuple[jax.Array, Any], draws: Any) -> tuple[Any, Batch]:
            observations, states = standing
            (explore, actions, keys) = draws
            if model is not None:
                actions = jnp.where(explore, actions, model(observations).argmax(axis=1))
            outcome = jax.vmap(self._env.step)(keys, states, actions)
            return (outcome.observation, outcome.state), _transitions(
                observations, actions, outcome
            )

        draws = explore, random_actions, step_keys
        standing, transitions = jax.lax.scan(act, (observations, states), draws)
        return standing, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), transitions)

    def _target(self, targets: Targets) -> Policy:
        names = list(targets)
        if self.target is None and len(names) == 1:
            return targets[names[0]]
        if not names:
            raise RecipeError(
                'targets: dqn needs a target. Add [targets.network] with kind = "periodic" and '
                "every = 50."
            )
        if self.target not in names:
            raise RecipeError(
                f"task.target: must name a target. {suggestion(self.target or '', names)}"
            )
        return targets[self.target]


def _transitions(observations: jax.Array, actions: jax.Array, outcome: Outcome) -> Batch:
    return {
        "x": observations,
        "action": actions,
        "y": outcome.reward,
        "next_x": outcome.reached,
        "terminated": outcome.terminated,
    }


def _below(limit: jax.Array | int, words: jax.Array) -> jax.Array:
    """Integers below `limit` from random words. `jax.random.randint` would draw three times."""
    return (words % jnp.uint32(limit)).astype(jnp.int32)


def _pick(values: jax.Array, actions: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(values.shape[1]) == actions[:, None], values, 0).sum(axis=1)
