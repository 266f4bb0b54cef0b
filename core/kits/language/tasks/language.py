"""Predicting the next token."""

import copy
import math
import sys
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.config.schema import NonNegative
from trainer.core.engine.parameters.calling import output_of
from trainer.core.engine.protocols.model import Arguments, MapsLogits, Model, call_parameters
from trainer.core.engine.protocols.spec import Batch, DataSpec, PyTree
from trainer.core.engine.protocols.task import Loss, Metrics
from trainer.core.kits.supervised.task import class_logits, counted, label_shape


class Language:
    """Cross-entropy for each token of `y`, every token of the batch counting by its `weight`."""

    label = "tokens"
    batched = True

    def __init__(
        self, ignore_label: int | None = None, z_loss: NonNegative | None = None, *, spec: DataSpec
    ) -> None:
        if len(shape := label_shape(spec)) != 1:
            raise RecipeError("task.kind: language needs a row of tokens as 'y'; use text data.")
        self._ignored = spec.ignored_label  # The data has read `ignore_label`.
        self._z_loss = z_loss
        self.modes = {"perplexity": "min"}
        self.tokens_per_example = shape[0]
        self._vocabulary = spec.outputs or 1

    @staticmethod
    def recipe_defaults(arguments: Arguments) -> Arguments:
        return {"data.kind": "text"}

    def loss(self, model: Model, batch: Batch, training: bool) -> Loss:
        if "segments" in batch and "segments" not in call_parameters(model):
            raise RecipeError(
                "model.kind: the rows are packed, but the model takes no `segments` to keep their "
                "sequences apart. Give it that argument, or set data.pack = false."
            )
        labels = batch["y"].astype(jnp.int32)
        weights = counted(batch, labels, self._ignored)
        labels = labels if self._ignored is None else jnp.where(labels == self._ignored, 0, labels)
        score = self._with_z_loss if training and self._z_loss is not None else token_losses
        losses = next_token_losses(model, batch, labels, self._vocabulary, training, score)
        return Loss(losses, weights)

    def _with_z_loss(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """`z_loss * log(Z)^2` adds to the gradient, but not to the loss that is reported."""
        penalty = jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1) ** 2 * jnp.float32(
            self._z_loss
        )
        return token_losses(logits, labels) + (penalty - jax.lax.stop_gradient(penalty))

    def evaluate(self, model: Model, batch: Batch) -> tuple[Loss, Batch]:
        loss = self.loss(model, batch, False)
        labels = batch["y"]
        weights = jnp.ones(len(labels)) if loss.weights is None else jnp.asarray(loss.weights)
        tokens = jnp.broadcast_to(weights.reshape(len(labels), -1) > 0, labels.shape).sum(axis=1)
        return loss, {"tokens": tokens}

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        perplexity = math.inf if means["loss"] > 700 else math.exp(means["loss"])
        return means | {"perplexity": perplexity, "tokens": int(kept["tokens"].sum())}


def without_dropout(model: Model, training: bool = False) -> PyTree:
    """A copy in evaluation mode that belongs to the present trace.

    With `training`, its Dropout layers drop nothing but stay in that mode, by which `gpt` and
    `llama` know to apply their `remat`.
    """
    own: PyTree
    if isinstance(model, nnx.Module):
        own = nnx.merge(*nnx.split(model), copy=True)
        own.eval()
        if training:
            own.set_attributes(nnx.Dropout, rate=0.0, deterministic=False, raise_if_not_found=False)
        return own
    own = copy.copy(model)
    fields = getattr(own, "__dict__", {})
    equinox = sys.modules.get("equinox")
    if "training" in fields:  # PyTorch's, or a plain function's.
        fields["training"] = False
    elif equinox and "module" in fields:
        fields["module"] = equinox.nn.inference_mode(fields["module"])
    return own


def next_token_losses(
    model: Model,
    batch: Batch,
    labels: jax.Array,
    vocabulary: int,
    training: bool,
    score: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> jax.Array:
    score = score or token_losses
    if isinstance(model, MapsLogits):
        return model.map_logits(score, batch["x"], labels, batch.get("segments"))
    logits = class_logits(output_of(model, batch, training), labels.shape, vocabulary)
    return score(logits, labels)


def token_losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each token's cross-entropy, in float32."""
    if logits.dtype == jnp.float32:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return _from_short_logits(logits, labels)


@jax.custom_vjp
def _from_short_logits(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The logits are a step's largest array, so the backward pass is one pass over them."""
    return _forward(logits, labels)[0]


def _forward(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    log_total = jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)
    chosen = jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return log_total - chosen, (logits, labels, log_total)


def _backward(kept: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, None]:
    # Without the barrier, XLA would keep the forward pass's float32 logits for this one.
    logits, labels, log_total = jax.lax.optimization_barrier(kept)
    chances = jnp.exp(logits - log_total[..., None])
    errors = chances - jax.nn.one_hot(labels, logits.shape[-1])
    return (errors * cotangent[..., None]).astype(logits.dtype), None


_from_short_logits.defvjp(_forward, _backward)
