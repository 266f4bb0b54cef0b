"""Losses and metrics as sums and weights, which merge exactly across batches of any size."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.task import Loss


class WeightedSum(NamedTuple):
    """A weighted sum and the sum of its weights. They merge by adding."""

    total: jax.Array
    weight: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.total / jnp.where(self.weight > 0, self.weight, 1)


def sum_loss(loss: Loss, examples: int) -> tuple[WeightedSum, dict[str, WeightedSum]]:
    """The sum to differentiate, and those to report, among them "loss".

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
    objective = _weighted_sum(values, weights, examples)
    reported = {"loss": objective}
    for name, metric in (loss.metrics or {}).items():
        metric = jnp.asarray(metric)
        if metric.ndim == 0:
            reported[name] = _weighted_sum(metric, objective.weight, examples)
        else:
            fits = weights is not None and weights.shape == metric.shape[: weights.ndim]
            reported[name] = _weighted_sum(metric, weights if fits else None, examples)
    return objective, reported


def by_example(loss: Loss, examples: int) -> dict[str, WeightedSum]:
    """As `sum_loss` reports them, but for each example apart. A scalar mean is left out."""
    weights = None if loss.weights is None else jnp.asarray(loss.weights, jnp.float32)
    found = {}
    for name, values in {"loss": loss.values, **(loss.metrics or {})}.items():
        if jnp.shape(values)[:1] == (examples,):
            fits = weights is not None and weights.shape == jnp.shape(values)[: weights.ndim]
            own = jnp.broadcast_to(weights, weights.shape or examples) if fits else None  # type: ignore[arg-type,union-attr]
            found[name] = jax.vmap(partial(_weighted_sum, examples=1))(jnp.asarray(values), own)
    return found


def _weighted_sum(values: jax.Array, weights: jax.Array | None, examples: int) -> WeightedSum:
    values = values.astype(jnp.float32)
    if weights is None and values.ndim == 0:
        return WeightedSum(values * examples, jnp.float32(examples))
    if weights is None:
        return WeightedSum(values.sum(), jnp.float32(values.size))
    weights = jax.lax.stop_gradient(weights)
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    weights = jnp.broadcast_to(weights, values.shape)
    # A masked entry may hold anything, and 0 * nan is nan.
    return WeightedSum((jnp.where(weights != 0, values, 0) * weights).sum(), weights.sum())
