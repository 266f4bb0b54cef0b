"""DeepFM (Guo et al., 2017): a factorization machine and a perceptron on the same embeddings."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.config.schema import BelowOne, Count, NonNegative
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.sparse.embedding import SparseEmbed
from trainer.core.kits.supervised import layers
from trainer.core.kits.supervised.mlp import Words, joint_ids


class DeepFM(nnx.Module):
    """A bias, a weight for each category and number, and a dot product for each pair of columns.

    `hidden` adds a perceptron; with `hidden = []` this is a factorization machine. A category's
    row holds its factors and then its own weight, so that it is one lookup.
    """

    def __init__(
        self,
        embedding_dim: Count = 16,
        hidden: Sequence[Count] = (128, 128),
        dropout: BelowOne = 0.0,
        init_range: NonNegative = 0.01,
        *,
        spec: DataSpec,
        rngs: nnx.Rngs,
    ) -> None:
        if "ids" not in spec.example or not spec.vocabularies:
            raise RecipeError(
                "model.kind: deepfm needs categorical columns. List ids that are written as "
                'numbers in data.categorical, or use "mlp".'
            )
        self.sizes = spec.generations
        self.embedding_dim = embedding_dim
        numbers = math.prod(spec.example["x"].shape) if "x" in spec.example else 0
        outputs = layers.output_count(None, spec)
        # Two classes need only the one score that a factorization machine gives.
        self.binary = outputs == 2 and spec.example["y"].shape == ()
        scores = 1 if self.binary else outputs
        self.embedding = SparseEmbed(
            sum(self.sizes[-1]), embedding_dim + scores, init_range, rngs=rngs
        )
        self.bias = nnx.Param(jnp.zeros(scores))
        zeros = nnx.initializers.zeros
        self.linear = (
            nnx.Linear(numbers, scores, use_bias=False, kernel_init=zeros, rngs=rngs)
            if numbers
            else None
        )
        self.mix = (
            nnx.Linear(embedding_dim, scores, use_bias=False, rngs=rngs) if scores > 1 else None
        )
        self.words = Words(spec, embedding_dim + scores, rngs) if spec.word_buckets else None
        columns = len(spec.vocabularies) + (self.words.columns if self.words else 0)
        widths = [columns * embedding_dim + numbers, *hidden]
        self.hidden = layers.Hidden(widths, "relu", dropout, False, rngs)
        self.output = nnx.Linear(widths[-1], scores, use_bias=False, rngs=rngs) if hidden else None

    def __call__(
        self, x: jax.Array | None, ids: jax.Array, words: jax.Array | None = None
    ) -> jax.Array:
        rows = self.embedding(joint_ids(ids, np.array(self.sizes)))
        if self.words:
            rows = jnp.concatenate([rows, self.words(words)], axis=1)
        factors, weights = jnp.split(rows, [self.embedding_dim], axis=-1)
        pairs = (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)) / 2
        score = self.bias[...] + weights.sum(axis=1)
        score += self.mix(pairs) if self.mix else pairs.sum(axis=1, keepdims=True)
        inputs = factors.reshape(len(ids), -1)
        if self.linear and x is not None:
            x = layers.as_float(x).reshape(len(ids), -1)
            score = score + self.linear(x)
            inputs = jnp.concatenate([inputs, x], axis=1)
        if self.output:
            score += self.output(self.hidden(inputs))
        return jnp.concatenate([jnp.zeros_like(score), score], axis=1) if self.binary else score
