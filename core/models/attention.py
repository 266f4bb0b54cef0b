"""Causal attention for the transformers: packed rows, shared keys, a window, and a cache."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

Cache = tuple[jax.Array, jax.Array]  # Keys and values, each (batch, heads, room, size).


class Places(NamedTuple):
    """Where the tokens of a batch of rows stand.

    Attributes:
        positions: (batch or 1, length), counted from the start of each token's own sequence.
        segments: (batch, length), a number for each sequence in a packed row.
    """

    positions: jax.Array
    segments: jax.Array | None = None

    @classmethod
    def of(cls, length: int, segments: jax.Array | None) -> "Places":
        counted = jnp.arange(length)[None]
        if segments is None:
            return cls(counted)
        begins = segments != jnp.roll(segments, 1, axis=1)
        return cls(counted - jax.lax.cummax(jnp.where(begins, counted, 0), axis=1), segments)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    places: Places,
    cache: Cache | None,
    window: int | None = None,
) -> tuple[jax.Array, Cache | None]:
    """Each token's mix of the values up to its own, and the cache with these tokens in it.

    All are (batch, length, heads, size). Several heads of `q` may share one of `k` and `v`.
    """
    batch, length, heads, size = q.shape
    same = None
    if places.segments is not None:
        same = (places.segments[:, :, None] == places.segments[:, None, :])[:, None]
    if cache is None and _has_fused_attention(q) and not (window and window < length):
        return jax.nn.dot_product_attention(
            q, k, v, mask=same, is_causal=True, implementation="cudnn"
        ), None

    # Plain batched products: on a CPU, jax.nn.dot_product_attention takes twice as long.
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    asking = jnp.arange(length)
    if cache is not None:
        asking = places.positions[0]
        k, v = cache = tuple(  # type: ignore[assignment]
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), asking[0], 2)
            for old, new in zip(cache, (k, v), strict=True)
        )
    behind = asking[:, None] - jnp.arange(k.shape[2])[None]
    visible = ((behind >= 0) & (behind < window) if window else behind >= 0)[None, None]
    visible = visible if same is None else visible & same
    # The heads that share keys become one longer run of queries.
    grouped = q.reshape(batch, k.shape[1], -1, size)
    scores = (grouped @ k.swapaxes(-1, -2)).astype(jnp.float32) / math.sqrt(size)
    scores = jnp.where(jnp.tile(visible, (1, 1, heads // k.shape[1], 1)), scores, -1e30)
    return (jax.nn.softmax(scores).astype(v.dtype) @ v).reshape(q.shape).swapaxes(1, 2), cache


def _has_fused_attention(q: jax.Array) -> bool:
    """Whether cuDNN's kernel takes this: NVIDIA Ampere or later, 16 bits, and modest heads."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return False
    _, length, _, size = q.shape
    fits = q.dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128 and length % 2 == 0
    return fits and float(device.compute_capability) >= 8
