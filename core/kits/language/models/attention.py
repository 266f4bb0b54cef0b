"""Causal attention for the transformers: packed rows, shared keys, a window, and a cache.

Whole rows get one of four kernels. cuDNN's stores no scores. Where an accelerator cannot use it,
the scores are made for a block of queries at a time, as they are in our C++ kernel. Without that, a
CPU makes them all at once.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.native.derivatives import Kernel
from trainer.core.engine.native.library import call
from trainer.core.engine.protocols.hardware import DATA, Hardware

Cache = tuple[jax.Array, jax.Array]  # Keys and values, each (batch, heads, capacity, size).

_BLOCK = 256  # Queries.


class Positions(NamedTuple):
    """Where the tokens of a batch of rows stand.

    Attributes:
        positions: (batch or 1, length), counted from the start of each token's own sequence.
        segments: (batch, length), a number for each sequence in a packed row.
    """

    positions: jax.Array
    segments: jax.Array | None = None

    @classmethod
    def of(cls, length: int, segments: jax.Array | None) -> "Positions":
        counted = jnp.arange(length)[None]
        if segments is None:
            return cls(counted)
        begins = segments != jnp.roll(segments, 1, axis=1)
        positions = counted - jax.lax.cummax(jnp.where(begins, counted, 0), axis=1)
        return cls(positions, jnp.asarray(segments))


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: Positions,
    cache: Cache | None,
    hardware: Hardware,
    window: int | None = None,
) -> tuple[jax.Array, Cache | None]:
    """Each token's mix of the values up to its own, and the cache with these tokens in it.

    All are (batch, length, heads, size). Several heads of `q` may share one of `k` and `v`.
    """
    if cache is not None:
        return _with_cache(q, k, v, positions.positions[0], cache, window)
    window = window if window and window < q.shape[1] else None
    kernel = _whole_rows if hardware.mesh is None else _on_each_device
    return kernel(q, k, v, positions.segments, hardware, window), None


@partial(jax.jit, static_argnums=(4, 5))
def _on_each_device(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    hardware: Hardware,
    window: int | None,
) -> jax.Array:
    """Rows and heads are independent, so each device attends over its own with no communication."""
    rows: tuple[str, ...] = (DATA,)
    heads = hardware.model_axes
    if q.shape[2] % hardware.size(*heads):
        rows += heads if len(q) % hardware.size(DATA, *heads) == 0 else ()
        heads = ()
    # With fewer heads of keys than devices, each device gets a copy of the one that it needs.
    copies = math.lcm(k.shape[2], hardware.size(*heads)) // k.shape[2]
    k, v = (jnp.repeat(part, copies, axis=2) for part in (k, v))
    split = jax.P(rows, None, heads)
    return jax.shard_map(
        partial(_whole_rows, hardware=hardware, window=window),
        mesh=hardware.mesh,
        in_specs=(split, split, split, jax.P(rows)),
        out_specs=split,
        check_vma=False,
    )(q, k, v, segments)


def _whole_rows(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    hardware: Hardware,
    window: int | None,
) -> jax.Array:
    _, length, _, size = q.shape
    fits_cudnn = q.dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128
    if segments is not None:  # JAX cannot map a mask, and cuDNN wants its length even.
        fits_cudnn = fits_cudnn and length % 2 == 0 and not hardware.is_fused
    if fits_cudnn and hardware.compute_capability >= 8 and length > 1:
        return _by_cudnn(q, k, v, segments, window)
    if hardware.native and q.dtype == k.dtype == v.dtype == jnp.float32:
        return _by_native_kernel(q, k, v, segments, window)
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    if hardware.platform != "cpu" and length > 2 * _BLOCK:
        return _by_blocks(q, k, v, segments, window).swapaxes(1, 2)
    positions = jnp.arange(length)
    return _mix(q, k, v, _visible(positions, positions, segments, window)).swapaxes(1, 2)


def _by_native_kernel(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None
) -> jax.Array:
    segments = jnp.zeros(q.shape[:2]) if segments is None else segments
    return _native_kernel(window or q.shape[1])(q, k, v, jnp.float32(segments))


@lru_cache
def _native_kernel(window: int) -> Kernel:
    def forward(q: jax.Array, *others: jax.Array) -> jax.Array:
        return call("attend", q, q, *others, window=np.int64(window))

    def backward(gradient: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *parts, segments = arrays
        gradients = call("attend_backward", parts, gradient, *arrays, window=np.int64(window))
        return [*gradients, jnp.zeros_like(segments)]

    return Kernel(partial(_whole_rows, hardware=Hardware(), window=window), forward, backward)


def _by_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None
) -> jax.Array:
    cudnn = partial(jax.nn.dot_product_attention, q, k, v, is_causal=True, implementation="cudnn")
    if segments is None:
        return cudnn(local_window_size=(window - 1, 0) if window else None)
    # cuDNN's packed layout needs a Hopper GPU, and a bound on the sequences in a row, with which
    # its memory grows. A mask is two bytes for each pair of tokens, shared by all heads and layers.
    positions = jnp.arange(q.shape[1])
    with _mask_without_gradient():
        return cudnn(mask=_visible(positions, positions, segments, window))


@contextmanager
def _mask_without_gradient() -> Iterator[None]:
    """Older versions of JAX have cuDNN compute a gradient for a mask, and then discard it."""
    from jax._src.cudnn import fused_attention_stablehlo

    names = vars(fused_attention_stablehlo)
    original = names.get("should_export_dbias")
    names["should_export_dbias"] = lambda *shapes: False
    try:
        yield
    finally:
        names["should_export_dbias"] = original


def _by_blocks(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None
) -> jax.Array:
    """A block's scores are made again for the backward pass, and only for keys in its window."""
    batch, heads, length, size = q.shape
    span = min(window + _BLOCK, length) if window else length
    starts = jnp.arange(0, length, _BLOCK)
    q = jnp.pad(q, [(0, 0), (0, 0), (0, -length % _BLOCK), (0, 0)])
    blocks = jnp.moveaxis(q.reshape(batch, heads, -1, _BLOCK, size), 2, 0)

    @partial(jax.checkpoint, prevent_cse=False)
    def mix_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        start, queries = block
        first = jnp.clip(start + _BLOCK - span, 0, length - span)
        keys, values = (jax.lax.dynamic_slice_in_dim(part, first, span, 2) for part in (k, v))
        visible = _visible(start + jnp.arange(_BLOCK), first + jnp.arange(span), segments, window)
        return _mix(queries, keys, values, visible)

    mixed = jax.lax.map(mix_block, (starts, blocks))
    return jnp.moveaxis(mixed, 0, 2).reshape(q.shape)[:, :, :length]


