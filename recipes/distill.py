"""Distillation (Hinton et al., 2015): a language model learns a teacher's probabilities."""

from typing import Any

import jax
import optax

import trainer


def loss(
    model: Any, batch: dict[str, jax.Array], targets: Any, temperature: float = 1.0
) -> trainer.Loss:
    """The KL divergence from the teacher, with the plain cross-entropy beside it."""
    logits = model(batch["x"])
    theirs = targets["teacher"](batch["x"])[..., : logits.shape[-1]]
    divergence = optax.losses.kl_divergence_with_log_targets(
        jax.nn.log_softmax(logits / temperature), jax.nn.log_softmax(theirs / temperature)
    )
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return trainer.Loss(
        temperature**2 * divergence, batch.get("weight"), {"cross_entropy": entropy}
    )
