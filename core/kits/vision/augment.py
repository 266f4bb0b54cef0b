"""The built-in kinds of [[augment]]. Images are (height, width) or (height, width, channels)."""

import math
from collections.abc import Collection
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Fraction, Positive
from trainer.core.engine.protocols.spec import Batch, DataSpec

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

        scale = array.shape[1] / images.shape[1]
        margin = math.ceil(padding * scale)
        own = corners if scale == 1 else margin + jnp.round((corners - padding) * scale).astype(int)
        margins = [(0, 0), *[(margin, margin)] * 2, *[(0, 0)] * (array.ndim - 3)]
        return jax.vmap(window)(jnp.pad(array, margins), own)

    names = _by_pixel(batch, "crop")
    changed = batch | {name: moved(batch[name]) for name in names}
    has_classes = spec is not None and bool(spec.class_counts)
    if "y" not in names or (jnp.issubdtype(batch["y"].dtype, jnp.floating) and not has_classes):
        return changed
    is_inside = moved(jnp.ones(batch["y"].shape[:3], bool))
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
    a weight of 0.
    """
    share_key, order_key = jax.random.split(key)
    pairs = _Pairs(batch, order_key, spec, "mixup")
    x = batch["x"]
    y = batch["y"]
    if x.dtype == y.dtype == jnp.int32 and x.shape == y.shape and not spec.class_counts:
        raise RecipeError("augment: mixup cannot blend tokens. Remove it.")
    shares = jax.random.beta(share_key, alpha, alpha, (len(y),))
    return batch | pairs.blended(batch.keys(), shares)


def cutmix(batch: Batch, key: jax.Array, spec: DataSpec, alpha: Positive = 1.0) -> Batch:
    """A box of each image replaced by another's (Yun et al., 2019), and labels mixed by area."""
    count = len(_images(batch, "cutmix"))
    share_key, order_key, place_key = jax.random.split(key, 3)
    pairs = _Pairs(batch, order_key, spec, "cutmix")
    reach = jnp.sqrt(1 - jax.random.beta(share_key, alpha, alpha, (count, 1))) / 2
    centres = jax.random.uniform(place_key, (2, count, 1))

    def box(array: jax.Array) -> jax.Array:
        rows, columns = (
            abs((jnp.arange(size) + 0.5) / size - centre) < reach
            for size, centre in zip(array.shape[1:3], centres, strict=True)
        )
        return rows[:, :, None] & columns[:, None] & pairs.is_mixed[:, None, None]

    names = _by_pixel(batch, "cutmix")
    if spec.class_counts and "y" in names and "weight" in batch.keys() - names:  # It moves too.
        weight = jnp.broadcast_to(batch["weight"].reshape(count, 1, 1), batch["y"].shape[:3])
        batch = batch | {"weight": weight}
        names.append("weight")
    pasted = {
        name: jnp.where(_leading(box(array), array.ndim), array[pairs.others], array)
        for name, array in batch.items()
        if name in names
    }
    shares = 1 - box(batch["x"]).mean(axis=(1, 2))
    return batch | pasted | pairs.blended(batch.keys() - pasted.keys(), shares)


def resized_crop(
    batch: Batch, key: jax.Array, smallest: Fraction = 0.25, stretch: AtLeastOne = 4 / 3
) -> Batch:
    """A box of each image, enlarged to the whole. Labels of pixels follow their nearest pixel.

    Args:
        smallest: The box's share of the area is drawn from here to 1.
        stretch: The most by which its shape differs from the image's.
    """
    count = len(_images(batch, "resized_crop"))
    area_key, shape_key, place_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, (count, 1), minval=smallest)
    shape = stretch ** jax.random.uniform(shape_key, (count, 1), minval=-1)
    shape = shape.clip(area, 1 / area)  # So that the box fits.
    sides = jnp.sqrt(jnp.stack([area / shape, area * shape]))
    corners = jax.random.uniform(place_key, sides.shape) * (1 - sides)

    def along(array: jax.Array, axis: int, is_smooth: bool) -> jax.Array:
        size = array.shape[axis]
        places = corners[axis - 1] * size + (jnp.arange(size) + 0.5) * sides[axis - 1] - 0.5
        places = places.clip(0, size - 1)
        places = _leading(places if axis == 1 else places[:, None], array.ndim)
        if not is_smooth:
            return jnp.take_along_axis(array, places.round().astype(int), axis)
        before = jnp.take_along_axis(array, jnp.floor(places).astype(int), axis)
        after = jnp.take_along_axis(array, jnp.ceil(places).astype(int), axis)
        return before * (1 - places % 1) + after * (places % 1)

    def enlarged(name: str) -> jax.Array:
        is_smooth = name == "x"
        array = along(along(batch[name], 1, is_smooth), 2, is_smooth)
        return _like(array, batch[name]) if is_smooth else array

    return batch | {name: enlarged(name) for name in _by_pixel(batch, "resized_crop")}


