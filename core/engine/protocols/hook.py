"""What an evaluation hook is given, and the images that it may return."""

import math
from dataclasses import dataclass

import numpy as np
from jax.typing import ArrayLike

from trainer.core.engine.protocols.data import Arrays, Source
from trainer.core.engine.protocols.text import TextCodec


class Image:
    """An image for a hook to return. Several are laid out in a grid.

    Args:
        array: (height, width) or (height, width, 1, 3 or 4 channels), with or without a leading
            axis of images. Integers run from 0 to 255, and other values from 0 to 1.
    """

    def __init__(self, array: ArrayLike) -> None:
        given = pixels = np.asarray(array)
        if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4)):
            pixels = pixels[..., None]
        if pixels.ndim not in (3, 4) or pixels.shape[-1] not in (1, 3, 4) or not pixels.size:
            raise ValueError(
                "trainer.Image takes (height, width) or (height, width, 1, 3 or 4 channels), or "
                f"several of those, not shape {given.shape}."
            )
        scale = 1 if pixels.dtype.kind in "iu" else 255
        pixels = (
            np.nan_to_num(pixels.astype(np.float32) * scale).clip(0, 255).round().astype(np.uint8)
        )
        self.pixels: np.ndarray = pixels if pixels.ndim == 3 else _grid(pixels)


def _grid(images: np.ndarray) -> np.ndarray:
    columns = math.ceil(math.sqrt(len(images)))
    padded = np.pad(images, [(0, -len(images) % columns), (0, 1), (0, 1), (0, 0)])
    _, height, width, channels = padded.shape
    rows = padded.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return rows.reshape(-1, columns * width, channels)[:-1, :-1]


@dataclass(frozen=True)
class Examples:
    """Examples as a dict of NumPy arrays, by a position, a slice or an array of positions."""

    source: Source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: ArrayLike | slice) -> Arrays:
        if isinstance(index, slice):
            return self.source[np.arange(*index.indices(len(self)))]
        rows = np.asarray(index)
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"There are only {len(self):,} examples.")
        arrays = self.source[rows.ravel() % len(self)]
        return {name: a.reshape(*rows.shape, *a.shape[1:]) for name, a in arrays.items()}


@dataclass(frozen=True)
class HookData:
    """A hook's `data`. A part is None if the run has none."""

    heldout: Examples | None
    train: Examples | None
    text_codec: TextCodec | None = None
