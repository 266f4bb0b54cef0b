"""Causal attention for the transformers: packed rows, shared keys, a window, and a cache.

Neither a mask nor the scores of a long row are ever whole. Where cuDNN or our C++ kernel cannot
take a row, it is attended to by one block of queries at a time.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.native.derivatives import Kernel
from trainer.core.engine.native.library import call
from trainer.core.engine.protocols.hardware import DATA, Hardware
from trainer.core.kits.language.models import cudnn

Cache = tuple[jax.Array, jax.Array]  # Keys and values, each (batch, heads, capacity, size).

_BLOCK = 256  # Queries.
# The keys of a cache that are read at once. An accelerator waits for the host after each span.
_CPU_SPAN = 128
_SPAN = 1024
_HIDDEN = -1e30  # The score of a key that cannot be seen.


class Positions(NamedTuple):
    """Where the tokens of a batch of rows stand.

    Attributes:
        positions: (batch or 1, length), counted from the start of each token's own sequence.
        segments: (batch, length), the sequences of a packed row, counted from 0.
    """

    positions: jax.Array
    segments: jax.Array | None = None

    @classmethod
    def of(cls, length: int, segments: jax.Array | None) -> "Positions":
        counted = jnp.arange(length)[None]
        if segments is None:
            return cls(counted)
        begins = jnp.diff(segments, prepend=segments[:, :1]) != 0
        positions = counted - jax.lax.cummax(jnp.where(begins, counted, 0), axis=1)
        return cls(positions, jnp.cumsum(begins, axis=1))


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
        return _with_cache(q, k, v, positions.positions[0], cache, hardware, window)
    window = window if window and window < q.shape[1] else None
    kernel = _whole_rows if hardware.mesh is None else _split_rows
    return kernel(q, k, v, positions.segments, hardware, window), None


@partial(jax.jit, static_argnums=(4, 5))
def _split_rows(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    hardware: Hardware,
    window: int | None,
) -> jax.Array:
    kernel = partial(_whole_rows, hardware=hardware, window=window)
    return on_each_device(kernel, hardware, q, k, v, segments)


def on_each_device(
    kernel: Callable[..., jax.Array],
    hardware: Hardware,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *by_row: jax.Array | None,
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
        kernel,
        mesh=hardware.mesh,
        in_specs=(split, split, split, *[jax.P(rows)] * len(by_row)),
        out_specs=split,
        check_vma=False,
    )(q, k, v, *by_row)


def _whole_rows(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    hardware: Hardware,
    window: int | None,
) -> jax.Array:
    length = q.shape[1]
    if cudnn.takes(q, hardware) and length > 1:
        if segments is None and not cudnn.needs_blocks(q, hardware):
            return cudnn.causal(q, k, v, window)
        if not hardware.is_fused:  # JAX can map neither a mask nor the packed layout.
            return _by_cudnn(q, k, v, segments, hardware, window)
    if hardware.native and q.dtype == k.dtype == v.dtype == jnp.float32:
        return _by_native_kernel(q, k, v, segments, window)
    is_plain_on_cpu = hardware.platform == "cpu" and segments is None  # Its exports have no loop.
    block = length if is_plain_on_cpu or length <= 2 * _BLOCK else _BLOCK
    return _by_blocks(q, k, v, segments, window, block, _masked)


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
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    hardware: Hardware,
    window: int | None,
) -> jax.Array:
    """The packed layout for a batch whose sequences it has room for, and otherwise blocks."""
    count = math.ceil(q.shape[1] / cudnn.BLOCK)
    block = math.ceil(q.shape[1] / count / cudnn.MULTIPLE) * cudnn.MULTIPLE
    blocks = partial(_by_blocks, window=window, block=block, masked=cudnn.masked)
    most = cudnn.most_sequences(q, hardware)
    if segments is None or window or not most:
        return blocks(q, k, v, segments)
    packed = partial(cudnn.packed, most=most)
    return jax.lax.cond(segments.max() < most, packed, jax.checkpoint(blocks), q, k, v, segments)


def _by_blocks(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    window: int | None,
    block: int,
    masked: Callable[..., jax.Array],
) -> jax.Array:
    """A block's scores are made again for the backward pass, and only for keys in its window."""
    length = q.shape[1]
    more = [(0, 0), (0, -length % block)]  # No earlier token sees these.
    q, k, v = (jnp.pad(part, [*more, (0, 0), (0, 0)]) for part in (q, k, v))
    segments = None if segments is None else jnp.pad(segments, more)
    positions = jnp.arange(q.shape[1])
    if length <= block:
        return masked(q, k, v, _visible(positions, positions, segments, window))[:, :length]
    span = min(block * (1 + math.ceil((window or length) / block)), len(positions))

    @partial(jax.checkpoint, prevent_cse=False)
    def mix_block(given: tuple[jax.Array, jax.Array]) -> jax.Array:
        own, queries = given
        first = jnp.maximum(own[0] + block - span, 0)
        keys, values = (jax.lax.dynamic_slice_in_dim(part, first, span, 1) for part in (k, v))
        return masked(
            queries, keys, values, _visible(own, first + positions[:span], segments, window)
        )

    blocks = q.reshape(len(q), -1, block, *q.shape[2:]).swapaxes(0, 1)
    mixed = jax.lax.map(mix_block, (positions.reshape(-1, block), blocks))
    return mixed.swapaxes(0, 1).reshape(q.shape)[:, :length]


