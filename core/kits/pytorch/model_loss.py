"""`model_loss`: the loss that a transformers model gives itself, and each job's metrics."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.spec import Batch, DataSpec
from trainer.core.engine.protocols.task import Loss, Metrics
from trainer.core.kits.pytorch.record_files import NEGATIVE
from trainer.core.kits.pytorch.records import UNREAD

_SCALE = 20  # Of a cosine, in sentence-transformers' MultipleNegativesRankingLoss.
_PREFIXED = re.compile(r"([BIESLU])-(.+)")


class ModelLoss:
    """The batch's arrays are the model's arguments. Embeddings rank the texts of their batch."""

    batched = True
    label: str | None = None

    def __init__(self, *, spec: DataSpec) -> None:
        self._tags = list(spec.tags)
        self._embeds = "anchor" in spec.example
        self.label = "tags" if self._tags else None
        self.modes = {}
        if self._tags:
            self.modes = dict.fromkeys(["f1", "precision", "recall", "accuracy"], "max")
        if self._embeds:
            self.modes = dict.fromkeys(["recall_at_1", "recall_at_10", "mrr"], "max")

    def loss(self, model: Any, batch: Batch) -> Loss:
        return self.evaluate(model, batch)[0]

    def evaluate(self, model: Any, batch: Batch) -> tuple[Loss, Batch]:
        if not hasattr(model, "own_loss"):
            raise RecipeError('task.kind: model_loss needs model.kind = "transformers".')
        if self._embeds:
            return _ranking(model, batch)
        loss, counts, logits = model.own_loss(batch)
        kept = {"tags": batch["tags"], "chosen": self._chosen(logits, batch)} if self._tags else {}
        return Loss(jnp.full(counts.shape, loss), counts), kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        if self._tags:
            return means | entity_scores(kept["tags"], kept["chosen"], self._tags)
        return means | retrieval_scores(kept) if self._embeds else means

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        if self._embeds:
            return model.embed(batch["anchor"])
        logits = model.outputs(batch)
        return self._chosen(logits, batch) if self._tags else logits

    def _chosen(self, logits: jax.Array, batch: Batch) -> jax.Array:
        """Each word's tag is that of its first token. A word without tokens is no entity."""
        starts = batch["starts"]
        chosen = jnp.take_along_axis(logits.argmax(-1), jnp.maximum(starts, 0), axis=1)
        outside = self._tags.index("O") if "O" in self._tags else 0
        return jnp.select([starts >= 0, starts == UNREAD], [chosen, outside], -1)


def _ranking(model: Any, batch: Batch) -> tuple[Loss, Batch]:
    """A text that repeats the anchor, or answers it in any row, is no negative."""
    names = ["anchor", "positive", *sorted(filter(NEGATIVE.fullmatch, batch))]
    vectors = {name: model.embed(batch[name]) for name in names}
    vectors = {n: v / jnp.linalg.norm(v, axis=1, keepdims=True) for n, v in vectors.items()}
    ids = {name: _fingerprints(batch[name]) for name in names}
    candidates = jnp.concatenate([ids[name] for name in names[1:]])

    def equal(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a[:, None] == b).all(-1)

    is_right = equal(ids["anchor"], ids["anchor"]) @ equal(ids["positive"], candidates)
    is_repeat = is_right | equal(ids["anchor"], candidates)
    scores = _SCALE * vectors["anchor"] @ jnp.concatenate([vectors[n] for n in names[1:]]).T
    scores = jnp.where(
        is_repeat & ~jnp.eye(len(scores), len(candidates), dtype=bool), -1e30, scores
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores)))
    return Loss(losses), vectors | {f"{name}_id": each for name, each in ids.items()}


def _fingerprints(tokens: jax.Array) -> jax.Array:
    """64 bits for each row, whatever its padding."""
    factors = np.random.default_rng(0).integers(2**32, size=(tokens.shape[1], 2), dtype=np.uint32)
    return ((tokens + 1).astype(jnp.uint32)[..., None] * (factors | 1)).sum(1)


def retrieval_scores(kept: Mapping[str, np.ndarray]) -> Metrics:
    """Each distinct anchor searches all the distinct held-out texts. A tie counts against it."""

    def distinct(*names: str) -> tuple[np.ndarray, np.ndarray]:
        ids = np.concatenate([kept[f"{name}_id"] for name in names])
        _, firsts, numbers = np.unique(ids, True, True, axis=0)
        return np.concatenate([kept[name] for name in names])[firsts], numbers

    anchors, asks = distinct("anchor")
    texts, answers = distinct("positive", *filter(NEGATIVE.fullmatch, kept))
    scores = []
    for number, anchor in enumerate(anchors):
        similarities = texts @ anchor
        right = similarities[np.unique(answers[: len(asks)][asks == number])]
        ranks = (~(similarities < right[:, None])).sum(axis=1)
        scores.append([np.mean(ranks <= 1), np.mean(ranks <= 10), 1 / ranks.min()])
    return dict(zip(["recall_at_1", "recall_at_10", "mrr"], np.mean(scores, axis=0), strict=True))


def entity_scores(right: np.ndarray, chosen: np.ndarray, names: Sequence[str]) -> Metrics:
    """An entity counts if its type and both its ends are right, as in CoNLL and seqeval."""
    wanted, found = (_entities(rows, names) for rows in (right, chosen))
    hits = len(wanted & found)
    return {
        "f1": 2 * hits / max(len(wanted) + len(found), 1),
        "precision": hits / max(len(found), 1),
        "recall": hits / max(len(wanted), 1),
        "accuracy": (right == chosen)[right >= 0].mean(),
    }


def _entities(rows: np.ndarray, names: Sequence[str]) -> set[tuple[Any, ...]]:
    """A tag with no prefix continues an entity, or is a word's own where there is no "O"."""
    bare = "I" if "O" in names else "S"
    parts = [m.groups() if (m := _PREFIXED.fullmatch(name)) else (bare, name) for name in names]
    ends = {}
    for number, row in enumerate(rows.tolist()):
        entity: Any = None
        for place, (prefix, kind) in enumerate(parts[tag] for tag in row if tag >= 0):
            if kind == "O":
                entity = None
                continue
            if entity is None or prefix in "BSU" or kind != entity[2]:
                entity = number, place, kind
            ends[entity] = place
            entity = None if prefix in "ESLU" else entity
    return set(ends.items())
