"""PyTorch's functions that we compute whole, as XLA is quicker on these forms than on their parts.

Each takes JAX arrays under PyTorch's argument names, and JAX differentiates it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.hardware import DATA, Hardware
from trainer.core.kits.language.models.attention import on_each_device
from trainer.core.kits.pytorch import aten_rules

Array = jax.Array


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """In two dimensions, where XLA's products on a CPU are much quicker."""
    rows = input.reshape(-1, input.shape[-1]).astype(weight.dtype) @ weight.T
    rows = rows if bias is None else rows + bias
    return rows.reshape(*input.shape[:-1], *weight.shape[:-1])


def embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """In float32, as a bfloat16 sum of a common id's gradients would stall."""
    rows = jnp.take(weight.astype(jnp.float32), input, axis=0).astype(weight.dtype)
    if padding_idx is None:
        return rows
    is_padding = input[..., None] == padding_idx % len(weight)
    return jnp.where(is_padding, jax.lax.stop_gradient(rows), rows)


def conv2d(input: Any, weight: Any, *settings: Any, **named: Any) -> None:
    raise RecipeError(
        f"model.kind: a Conv2d for {weight.shape[1]} channel(s) got {input.dtype} of shape "
        f"{input.shape}. Images come as bytes with their channels last, so begin `forward` with "
        "x = x.permute(0, 3, 1, 2) / 255."
    )


def layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    x = input.astype(jnp.float32).reshape(-1, math.prod(normalized_shape))
    centred = x - x.mean(axis=1, keepdims=True)
    x = centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=1, keepdims=True) + eps)
    x = x if weight is None else x * weight.ravel()
    x = x if bias is None else x + bias.ravel()
    return x.astype(input.dtype).reshape(input.shape)


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, Array | None, Array | None]:
    """The output and the new running statistics."""
    x = jnp.moveaxis(input, 1, -1).astype(jnp.float32)
    mean = running_mean
    variance = running_var
    if training or mean is None or variance is None:
        axes = tuple(range(x.ndim - 1))
        count = math.prod(x.shape[:-1])
        mean = x.mean(axes)
        variance = jnp.square(x - mean).mean(axes)
        if count and running_mean is not None and running_var is not None:
            unbiased = variance * count / max(count - 1, 1)
            running_mean += momentum * (jax.lax.stop_gradient(mean) - running_mean)
            running_var += momentum * (jax.lax.stop_gradient(unbiased) - running_var)
    x = (x - mean) * jax.lax.rsqrt(variance + eps)
    x = x if weight is None else x * weight
    x = x if bias is None else x + bias
    return jnp.moveaxis(x, -1, 1).astype(input.dtype), running_mean, running_var


def gelu(input: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(input)
    x = input.astype(jnp.float32)  # XLA's erf is several times as quick as its erfc.
    return (x * (0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5)))).astype(input.dtype)


def dropout(
    input: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    draw: Callable[[], Array],
) -> Array:
    """One random word serves two entries, so `p` is rounded to a 65,536th."""
    if not (training and p):
        return input
    words = jax.random.bits(draw(), ((input.size + 1) // 2,), jnp.uint32)
    halves = jax.lax.bitcast_convert_type(words, jnp.uint16).ravel()[: input.size]
    is_kept = halves.reshape(input.shape).astype(jnp.int32) >= round(p * 2**16)
    return jnp.where(is_kept, input * (1 / (1 - p) if p < 1 else 0), 0).astype(input.dtype)


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    draw: Callable[[], Array],
    hardware: Hardware,
) -> Array:
    query = query.astype(value.dtype)
    key = key.astype(value.dtype)
    size = query.shape[-1]
    scale = 1 / math.sqrt(size) if scale is None else scale
    is_plain = query.ndim == 4 and attn_mask is None and not dropout_p
    fits_cudnn = value.dtype == jnp.bfloat16 and size % 8 == 0 and size == value.shape[-1] <= 128
    has_whole_rows = len(query) % hardware.size(DATA) == 0
    if is_plain and fits_cudnn and hardware.compute_capability >= 8 and has_whole_rows:
        q, k, v = (part.swapaxes(1, 2) for part in (query, key, value))
        attend = partial(
            jax.nn.dot_product_attention, scale=scale, is_causal=is_causal, implementation="cudnn"
        )
        if hardware.mesh is not None:
            return on_each_device(attend, hardware, q, k, v).swapaxes(1, 2)
        return attend(q, k, v).swapaxes(1, 2)
    if enable_gqa:
        key, value = (jnp.repeat(a, query.shape[-3] // a.shape[-3], -3) for a in (key, value))
    scores = (query @ key.swapaxes(-1, -2)).astype(jnp.float32) * scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -1e30)
    if attn_mask is not None and attn_mask.dtype == bool:
        scores = jnp.where(attn_mask, scores, -1e30)
    elif attn_mask is not None:
        scores += jnp.maximum(attn_mask, -1e30)
    mixed = dropout(jax.nn.softmax(scores).astype(value.dtype), dropout_p, draw=draw) @ value
    if attn_mask is None:
        return mixed
    is_seen = attn_mask if attn_mask.dtype == bool else attn_mask > -jnp.inf
    return jnp.where(is_seen.any(-1, keepdims=True), mixed, 0)  # A query that sees no key gives 0.


def interpolate(
    input: Array, size: Any = None, scale_factor: Any = None, *more: Any, **named: Any
) -> Array:
    """Resizing is linear along each axis, so PyTorch itself gives a matrix for each."""
    axes = input.ndim - 2
    resized = input
    for axis in range(axes):
        sizes = None if size is None else [int(np.broadcast_to(size, axes)[axis]), 2, 2][:axes]
        scales = scale_factor and [float(np.broadcast_to(scale_factor, axes)[axis]), 1, 1][:axes]
        with torch.utils._python_dispatch._disable_current_modes():
            units = torch.eye(input.shape[2 + axis])[(None, ..., *[None] * (axes - 1))]
            units = units.repeat(1, 1, 1, *[2] * (axes - 1))
            matrix = F.interpolate(units, sizes, scales, *more, **named).numpy()
        resized = aten_rules.along(
            resized, 2 + axis, matrix.reshape(*matrix.shape[1:3], -1)[..., 0]
        )
    return resized.astype(input.dtype)


def grouped_mm(input: Array, mat2: Array, offs: Array, bias: None = None, **unused: None) -> Array:
    """A mixture of experts: the rows are sorted by expert, and `offs` has the end of each one's."""
    sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    return jax.lax.ragged_dot(input.astype(mat2.dtype), mat2, sizes)


def is_left_to_pytorch(own: Callable[..., Any], given: Mapping[str, Any]) -> bool:
    if own is conv2d:
        images, weight = given["input"], given["weight"]
        return images.is_floating_point() and images.shape[-3] % weight.shape[1] == 0
    return own is embedding and bool(given.get("max_norm") or given.get("scale_grad_by_freq"))


OWN: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    F.embedding: embedding,
    F.conv2d: conv2d,
    F.layer_norm: layer_norm,
    F.batch_norm: batch_norm,
    F.gelu: gelu,
    F.dropout: dropout,
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.interpolate: interpolate,
    torch._grouped_mm: grouped_mm,
    "transformers.grouped_mm_fallback": grouped_mm,
}
