"""Predicting the next token."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from trainer.config.errors import RecipeError
from trainer.core.metrics import Loss
from trainer.core.source import Fitted
from trainer.core.spec import Batch
from trainer.core.task import Context
from trainer.core.tasks.supervised import Supervised, class_logits, forward


class Language(Supervised):
    """Cross-entropy for each token of `y`, every token of the batch counting by its `weight`."""

    label = "classes"

    def __init__(self) -> None:
        self.modes = {"loss": "min", "perplexity": "min"}

    def attach(self, fitted: Fitted) -> None:
        super().attach(fitted)
        shape = fitted.spec.example["y"].shape
        if len(shape) != 1:
            raise RecipeError("task.kind: language needs a row of tokens as 'y'; use text data.")
        self._length = shape[0]

    def loss(self, model: Any, batch: Batch, context: Context) -> Loss:
        labels = batch["y"].astype(jnp.int32)
        logits = class_logits(forward(model, batch), labels.shape, self.outputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return Loss(losses, batch.get("weight"))

    def evaluate(self, model: Any, batch: Batch, context: Context) -> tuple[Loss, Batch]:
        counted = batch.get("weight", jnp.ones(len(batch["y"]))).reshape(len(batch["y"]), -1) > 0
        tokens = jnp.broadcast_to(counted, batch["y"].shape).sum(axis=1)
        return self.loss(model, batch, context), {"tokens": tokens}

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> dict[str, Any]:
        perplexity = math.inf if means["loss"] > 700 else math.exp(means["loss"])
        return means | {"perplexity": perplexity, "tokens": int(kept["tokens"].sum())}

    def rates(self, examples_per_second: float) -> dict[str, float]:
        return {"tokens_per_second": examples_per_second * self._length}
