"""The model that a schedule-free optimizer has evaluated, which is not the one that it trains."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax

from trainer.core.engine.learner.optimizer import Optimizer
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import Batch

_BATCHES = 16


def averaged_params(optimizer: Optimizer, state: TrainState) -> Weights:
    """Those of the groups whose rule is schedule-free."""

    def is_schedule_free(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    averaged: Weights = {}
    for label, group in optimizer.groups.items():
        own = state.optimizer[label]
        params = group.part_of(state.params)
        if node := next(filter(is_schedule_free, jax.tree.leaves(own, is_schedule_free)), None):
            weights = optax.contrib.schedule_free_eval_params(node, params | own["float32"])
            averaged |= optax.tree.cast_like(jax.tree.map(group.bound, weights), params)
    return averaged


def eval_weights(
    learner: Learner, sample: Callable[[int], Batch]
) -> Callable[[TrainState], Weights]:
    """From a state to its averaged weights, if it has any, with BatchNorm statistics of their own.

    Those are measured on the run's first batches, so they depend on nothing but the state.
    """
    measure = jax.jit(partial(_settled_statistics, learner))

    def of(state: TrainState) -> Weights:
        averaged = averaged_params(learner.optimizer, state)
        if not (averaged and learner.model_and_task.network.statistics):
            return averaged
        each = [measure(state, state.params | averaged, sample(n), n) for n in range(_BATCHES)]
        return averaged | jax.tree.map(lambda *values: sum(values) / _BATCHES, *each)

    return of


def _settled_statistics(
    learner: Learner, state: TrainState, params: Weights, feeds: Batch, index: jax.Array
) -> Weights:
    """The values at which the running statistics would settle, for `params` on the first feed.

    A forward pass turns `s` into `(1 - rate) * s + rate * settled`, so one pass from 0 and one from
    1 give both unknowns.
    """
    key = jax.random.key(index)
    names = learner.model_and_task.network.statistics
    _, batch = learner.model_and_task.prepare(
        state, {name: array[0] for name, array in feeds.items()}, key
    )

    def after(start: float) -> Weights:
        starts = {name: jnp.full_like(state.buffers[name], start) for name in names}
        settled: Weights = {}
        for objective in learner.objectives:
            own = {name: array for name, array in starts.items() if name in objective.buffers}
            settled |= learner.model_and_task.forward(
                objective.prefix, state, params, own, batch, key
            ).buffers
        return settled

    zero = after(0)
    one = after(1)
    rates = {name: 1 - (one[name] - zero[name]) for name in names}
    return {
        n: jnp.where(rate > 1e-6, zero[n] / rate, state.buffers[n]) for n, rate in rates.items()
    }
