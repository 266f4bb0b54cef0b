"""cuDNN's attention, which stores no scores. Arrays are (batch, length, heads, size)."""

from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused  # The layouts have no public form.

from trainer.core.engine.protocols.hardware import Hardware

# With a mask, the backward pass is reported to give NaN at other lengths (PyTorch's issue 196678).
MULTIPLE = 128
BLOCK = 2048  # The most queries under one mask.
_MOST_SEQUENCES = 32
_MOST_WORKSPACE = 2**30


def takes(q: jax.Array, hardware: Hardware) -> bool:
    widest = 256 if hardware.compute_capability == 9 else 128
    fits = q.dtype == jnp.bfloat16 and q.shape[-1] % 8 == 0 and q.shape[-1] <= widest
    return fits and hardware.compute_capability >= 8


def needs_blocks(q: jax.Array, hardware: Hardware) -> bool:
    """Before cuDNN 9.25, a deterministic backward pass keeps two bytes for each score."""
    batch, length, heads, _ = q.shape
    is_large = length > BLOCK and 2 * batch * heads * length**2 > _MOST_WORKSPACE
    return hardware.is_deterministic and is_large


def most_sequences(q: jax.Array, hardware: Hardware) -> int:
    """The sequences in a row for which `packed` has room, or 0 if it cannot be used.

    Its backward pass holds a float32 gradient of all the queries for each that there might be.
    """
    has_layout = 9 <= hardware.compute_capability < 11 and not hardware.is_deterministic
    most = min(_MOST_WORKSPACE // (4 * q.size), _MOST_SEQUENCES, q.shape[1])
    return most if has_layout and most > 1 else 0


def causal(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None) -> jax.Array:
    sides = (window - 1, 0) if window else None
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=sides, implementation="cudnn"
    )


def masked(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """With as many queries as keys, none may see a later one, and cuDNN skips those."""
    # Before 0.11.1, JAX has cuDNN compute a gradient for a mask, and then discards it.
    with mock.patch.object(fused, "should_export_dbias", lambda *shapes: False, create=True):
        return jax.nn.dot_product_attention(
            q, k, v, mask=visible, is_causal=q.shape[1] == k.shape[1], implementation="cudnn"
        )


def packed(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, most: int) -> jax.Array:
    """Causal within each sequence. `segments` count from 0 in each row, and stay below `most`."""
    # JAX 0.10 finds a sequence's keys as if they had as many heads as the queries.
    k, v = (jnp.repeat(part, q.shape[2] // part.shape[2], axis=2) for part in (k, v))
    numbers = jnp.arange(most + 1)[None]
    starts = (segments[:, None] < numbers[..., None]).sum(axis=2, dtype=jnp.int32)
    count = segments[:, -1:] + 1
    lengths = jnp.where(numbers[:, :-1] < count, jnp.diff(starts), -1)
    # JAX pairs the starts of all rows with their lengths in turn, so no row may list its end.
    offsets = jnp.where(numbers < count, starts, -1)
    return _attention(
        *(q, k, v),
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        mask_type=fused.MaskType.PADDING_CAUSAL,
    )


@jax.custom_batching.custom_vmap
def decode(q: jax.Array, k: jax.Array, v: jax.Array, filled: jax.Array) -> jax.Array:
    """One token of each row, over the `filled` part of a cache (batch, heads, capacity, size)."""
    # The heads that share keys become one run of queries, so that the cache is read once.
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    return _attention(
        *(grouped, k, v),
        q_seqlen=jnp.full_like(filled, grouped.shape[2]),
        kv_seqlen=filled,
        mask_type=fused.MaskType.PADDING,
        qkv_layout="BNTH",
    ).reshape(q.shape)


@decode.def_vmap
def _decode_rows(size: int, are_mapped: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
    """JAX's own rule needs every argument mapped, and along its first axis."""
    stacked = [
        array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
        for array, is_mapped in zip(arrays, are_mapped, strict=True)
    ]
    merged = map(partial(jax.lax.collapse, start_dimension=0, stop_dimension=2), stacked)
    return decode(*merged).reshape(stacked[0].shape), True


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, **layout: Any) -> jax.Array:
    return fused.dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, **layout)
