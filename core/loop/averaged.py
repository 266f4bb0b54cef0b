"""The model that a schedule-free optimizer has evaluated, which is not the one that it trains."""

from functools import partial

import jax
import jax.numpy as jnp

from trainer.core.learner.state import TrainState
from trainer.core.learner.step import Learner
from trainer.core.loop.feed import Feed
from trainer.core.parameters.network import Weights
from trainer.core.protocols.spec import Batch

_BATCHES = 16


class Averaged:
    """Gives a state's averaged weights, if it has any, with BatchNorm statistics of their own.

    Those are measured on the run's first batches, so they depend on nothing but the state.
    """

    def __init__(self, learner: Learner, feed: Feed) -> None:
        self._learner, self._feed = learner, feed
        self._measure = jax.jit(partial(_settled_statistics, learner))

    def __call__(self, state: TrainState) -> Weights:
        averaged = self._learner.optimizer.averaged(state.optimizer, state.params)
        if not (averaged and self._learner.problem.network.statistics):
            return averaged
        each = [
            self._measure(state, state.params | averaged, self._feed.sample(n), n)
            for n in range(_BATCHES)
        ]
        return averaged | jax.tree.map(lambda *values: sum(values) / _BATCHES, *each)


def _settled_statistics(
    learner: Learner, state: TrainState, params: Weights, feeds: Batch, index: jax.Array
) -> Weights:
    """The values at which the running statistics would settle, for `params` on the first feed.

    A forward pass turns `s` into `(1 - rate) * s + rate * settled`, so one pass from 0 and one from
    1 give both unknowns.
    """
    key, names = jax.random.key(index), learner.problem.network.statistics
    _, batch = learner.problem.prepare(
        state, {name: array[0] for name, array in feeds.items()}, key
    )

    def after(start: float) -> Weights:
        starts = {name: jnp.full_like(state.buffers[name], start) for name in names}
        settled: Weights = {}
        for objective in learner.objectives:
            own = {name: array for name, array in starts.items() if name in objective.buffers}
            settled |= learner.problem.forward(
                objective.prefix, state, params, own, batch, key
            ).buffers
        return settled

    zero, one = after(0), after(1)
    rates = {name: 1 - (one[name] - zero[name]) for name in names}
    return {
        n: jnp.where(rate > 1e-6, zero[n] / rate, state.buffers[n]) for n, rate in rates.items()
    }
