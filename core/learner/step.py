"""The training step, the same for every task: prepare, differentiate, update, advance targets."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainer.core.learner.averages import WeightedSum, sum_loss
from trainer.core.learner.gradients import Forward, differentiate
from trainer.core.learner.metrics import StepMetrics, looks_finite, measure
from trainer.core.learner.optimizer import Moment, Optimizer, gradient_norm
from trainer.core.learner.state import TrainState
from trainer.core.learner.targets import Target
from trainer.core.parameters import embedding
from trainer.core.parameters.network import Network, Weights
from trainer.core.protocols.spec import Batch, definite
from trainer.core.protocols.task import Context, Task

# The run's key is folded with one of these, and then with a step's or batch's number. They lie
# far above the counters with which NNX folds the same key to draw the first weights.
_INIT, _TRAIN, _EVALUATE = range(2**30, 2**30 + 3)


class EvalState(NamedTuple):
    """The `weights` to evaluate, with the parts of the state that a loss may read beside them."""

    weights: Weights
    model: Weights
    targets: dict[str, Weights]
    key: jax.Array
    step: jax.Array


class Scores(NamedTuple):
    """The evaluation of one batch."""

    sums: dict[str, WeightedSum]
    kept: Batch
    strays: dict[str, jax.Array]


@dataclass(frozen=True, eq=False)
class Learner:
    """The pure functions of a run, to be compiled.

    Attributes:
        spread: Lays a batch out over the devices.
    """

    network: Network
    task: Task
    optimizer: Optimizer
    targets: Mapping[str, Target]
    microbatches: int = 1
    skip_nonfinite: bool = False
    spread: Callable[[Batch], Batch] = lambda batch: batch

    def init(self, seed: jax.Array, loaded: Weights) -> TrainState:
        """The state before the first update. `loaded` weights replace the random ones."""
        key = jax.random.key(seed)
        weights = self.network.initialize(key) | loaded
        params = self.optimizer.bound(weights)
        buffers = {name: array for name, array in weights.items() if name not in params}
        state = TrainState(
            step=jnp.int32(0),
            key=jax.random.key_data(key),
            params=params,
            buffers=buffers,
            optimizer=self.optimizer.init(params),
            targets={name: t.init(params | buffers) for name, t in self.targets.items()},
            carry=self.task.init(_key(jax.random.key_data(key), _INIT, 0)),
        )
        return definite(state)

    def step(
        self, state: TrainState, feed: Batch, logged: jax.Array
    ) -> tuple[TrainState, StepMetrics]:
        """One update."""
        prepare_key, loss_key = jax.random.split(_key(state.key, _TRAIN, state.step))
        carry, batch = self.prepare(state, feed, prepare_key)
        grads, (loss_sum, metrics, buffers), strays = differentiate(
            partial(self.forward, state),
            state.params,
            state.buffers,
            self.spread(batch),
            loss_key,
            tables=self.optimizer.tables,
            microbatches=self.microbatches,
        )

        ok: Any = True
        if self.skip_nonfinite:
            ok = jnp.isfinite(loss_sum.mean) & jnp.isfinite(gradient_norm(grads))
            buffers |= {
                n: jnp.where(ok, buffers[n], state.buffers[n]) for n in self.network.changing
            }
        params, optimizer, changes, table_squares = self.optimizer.update(
            grads, state.optimizer, state.params, Moment(state.step, loss_sum.mean, ok)
        )

        dense = {name: array for name, array in params.items() if name not in table_squares}
        gauges, dense = measure(logged, self.optimizer.rate(state.step), grads, changes, dense)
        params |= dense

        step = state.step + 1
        targets = {
            name: target.advance(state.targets[name], params | buffers, step, ok)
            for name, target in self.targets.items()
        }

        finite = ok if self.skip_nonfinite else looks_finite(loss_sum.mean, dense | table_squares)
        sums = {name: jnp.stack(each) for name, each in metrics.items()}
        state = TrainState(step, state.key, params, buffers, optimizer, targets, carry)
        return state, StepMetrics(sums, gauges, table_squares, finite, strays)

    def steps(
        self, state: TrainState, feeds: Batch, logged: jax.Array, count: jax.Array
    ) -> tuple[TrainState, StepMetrics]:
        """`count` updates on the first `count` feeds, and their metrics stacked.

        The count is a run-time value, so one compilation serves chunks of every length and gives
        the same bits however a run is cut into them.
        """
        step = jax.jit(self.step)  # Finding its shapes and looping over it then share one trace.

        def advance(
            index: Any, carry: tuple[TrainState, StepMetrics]
        ) -> tuple[TrainState, StepMetrics]:
            state, metrics = carry
            state, row = step(state, *jax.tree.map(lambda a: a[index], (feeds, logged)))
            return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), metrics, row)

        _, row = jax.eval_shape(step, state, *jax.tree.map(lambda a: a[0], (feeds, logged)))
        metrics = jax.tree.map(lambda a: jnp.zeros((len(logged), *a.shape), a.dtype), row)
        return jax.lax.fori_loop(0, count, advance, (state, metrics))

    def prepare(self, state: TrainState, feed: Batch, key: jax.Array) -> tuple[Any, Batch]:
        context = _context(self.network, state.weights, state.targets, key, state.step)
        acting = self.network.bind(state.weights, _fold(key, "model"))
        return self.task.prepare(state.carry, feed, acting, context)

    def forward(
        self, state: TrainState, params: Weights, buffers: Weights, batch: Batch, key: jax.Array
    ) -> Forward:
        model_key, task_key = jax.random.split(key)
        model = self.network.bind(params | buffers, model_key, training=True)
        context = _context(self.network, state.weights, state.targets, task_key, state.step)
        loss = self.task.loss(model, batch, context._replace(training=True))
        changed = self.network.read(model, self.network.changing)
        return Forward(*sum_loss(loss, _length(batch)), buffers | changed)

    def eval_state(self, state: TrainState, weights: str, averaged: Weights) -> EvalState:
        """What to evaluate: the model with its `averaged` arrays, or the target `weights`."""
        model = state.weights | averaged
        chosen = model if weights == "model" else model | state.targets[weights]
        return EvalState(chosen, model, state.targets, state.key, state.step)


def score(
    network: Network, task: Task, eval_state: EvalState, batch: Batch, index: jax.Array
) -> Scores:
    """Evaluate the held-out batch number `index`."""
    model_key, task_key = jax.random.split(_key(eval_state.key, _EVALUATE, index))
    context = _context(network, eval_state.model, eval_state.targets, task_key, eval_state.step)
    with embedding.recording() as tape:
        model = network.bind(eval_state.weights, model_key)
        loss, kept = task.evaluate(model, batch, context)
    return Scores(sum_loss(loss, _length(batch))[1], kept, tape.strays)


def _context(
    network: Network, model: Weights, copies: Mapping[str, Weights], key: jax.Array, step: jax.Array
) -> Context:
    targets = {name: network.bind(model | copy, _fold(key, name)) for name, copy in copies.items()}
    return Context(targets, key, step)


def _key(seed: jax.Array, purpose: int, number: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(seed), purpose), number)


def _fold(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def _length(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])
