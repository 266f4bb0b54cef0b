"""The built-in kinds of [[augment]]. Images are (height, width) or (height, width, channels)."""

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Positive
from trainer.core.host import notices
from trainer.core.protocols.spec import Batch, DataSpec


def crop(batch: Batch, key: jax.Array, padding: Count = 4, spec: DataSpec | None = None) -> Batch:
    """Each image moved by up to `padding` pixels each way, with zeros coming in.

    Arrays with a value for each pixel move with it, and the pixels that come in are not trained on.
    """
    images = _images(batch, "crop")
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * padding + 1)

    def moved(array: jax.Array) -> jax.Array:
        def window(image: jax.Array, corner: jax.Array) -> jax.Array:
            start = (*corner, *[0] * (image.ndim - 2))
            return jax.lax.dynamic_slice(image, start, array.shape[1:])

        margins = [(0, 0), *[(padding, padding)] * 2, *[(0, 0)] * (array.ndim - 3)]
        return jax.vmap(window)(jnp.pad(array, margins), corners)

    names = _by_pixel(batch, "crop")
    changed = batch | {name: moved(batch[name]) for name in names}
    if "y" not in names or jnp.issubdtype(batch["y"].dtype, jnp.floating):
        return changed
    is_inside = moved(jnp.ones(images.shape[:3], bool))
    if spec and spec.ignored_label is not None:
        is_known = _leading(is_inside, batch["y"].ndim)
        return changed | {"y": jnp.where(is_known, changed["y"], spec.ignored_label)}
    weight = _leading(changed.get("weight", jnp.ones(len(images))), 3)
    return changed | {"weight": weight * _leading(is_inside, weight.ndim)}


def flip(batch: Batch, key: jax.Array) -> Batch:
    """Each image, with any labels of its pixels, mirrored left to right with a chance of a half."""
    images = _images(batch, "flip")
    is_mirrored = jax.random.bernoulli(key, shape=(len(images), *[1] * (images.ndim - 1))).ravel()
    return batch | {
        name: jnp.where(
            _leading(is_mirrored, batch[name].ndim), batch[name][:, :, ::-1], batch[name]
        )
        for name in _by_pixel(batch, "flip")
    }


def mixup(batch: Batch, key: jax.Array, spec: DataSpec, alpha: Positive = 0.2) -> Batch:
    """Each example and its label blended with another's, by a share drawn from Beta(alpha, alpha).

    Class numbers become shares of the classes. An example is left out of it if it has no label, or
    a weight of 0, anywhere.
    """
    if not {"x", "y"} <= set(batch):
        raise RecipeError("augment: mixup needs the arrays 'x' and 'y'.")
    x = batch["x"]
    y = batch["y"]
    if x.dtype == y.dtype == jnp.int32 and x.shape == y.shape and not spec.class_counts:
        raise RecipeError("augment: mixup cannot blend tokens. Remove it.")
    if unblended := [name for name in ("ids", "words") if name in batch]:
        notices.warn(
            f"augment: mixup blends only 'x' and 'y', and leaves {unblended[0]!r} as it is."
        )
    count = len(y)
    share_key, order_key = jax.random.split(key)
    others = jax.random.permutation(order_key, count)
    is_known = jnp.ones(y.shape, bool) if spec.ignored_label is None else y != spec.ignored_label
    counts = is_known.reshape(count, -1).all(axis=1)
    if "weight" in batch:
        counts &= (batch["weight"] != 0).reshape(count, -1).all(axis=1)
    is_blended = counts & counts[others]
    shares = jnp.where(is_blended, jax.random.beta(share_key, alpha, alpha, (count,)), 1)
    is_numbers = y.size == count or (bool(spec.class_counts) and not spec.label_form)
    if is_numbers and (spec.outputs or 1) > 1:
        shape = (count, 1) if y.size == count else (*y.shape, 1)
        hot = jax.nn.one_hot(y.reshape(shape[:-1]).astype(int), spec.outputs or 1)
        y = jnp.where(is_known.reshape(shape), hot, y.reshape(shape).astype(jnp.float32))

    def blend(array: jax.Array) -> jax.Array:
        array = array.astype(jnp.float32)
        share = _leading(shares, array.ndim)
        # An example that is left out may hold a placeholder such as NaN.
        other = jnp.where(_leading(is_blended, array.ndim), array[others], array)
        return share * array + (1 - share) * other

    # Bytes stay bytes, which is how a model knows to scale them.
    mixed = blend(x).round().astype(x.dtype) if x.dtype == jnp.uint8 else blend(x)
    return batch | {"x": mixed, "y": blend(y)}


def _leading(array: jax.Array, axes: int) -> jax.Array:
    """The array with axes of length 1 after its own, so that it has at least so many."""
    return array.reshape(*array.shape, *[1] * (axes - array.ndim))


def _by_pixel(batch: Batch, kind: str) -> list[str]:
    """The arrays with the images' height and width."""
    names = [name for name, array in batch.items() if array.shape[1:3] == batch["x"].shape[1:3]]
    if "y" in batch and "y" not in names and batch["y"].ndim > 2:
        notices.warn(
            f"augment: {kind} leaves 'y' as it is, since its shape {batch['y'].shape[1:]} is not "
            "the images'. If it depends on where things are, write an augmentation of your own."
        )
    return names


def _images(batch: Batch, kind: str) -> jax.Array:
    if "x" not in batch or batch["x"].ndim not in (3, 4):
        found = f"has shape {batch['x'].shape[1:]}" if "x" in batch else "is missing"
        raise RecipeError(
            f"augment: {kind} needs images of shape (height, width) or (height, width, channels), "
            f"but an example's 'x' {found}."
        )
    return batch["x"]
