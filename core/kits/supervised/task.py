"""What the built-in tasks share: the model maps `x` to `y`, weighted by `weight`."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.protocols.model import (
    Ensemble,
    Model,
)
from trainer.core.engine.protocols.spec import Batch, DataSpec


def each_member(model: Model, batch: Batch, training: bool) -> tuple[Any, Batch]:
    """In training, an ensemble's members count as so many copies of the batch."""
    if not (training and isinstance(model, Ensemble) and inspect.ismethod(model.members)):
        return model, batch
    outputs = model.members(
        **{name: batch[name] for name in ("x", "ids", "words") if name in batch}
    )
    copies = {n: jnp.concatenate([batch[n]] * len(outputs)) for n in ("y", "weight") if n in batch}
    return _Given(), copies | {"x": outputs.reshape(-1, *outputs.shape[2:])}


class _Given:
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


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
    if "y" not in spec.example or not set(spec.example) - {"y", "weight"}:
        raise RecipeError(
            f"task.kind: the built-in tasks read the arrays 'x' and 'y', but the data has "
            f"{listing(spec.example)}. Rename them, or write a loss of your own."
        )
    return spec.example["y"].shape


def counted(batch: Batch, labels: jax.Array, ignored: int | None) -> jax.Array | None:
    """The weight of each example or, where some labels may be `ignored`, of each label."""
    if ignored is None:
        return batch.get("weight")
    weights = jnp.asarray(batch.get("weight", 1.0), jnp.float32)
    return jnp.where(labels != ignored, weights[(..., *[None] * (labels.ndim - weights.ndim))], 0)
