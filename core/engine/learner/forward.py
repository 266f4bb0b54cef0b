"""Calling the task with the model and its targets, to train or to evaluate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.learner import keys
from trainer.core.engine.learner.averages import WeightedSum, by_example, sum_loss
from trainer.core.engine.learner.gradients import Forward
from trainer.core.engine.learner.state import EvalState, TrainState
from trainer.core.engine.learner.task import Context, FullTask, call
from trainer.core.engine.parameters.network import Network, Weights
from trainer.core.engine.protocols import checks
from trainer.core.engine.protocols.hardware import DATA, Hardware
from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, PyTree
from trainer.core.engine.protocols.task import Loss


class Scores(NamedTuple):
    """The evaluation of one batch. `examples` has each example's part of the `sums`."""

    sums: dict[str, WeightedSum]
    kept: Batch
    checks: checks.Checks
    examples: dict[str, WeightedSum]


@dataclass(frozen=True, eq=False)
class ModelAndTask:
    """What is being learned, apart from how.

    Attributes:
        teachers: The networks of those targets that do not have the model's form.
        augment: What changes each training batch, in order.
        has_data: False if the task makes its own batches, which evaluation then has none of.
        hardware: The devices, over which the examples' losses are split as the batch is.
    """

    network: Network
    task: FullTask
    teachers: Mapping[str, Network]
    has_data: bool
    hardware: Hardware
    augment: Sequence[Callable[..., Batch]] = ()

    @property
    def spike_tolerance(self) -> float:
        """An agent's loss leaps a hundredfold when it meets something new, which is sound."""
        if not self.has_data or self.task.updates:
            return 10_000
        return 1 if self.task.is_stationary else 20

    def bind(self, weights: Weights, key: jax.Array, training: bool = False) -> Model:
        return self.network.bind(weights, key, training=training, batched=self.task.batched)

    def targets(
        self, state: TrainState | EvalState, key: jax.Array, batched: bool
    ) -> dict[str, Model]:
        return {
            name: self.teachers.get(name, self.network).bind_target(
                state.weights, copy, keys.named(key, name), batched
            )
            for name, copy in state.targets.items()
        }

    def context(self, state: TrainState | EvalState, key: jax.Array, model: Model) -> Context:
        targets = self.targets(state, key, self.task.batched)
        training = isinstance(state, TrainState)
        own = self.network.adapter.state_of(model)
        return Context(targets, key, state.step, training, state.carry, own)

    def prepare(
        self, state: TrainState | EvalState, batch: Batch, key: jax.Array
    ) -> tuple[PyTree, Batch]:
        """The task's new carry, and the batch as the losses get it."""
        for index, change in enumerate(self.augment if isinstance(state, TrainState) else ()):
            batch = call(change, dict(batch), keys.named(key, f"augment.{index}"), step=state.step)
            if not isinstance(batch, dict):
                raise RecipeError(f"augment.{index}.kind: it must return the batch, as a dict.")
        weights = state.weights if isinstance(state, TrainState) else state.chosen
        acting = self.bind(weights, keys.named(key, "model"))
        return self.task.prepare(state.carry, batch, acting, self.context(state, key, acting))

    def forward(
        self,
        prefix: str,
        state: TrainState,
        params: Weights,
        buffers: Weights,
        batch: Batch,
        key: jax.Array,
        training: bool = True,
    ) -> Forward:
        """One loss, with these `params` and `buffers` in place of the state's."""
        model_key, task_key = jax.random.split(key)
        model = self.bind(state.weights | params | buffers, model_key, training)
        context = self.context(state, task_key, model)
        with checks.collecting() as checked:
            loss = self._loss(prefix, model, batch, context)
        statistics = [name for name in self.network.statistics if name in buffers]
        if loss.state is not None and loss.state is not context.state:
            model = self.network.adapter.with_state(model, loss.state)
        elif context.state is not None and statistics:
            raise RecipeError(
                f"{'losses' if prefix else 'task.kind'}: the loss must return (loss, state) with "
                f"the state that the model gave back, or {listing(statistics, 3)} would never "
                "change. To keep a layer's statistics as they are, add it to params.freeze."
            )
        return Forward(*sum_loss(loss, _length(batch)), self.network.read(model, buffers), checked)

    def score(self, state: EvalState, batch: Batch, index: jax.Array) -> Scores:
        """Evaluate the held-out batch number `index`: by the task's own way, and by each loss."""
        model_key, task_key = jax.random.split(keys.key_for(state.key, keys.EVALUATE, index))
        sums: dict[str, WeightedSum] = {}
        examples: dict[str, WeightedSum] = {}
        kept: Batch = {}
        model = self.bind(state.chosen, model_key)
        with checks.collecting() as checked:
            if self.task.evaluates:
                scores, kept = self.task.evaluate(
                    model, batch, self.context(state, task_key, model)
                )
                sums |= _sums(scores, batch)
                loss = scores if isinstance(scores, Loss) else Loss(0.0, metrics=scores)
                examples |= by_example(loss, _length(batch))
            prefixes = [prefix for prefix in self.task.losses if prefix or not self.task.evaluates]
            if prefixes and self.has_data:
                _, batch = self.prepare(state, batch, keys.named(task_key, "prepare"))
                for prefix in prefixes:
                    context = self.context(state, keys.named(task_key, prefix), model)
                    loss = self._loss(prefix, model, batch, context)
                    sums |= {prefix + name: each for name, each in _sums(loss, batch).items()}
                    examples |= {} if prefix else by_example(loss, _length(batch))
        return Scores(sums, kept, checked, examples)

    def _loss(self, prefix: str, model: Model, batch: Batch, context: Context) -> Loss:
        """Work that does not read the batch, such as a generator's, is thus shared out too."""
        loss = self.task.loss(prefix, model, batch, context)
        if self.hardware.mesh is None or jnp.shape(loss.values) != (_length(batch),):
            return loss
        return replace(loss, values=self.hardware.split(jnp.asarray(loss.values), DATA))


def _sums(scores: Loss | Batch, batch: Batch) -> dict[str, WeightedSum]:
    if isinstance(scores, Loss):
        return sum_loss(scores, _length(batch))[1]
    return {name: sum_loss(Loss(values), _length(batch))[0] for name, values in scores.items()}


def _length(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])
