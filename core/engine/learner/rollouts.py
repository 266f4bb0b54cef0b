"""A task's `collect`, which runs before the first step and again after each `updates` steps."""

from dataclasses import dataclass, replace
from functools import partial

import jax

from trainer.core.engine.learner import keys
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.learner.targets import when
from trainer.core.engine.protocols.spec import Batch, PyTree
from trainer.core.engine.protocols.task import CollectsOnHost


@dataclass(frozen=True, eq=False)
class Rollouts:
    """With `updates` of None, the task collects nothing and each method leaves the state alone."""

    model_and_task: ModelAndTask
    updates: int | None
    is_on_host: bool = False

    def placed(self, state: TrainState, batch: PyTree) -> "Rollouts":
        """From shapes: on the host if the task says so, or if `collect` needs concrete values."""
        own = self.model_and_task.task.own
        if not self.updates or (isinstance(own, CollectsOnHost) and own.collects_on_host):
            return replace(self, is_on_host=bool(self.updates))
        try:
            jax.eval_shape(self._carry, state, batch)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return replace(self, is_on_host=True)
        return self

    def in_step(self, state: TrainState, batch: Batch) -> TrainState:
        if not self.updates or self.is_on_host:
            return state

        def collect(carry: PyTree) -> PyTree:
            return self._carry(state._replace(carry=carry), batch)

        return state._replace(carry=when(state.step % self.updates == 0, collect, state.carry))

    def on_host(self, state: TrainState, step: int, feed: Batch) -> TrainState:
        """Call before a chunk. The state that was given stays whole, so that it can be saved."""
        if not (self.updates and self.is_on_host) or step % self.updates:
            return state
        carry = self._carry(state, _first(feed))
        places = jax.tree.map(lambda array: array.sharding, state.carry)
        return state._replace(carry=jax.device_put(carry, places, may_alias=False))

    def _carry(self, state: TrainState, batch: Batch) -> PyTree:
        key = keys.key_for(state.key, keys.COLLECT, state.step)
        model = self.model_and_task.bind(state.weights, keys.named(key, "model"))
        context = self.model_and_task.context(state, key, model)
        return self.model_and_task.task.collect(state.carry, model, batch, context)


_first = jax.jit(partial(jax.tree.map, lambda array: array[0]))
