"""The built-in kinds of [[augment]]. Images are (height, width) or (height, width, channels)."""

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Positive
from trainer.core.protocols.spec import Batch, DataSpec


def crop(batch: Batch, key: jax.Array, padding: Count = 4) -> Batch:
    """Each image moved by up to `padding` pixels each way, with zeros coming in."""
    images = _images(batch, "crop")
    padded = jnp.pad(images, [(0, 0), *[(padding, padding)] * 2, *[(0, 0)] * (images.ndim - 3)])
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * padding + 1)

    def window(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (*corner, 0)[: image.ndim], images.shape[1:])

    return batch | {"x": jax.vmap(window)(padded, corners)}


def flip(batch: Batch, key: jax.Array) -> Batch:
    """Each image mirrored left to right, or not, with equal chances."""
    images = _images(batch, "flip")
    mirrored = jax.random.bernoulli(key, shape=(len(images), *[1] * (images.ndim - 1)))
    return batch | {"x": jnp.where(mirrored, images[:, :, ::-1], images)}


def mixup(batch: Batch, key: jax.Array, spec: DataSpec, alpha: Positive = 0.2) -> Batch:
    """Each example and its label blended with another's, by a share drawn from Beta(alpha, alpha).

    Class numbers become shares of the classes. An example with no label is left out of it.
    """
    if not {"x", "y"} <= set(batch):
        raise RecipeError("augment: mixup needs the arrays 'x' and 'y'.")
    x = batch["x"]
    y = batch["y"]
    count = len(batch["y"])
    share_key, order_key = jax.random.split(key)
    others = jax.random.permutation(order_key, count)
    known = jnp.ones(count, bool)
    if spec.ignored_label is not None:
        known = (y != spec.ignored_label).reshape(count, -1).all(axis=1)
    shares = jnp.where(known & known[others], jax.random.beta(share_key, alpha, alpha, (count,)), 1)
    if y.size == count and (spec.outputs or 1) > 1:
        y = y.reshape(count, 1).astype(jnp.float32)
        y = jnp.where(known[:, None], jax.nn.one_hot(y[:, 0].astype(int), spec.outputs or 1), y)

    def blend(array: jax.Array) -> jax.Array:
        share = shares.reshape(-1, *[1] * (array.ndim - 1))
        array = array.astype(jnp.float32)
        return share * array + (1 - share) * array[others]

    # Bytes stay bytes, which is how a model knows to scale them.
    mixed = blend(x).round().astype(x.dtype) if x.dtype == jnp.uint8 else blend(x)
    return batch | {"x": mixed, "y": blend(y)}


def _images(batch: Batch, kind: str) -> jax.Array:
    if "x" not in batch or batch["x"].ndim not in (3, 4):
        found = f"has shape {batch['x'].shape[1:]}" if "x" in batch else "is missing"
        raise RecipeError(
            f"augment: {kind} needs images of shape (height, width) or (height, width, channels), "
            f"but an example's 'x' {found}."
        )
    return batch["x"]
