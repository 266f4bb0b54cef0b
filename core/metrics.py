"""Losses and metrics as sums and weights, which merge exactly across batches of any size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trainer.config.errors import RecipeError


@dataclass(frozen=True)
class Loss:
    """What a loss function returns when it has weights or metrics of its own.

    Attributes:
        values: One loss per example or per token, or a scalar mean.
        weights: Weights for the leading axes of `values`; 0 masks an entry.
        metrics: Named values to average and log, each shaped like `values`, one per example,
            or a scalar mean.
    """

    values: ArrayLike
    weights: ArrayLike | None = None
    metrics: Mapping[str, ArrayLike] | None = None


class Tally(NamedTuple):
    """A weighted sum and the sum of its weights. Tallies merge by adding."""

    total: jax.Array
    weight: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.total / jnp.where(self.weight > 0, self.weight, 1)


def tally_loss(loss: Loss, examples: int) -> tuple[Tally, dict[str, Tally]]:
    """The tally to differentiate, and those to report, among them "loss".

    A metric named "loss" is reported in place of the values, which lets a task train on scaled
    labels and report in the label's units.
    """
    values = jnp.asarray(loss.values)
    weights = None if loss.weights is None else jnp.asarray(loss.weights, jnp.float32)
    if weights is not None and weights.shape != values.shape[: weights.ndim]:
        raise RecipeError(
            f"task.kind: the loss has values of shape {values.shape} but weights of shape "
            f"{weights.shape}. Give the weights the shape of the values, or of their first axes."
        )
    objective = _tally(values, weights, examples)
    reported = {"loss": objective}
    for name, metric in (loss.metrics or {}).items():
        metric = jnp.asarray(metric)
        if metric.ndim == 0:
            reported[name] = _tally(metric, objective.weight, examples)
        else:
            fits = weights is not None and weights.shape == metric.shape[: weights.ndim]
            reported[name] = _tally(metric, weights if fits else None, examples)
    return objective, reported


def _tally(values: jax.Array, weights: jax.Array | None, examples: int) -> Tally:
    values = values.astype(jnp.float32)
    if weights is None and values.ndim == 0:
        return Tally(values * examples, jnp.float32(examples))
    if weights is None:
        return Tally(values.sum(), jnp.float32(values.size))
    weights = jax.lax.stop_gradient(weights)
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    weights = jnp.broadcast_to(weights, values.shape)
    # A masked entry may hold anything, and 0 * nan is nan.
    return Tally((jnp.where(weights != 0, values, 0) * weights).sum(), weights.sum())
