"""The built-in kinds of [[augment]]. Images are (height, width) or (height, width, channels)."""

from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Fraction, Positive
from trainer.core.host import notices
from trainer.core.protocols.spec import Batch, DataSpec

AtLeastOne = Annotated[float, Field(ge=1)]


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
    share_key, order_key = jax.random.split(key)
    pairs = _Pairs(batch, order_key, spec, "mixup")
    x = batch["x"]
    y = batch["y"]
    if x.dtype == y.dtype == jnp.int32 and x.shape == y.shape and not spec.class_counts:
        raise RecipeError("augment: mixup cannot blend tokens. Remove it.")
    shares = jax.random.beta(share_key, alpha, alpha, (len(y),))
    return batch | {"x": _like(pairs.blend(x, shares), x), "y": pairs.blend(pairs.labels, shares)}


def cutmix(batch: Batch, key: jax.Array, spec: DataSpec, alpha: Positive = 1.0) -> Batch:
    """A box of each image replaced by another's (Yun et al., 2019), and labels mixed by area."""
    count, height, width = _images(batch, "cutmix").shape[:3]
    share_key, order_key, place_key = jax.random.split(key, 3)
    pairs = _Pairs(batch, order_key, spec, "cutmix")
    reach = jnp.sqrt(1 - jax.random.beta(share_key, alpha, alpha, (count, 1))) / 2
    centres = jax.random.uniform(place_key, (2, count, 1))
    rows, columns = (
        abs((jnp.arange(size) + 0.5) / size - centre) < reach
        for size, centre in zip((height, width), centres, strict=True)
    )
    is_pasted = rows[:, :, None] & columns[:, None] & pairs.is_mixed[:, None, None]
    pasted = {
        name: jnp.where(_leading(is_pasted, array.ndim), array[pairs.others], array)
        for name, array in batch.items()
        if name in _by_pixel(batch, "cutmix")
    }
    if "y" in pasted:
        return batch | pasted
    return batch | pasted | {"y": pairs.blend(pairs.labels, 1 - is_pasted.mean(axis=(1, 2)))}


def resized_crop(
    batch: Batch, key: jax.Array, smallest: Fraction = 0.25, stretch: AtLeastOne = 4 / 3
) -> Batch:
    """A box of each image, enlarged to the whole. Labels of pixels follow their nearest pixel.

    Args:
        smallest: The box's share of the area is drawn from here to 1.
        stretch: The most by which its shape differs from the image's.
    """
    count, height, width = _images(batch, "resized_crop").shape[:3]
    area_key, shape_key, place_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, (count, 1), minval=smallest)
    shape = stretch ** jax.random.uniform(shape_key, (count, 1), minval=-1)
    shape = shape.clip(area, 1 / area)  # So that the box fits.
    sides = jnp.sqrt(jnp.stack([area / shape, area * shape]))
    corners = jax.random.uniform(place_key, sides.shape) * (1 - sides)
    rows, columns = (
        (corner * size + (jnp.arange(size) + 0.5) * side - 0.5).clip(0, size - 1)
        for size, corner, side in zip((height, width), corners, sides, strict=True)
    )

    def along(array: jax.Array, places: jax.Array, axis: int, is_smooth: bool) -> jax.Array:
        places = _leading(places if axis == 1 else places[:, None], array.ndim)
        if not is_smooth:
            return jnp.take_along_axis(array, places.round().astype(int), axis)
        before = jnp.take_along_axis(array, jnp.floor(places).astype(int), axis)
        after = jnp.take_along_axis(array, jnp.ceil(places).astype(int), axis)
        return before * (1 - places % 1) + after * (places % 1)

    def enlarged(name: str) -> jax.Array:
        is_smooth = name == "x"
        array = along(along(batch[name], rows, 1, is_smooth), columns, 2, is_smooth)
        return _like(array, batch[name]) if is_smooth else array

    return batch | {name: enlarged(name) for name in _by_pixel(batch, "resized_crop")}


class _Pairs:
    """Each example with another to mix it with.

    Attributes:
        is_mixed: False where either has no label, or a weight of 0, anywhere.
        labels: With class numbers as shares of the classes.
    """

    def __init__(self, batch: Batch, key: jax.Array, spec: DataSpec, kind: str) -> None:
        if not {"x", "y"} <= set(batch):
            raise RecipeError(f"augment: {kind} needs the arrays 'x' and 'y'.")
        if unblended := [name for name in ("ids", "words") if name in batch]:
            notices.warn(
                f"augment: {kind} blends only 'x' and 'y', and leaves {unblended[0]!r} as it is."
            )
        y = batch["y"]
        count = len(y)
        self.others = jax.random.permutation(key, count)
        is_known = (
            jnp.ones(y.shape, bool) if spec.ignored_label is None else y != spec.ignored_label
        )
        counts = is_known.reshape(count, -1).all(axis=1)
        if "weight" in batch:
            counts &= (batch["weight"] != 0).reshape(count, -1).all(axis=1)
        self.is_mixed = counts & counts[self.others]
        is_numbers = y.size == count or (bool(spec.class_counts) and not spec.label_form)
        if is_numbers and (spec.outputs or 1) > 1:
            shape = (count, 1) if y.size == count else (*y.shape, 1)
            hot = jax.nn.one_hot(y.reshape(shape[:-1]).astype(int), spec.outputs or 1)
            y = jnp.where(is_known.reshape(shape), hot, y.reshape(shape).astype(jnp.float32))
        self.labels = y

    def blend(self, array: jax.Array, shares: jax.Array) -> jax.Array:
        array = array.astype(jnp.float32)
        share = _leading(jnp.where(self.is_mixed, shares, 1), array.ndim)
        # An example that is left out may hold a placeholder such as NaN.
        other = jnp.where(_leading(self.is_mixed, array.ndim), array[self.others], array)
        return share * array + (1 - share) * other


def _like(values: jax.Array, images: jax.Array) -> jax.Array:
    """Bytes stay bytes, which is how a model knows to scale them."""
    return values.round().astype(jnp.uint8) if images.dtype == jnp.uint8 else values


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
