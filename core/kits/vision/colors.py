"""The augmentation `color_jitter`."""

from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from trainer.config.errors import RecipeError
from trainer.config.schema import Fraction
from trainer.core.engine.protocols.spec import Batch

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601.


def color_jitter(
    batch: Batch,
    key: jax.Array,
    brightness: Fraction = 0.4,
    contrast: Fraction = 0.4,
    saturation: Fraction = 0.4,
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0,
) -> Batch:
    """The first three are scaled by 1 plus or minus up to so much, and the hue is turned.

    Images are bytes, or values from 0 to 1. One that goes beyond those keeps to its own range.
    """
    images = batch.get("x")
    if images is None or images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)):
        raise RecipeError("augment: color_jitter needs images with 1 or 3 channels as 'x'.")
    x = images.reshape(*images.shape[:3], -1)
    is_bytes = images.dtype == jnp.uint8
    black = 0 if is_bytes else x.min(axis=(1, 2, 3), keepdims=True, initial=0)
    white = 255 if is_bytes else x.max(axis=(1, 2, 3), keepdims=True, initial=1)
    x = (x - black) / (white - black)
    draws = jax.random.uniform(key, (4, len(x), 1, 1, 1), minval=-1)
    x = _away_from(0, x, brightness * draws[0])
    x = _away_from(_grey(x).mean(axis=(1, 2), keepdims=True), x, contrast * draws[1])
    if x.shape[3] == 3:
        x = _rotate_hue(_away_from(_grey(x), x, saturation * draws[2]), hue * draws[3])
    x = (black + (white - black) * x).reshape(images.shape)
    return batch | {"x": x.round().astype(jnp.uint8) if is_bytes else x}


def _away_from(neutral: jax.Array | float, x: jax.Array, change: jax.Array) -> jax.Array:
    return (x + change * (x - neutral)).clip(0, 1)


def _grey(x: jax.Array) -> jax.Array:
    return (x * jnp.array(_LUMA)).sum(axis=3, keepdims=True) if x.shape[3] == 3 else x


def _rotate_hue(x: jax.Array, turns: jax.Array) -> jax.Array:
    """Around the hue circle of HSV."""
    red, green, blue = jnp.split(x, 3, axis=3)
    top = x.max(axis=3, keepdims=True)
    chroma = top - x.min(axis=3, keepdims=True)
    unit = jnp.where(chroma > 0, chroma, 1)
    sixths = jnp.select(
        [top == red, top == green],
        [(green - blue) / unit, 2 + (blue - red) / unit],
        4 + (red - green) / unit,
    )
    place = (sixths + 6 * turns + jnp.array([5, 3, 1])) % 6
    return top - chroma * jnp.minimum(place, 4 - place).clip(0, 1)