def _with_cache(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array,
    cache: Cache,
    hardware: Hardware,
    window: int | None,
) -> tuple[jax.Array, Cache]:
    k, v = (
        jax.lax.dynamic_update_slice_in_dim(
            old, new.swapaxes(1, 2).astype(old.dtype), positions[0], 2
        )
        for old, new in zip(cache, (k, v), strict=True)
    )
    is_plain = len(positions) == 1 and q.dtype == k.dtype and not (window or hardware.mesh)
    if is_plain and cudnn.takes(q, hardware):
        return cudnn.decode(q, k, v, jnp.int32(positions + 1)), (k, v)
    span = _CPU_SPAN if hardware.platform == "cpu" else _SPAN
    return _mix_filled(q.swapaxes(1, 2), k, v, positions, window, span).swapaxes(1, 2), (k, v)


def _mix_filled(
    q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, window: int | None, span: int
) -> jax.Array:
    """A running softmax over only those spans of a cache that the queries can see."""
    capacity = k.shape[2]
    if capacity <= span:
        return _mix(q, k, v, _visible(positions, jnp.arange(capacity), None, window))

    def add(index: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mixed, log_total = so_far
        first = jnp.minimum(index * span, capacity - span)
        keys, values = (jax.lax.dynamic_slice_in_dim(part, first, span, 2) for part in (k, v))
        own = first + jnp.arange(span)
        is_new = (own >= index * span).reshape(1, 1, 1, span)
        scores = _scores(q, keys, _visible(positions, own, None, window) & is_new)
        new_total = jnp.logaddexp(log_total, jax.nn.logsumexp(scores, axis=-1, keepdims=True))
        added = jnp.exp(scores - new_total).astype(v.dtype) @ values
        return mixed * jnp.exp(log_total - new_total) + added, new_total

    zeros = jnp.zeros(q.shape).reshape(*k.shape[:2], -1, q.shape[-1])
    begin = jnp.maximum(positions[0] - window + 1, 0) // span if window else 0
    mixed, _ = jax.lax.fori_loop(
        begin, positions[-1] // span + 1, add, (zeros, zeros[..., :1] + _HIDDEN)
    )
    return mixed.astype(v.dtype).reshape(q.shape)


def _visible(
    queries: jax.Array, keys: jax.Array, segments: jax.Array | None, window: int | None
) -> jax.Array:
    """(batch or 1, 1, queries, keys), from the positions of both in their row."""
    behind = queries[:, None] - keys[None]
    visible = ((behind >= 0) & (behind < window) if window else behind >= 0)[None, None]
    if segments is None:
        return visible
    return visible & (segments[:, queries, None] == segments[:, None, keys])[:, None]


def _masked(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """On a CPU, `jax.nn.dot_product_attention` takes twice as long."""
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    return _mix(q, k, v, visible).swapaxes(1, 2)


def _mix(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Plain batched products on (batch, heads, length, size)."""
    return (jax.nn.softmax(_scores(q, k, visible)).astype(v.dtype) @ v).reshape(q.shape)


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    """The heads that share keys become one longer run of queries."""
    batch, heads, _, size = q.shape
    grouped = q.reshape(batch, k.shape[1], -1, size)
    scores = (grouped @ k.swapaxes(-1, -2)).astype(jnp.float32) / math.sqrt(size)
    return jnp.where(jnp.tile(visible, (1, 1, heads // k.shape[1], 1)), scores, _HIDDEN)
