"""A multilayer perceptron for vectors and tables."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.config.schema import BelowOne, Count, Natural
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.sparse.embedding import SparseEmbed, check_ids
from trainer.core.kits.supervised.layers import (
    Activation,
    Hidden,
    as_float,
    input_shape,
    output_count,
)

# A categorical column with more values than this gets a table that is updated by rows.
SPARSE_FROM = 1000


class MLP(nnx.Module):
    """Dense layers on the flattened `x`, joined by an embedding of each categorical column.

    With `frequencies`, each input also enters as that many sines and cosines of learned
    frequency, which lets the network draw the sharp thresholds that tables often have.
    """

    def __init__(
        self,
        hidden: Sequence[Count] = (128, 128),
        activation: Activation = "relu",
        dropout: BelowOne = 0.0,
        batch_norm: bool = False,
        embedding_dim: Count = 8,
        frequencies: Natural = 0,
        inputs: Count | None = None,
        outputs: Count | None = None,
        *,
        spec: DataSpec | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        width = math.prod(input_shape(spec)) if spec else inputs
        if width is None:
            raise RecipeError("model.inputs: is required, as there is no [data] to give it.")
        if inputs not in (None, width):
            raise RecipeError(
                f"model.inputs: is {inputs}, but the data has {width}. Remove the key."
            )
        sizes = list(spec.vocabularies.values()) if spec and "ids" in spec.example else []
        self.periodic = Periodic(width, frequencies, rngs) if frequencies and width else None
        self.categories = Categories(spec, embedding_dim, rngs) if spec and sizes else None
        width += (self.periodic.width if self.periodic else 0) + len(sizes) * embedding_dim
        self.words = Words(spec, embedding_dim, rngs) if spec and spec.word_buckets else None
        width += self.words.columns * embedding_dim if self.words else 0
        self.hidden = Hidden([width, *hidden], activation, dropout, batch_norm, rngs)
        self.output = nnx.Linear([width, *hidden][-1], output_count(outputs, spec), rngs=rngs)

    def __call__(
        self, x: jax.Array, ids: jax.Array | None = None, words: jax.Array | None = None
    ) -> jax.Array:
        x = as_float(x).reshape(len(x), math.prod(x.shape[1:]))
        parts = [x, self.periodic(x)] if self.periodic else [x]
        if self.categories:
            if ids is None:
                raise TypeError("This data has categories: call model(batch['x'], batch['ids']).")
            parts += self.categories(ids)
        if self.words:
            parts.append(self.words(words).reshape(len(x), -1))
        return self.output(self.hidden(jnp.concatenate(parts, axis=1)))


class Categories(nnx.Module):
    """Embeds categorical columns: the small ones in one dense table, the large in one sparse."""

    def __init__(self, spec: DataSpec, features: int, rngs: nnx.Rngs) -> None:
        self.sizes = spec.generations
        first, sizes = np.array(self.sizes)[[0, -1]]
        small = int(sizes[first <= SPARSE_FROM].sum())
        large = int(sizes.sum()) - small
        start = nnx.initializers.normal(0.1)
        self.small = nnx.Embed(small, features, embedding_init=start, rngs=rngs) if small else None
        self.large = SparseEmbed(large, features, rngs=rngs) if large else None

    def __call__(self, ids: jax.Array) -> list[jax.Array]:
        sizes = np.array(self.sizes)
        small, large = (
            joint_ids(ids[:, np.flatnonzero(columns)], sizes[:, columns])
            for columns in (sizes[0] <= SPARSE_FROM, sizes[0] > SPARSE_FROM)
        )
        if self.small:
            rows = self.small.num_embeddings
            if isinstance(small, jax.core.Tracer):
                check_ids("categories/small/embedding", rows, small, small >= rows)
        lookups = (self.small, small), (self.large, large)
        return [table(some).reshape(len(ids), -1) for table, some in lookups if table]


class Words(SparseEmbed):
    """For each column of free text or of lists, its items' vectors pooled into one."""

    def __init__(self, spec: DataSpec, features: int, rngs: nnx.Rngs) -> None:
        super().__init__(spec.word_buckets or 1, features, padding_id=-1, rngs=rngs)
        self.columns = spec.example["words"].shape[0]

    def __call__(self, words: Any) -> jax.Array:
        if words is None:
            raise TypeError("This data has text or lists: pass the batch's words too.")
        count = jnp.maximum((words >= 0).sum(axis=-1, keepdims=True), 1)
        vectors = super().__call__(words).sum(axis=2)
        return (vectors / jnp.sqrt(count)).astype(vectors.dtype)


class Periodic(nnx.Module):
    """For each input on its own: sines and cosines of it, mixed down to a few features."""

    FEATURES = 4

    def __init__(self, inputs: int, frequencies: int, rngs: nnx.Rngs) -> None:
        self.width = inputs * self.FEATURES
        self.frequency = nnx.Param(jax.random.normal(rngs.params(), (inputs, frequencies)) * 2)
        shape = (inputs, 2 * frequencies, self.FEATURES)
        self.kernel = nnx.Param(
            jax.random.normal(rngs.params(), shape) * 0.3 / math.sqrt(frequencies)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        angles = x[:, :, None] * self.frequency[...]
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        return jnp.einsum("bif,ifo->bio", waves, self.kernel[...]).reshape(len(x), -1)


def joint_ids(ids: jax.Array, generations: np.ndarray) -> jax.Array:
    """Ids in one table that holds each column's rows after the last's.

    The ids that each later generation of the vocabularies has added follow in the same way, so no
    row ever moves. An id beyond its own column is sent beyond the table, to be reported and not to
    land in the next column's rows.
    """
    rows = jnp.asarray(int(generations[-1].sum()))
    for before, after in itertools.pairwise([0 * generations[0], *generations]):
        starts = before.sum() + np.cumsum(after - before) - after
        rows = jnp.where((ids >= before) & (ids < after), ids + starts, rows)
    return rows
