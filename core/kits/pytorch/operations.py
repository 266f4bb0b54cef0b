"""PyTorch's functions that we compute ourselves, where torchax's are wrong, slow or missing.

Each takes JAX arrays under PyTorch's argument names, and returns NotImplemented for a case that it
leaves to torchax.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from trainer.config.errors import RecipeError
from trainer.core.engine.protocols.hardware import Hardware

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
    *unused: object,
    **unnamed: object,
) -> Array:
    """In float32, as a bfloat16 sum of a common id's gradients would stall."""
    if max_norm is not None:
        return NotImplemented
    rows = jnp.take(weight.astype(jnp.float32), input, axis=0).astype(weight.dtype)
    if padding_idx is None:
        return rows
    is_padding = input[..., None] == padding_idx % len(weight)
    return jnp.where(is_padding, jax.lax.stop_gradient(rows), rows)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Array:
    """With the channels last, which is how both a CPU and cuDNN are quickest."""
    if input.ndim != 4:
        return NotImplemented
    if input.dtype == jnp.uint8 or input.shape[1] != groups * weight.shape[1]:
        raise RecipeError(
            f"model.kind: a Conv2d for {groups * weight.shape[1]} channel(s) got {input.dtype} of "
            f"shape {input.shape}. Images come as bytes with their channels last, so begin "
            "`forward` with x = x.permute(0, 3, 1, 2) / 255."
        )
    strides = np.broadcast_to(stride, 2).tolist()
    margins = padding if isinstance(padding, str) else np.broadcast_to(padding, 2).tolist()
    output = jax.lax.conv_general_dilated(
        input.transpose(0, 2, 3, 1).astype(weight.dtype),
        weight.transpose(2, 3, 1, 0),
        strides,
        margins.upper() if isinstance(margins, str) else [(m, m) for m in margins],
        rhs_dilation=np.broadcast_to(dilation, 2).tolist(),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return (output if bias is None else output + bias).transpose(0, 3, 1, 2)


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
    """The output and the new running statistics, which torchax does not update."""
    x = jnp.moveaxis(input, 1, -1).astype(jnp.float32)
    mean = running_mean
    variance = running_var
    if training or mean is None or variance is None:
        axes = tuple(range(x.ndim - 1))
        count = math.prod(x.shape[:-1])
        mean = x.mean(axes)
        variance = jnp.square(x - mean).mean(axes)
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / max(count - 1, 1)
            running_mean += momentum * (jax.lax.stop_gradient(mean) - running_mean)
            running_var += momentum * (jax.lax.stop_gradient(unbiased) - running_var)
    x = (x - mean) * jax.lax.rsqrt(variance + eps)
    x = x if weight is None else x * weight
    x = x if bias is None else x + bias
    return jnp.moveaxis(x, -1, 1).astype(input.dtype), running_mean, running_var


def instance_norm(input: Array, running_mean: Array | None = None, *more: Any, **named: Any) -> Any:
    if running_mean is not None:
        raise RecipeError("model.kind: InstanceNorm cannot keep running statistics here.")
    return NotImplemented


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
    if is_plain and fits_cudnn and hardware.compute_capability >= 8 and hardware.mesh is None:
        q, k, v = (part.swapaxes(1, 2) for part in (query, key, value))
        return jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=is_causal, implementation="cudnn"
        ).swapaxes(1, 2)
    if enable_gqa:
        key, value = (jnp.repeat(a, query.shape[-3] // a.shape[-3], -3) for a in (key, value))
    scores = (query @ key.swapaxes(-1, -2)).astype(jnp.float32) * scale
    if is_causal:
        scores = jnp.where(np.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -1e30)
    if attn_mask is not None and attn_mask.dtype == bool:
        scores = jnp.where(attn_mask, scores, -1e30)
    elif attn_mask is not None:
        scores += jnp.maximum(attn_mask, -1e30)
    return dropout(jax.nn.softmax(scores).astype(value.dtype), dropout_p, draw=draw) @ value


def interpolate(
    input: Array, size: Any = None, scale_factor: Any = None, *more: Any, **named: Any
) -> Array:
    """Resizing is linear along each axis, so PyTorch itself gives a matrix for each."""
    if input.ndim != 4:
        return NotImplemented

    def matrix(axis: int) -> np.ndarray:
        sizes = None if size is None else (int(np.broadcast_to(size, 2)[axis]), 2)
        scales = scale_factor and (float(np.broadcast_to(scale_factor, 2)[axis]), 1.0)
        units = torch.eye(input.shape[2 + axis])[None, :, :, None].repeat(1, 1, 1, 2)
        return F.interpolate(units, sizes, scales, *more, **named)[0, :, :, 0].numpy()

    with ThreadPoolExecutor(1) as plain:  # Another thread is outside torchax's modes.
        rows, columns = plain.map(matrix, (0, 1))
    resized = jnp.einsum("nchw,hy,wx->ncyx", input, rows, columns, precision="highest")
    return resized.astype(input.dtype)


OWN: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: linear,
    F.embedding: embedding,
    F.conv2d: conv2d,
    F.layer_norm: layer_norm,
    F.batch_norm: batch_norm,
    F.instance_norm: instance_norm,
    F.gelu: gelu,
    F.dropout: dropout,
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.interpolate: interpolate,
}
