"""What `gpt` and `llama` share: running a stack of blocks, over whole rows or with a cache."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.hardware import DATA, Hardware
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.language.models.attention import Cache, Positions
from trainer.core.kits.language.models.stack import Remat, run_blocks

# Chunks cost one more product with the output layer, so they begin only where memory is at stake.
_MOST_LOGITS = 2**30
_LOGITS_A_CHUNK = 2**28
_MOST_UNROLLED = 12
_SHORTER = " For shorter rows, set data.context or, for prompts, data.longest."
_VOCABULARY_MULTIPLE = 128  # cuBLAS needs aligned rows, and a mesh an equal share for each device.


class Decoder(nnx.Module):
    """A subclass has `embed`, `blocks`, a last `norm`, and a `head` unless that is tied.

    Between them the tokens of all rows are one matrix: XLA's products on a CPU are much quicker in
    two dimensions.

    Attributes:
        scan: Whether the blocks run as one loop. None leaves that to `_scans`.
        cache_shape: The heads of keys, and their size.
    """

    blocks: Any
    norm: Any
    head: nnx.Linear | None
    token_embedding: nnx.Embed
    remat: Remat
    scan: bool | None
    hardware: Hardware
    cache_shape: tuple[int, int]
    quantized_layers: str | None = None

    def embed(self, x: jax.Array, positions: Positions) -> jax.Array:
        raise NotImplementedError

    def __call__(self, x: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        """The logits of the next token, (batch, length, vocabulary), for tokens (batch, length)."""
        return self.logits(self.features(x, segments))

    def features(self, x: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        return self._features(*self._shared_out(x, segments))[: len(x)]

    def logits(self, features: jax.Array) -> jax.Array:
        flat = features.reshape(-1, features.shape[-1])
        flat = self.head(flat) if self.head else self.token_embedding.attend(flat)
        return flat.reshape(*features.shape[:-1], -1)

    def map_logits(
        self,
        score: Callable[[jax.Array, jax.Array], jax.Array],
        x: jax.Array,
        labels: jax.Array,
        segments: jax.Array | None = None,
    ) -> jax.Array:
        rows = len(x)
        x, labels, segments = self._shared_out(x, labels, segments)
        features = self._features(x, segments)
        unembed = self._output_layer()

        def scored(features: jax.Array, labels: jax.Array) -> jax.Array:
            logits = unembed(features.reshape(labels.size, -1))
            return score(logits, labels.ravel()).reshape(labels.shape)

        if count := count_chunks(x, self.token_embedding.num_embeddings, self.hardware):
            return score_in_chunks(scored, features, labels, count)[:rows]
        return scored(features, labels)[:rows]

    def _shared_out(self, *arrays: Any) -> Any:
        """The arrays split by rows over the devices, with more rows if they would not divide."""

        def split(array: jax.Array) -> jax.Array:
            more = -len(array) % self.hardware.size(DATA)
            return self.hardware.split(jnp.pad(array, [(0, more), (0, 0)]), DATA)

        return jax.tree.map(split, arrays) if self.hardware.mesh else arrays

    def _features(self, x: jax.Array, segments: jax.Array | None) -> jax.Array:
        positions = Positions.of(x.shape[1], segments)
        hidden = self.hardware.split(self.embed(x, positions), DATA)
        is_training = not self.blocks[0].dropout.deterministic
        hidden = run_blocks(
            self.blocks, hidden, positions, is_training and self.remat, self._scans()
        )
        return self.hardware.split(self.norm(hidden), DATA).reshape(*x.shape, -1)

    def _scans(self) -> bool:
        """A scan stacks a copy of the weights, which would undo the saving of short ones."""
        if self.scan is not None:
            return self.scan
        is_deep = len(self.blocks) > _MOST_UNROLLED
        is_float32 = self.token_embedding.param_dtype == jnp.float32 and not self.quantized_layers
        return is_deep and is_float32 and self.hardware.platform != "cpu"

    def _output_layer(self) -> Callable[[jax.Array], jax.Array]:
        """From features to logits. Its weights are read here, so that chunks share one gather."""
        has_adapter = self.head is not None and type(self.head) is not nnx.Linear
        if self.hardware.is_one_cpu or has_adapter:
            return self.logits
        vocabulary = self.token_embedding.num_embeddings
        kernel = self.head.kernel[...] if self.head else self.token_embedding.embedding[...].T
        kernel = jnp.pad(kernel, [(0, 0), (0, -vocabulary % _VOCABULARY_MULTIPLE)])
        kernel = self.hardware.split(kernel, None, self.hardware.model_axes)
        return partial(_padded_logits, kernel, vocabulary, self.hardware)

    def empty_cache(self, capacity: int) -> list[Cache]:
        heads, size = self.cache_shape
        dtype = self.token_embedding.embedding.dtype
        shape = (1, heads, capacity, size)
        return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self.blocks]

    def extend(
        self, cache: list[Cache], tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, list[Cache]]:
        positions = Positions(start + jnp.arange(len(tokens))[None])
        hidden = self.embed(tokens[None], positions)
        cache = list(cache)
        for index, block in enumerate(self.blocks):
            hidden, cache[index] = block(hidden, positions, cache[index])
        features = self.norm(hidden[last][None])
        if self.head is None and self.hardware.is_one_cpu:
            return _table_times(self.token_embedding.embedding[...], features[0]), cache
        return self.logits(features)[0], cache


@jax.custom_batching.custom_vmap
def _table_times(table: jax.Array, features: jax.Array) -> jax.Array:
    return table @ features


@_table_times.def_vmap
def _table_times_rows(
    size: int, are_mapped: list[bool], table: jax.Array, features: jax.Array
) -> tuple[jax.Array, bool]:
    """A CPU reads a left factor as it lies, and XLA would make the table the right one."""
    if are_mapped[0]:
        return (table @ features[..., None])[..., 0], True
    barrier = jax.lax.optimization_barrier
    return barrier(table @ barrier(features.T)).T, True


def _padded_logits(
    kernel: jax.Array, vocabulary: int, hardware: Hardware, features: jax.Array
) -> jax.Array:
    logits = features @ kernel
    if vocabulary < logits.shape[1]:  # As a bias, which cuBLAS adds at no cost.
        is_real = jnp.arange(logits.shape[1]) < vocabulary
        logits += jnp.where(is_real, 0, -1e30).astype(logits.dtype)
    return hardware.split(logits, DATA, hardware.model_axes)


def count_chunks(x: jax.Array, vocabulary: int, hardware: Hardware) -> int:
    """The parts in which to make the logits of these rows, or 0 to make them whole."""
    logits = x.size * vocabulary // hardware.size(DATA, *hardware.model_axes)
    return 0 if logits <= _MOST_LOGITS else min(math.ceil(logits / _LOGITS_A_CHUNK), x.shape[1])


def score_in_chunks(
    scored: Callable[[jax.Array, jax.Array], jax.Array],
    features: jax.Array,
    labels: jax.Array,
    count: int,
) -> jax.Array:
    score_chunk = jax.checkpoint(lambda chunk: scored(*chunk), prevent_cse=False)
    scores = jax.lax.map(score_chunk, (_chunks(features, count), _chunks(labels, count)))
    return scores.swapaxes(0, 1).reshape(len(labels), -1)[:, : labels.shape[1]]


def _chunks(array: jax.Array, count: int) -> jax.Array:
    """(rows, length, ...) as (count, rows, part of the length, ...), padded with zeros."""
    rows, length, *rest = array.shape
    padded = jnp.pad(array, [(0, 0), (0, -length % count), *[(0, 0)] * len(rest)])
    return padded.reshape(rows, count, -1, *rest).swapaxes(0, 1)


def sizes_for(
    kind: str, spec: DataSpec | None, context: int | None, vocabulary: int | None
) -> tuple[int, int]:
    """The context and the vocabulary, as given or else as the data needs."""
    tokens = spec.example.get("x") if spec else None
    if spec and (tokens is None or tokens.ndim not in (1, 2) or tokens.dtype.kind not in "iu"):
        raise RecipeError(f'model.kind: {kind} reads rows of tokens. Use data.kind = "text".')
    return (
        _at_least("context", context, None if tokens is None else tokens.shape[-1], _SHORTER),
        _at_least("vocabulary", vocabulary, spec.outputs if spec else None),
    )


def _at_least(key: str, given: int | None, needed: int | None, advice: str = "") -> int:
    if given is None and needed is None:
        raise RecipeError(f"model.{key}: is required, as there is no [data] to give it.")
    if given is not None and given < (needed or 0):
        raise RecipeError(f"model.{key}: is {given}, but the data needs {needed}.{advice}")
    return given or needed or 0


def has_own_head(stored: Mapping[str, Any], embedding: str) -> bool:
    """Whether pretrained weights have an output layer that is not their embedding."""
    tables = [stored[name] for name in stored if name.endswith(embedding)]
    head = stored.get("lm_head.weight")
    return bool(tables) and head is not None and not np.array_equal(head, tables[0])


def agreed(form: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The form of a pretrained model, if the recipe says nothing against it."""
    for key, value in form.items():
        if arguments.get(key, value) != value:
            hint = " For shorter windows, set data.context." if key == "context" else ""
            raise RecipeError(
                f"model.{key}: the pretrained model has {value}. Remove the key.{hint}"
            )
    return form
