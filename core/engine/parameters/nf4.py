"""NF4: frozen linear layers in 4 bits a weight (Dettmers et al., 2023), as bitsandbytes has them.

A block is 64 weights along a matrix's inputs. Each is divided by the block's largest magnitude and
rounded to one of 16 levels. Packed, a block is 36 bytes along the same axis: 32 that hold the
levels of its first and its second half, and then that magnitude as a float32. So a matrix stays one
array, with its own name and its own sharding.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config import schema
from trainer.config.errors import RecipeError
from trainer.core.engine.host.tensors import Tensor
from trainer.core.engine.parameters.names import Parameter

BLOCK = 64
MERGED = "merged_into_nf4"  # In the metadata of a file with adapters merged into its weights.
_BYTES = 36
# Quantiles of a normal distribution, scaled to end at -1 and 1.
_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


@partial(jax.jit, static_argnums=1)
def pack(matrix: jax.Array, axis: int) -> jax.Array:
    blocks = _in_blocks(matrix.astype(jnp.float32), axis, BLOCK)
    largest = jnp.abs(blocks).max(axis + 1, keepdims=True)
    scaled = blocks * (1 / jnp.maximum(largest, np.finfo(np.float32).tiny))
    levels = jnp.searchsorted((_LEVELS[1:] + _LEVELS[:-1]) / 2, scaled, method="compare_all")
    high, low = jnp.split(levels.astype(jnp.uint8), 2, axis + 1)
    bits = jax.lax.bitcast_convert_type(largest, jnp.uint32)
    parts = [high << 4 | low, *((bits >> 8 * byte).astype(jnp.uint8) for byte in range(4))]
    return jax.lax.collapse(jnp.concatenate(parts, axis + 1), axis, axis + 2)


@partial(jax.jit, static_argnums=(1, 2))
def expand(packed: jax.Array, axis: int, dtype: Any) -> jax.Array:
    pairs, *scale = jnp.split(_in_blocks(packed, axis, _BYTES), [32, 33, 34, 35], axis + 1)
    bits = sum(part.astype(jnp.uint32) << 8 * byte for byte, part in enumerate(scale))
    largest = jax.lax.bitcast_convert_type(bits, jnp.float32)
    levels = jnp.concatenate([pairs >> 4, pairs & 15], axis + 1)
    values = jnp.asarray(_LEVELS).at[levels].get(mode="promise_in_bounds")
    return jax.lax.collapse((values * largest).astype(dtype), axis, axis + 2)


def rounded(matrix: np.ndarray, axis: int | None) -> np.ndarray:
    """The values that are left of a matrix if it is packed along this axis, or along none."""
    return matrix if axis is None else np.array(expand(pack(matrix, axis), axis, matrix.dtype))


def _in_blocks(matrix: jax.Array, axis: int, size: int) -> jax.Array:
    return matrix.reshape(*matrix.shape[:axis], -1, size, *matrix.shape[axis + 1 :])


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def product(x: jax.Array, packed: jax.Array, axis: int, dtype: Any) -> jax.Array:
    """`x` times the matrix of this `dtype`, which is expanded anew for the backward pass."""
    return _product(x, packed, axis, dtype, axis)


def _product(x: jax.Array, packed: jax.Array, axis: int, dtype: Any, summed: int) -> jax.Array:
    # Tied to `x`, no matrix is expanded before its turn, or kept for a later product.
    x, packed = jax.lax.optimization_barrier((x, packed))
    return jnp.tensordot(x, expand(packed, axis, dtype).astype(x.dtype), (x.ndim - 1, summed))


product.defvjp(
    lambda x, packed, axis, dtype: (_product(x, packed, axis, dtype, axis), packed),
    lambda axis, dtype, packed, gradient: (_product(gradient, packed, axis, dtype, 1 - axis), None),
)


def stored_form(parameter: Parameter) -> jax.ShapeDtypeStruct:
    """The shape and dtype of its array in a run's state."""
    if (axis := parameter.packed_axis) is None:
        return jax.ShapeDtypeStruct(parameter.shape, parameter.dtype)
    shape = [n // BLOCK * _BYTES if i == axis else n for i, n in enumerate(parameter.shape)]
    return jax.ShapeDtypeStruct(shape, np.uint8)


def is_packed(parameter: Parameter, array: Any) -> bool:
    return parameter.learnable and array.dtype == np.uint8


def packed(weights: Mapping[str, Any], parameters: Iterable[Parameter]) -> dict[str, Any]:
    """Loaded weights as a state holds them. Each is read and packed only when it is asked for."""
    found = dict(weights)
    for p in (p for p in parameters if p.packed_axis is not None and p.name in weights):
        if weights[p.name].shape != p.shape:
            raise RecipeError(f"model.quantize: {p.name} has grown, so it cannot stay frozen.")
        found[p.name] = Tensor(stored_form(p).shape, partial(_read, weights[p.name], p.packed_axis))
    return found


def _read(matrix: Any, axis: int | None) -> np.ndarray:
    return np.asarray(pack(np.asarray(matrix), axis))


def expanded(weights: Mapping[str, Any], parameters: Iterable[Parameter]) -> dict[str, Any]:
    """A state's weights with the values that it computes with, on the host."""
    found = dict(weights)
    for p in (p for p in parameters if p.name in weights and is_packed(p, weights[p.name])):
        axis = int(weights[p.name].shape[0] == p.shape[0])
        found[p.name] = np.asarray(expand(weights[p.name], axis, p.dtype))
    return found


def is_chosen(name: str, inputs: int, pattern: str, lora: schema.Lora | None) -> bool:
    """Whether a linear layer's matrix is packed: if the `pattern` matches, and it is frozen."""
    matrix = Parameter((name,), (), np.dtype("f"))
    if not matrix.matches(pattern) or any(map(matrix.matches, lora.train if lora else ())):
        return False
    if inputs % BLOCK:
        raise RecipeError(
            f"model.quantize: {name} has {inputs} inputs, and nf4 needs a multiple of {BLOCK}."
        )
    return True


def quantize_layers(model: nnx.Module, pattern: str, lora: schema.Lora | None) -> None:
    """Mark the chosen layers' kernels, and let the layers take them packed as well as whole."""
    for path, layer in nnx.iter_modules(model):
        name = "/".join(map(str, (*path, "kernel")))
        if type(layer) is nnx.Linear and is_chosen(name, layer.in_features, pattern, lora):
            layer.kernel.set_metadata(packed_axis=0)
            object.__setattr__(layer, "__class__", _PackedLinear)


class _PackedLinear(nnx.Linear):
    def __call__(self, inputs: jax.Array, *more: Any, **named: Any) -> jax.Array:
        if self.kernel.dtype != np.uint8:
            return super().__call__(inputs, *more, **named)
        x = inputs.astype(self.dtype or jnp.result_type(inputs, self.param_dtype))
        y = product(x, self.kernel[...], 0, jnp.dtype(self.param_dtype))
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)
