"""The training step, the same for every task: prepare a batch, descend each loss, move the targets.

compile/strides.py compiles it with a plain `jax.jit` that donates the state.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainer.core.learner import keys
from trainer.core.learner.forward import Problem
from trainer.core.learner.gradients import differentiate
from trainer.core.learner.metrics import StepMetrics, combine, report
from trainer.core.learner.optimizer import Occasion, Optimizer, gradient_norm
from trainer.core.learner.state import TrainState
from trainer.core.learner.targets import Target, lags_of, when, with_lags
from trainer.core.parameters.network import Weights
from trainer.core.protocols.spec import Batch, definite


@dataclass(frozen=True, eq=False)
class Objective:
    """One loss, and what it trains on every step whose number is a multiple of `every`.

    Attributes:
        prefix: Its key in `Task.losses`, with which its metrics' names begin.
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
        spread: Lays a batch out over the devices.
        platform: That of those devices.
    """

    problem: Problem
    objectives: tuple[Objective, ...]
    optimizer: Optimizer
    targets: Mapping[str, Target]
    microbatches: int
    skip_nonfinite: bool
    spread: Callable[[Batch], Batch]
    platform: str

    def init(self, seed: jax.Array, loaded: Mapping[str, Weights]) -> TrainState:
        """The state before the first step. "model" and targets may have `loaded` weights."""
        key = jax.random.key(seed)
        weights = self.problem.network.initialize(key) | loaded.get("model", {})
        params = self.optimizer.first_params(weights)
        buffers = {name: array for name, array in weights.items() if name not in params}
        targets = {
            name: t.init(
                (t.network.initialize(key) if t.network else params | buffers)
                | loaded.get(name, {})
            )
            for name, t in self.targets.items()
        }
        words = jax.random.key_data(key)
        carry = self.problem.task.init(keys.key_for(words, keys.INIT, 0))
        optimizer = self.optimizer.init(params)
        return definite(TrainState(jnp.int32(0), words, params, buffers, optimizer, targets, carry))

    def step(
        self, state: TrainState, batch: Batch, is_logged: jax.Array | bool
    ) -> tuple[TrainState, StepMetrics]:
        prepare_key, loss_key = jax.random.split(keys.key_for(state.key, keys.TRAIN, state.step))
        carry, batch = self.problem.prepare(state, batch, prepare_key)
        state, batch, number = state._replace(carry=carry), self.spread(batch), state.step + 1

        reports = []
        for objective in self.objectives:
            key = keys.named(loss_key, objective.prefix)
            descend = partial(self.descend, objective, batch, key, is_logged)
            state, reported = _every(objective.every, number, descend, state)
            reports.append(reported)
        metrics = combine(reports)

        applied = metrics.finite if self.skip_nonfinite else True
        targets = {
            name: target.advance(state.targets[name], state.weights, number, applied, self.platform)
            for name, target in self.targets.items()
        }
        return state._replace(step=number, targets=targets), metrics

    def descend(
        self,
        objective: Objective,
        batch: Batch,
        key: jax.Array,
        is_logged: jax.Array | bool,
        state: TrainState,
    ) -> tuple[TrainState, StepMetrics]:
        """One update of all that this loss trains, and of nothing else."""
        optimizer = objective.optimizer
        params = {name: state.params[name] for name in optimizer.names}
        before = {name: state.buffers[name] for name in objective.buffers}
        forward = partial(self.problem.forward, objective.prefix, state)
        backward = differentiate(
            forward,
            params,
            before,
            batch,
            key,
            tables=optimizer.tables,
            microbatches=self.microbatches,
            platform=self.platform,
        )

        ok: Any = True
        loss, buffers = backward.forward.loss.mean, backward.forward.buffers
        if self.skip_nonfinite:
            ok = jnp.isfinite(loss) & jnp.isfinite(gradient_norm(backward.grads))
            buffers = optax.tree.where(ok, buffers, before)
        lags = lags_of(state.targets, optimizer.tables)
        occasion = Occasion(state.step, loss, ok, lags, self.platform)
        update = optimizer.update(backward.grads, state.optimizer, params, occasion)

        # The weights come back unchanged, but tied to their norms so that XLA frees memory sooner.
        params, metrics = report(
            objective.prefix, backward, update, occasion, optimizer.rate(state.step), is_logged
        )
        return state._replace(
            params=state.params | params,
            buffers=state.buffers | buffers,
            optimizer=state.optimizer | update.state,
            targets=with_lags(state.targets, update.lags),
        ), metrics

    def steps(
        self, state: TrainState, batches: Batch, is_logged: jax.Array, count: jax.Array
    ) -> tuple[TrainState, StepMetrics]:
        """`count` steps on the first `count` batches, and their metrics stacked.

        The count is a run-time value, so one compilation serves chunks of every length and gives
        the same bits however a run is cut into them.
        """
        step = jax.jit(self.step)  # Finding its shapes and looping over it then share one trace.

        def body(
            index: Any, so_far: tuple[TrainState, StepMetrics]
        ) -> tuple[TrainState, StepMetrics]:
            state, metrics = so_far
            state, row = step(state, *jax.tree.map(lambda a: a[index], (batches, is_logged)))
            return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), metrics, row)

        _, row = jax.eval_shape(step, state, *jax.tree.map(lambda a: a[0], (batches, is_logged)))
        metrics = jax.tree.map(lambda a: jnp.zeros((len(is_logged), *a.shape), a.dtype), row)
        return jax.lax.fori_loop(0, count, body, (state, metrics))


def _every(
    period: int, number: jax.Array, descend: Callable[..., Any], state: TrainState
) -> tuple[TrainState, StepMetrics]:
    """`descend(state)` if the step's `number` is a multiple of `period`."""
    if period == 1:
        return descend(state)
    descend = jax.jit(descend)
    idle = jax.eval_shape(descend, state)[1].idle()
    return when(number % period == 0, lambda both: descend(both[0]), (state, idle))
