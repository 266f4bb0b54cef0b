"""The training step, the same for every task: prepare a batch, descend each loss, move the targets.

It is a pure function, which `compile/` turns into programs that take many steps in one call.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from trainer.core.engine.learner import keys
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.learner.gradients import Forward, differentiate
from trainer.core.engine.learner.guard import Guard
from trainer.core.engine.learner.metrics import StepMetrics, combine, measure
from trainer.core.engine.learner.optimizer import Gradients, Optimizer, UpdateContext
from trainer.core.engine.learner.rollouts import Rollouts
from trainer.core.engine.learner.state import TrainState, overwritten
from trainer.core.engine.learner.targets import Target, when
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import Batch, strip_weak_types


@dataclass(frozen=True, eq=False)
class Objective:
    """One loss, and what it trains on every step whose number is a multiple of `every`.

    Attributes:
        prefix: What the names of its metrics begin with: "" for a lone loss, else "NAME/".
        optimizer: The groups of its parameters.
        buffers: The other arrays that its forward pass may change, such as BatchNorm statistics.
    """

    prefix: str
    optimizer: Optimizer
    buffers: tuple[str, ...]
    every: int = 1


@dataclass(frozen=True, eq=False)
class Learner:
    """The pure functions of a run, to be compiled.

    Attributes:
        optimizer: The groups of all the objectives.
        rollouts: The task's own gathering of data, if it has one.
        guard: What leaves out an update that is not finite or a spike, if the recipe asks for that.
        shard_batch: Splits a batch over the devices.
        platform: "cpu", "gpu" or "tpu". Some updates have a quicker form on one of them.
    """

    model_and_task: ModelAndTask
    objectives: tuple[Objective, ...]
    optimizer: Optimizer
    targets: Mapping[str, Target]
    microbatches: int
    guard: Guard
    shard_batch: Callable[[Batch], Batch]
    platform: str
    rollouts: Rollouts

    @property
    def loss_names(self) -> list[str]:
        return [f"{objective.prefix}loss" for objective in self.objectives]

    def init(self, seed: jax.Array, loaded: Mapping[str, Weights]) -> TrainState:
        """The state before the first step. "model" and targets may have `loaded` weights."""
        key = jax.random.key(seed)
        weights = overwritten(self.model_and_task.network.initialize(key), loaded.get("model", {}))
        params = self.optimizer.first_params(weights)
        buffers = {name: array for name, array in weights.items() if name not in params}
        targets = {}
        for name, target in self.targets.items():
            first = target.network.initialize(key) if target.network else params | buffers
            targets[name] = target.init(first | loaded.get(name, {}))
        run_key = jax.random.key_data(key)
        carry = self.model_and_task.task.init(keys.key_for(run_key, keys.INIT, 0))
        optimizer = self.optimizer.init(params)
        guard = self.guard.init(self.loss_names)
        state = TrainState(jnp.int32(0), run_key, params, buffers, optimizer, targets, carry, guard)
        return strip_weak_types(state)

    def step(
        self, state: TrainState, batch: Batch, is_logged: jax.Array | bool
    ) -> tuple[TrainState, StepMetrics]:
        """One step. The norms in its metrics are measured only if it `is_logged`."""
        state = self.rollouts.in_step(state, batch)
        old_carry = jax.tree.map(lambda array: array, state.carry)  # `prepare` may change a dict.
        state, batch, loss_key = self.prepare(state, batch)
        number = state.step + 1

        reports = []
        for objective in self.objectives:
            key = keys.named(loss_key, objective.prefix)
            descend = partial(self.descend, objective, batch, key, is_logged)
            state, reported = _every(objective.every, number, descend, state)
            reports.append(reported)
        metrics = combine(reports)

        # If any loss's update was skipped, the carry and the averages sit this step out.
        state, applied = self.guard.after_step(state, old_carry, metrics.finite)
        targets = {
            name: target.advance(state.targets[name], state.weights, number, applied, self.platform)
            for name, target in self.targets.items()
        }
        return state._replace(step=number, targets=targets), metrics

    def prepare(self, state: TrainState, batch: Batch) -> tuple[TrainState, Batch, jax.Array]:
        """The state with the task's new carry, the batch that the losses get, and their key."""
        prepare_key, loss_key = jax.random.split(keys.key_for(state.key, keys.TRAIN, state.step))
        carry, batch = self.model_and_task.prepare(state, batch, prepare_key)
        return state._replace(carry=carry), self.shard_batch(batch), loss_key

    def gradient(
        self, objective: Objective, batch: Batch, key: jax.Array, state: TrainState
    ) -> tuple[Gradients, Forward]:
        optimizer = objective.optimizer
        params = {name: state.params[name] for name in optimizer.names}
        buffers = {name: state.buffers[name] for name in objective.buffers}
        forward = partial(self.model_and_task.forward, objective.prefix, state)
        grads, result = differentiate(
            forward, optimizer, params, buffers, batch, key, self.microbatches
        )
        return optimizer.consolidate(grads, params, self.platform), result

    def descend(
        self,
        objective: Objective,
        batch: Batch,
        key: jax.Array,
        is_logged: jax.Array | bool,
        state: TrainState,
    ) -> tuple[TrainState, StepMetrics]:
        """One update of all that this loss trains, and of nothing else."""
        grads, result = self.gradient(objective, batch, key, state)
        state, verdict = self.guard.before_update(state, f"{objective.prefix}loss", grads, result)
        state = state._replace(buffers=state.buffers | verdict.buffers)
        context = UpdateContext(result.loss.mean, verdict.is_applied, self.platform)
        update = objective.optimizer.update(grads, state, context)  # It holds the new state.
        rate = objective.optimizer.rate(state.step)
        state, metrics = measure(objective.prefix, grads, result, update, context, rate, is_logged)
        return state, metrics._replace(spiked=verdict.is_spike)


def _every(
    period: int,
    number: jax.Array,
    descend: Callable[[TrainState], tuple[TrainState, StepMetrics]],
    state: TrainState,
) -> tuple[TrainState, StepMetrics]:
    """`descend(state)` if the step's `number` is a multiple of `period`, and else no change."""
    if period == 1:
        return descend(state)
    descend = jax.jit(descend)  # Finding its shapes and calling it then share one trace.
    no_metrics = jax.eval_shape(descend, state)[1].idle()
    is_due = number % period == 0
    return when(is_due, lambda pair: descend(pair[0]), (state, no_metrics))
