"""An environment with gymnax's interface, reduced to what DQN needs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError, suggestion
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.spec import strip_weak_types


class Outcome(NamedTuple):
    """One step's result. After an episode's end, `observation` and `state` start the next one.

    Attributes:
        reached: What the action led to, before any reset.
    """

    observation: jax.Array
    state: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    reached: jax.Array


class Environment:
    """Wraps a gymnax environment's name, or an object with the same interface."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, str):
            gymnax = notices.import_extra("gymnax", "The dqn task")
            if source not in gymnax.registered_envs:
                advice = suggestion(source, gymnax.registered_envs)
                raise RecipeError(f"task.env: gymnax has no {source!r}. {advice}")
            source = gymnax.make(source)
        self._env, self._params = (
            source if isinstance(source, tuple) else (source, source.default_params)
        )
        space = self._env.action_space(self._params)
        if not hasattr(space, "n"):
            raise RecipeError(
                "task.env: DQN needs a discrete set of actions, and these are continuous."
            )
        self.actions = int(space.n)
        self.time_limit = int(getattr(self._params, "max_steps_in_episode", 10_000))

    def reset(self, key: jax.Array) -> tuple[jax.Array, Any]:
        return strip_weak_types(self._env.reset(key, self._params))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Outcome:
        result = self._env.step(key, state, action, self._params)
        if len(result) != 6 or "final_observation" not in result[5]:
            raise RecipeError(
                "task.env: step must return (observation, state, reward, terminated, truncated, "
                'info) with info["final_observation"], as in gymnax 1.1.'
            )
        observation, moved, reward, terminated, truncated, info = strip_weak_types(result)
        # The state is carried through loops, so its dtypes must not drift.
        moved = jax.tree.map(lambda new, old: new.astype(old.dtype), moved, state)
        flags = terminated.astype(bool), truncated.astype(bool)
        return Outcome(observation, moved, jnp.float32(reward), *flags, info["final_observation"])
