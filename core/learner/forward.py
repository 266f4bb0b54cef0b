"""Calling the task with the model and its targets, to train or to evaluate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from trainer.core.learner import keys
from trainer.core.learner.averages import WeightedSum, sum_loss
from trainer.core.learner.gradients import Forward
from trainer.core.learner.state import EvalState, TrainState
from trainer.core.parameters import embedding
from trainer.core.parameters.network import Network, Weights
from trainer.core.protocols.spec import Batch
from trainer.core.protocols.task import Context, Loss, Task


class Scores(NamedTuple):
    """The evaluation of one batch."""

    sums: dict[str, WeightedSum]
    kept: Batch
    strays: dict[str, jax.Array]


@dataclass(frozen=True, eq=False)
class Problem:
    """What is being learned, apart from how.

    Attributes:
        teachers: The networks of those targets that do not have the model's form.
        has_data: False if the task makes its own batches, which evaluation then has none of.
    """

    network: Network
    task: Task
    teachers: Mapping[str, Network]
    has_data: bool

    def context(self, state: TrainState | EvalState, key: jax.Array) -> Context:
        targets = {
            name: self.teachers.get(name, self.network).bind_target(
                state.weights, copy, keys.named(key, name)
            )
            for name, copy in state.targets.items()
        }
        return Context(targets, key, state.step, isinstance(state, TrainState), state.carry)

    def prepare(
        self, state: TrainState | EvalState, batch: Batch, key: jax.Array
    ) -> tuple[Any, Batch]:
        """The task's new carry, and the batch as the losses get it."""
        weights = state.weights if isinstance(state, TrainState) else state.chosen
        acting = self.network.bind(weights, keys.named(key, "model"))
        return self.task.prepare(state.carry, batch, acting, self.context(state, key))

    def forward(
        self,
        prefix: str,
        state: TrainState,
        params: Weights,
        buffers: Weights,
        batch: Batch,
        key: jax.Array,
    ) -> Forward:
        """One loss in training mode, with these `params` and `buffers` in place of the state's."""
        model_key, task_key = jax.random.split(key)
        model = self.network.bind(state.weights | params | buffers, model_key, training=True)
        loss = self.task.loss(prefix, model, batch, self.context(state, task_key))
        return Forward(*sum_loss(loss, _length(batch)), self.network.read(model, buffers))

    def score(self, state: EvalState, batch: Batch, index: jax.Array) -> Scores:
        """Evaluate the held-out batch number `index`: by the task's own way, and by each loss."""
        model_key, task_key = jax.random.split(keys.key_for(state.key, keys.EVALUATE, index))
        sums: dict[str, WeightedSum] = {}
        kept: Batch = {}
        with embedding.recording() as tape:
            model, evaluates = (
                self.network.bind(state.chosen, model_key),
                hasattr(self.task.own, "evaluate"),
            )
            if evaluates:
                scores, kept = self.task.evaluate(model, batch, self.context(state, task_key))
                sums |= _sums(scores, batch)
            prefixes = [prefix for prefix in self.task.losses if prefix or not evaluates]
            if prefixes and self.has_data:
                _, batch = self.prepare(state, batch, keys.named(task_key, "prepare"))
                for prefix in prefixes:
                    context = self.context(state, keys.named(task_key, prefix))
                    loss = self.task.loss(prefix, model, batch, context)
                    sums |= {prefix + name: each for name, each in _sums(loss, batch).items()}
        return Scores(sums, kept, tape.strays)


def _sums(scores: Loss | Batch, batch: Batch) -> dict[str, WeightedSum]:
    if isinstance(scores, Loss):
        return sum_loss(scores, _length(batch))[1]
    return {name: sum_loss(Loss(values), _length(batch))[0] for name, values in scores.items()}


def _length(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])