class _Pairs:
    """Each example with another to mix it with.

    Attributes:
        is_mixed: False where either has no label, or a weight of 0, throughout.
    """

    def __init__(self, batch: Batch, key: jax.Array, spec: DataSpec, kind: str) -> None:
        if not {"x", "y"} <= set(batch):
            raise RecipeError(f"augment: {kind} needs the arrays 'x' and 'y'.")
        self._batch = batch
        self._spec = spec
        self._kind = kind
        count = len(batch["y"])
        self.others = jax.random.permutation(key, count)
        counts = self._is_known(batch["y"]).reshape(count, -1).any(axis=1)
        if "weight" in batch:
            counts &= (batch["weight"] != 0).reshape(count, -1).any(axis=1)
        self.is_mixed = counts & counts[self.others]

    def blended(self, names: Collection[str], shares: jax.Array) -> Batch:
        """These arrays, in which each example keeps its share and gets the rest from the other."""
        shares = jnp.where(self.is_mixed, shares, 1)
        arrays = {}
        for name in sorted(set(names) - {"y"}):
            array = self._batch[name]
            is_ids = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype != jnp.uint8
            if name == "ids" or (is_ids and name not in ("x", "weight")):
                raise RecipeError(
                    f"augment: {self._kind} cannot blend the whole numbers in {name!r}. Remove it, "
                    "or leave them out of the data: for a table's categories, with data.drop."
                )
            blend = self._blend(array, shares)
            arrays[name] = blend if name == "weight" else _like(blend, array)
        if "y" not in names:
            return arrays
        if "weight" in arrays:  # Each of the two labels counts with its own weight.
            total = arrays["weight"]
            own = _leading(shares, total.ndim) * self._batch["weight"]
            shares = jnp.where(total > 0, own / total, 1)
            shares = shares.ravel() if total.size == len(total) else shares
        y = self._class_shares(self._batch["y"])
        arrays["y"] = self._blend(y, shares)
        if self._spec.ignored_label is not None:
            is_known = self._is_known(y) & self._is_known(self._partners(y))
            arrays["y"] = jnp.where(is_known, arrays["y"], self._spec.ignored_label)
        return arrays

    def _class_shares(self, y: jax.Array) -> jax.Array:
        """Class numbers as shares, unless an earlier augmentation has made them so."""
        spec = self._spec
        is_as_read = "y" not in spec.example or y.shape[1:] == spec.example["y"].shape
        is_numbers = y.size == len(y) or (spec.class_counts and is_as_read and not spec.label_form)
        if not is_numbers or (spec.outputs or 1) == 1:
            return y
        y = y.reshape(len(y), 1) if y.size == len(y) else y[..., None]
        hot = jax.nn.one_hot(y[..., 0].astype(int), spec.outputs or 1)
        return jnp.where(self._is_known(y), hot, y.astype(jnp.float32))

    def _is_known(self, y: jax.Array) -> jax.Array:
        ignored = self._spec.ignored_label
        return jnp.ones(y.shape, bool) if ignored is None else y != ignored

    def _partners(self, array: jax.Array) -> jax.Array:
        """An example that is left out may hold a placeholder such as NaN, so it gets its own."""
        return jnp.where(_leading(self.is_mixed, array.ndim), array[self.others], array)

    def _blend(self, array: jax.Array, shares: jax.Array) -> jax.Array:
        array = array.astype(jnp.float32)
        share = _leading(shares, array.ndim)
        return share * array + (1 - share) * self._partners(array)


def _like(values: jax.Array, images: jax.Array) -> jax.Array:
    """Bytes stay bytes, which is how a model knows to scale them."""
    return values.round().astype(jnp.uint8) if images.dtype == jnp.uint8 else values


def _leading(array: jax.Array, axes: int) -> jax.Array:
    """The array with axes of length 1 after its own, so that it has at least so many."""
    return array.reshape(*array.shape, *[1] * (axes - array.ndim))


def _by_pixel(batch: Batch, kind: str) -> list[str]:
    """The arrays with the images' height and width, or with both in proportion to those."""
    height, width = batch["x"].shape[1:3]

    def is_map(shape: tuple[int, ...]) -> bool:
        is_alike = len(shape) > 2 and shape[1] * width == shape[2] * height
        return is_alike and (min(shape[1:3]) > 1 or shape[1] == height)

    names = [name for name, array in batch.items() if is_map(array.shape)]
    if "y" in batch and "y" not in names and batch["y"].ndim > 2:
        raise RecipeError(
            f"augment: {kind} cannot move 'y' with the images, as its shape "
            f"{batch['y'].shape[1:]} is not in proportion to theirs. Remove it, or write an "
            "augmentation of your own."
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
