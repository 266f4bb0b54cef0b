"""Classification and regression: the model maps `x` (and `ids`) to `y`, weighted by `weight`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.config.errors import RecipeError, listing
from trainer.config.schema import BelowOne
from trainer.core.protocols.model import mode_arguments
from trainer.core.protocols.spec import Batch, DataSpec
from trainer.core.protocols.task import Loss
from trainer.core.tasks import statistics

# AUC keeps a score for every class and example, so it is left out beyond this many classes.
_MOST_AUC_CLASSES = 100


def takes_ids(model: type | object) -> bool:
    return "ids" in inspect.signature(model.__call__).parameters  # type: ignore[operator]


def forward(model: Any, batch: Batch, training: bool = False) -> jax.Array:
    """The model's output in float32."""
    return output_of(model, batch, training).astype(jnp.float32)


def output_of(model: Any, batch: Batch, training: bool) -> jax.Array:
    mode = mode_arguments(inspect.signature(model.__call__).parameters, training)
    if "ids" in batch and takes_ids(model):
        output = model(batch.get("x"), ids=batch["ids"], **mode)
    else:
        output = model(batch["x"], **mode)
    if not isinstance(output, jax.Array):
        raise RecipeError(
            f"model.kind: the built-in tasks need the model to return one array, not "
            f"{type(output).__name__}. For other outputs, write a loss of your own."
        )
    return output


def class_logits(output: jax.Array, rows: tuple[int, ...], classes: int) -> jax.Array:
    """A logit for each class. A lone score is that of the second of two classes."""
    if classes == 2 and output.shape in (rows, (*rows, 1)):
        output = output.reshape(*rows, 1)
        return jnp.concatenate([jnp.zeros_like(output), output], axis=-1)
    if output.shape[:-1] != rows or output.shape[-1] < classes:
        raise RecipeError(
            f"model.kind: the model returns shape {output.shape}, but {classes} classes need "
            f"{(*rows, classes)}."
        )
    return output


def label_shape(spec: DataSpec) -> tuple[int, ...]:
    if "y" not in spec.example or not {"x", "ids"} & set(spec.example):
        raise RecipeError(
            f"task.kind: the built-in tasks read the arrays 'x' and 'y', but the data has "
            f"{listing(spec.example)}. Rename them, or write a loss of your own."
        )
    return spec.example["y"].shape


class Classification:
    """Cross-entropy of the model's logits. Only training smooths the labels."""

    label = "classes"

    def __init__(self, label_smoothing: BelowOne = 0.0, *, spec: DataSpec) -> None:
        self._smoothing, self._classes, shape = (
            label_smoothing,
            spec.outputs or 1,
            label_shape(spec),
        )
        if math.prod(shape) != 1:
            raise RecipeError(
                f"task.kind: classification needs one class number for each example, but 'y' has "
                f"shape {shape}. For one-hot labels, store y.argmax(-1)."
            )
        self.modes = {"accuracy": "max"}
        if self._classes <= _MOST_AUC_CLASSES:
            self.modes["auc"] = "max"

    def loss(self, model: Any, batch: Batch, training: bool) -> Loss:
        logits, labels = self._logits(model, batch, training)
        truth = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), self._smoothing)
        return Loss(optax.softmax_cross_entropy(logits, truth), batch.get("weight"))

    def evaluate(self, model: Any, batch: Batch) -> tuple[Loss, Batch]:
        logits, labels = self._logits(model, batch)
        kept = {"y": labels, "correct": logits.argmax(-1) == labels, "weight": _weights(batch)}
        if "auc" in self.modes:
            kept["logits"] = logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return Loss(losses, batch.get("weight")), kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> dict[str, Any]:
        correct, weights = kept["correct"], kept["weight"].astype(float)
        metrics: dict[str, Any] = means | {"accuracy": _average(correct, weights)}
        if weights[0] > 0 and np.all(weights == weights[0]):
            metrics["accuracy_interval"] = statistics.clopper_pearson(
                int(correct.sum()), len(correct)
            )
        if "logits" in kept:
            # Log-odds rank as probabilities do, but do not round to a tie at 1.
            logits, present = kept["logits"].astype(float), np.unique(kept["y"])
            areas = [
                statistics.auc(
                    logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, 1), 1),
                    kept["y"] == k,
                    weights,
                )
                for k in present
            ]
            metrics["auc"] = float(np.mean(areas))
        return metrics

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        output = forward(model, batch)
        logits = class_logits(output, output.shape[:1], self._classes)
        return jax.nn.softmax(logits[:, : self._classes])

    def _logits(
        self, model: Any, batch: Batch, training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        labels = batch["y"].reshape(-1).astype(jnp.int32)
        return class_logits(forward(model, batch, training), labels.shape, self._classes), labels


class Regression:
    """Mean squared error. It trains on a table's scaled label, and reports in the label's units."""

    label = "values"

    def __init__(self, spec: DataSpec) -> None:
        label_shape(spec)
        self.modes, self._scale = {"rmse": "min", "mae": "min", "r2": "max"}, spec.label_scale

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        return forward(model, batch)

    def loss(self, model: Any, batch: Batch, training: bool) -> Loss:
        return self.evaluate(model, batch, training)[0]

    def evaluate(self, model: Any, batch: Batch, training: bool) -> tuple[Loss, Batch]:
        output, truth = forward(model, batch, training), batch["y"].astype(jnp.float32)
        if output.size != truth.size:
            raise RecipeError(
                f"model.kind: the model returns shape {output.shape}, but 'y' has {truth.shape}."
            )
        output, truth = output.reshape(len(truth), -1), truth.reshape(len(truth), -1)
        # A row of weight 0 may hold a placeholder, even NaN, which would spoil the gradient.
        truth = jnp.where(_weights(batch)[:, None] != 0, truth, 0) if "weight" in batch else truth
        losses = optax.squared_error(output, truth).mean(axis=1)
        kept = {"y": truth, "error": output - truth, "weight": _weights(batch)}
        return Loss(losses, batch.get("weight"), {"loss": losses * self._scale**2}), kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> dict[str, Any]:
        truth, error, weights = (kept[name].astype(float) for name in ("y", "error", "weight"))
        explained = []
        for values, errors in zip(truth.T, error.T, strict=True):
            variance = _average((values - _average(values, weights)) ** 2, weights)
            explained.append(1 - _average(errors**2, weights) / variance if variance else math.nan)
        return means | {
            "rmse": _average((error**2).mean(axis=1), weights) ** 0.5 * self._scale,
            "mae": _average(np.abs(error).mean(axis=1), weights) * self._scale,
            "r2": float(np.mean(explained)),
        }


def _weights(batch: Batch) -> jax.Array:
    return batch["weight"].reshape(-1) if "weight" in batch else jnp.ones(len(batch["y"]))


def _average(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(values, weights=weights)) if weights.any() else math.nan
