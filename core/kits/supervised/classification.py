"""Predicting classes: one for each example or position, a share of each, or any number of them."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.config.errors import RecipeError
from trainer.config.schema import BelowOne, NonNegative
from trainer.core.engine.parameters.calling import forward
from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, DataSpec
from trainer.core.engine.protocols.task import Loss, Metrics
from trainer.core.kits.supervised import statistics
from trainer.core.kits.supervised.task import class_logits, counted, each_member, label_shape

# AUC keeps a score for every class and example, so it is left out beyond this many classes.
_MOST_AUC_CLASSES = 100


class Classification:
    """Cross-entropy of the model's logits. Only training smooths the labels.

    `ignore_label` is read by the data, which passes it on in `spec`.
    """

    label = "classes"
    batched = True

    def __init__(
        self,
        label_smoothing: BelowOne = 0.0,
        ignore_label: int | None = None,
        multilabel: bool | None = None,
        class_weights: Literal["balanced"] | list[NonNegative] | None = None,
        *,
        spec: DataSpec,
    ) -> None:
        self._smoothing = label_smoothing
        self._classes = spec.outputs or 1
        self._ignored = spec.ignored_label
        shape = label_shape(spec)
        self._positions = shape if math.prod(shape) > 1 and not spec.label_form else ()
        self.multilabel = spec.label_form == "flags" if multilabel is None else multilabel
        if self.multilabel and not spec.label_form:
            raise RecipeError("task.multilabel: 'y' must have a 0 or a 1 for each class.")
        self._class_weights = _class_weights(class_weights, spec)
        self.modes = {"accuracy": "max"} | ({"f1": "max"} if self.multilabel else {})
        if self._classes <= _MOST_AUC_CLASSES and not self._positions:
            self.modes["auc"] = "max"

    def loss(self, model: Model, batch: Batch, training: bool) -> Loss:
        logits, labels, weights = self._read(*each_member(model, batch, training), training)
        if self.multilabel:
            truth = labels * (1 - self._smoothing) + self._smoothing / 2
            return Loss(optax.sigmoid_binary_cross_entropy(logits, truth), weights)
        if labels.ndim < logits.ndim:
            labels = jax.nn.one_hot(labels, logits.shape[-1])
        if self._class_weights is not None:
            own = labels[..., : self._classes] @ self._class_weights
            weights = (
                own
                if weights is None
                else own * weights[(..., *[None] * (own.ndim - weights.ndim))]
            )
        truth = optax.smooth_labels(labels, self._smoothing)
        return Loss(optax.softmax_cross_entropy(logits, truth), weights)

    def evaluate(self, model: Model, batch: Batch) -> tuple[Loss, Batch]:
        logits, labels, weights = self._read(model, batch, False)
        if self.multilabel:
            losses = optax.sigmoid_binary_cross_entropy(logits, labels)
            labels = labels > 0.5
        elif labels.ndim == logits.ndim:
            losses = optax.softmax_cross_entropy(logits, labels)
            labels = labels.argmax(-1)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        chosen = logits > 0 if self.multilabel else logits.argmax(-1)
        each = jnp.ones(len(labels)) if weights is None else weights
        each = jnp.broadcast_to(each[(..., *[None] * (labels.ndim - each.ndim))], labels.shape)
        kept = {"y": labels, "correct": chosen == labels, "weight": each}
        return Loss(losses, weights), kept | ({"logits": logits} if "auc" in self.modes else {})

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        correct = kept["correct"]
        weights = kept["weight"].astype(float)
        labels = kept["y"]
        metrics: dict[str, Any] = means | {"accuracy": statistics.average(correct, weights)}
        used = weights != 0 if self._ignored is not None else np.ones(weights.shape, bool)
        if correct.ndim == 1 and weights.any() and np.all(weights[used] == weights.max()):
            interval = statistics.clopper_pearson(int(correct[used].sum()), int(used.sum()))
            metrics["accuracy_interval"] = interval
        if not self.multilabel and weights.any():
            shares = np.bincount(labels.ravel(), weights.ravel()) / weights.sum()
            entropy = -sum(share * math.log(share) for share in shares if share > 0)
            metrics["baseline"] = {"accuracy": float(shares.max()), "loss": float(entropy)}
        if self.multilabel:
            found = weights[correct & labels].sum()
            missed = weights[~correct].sum()
            metrics["f1"] = float(2 * found / (2 * found + missed)) if found + missed else math.nan
        if "logits" in kept:
            areas = self._areas(kept["logits"].astype(float), labels, weights, used)
            metrics["auc"] = float(np.mean(areas)) if areas else math.nan
        return metrics

    def _areas(
        self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, used: np.ndarray
    ) -> list[float]:
        if self.multilabel:
            areas = map(statistics.auc, logits.T, labels.T, weights.T)
            return [area for area in areas if not math.isnan(area)]
        # Log-odds rank as probabilities do, but do not round to a tie at 1.
        return [
            statistics.auc(
                logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, 1), 1), labels == k, weights
            )
            for k in np.unique(labels[used])
        ]

    def predict(self, model: Model, batch: Batch) -> jax.Array:
        logits = self._logits(model, batch, False)[..., : self._classes]
        return jax.nn.sigmoid(logits) if self.multilabel else jax.nn.softmax(logits)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        if self.multilabel:
            return (probabilities > 0.5).astype(np.int32)
        return probabilities.argmax(axis=-1)

    def _logits(self, model: Model, batch: Batch, training: bool) -> jax.Array:
        output = forward(model, batch, training)
        rows = len(next(iter(batch.values()))), *self._positions
        return class_logits(output, rows, self._classes)

    def _read(self, model: Model, batch: Batch, training: bool) -> tuple[jax.Array, jax.Array, Any]:
        """The logits, the labels as class numbers or with a value for each class, and weights."""
        logits = self._logits(model, batch, training)
        labels = batch["y"]
        if "weight" in batch and batch["weight"].size == len(labels):
            batch = batch | {"weight": batch["weight"].reshape(-1)}
        is_numbers = labels.size == math.prod(logits.shape[:-1])
        if is_numbers:
            labels = labels.reshape(logits.shape[:-1]).astype(jnp.int32)
        else:
            logits = logits[..., : self._classes]
            labels = labels.astype(jnp.float32)
        weights = counted(batch, labels, self._ignored)
        if self._ignored is not None and weights is not None:
            labels = jnp.where(labels == self._ignored, 0, labels)
            weights = weights if is_numbers or self.multilabel else weights.min(axis=-1)
        return logits, labels, weights


def _class_weights(given: Any, spec: DataSpec) -> np.ndarray | None:
    if given is None:
        return None
    if spec.label_form == "flags" or (given == "balanced" and not spec.class_counts):
        raise RecipeError(
            "task.class_weights: this data has no count of one class for each example."
        )
    if given == "balanced":
        given = sum(spec.class_counts) / len(spec.class_counts) / np.maximum(spec.class_counts, 1)
    if len(given) != spec.outputs:
        raise RecipeError(
            f"task.class_weights: there are {spec.outputs} classes, not {len(given)}."
        )
    return np.asarray(given, np.float32)
