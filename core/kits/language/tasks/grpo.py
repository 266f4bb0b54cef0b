"""Group relative policy optimization (Shao et al., 2024), with the loss of TRL's defaults."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from pydantic import Field

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, NonNegative, Positive
from trainer.core.engine.parameters.lora import without_adapters
from trainer.core.engine.protocols.model import Arguments, HasContext, Model
from trainer.core.engine.protocols.spec import Batch, DataSpec, PyTree
from trainer.core.engine.protocols.task import Loss, Metrics, Reward
from trainer.core.engine.protocols.text import TextCodec
from trainer.core.kits.language.tasks import rewards
from trainer.core.kits.language.tasks.generation import PADDING, Generated, compiled_with, generate
from trainer.core.kits.language.tasks.language import (
    next_token_losses,
    token_losses,
    without_dropout,
)

_SHOWN = 3


class _Limits(NamedTuple):
    """Those of an answer, and the `usual` length that all but a few prompts stay within."""

    tokens: int
    end_tokens: tuple[int, ...]
    vocabulary: int
    usual: int


class GRPO:
    """Each prompt of a batch gets so many `generations`, and those above their mean are learnt.

    Args:
        tokens: The most in an answer.
        updates: The steps that are taken on one rollout.
        beta: The weight of the KL divergence from the `reference`.
        reference: A target. By default the one called "reference", or the model without adapters.
    """

    batched = True
    collects_on_host = True

    def __init__(
        self,
        reward: Reward | list[Reward],
        generations: Annotated[int, Field(ge=2)] = 8,
        tokens: Count = 64,
        temperature: Positive = 1.0,
        updates: Count = 1,
        clip: Positive = 0.2,
        beta: NonNegative = 0.0,
        reference: str | None = None,
        reward_weights: list[float] | None = None,
        *,
        spec: DataSpec,
        batch_size: int,
        tokenizer: TextCodec,
    ) -> None:
        if "record" not in spec.example:
            raise RecipeError('task.kind: grpo answers prompts. Use data.kind = "prompts".')
        self._rewards = reward if isinstance(reward, list) else [reward]
        self._weights = reward_weights or [1.0] * len(self._rewards)
        if not self._rewards or len(self._weights) != len(self._rewards):
            raise RecipeError("task.reward_weights: give one for each function of task.reward.")
        self._generations = generations
        self._temperature = temperature
        self._clip = clip
        self._beta = beta
        self._reference = reference
        self._tokenizer = tokenizer
        longest = spec.example["x"].shape[0]
        self._shape = batch_size * generations, longest + tokens
        usual = spec.usual_length or longest
        self._limits = _Limits(tokens, tuple(tokenizer.end_tokens), tokenizer.size, usual)
        self.updates = updates
        self.modes = {"reward": "max"}

    @staticmethod
    def recipe_defaults(arguments: Arguments) -> Arguments:
        keeps_first = arguments.get("beta") and "reference" not in arguments
        reference = {"targets.reference": {"kind": "frozen"}} if keeps_first else {}
        return {"data.kind": "prompts", **reference}

    def init(self, key: jax.Array) -> Batch:
        rows = Generated(*(jnp.zeros(self._shape, dtype) for dtype in (jnp.int32, bool, float)))
        each = dict.fromkeys(("reward", "advantage", "no_signal"), jnp.zeros(self._shape[0]))
        return rows._asdict() | each

    def collect(self, carry: Batch, model: Model, batch: Batch, key: jax.Array) -> Batch:
        rebuild, arrays = compiled_with(model)
        drawn = _compiled(
            rebuild, arrays, self._limits, self._generations, self._temperature, batch["x"], key
        )
        drawn, records = process_allgather((drawn, batch["record"]), tiled=True)
        records = [each for each in rewards.records_in(records) for _ in range(self._generations)]
        answers = self._texts(drawn.tokens, drawn.is_answer)
        groups = (self._weights @ self._scores(records, answers)).reshape(-1, self._generations)
        spread = groups.std(axis=1, ddof=1, keepdims=True)
        each = {
            "reward": groups,
            "advantage": (groups - groups.mean(axis=1, keepdims=True)) / (spread + 1e-4),
            "no_signal": np.broadcast_to(np.isclose(spread, 0), groups.shape),
        }
        return drawn._asdict() | {name: a.ravel().astype(np.float32) for name, a in each.items()}

    def prepare(self, carry: Batch, batch: Batch, model: Model) -> tuple[Batch, Batch]:
        if isinstance(model, HasContext) and model.context < self._shape[1]:
            raise RecipeError(
                f"model.context: is {model.context}, but the longest prompt and task.tokens need "
                f"{self._shape[1]}. To leave longer prompts out, set data.longest."
            )
        return carry, carry

    def loss(self, model: Model, batch: Batch, targets: Mapping[str, Model]) -> Loss:
        now = self._log_probabilities(without_dropout(model, training=True), batch)
        is_answer = batch["is_answer"][:, 1:]
        then = batch["log_probabilities"][:, 1:] if self.updates > 1 else jax.lax.stop_gradient(now)
        ratio = jnp.exp(jnp.where(is_answer, now - then, 0))
        advantage = batch["advantage"][:, None]
        clipped = ratio.clip(1 - self._clip, 1 + self._clip)
        losses = -jnp.minimum(ratio * advantage, clipped * advantage)
        metrics = {name: batch[name] for name in ("reward", "no_signal")}
        metrics["length"] = is_answer.sum(axis=1)
        if (reference := self._reference_of(model, targets)) is not None:
            theirs = jax.lax.stop_gradient(self._log_probabilities(reference, batch))
            gap = jnp.where(is_answer, theirs - now, 0)
            metrics["kl"] = (jnp.exp(gap) - gap - 1) * ratio
            losses += self._beta * metrics["kl"]
        return Loss(losses, is_answer, metrics)

    def evaluate(self, model: Model, batch: Batch, key: jax.Array) -> tuple[Batch, Batch]:
        """The likeliest answer to each prompt. The host scores them afterwards."""
        drawn = _generate(model, self._limits, 1, 0, batch["x"], key)
        kept = {"tokens": drawn.tokens, "is_answer": drawn.is_answer, "record": batch["record"]}
        return {"length": drawn.is_answer.sum(axis=1)}, kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        records = rewards.records_in(kept["record"])
        answers = self._texts(kept["tokens"], kept["is_answer"])
        parts = self._scores(records, answers)
        totals = self._weights @ parts
        order = np.argsort(totals, kind="stable")
        shown = {
            name: "\n\n".join(
                f"> {records[n]['prompt']}\n{answers[n]}\n(reward {totals[n]:.3g})" for n in some
            )
            for name, some in (
                ("best answers", order[::-1][:_SHOWN]),
                ("worst answers", order[:_SHOWN]),
            )
        }
        each: dict[str, float] = {}
        for function, part in zip(self._rewards, parts, strict=True) if parts[1:].size else ():
            name = f"reward/{rewards.name_of(function)}"
            each[f"{name}_{len(each)}" if name in each else name] = float(part.mean())
        reward = float(totals.mean())
        # The loss that is trained on stays near 0, so it could not rank checkpoints or runs.
        return means | {"loss": -reward, "reward": reward} | each | shown

    def _texts(self, tokens: np.ndarray, is_answer: np.ndarray) -> list[str]:
        rows = zip(tokens, is_answer, strict=True)
        return [self._tokenizer.answer(row[own].tolist()) for row, own in rows]

    def _scores(self, records: Sequence[rewards.Record], answers: Sequence[str]) -> np.ndarray:
        return np.array([rewards.scores(reward, records, answers) for reward in self._rewards])

    def _log_probabilities(self, model: Model, batch: Batch) -> jax.Array:
        """The rows are scored together as far as usual ones go, and each longer one alone."""
        rows = batch["tokens"]
        width = self._limits.usual + self._limits.tokens
        if self._shape[1] <= width:
            return self._of_rows(model, rows)
        is_long = rows[:, width] != PADDING

        @jax.checkpoint
        def rest_of(row: jax.Array) -> jax.Array:
            return jax.lax.cond(
                row[width] != PADDING,
                lambda: self._of_rows(without_dropout(model, True), row[None])[0, width - 1 :],
                lambda: jnp.zeros(len(row) - width),
            )

        @jax.checkpoint  # Otherwise every step would fill the arrays that long rows need.
        def rests() -> jax.Array:
            return jax.lax.cond(
                is_long.any(),
                lambda: jax.lax.map(rest_of, rows),
                lambda: jnp.zeros(rows[:, width:].shape),
            )

        return jnp.concatenate([self._of_rows(model, rows[:, :width]), rests()], axis=1)

    def _of_rows(self, model: Model, rows: jax.Array) -> jax.Array:
        def score(logits: jax.Array, labels: jax.Array) -> jax.Array:
            return -token_losses((logits / self._temperature).astype(logits.dtype), labels)

        tokens = jnp.maximum(rows, 0)
        size = self._tokenizer.size
        return next_token_losses(model, {"x": tokens[:, :-1]}, tokens[:, 1:], size, False, score)

    def _reference_of(self, model: Model, targets: Mapping[str, Model]) -> Model | None:
        if self._reference or "reference" in targets:
            return targets[self._reference or "reference"]
        if isinstance(self._beta, float | int) and self._beta == 0:
            return None
        if (base := without_adapters(model)) is None:
            raise RecipeError(
                "targets: task.beta needs a reference. Add [targets.reference] with kind = "
                '"frozen" or "ema", or name another target as task.reference.'
            )
        return base


def _generate(
    model: Model,
    limits: _Limits,
    copies: int,
    temperature: float,
    prompts: jax.Array,
    key: jax.Array,
) -> Generated:
    """A batch with no unusually long prompt is generated at the usual width."""

    def at_width(width: int) -> Generated:
        drawn = generate(
            model,
            prompts[:, :width],
            key,
            limits.tokens,
            limits.end_tokens,
            temperature,
            vocabulary=limits.vocabulary,
            copies=copies,
        )
        more = [(0, 0), (0, prompts.shape[1] - width)]
        blanks = Generated(*map(jnp.asarray, (PADDING, False, 0.0)))
        return jax.tree.map(lambda a, blank: jnp.pad(a, more, constant_values=blank), drawn, blanks)

    if prompts.shape[1] <= limits.usual:
        return at_width(prompts.shape[1])
    is_long = (prompts[:, limits.usual] != PADDING).any()
    return jax.lax.cond(is_long, lambda: at_width(prompts.shape[1]), lambda: at_width(limits.usual))


@partial(jax.jit, static_argnums=(0, 2, 3))
def _compiled(
    rebuild: Callable[[PyTree], Model], arrays: PyTree, limits: _Limits, *given: PyTree
) -> Generated:
    return _generate(rebuild(arrays), limits, *given)
