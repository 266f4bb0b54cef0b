"""Predicting quantities."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.config.errors import RecipeError
from trainer.core.engine.parameters.calling import forward
from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, DataSpec
from trainer.core.engine.protocols.task import Loss, Metrics
from trainer.core.kits.supervised.statistics import average, mean_interval
from trainer.core.kits.supervised.task import each_member, label_shape


class Regression:
    """Mean squared error. It trains on a table's scaled label, and reports in the label's units."""

    label = "values"
    batched = True

    def __init__(self, spec: DataSpec) -> None:
        label_shape(spec)
        self.modes = {"rmse": "min", "mae": "min", "r2": "max"}
        self._scale = spec.label_scale

    def predict(self, model: Model, batch: Batch) -> jax.Array:
        return forward(model, batch)

    def loss(self, model: Model, batch: Batch, training: bool) -> Loss:
        return self.evaluate(*each_member(model, batch, training), training)[0]

    def evaluate(self, model: Model, batch: Batch, training: bool) -> tuple[Loss, Batch]:
        output = forward(model, batch, training)
        truth = batch["y"].astype(jnp.float32)
        if output.size != truth.size:
            raise RecipeError(
                f"model.kind: the model returns shape {output.shape}, but 'y' has {truth.shape}."
            )
        output = output.reshape(len(truth), -1)
        truth = truth.reshape(len(truth), -1)
        # A row of weight 0 may hold a placeholder, even NaN, which would spoil the gradient.
        truth = jnp.where(_weights(batch)[:, None] != 0, truth, 0) if "weight" in batch else truth
        losses = optax.squared_error(output, truth).mean(axis=1)
        kept = {"y": truth, "error": output - truth, "weight": _weights(batch)}
        metrics = {"loss": losses * self._scale**2}
        if not training:  # Each ranks two evaluations as the summary of its name does.
            metrics |= {"rmse": losses, "mae": jnp.abs(output - truth).mean(axis=1)}
            metrics |= {"r2": -losses} if truth.shape[1] == 1 else {}
        return Loss(losses, batch.get("weight"), metrics), kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        truth, error, weights = (kept[name].astype(float) for name in ("y", "error", "weight"))
        explained = []
        for values, errors in zip(truth.T, error.T, strict=True):
            variance = average((values - average(values, weights)) ** 2, weights)
            explained.append(1 - average(errors**2, weights) / variance if variance else math.nan)
        squares = (error**2).mean(axis=1)
        usual = np.array([average(values, weights) for values in truth.T])
        return means | {
            "rmse": average((error**2).mean(axis=1), weights) ** 0.5 * self._scale,
            "mae": average(np.abs(error).mean(axis=1), weights) * self._scale,
            "r2": float(np.mean(explained)),
            "rmse_interval": [
                max(end, 0) ** 0.5 * self._scale for end in mean_interval(squares, weights)
            ],
            "baseline": {
                "rmse": average(((truth - usual) ** 2).mean(axis=1), weights) ** 0.5 * self._scale,
                "r2": 0.0,
            },
        }


def _weights(batch: Batch) -> jax.Array:
    return batch["weight"].reshape(-1) if "weight" in batch else jnp.ones(len(batch["y"]))
