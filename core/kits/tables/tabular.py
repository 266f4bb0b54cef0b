"""A model for tables: an ensemble of perceptrons that share their weights (TabM-mini)."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config.schema import BelowOne, Count, NonNegative
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.supervised.layers import as_float, input_shape, output_count
from trainer.core.kits.supervised.mlp import Categories, Words

_WORD_FEATURES = 16
_WIDEST = 512


class Tabular(nnx.Module):
    """Each member scales the embedded columns in its own way, and has its own output layer.

    The built-in tasks train each member on its own loss, and a call gives the members' mean.
    """

    def __init__(
        self,
        hidden: Sequence[Count] = (128, 128),
        members: Count = 8,
        embedding_dim: Count = 8,
        dropout: BelowOne = 0.1,
        flexibility: NonNegative = 1.0,
        outputs: Count | None = None,
        *,
        spec: DataSpec,
        rngs: nnx.Rngs,
    ) -> None:
        numbers = math.prod(input_shape(spec))
        outputs = output_count(outputs, spec)
        sizes = list(spec.vocabularies.values()) if "ids" in spec.example else []
        texts = spec.example["words"].shape[0] if spec.word_buckets else 0
        features = max(min(embedding_dim, _WIDEST // max(numbers, 1)), 1)
        knots = spec.knots or [np.linspace(-3, 3, 17).tolist()] * numbers
        self.numbers = Bins(knots, features, flexibility, rngs) if numbers else None
        self.categories = Categories(spec, embedding_dim, rngs) if sizes else None
        self.words = Words(spec, _WORD_FEATURES, rngs) if spec.word_buckets else None
        widths = [numbers * features + len(sizes) * embedding_dim + texts * _WORD_FEATURES, *hidden]
        self.scale = nnx.Param(jax.random.normal(rngs.params(), (members, 1, widths[0])))
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])
        shape = (members, widths[-1], outputs)
        self.kernel = nnx.Param(
            jax.random.normal(rngs.params(), shape) * 0.3 / math.sqrt(widths[-1])
        )
        self.bias = nnx.Param(jnp.zeros((members, 1, outputs)))
        self.dropout = nnx.Dropout(dropout, broadcast_dims=(0,), rngs=rngs if dropout else None)

    def __call__(
        self, x: jax.Array, ids: jax.Array | None = None, words: jax.Array | None = None
    ) -> jax.Array:
        return self.members(x, ids, words).mean(axis=0)

    def members(
        self, x: jax.Array, ids: jax.Array | None = None, words: jax.Array | None = None
    ) -> jax.Array:
        """Each member's output, as (members, batch, outputs)."""
        parts = [self.numbers(as_float(x).reshape(len(x), -1))] if self.numbers else []
        if (self.categories and ids is None) or (self.words and words is None):
            raise TypeError("This data has categories or text: pass the batch's ids and words too.")
        parts += [3 * part for part in self.categories(ids)] if self.categories else []  # type: ignore[arg-type]
        parts += [self.words(words).reshape(len(x), -1)] if self.words else []
        hidden = jnp.concatenate(parts, axis=1)[None] * self.scale[...]
        for layer in self.layers:
            flat = layer(hidden.reshape(-1, hidden.shape[-1]))
            hidden = self.dropout(nnx.relu(flat).reshape(*hidden.shape[:2], -1))
        return hidden @ self.kernel[...] + self.bias[...]


class Bins(nnx.Module):
    """Each number as a few features: a line, plus a piecewise-linear curve that starts flat."""

    def __init__(
        self, knots: Sequence[Sequence[float]], features: int, flexibility: float, rngs: nnx.Rngs
    ) -> None:
        self.flexibility = flexibility
        count = max(max(map(len, knots)) - 1, 1)
        starts, gains = np.zeros((2, len(knots), count), np.float32)
        for row, own in enumerate(knots):
            gaps = np.diff(own)
            starts[row, : len(gaps)] = own[:-1]
            gains[row, : len(gaps)] = 1 / np.maximum(gaps, 1e-6)
        self.starts = nnx.Variable(jnp.asarray(starts))
        self.gains = nnx.Variable(jnp.asarray(gains))
        self.slope = nnx.Param(
            jax.random.normal(rngs.params(), (len(knots), features)) / math.sqrt(features)
        )
        self.steps = nnx.Param(jnp.zeros((len(knots), count, features)))

    def __call__(self, x: jax.Array) -> jax.Array:
        passed = jnp.clip(
            (x.T[:, :, None] - self.starts[...][:, None]) * self.gains[...][:, None], 0, 1
        )
        centred = jnp.where(self.gains[...][:, None] > 0, passed - 0.5, 0).astype(self.steps.dtype)
        bent = (centred @ self.steps[...]).swapaxes(0, 1)
        return (x[:, :, None] * self.slope[...][None] + self.flexibility * bent).reshape(len(x), -1)
