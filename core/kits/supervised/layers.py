"""Parts that the built-in models share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.protocols.spec import DataSpec

Activation = Literal["relu", "gelu", "silu", "tanh"]


class Hidden(nnx.Module):
    """Dense layers, each followed by optional BatchNorm, the activation and optional dropout."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: str,
        dropout: float,
        batch_norm: bool,
        rngs: nnx.Rngs,
    ) -> None:
        pairs = list(itertools.pairwise(widths))
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in pairs])
        self.norms = nnx.List([batch_norm_layer(b, rngs) for _, b in pairs if batch_norm])
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.activation: Callable[[jax.Array], jax.Array] = getattr(jax.nn, activation)

    def __call__(self, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(self.layers):
            x = self.norms[index](layer(x)) if self.norms else layer(x)
            x = self.dropout(self.activation(x))
        return x


def batch_norm_layer(features: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    # Flax's momentum of 0.99 leaves the statistics far behind in a short run.
    return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)


def input_shape(spec: DataSpec) -> tuple[int, ...]:
    if "x" not in spec.example:
        raise RecipeError(
            f"model.kind: it reads the array 'x', but the data has {listing(spec.example)}."
        )
    return spec.example["x"].shape


def image_shape(spec: DataSpec, kind: str) -> tuple[int, ...]:
    if len(shape := input_shape(spec)) not in (2, 3):
        raise RecipeError(
            f"model.kind: {kind} needs images of shape (height, width) or (height, width, "
            f'channels), but an example has shape {shape}. Reshape it, or use "mlp".'
        )
    return shape


def output_count(outputs: int | None, spec: DataSpec | None) -> int:
    count = outputs or (spec and spec.outputs)
    if not count:
        raise RecipeError("model.outputs: is required, as no data with a label 'y' gives it.")
    return count


def as_float(x: jax.Array) -> jax.Array:
    """Inputs as floats, with bytes such as pixels scaled to run from 0 to 1."""
    x = jnp.asarray(x)
    if x.dtype == jnp.uint8:
        return x / 255
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
