"""Direct preference optimization (Rafailov et al., 2023)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError
from trainer.config.schema import Positive
from trainer.core.engine.parameters.lora import without_adapters
from trainer.core.engine.protocols.model import Arguments, Model
from trainer.core.engine.protocols.spec import Batch, DataSpec
from trainer.core.engine.protocols.task import Loss
from trainer.core.kits.language.tasks.language import next_token_losses, without_dropout


class DPO:
    """`-log sigmoid(beta * margin)`, where the margin is how much more than its reference the model
    prefers the chosen answer to the rejected one, in summed log-probabilities. As in TRL, those
    are computed without dropout.
    """

    label = "preferences"
    batched = True

    def __init__(
        self, beta: Positive = 0.1, reference: str | None = None, *, spec: DataSpec
    ) -> None:
        if not {"x", "y", "weight"} <= set(spec.example) or spec.example["x"].shape[:-1] != (2,):
            raise RecipeError('task.kind: dpo compares pairs of answers. Use data.kind = "chat".')
        self._beta = beta
        self._reference = reference
        self._vocabulary = spec.outputs or 1
        self.modes = {"accuracy": "max", "margin": "max"}
        self.tokens_per_example = spec.example["x"].size

    @staticmethod
    def recipe_defaults(arguments: Arguments) -> Arguments:
        reference = {} if "reference" in arguments else {"targets.reference": {"kind": "frozen"}}
        return {"data.kind": "chat", **reference}

    def loss(
        self, model: Model, batch: Batch, targets: Mapping[str, Model], training: bool
    ) -> Loss:
        reference = self._preference(self._reference_of(model, targets), batch)
        own = self._preference(without_dropout(model, training), batch)
        margin = self._beta * (own - jax.lax.stop_gradient(reference))
        return Loss(-jax.nn.log_sigmoid(margin), metrics={"accuracy": margin > 0, "margin": margin})

    def _reference_of(self, model: Model, targets: Mapping[str, Model]) -> Any:
        if self._reference or "reference" in targets:
            return targets[self._reference or "reference"]
        if (base := without_adapters(model)) is None:
            raise RecipeError(
                'targets: dpo needs a reference. Add [targets.reference] with kind = "frozen", or '
                "name another target as task.reference."
            )
        return base

    def _preference(self, model: Model, batch: Batch) -> jax.Array:
        """For each pair, the log-probability of the chosen answer less that of the rejected one."""
        x, y = (batch[name].reshape(-1, batch[name].shape[-1]) for name in "xy")
        losses = next_token_losses(model, {"x": x}, y, self._vocabulary, False)
        losses = jnp.where(batch["weight"] > 0, losses.reshape(batch["y"].shape), 0)
        chosen, rejected = -losses.sum(axis=-1).T
        return chosen - rejected