def _with_cache(
    q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, cache: Cache, window: int | None
) -> tuple[jax.Array, Cache]:
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    k, v = (
        jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), positions[0], 2)
        for old, new in zip(cache, (k, v), strict=True)
    )
    visible = _visible(positions, jnp.arange(k.shape[2]), None, window)
    return _mix(q, k, v, visible).swapaxes(1, 2), (k, v)


def _visible(
    queries: jax.Array, keys: jax.Array, segments: jax.Array | None, window: int | None
) -> jax.Array:
    """(batch or 1, 1, queries, keys), from the positions of both in their row."""
    behind = queries[:, None] - keys[None]
    visible = ((behind >= 0) & (behind < window) if window else behind >= 0)[None, None]
    if segments is None:
        return visible
    return visible & (segments[:, queries, None] == segments[:, None, keys])[:, None]


def _mix(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Plain batched products on (batch, heads, length, size).

    On a CPU, `jax.nn.dot_product_attention` takes twice as long.
    """
    batch, heads, _, size = q.shape
    # The heads that share keys become one longer run of queries.
    grouped = q.reshape(batch, k.shape[1], -1, size)
    scores = (grouped @ k.swapaxes(-1, -2)).astype(jnp.float32) / math.sqrt(size)
    scores = jnp.where(jnp.tile(visible, (1, 1, heads // k.shape[1], 1)), scores, -1e30)
    return (jax.nn.softmax(scores).astype(v.dtype) @ v).reshape(q.shape)
