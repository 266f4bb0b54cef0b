"""What `gpt` and `llama` share: running a stack of blocks, over whole rows or with a cache."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.core.models.attention import Cache, Places
from trainer.core.protocols.spec import DataSpec


class Decoder(nnx.Module):
    """A subclass has `embed`, `blocks`, a last `norm` and `unembed`.

    Between them the tokens of all rows are one matrix: XLA's products on a CPU are much quicker in
    two dimensions.

    Attributes:
        cache_shape: The heads of keys, and their size.
    """

    blocks: Any
    norm: Any
    token_embedding: nnx.Embed
    remat: bool
    cache_shape: tuple[int, int]

    def embed(self, x: jax.Array, places: Places) -> jax.Array:
        raise NotImplementedError

    def unembed(self, features: jax.Array) -> jax.Array:
        return self.token_embedding.attend(features)

    def __call__(self, x: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        """The logits of the next token, (batch, length, vocabulary), for tokens (batch, length)."""
        return self.logits(self.features(x, segments))

    def features(self, x: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        places = Places.of(x.shape[1], segments)
        hidden = self.embed(x, places)
        for block in self.blocks:
            call = type(block).__call__
            # Only a backward pass gains by it.
            again = self.remat and not block.dropout.deterministic
            hidden, _ = (nnx.remat(call) if again else call)(block, hidden, places, None)
        return self.norm(hidden).reshape(*x.shape, -1)

    def logits(self, features: jax.Array) -> jax.Array:
        flat = self.unembed(features.reshape(-1, features.shape[-1]))
        return flat.reshape(*features.shape[:-1], -1)

    def empty_cache(self, room: int) -> list[Cache]:
        (heads, size), dtype = self.cache_shape, self.token_embedding.embedding.dtype
        shape = (1, heads, room, size)
        return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self.blocks]

    def extend(
        self, cache: list[Cache], tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, list[Cache]]:
        places = Places(start + jnp.arange(len(tokens))[None])
        hidden, cache = self.embed(tokens[None], places), list(cache)
        for index, block in enumerate(self.blocks):
            hidden, cache[index] = block(hidden, places, cache[index])
        return self.unembed(self.norm(hidden[last][None]))[0], cache


def sizes_for(
    kind: str, spec: DataSpec | None, context: int | None, vocabulary: int | None
) -> tuple[int, int]:
    """The context and the vocabulary, as given or else as the data needs."""
    tokens = spec.example.get("x") if spec else None
    if spec and (tokens is None or tokens.ndim not in (1, 2) or tokens.dtype.kind not in "iu"):
        raise RecipeError(f'model.kind: {kind} reads rows of tokens. Use data.kind = "text".')
    return (
        _at_least("context", context, None if tokens is None else tokens.shape[-1]),
        _at_least("vocabulary", vocabulary, spec.outputs if spec else None),
    )


def _at_least(key: str, given: int | None, needed: int | None) -> int:
    if given is None and needed is None:
        raise RecipeError(f"model.{key}: is required, as there is no [data] to give it.")
    if given is not None and given < (needed or 0):
        raise RecipeError(f"model.{key}: is {given}, but the data needs {needed}.")
    return given or needed or 0


def agreed(form: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The form of a pretrained model, if the recipe says nothing against it."""
    for key, value in form.items():
        if arguments.get(key, value) != value:
            hint = " For shorter windows, set data.context." if key == "context" else ""
            raise RecipeError(
                f"model.{key}: the pretrained model has {value}. Remove the key.{hint}"
            )
    return form
