"""Finding and decoding image files, with Pillow."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.host import files, notices
from trainer.core.kits.vision.processor import Processor

# What Pillow opens beyond these, such as EPS through Ghostscript, is no image to train on.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
    ".pbm",
)
_ORIENTATION = 0x0112
_END_OF_JPEG = b"\xff\xd9"
_WHITES = (1, 255, 4095, 65535)

Range = tuple[float, float]


class Levels(NamedTuple):
    """The values of black and white, and that of white in images of floats where it is another."""

    black: float
    white: float
    float_white: float | None = None


def find_images(folder: Path, follows_loops: bool = False) -> tuple[list[str], list[str]]:
    """The relative paths of the images under `folder`, and of its other files but hidden ones."""
    found = []
    for place, folders, names in os.walk(folder, followlinks=True):
        prefix = Path(place).relative_to(folder)
        way = (
            []
            if follows_loops
            else [(folder / part).resolve() for part in (prefix, *prefix.parents)]
        )
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and not any(above.is_relative_to(Path(place, name).resolve()) for above in way)
        ]
        found += [(prefix / name).as_posix() for name in names if not name.startswith(".")]
    named = (name for name in found if name.lower().endswith(_ENDINGS))
    # A broken link stays, to be reported. A pipe or a device would never end.
    images = {n for n in named if (folder / n).is_file() or not (folder / n).exists()}
    return sorted(images), sorted(set(found) - images)


@contextmanager
def opened(path: str | Path) -> Iterator[Any]:
    """Given a path, Pillow maps the file, and scrambles a raw TIFF that EXIF says to turn."""
    pillow = notices.import_extra("PIL.Image", "A folder of images", "pillow")
    try:
        with (
            open(path, "rb") as file,
            pillow.open(file, "r", _FORMATS) as image,
        ):
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        unknown = isinstance(error, pillow.UnidentifiedImageError)
        reason = "it is not an image in a known format" if unknown else files.reason(error)
        raise InputError(f"{path} cannot be read: {reason}. Mend or remove it.") from None


class Look(NamedTuple):
    """An image's upright height and width and, if it has over 8 bits, the range of its values."""

    size: tuple[int, int]
    levels: Range | None
    is_readable: bool


def look_at(path: Path) -> Look:
    """Raises if it is no image at all. Most are checked without being decoded."""
    from PIL import ImageOps

    with opened(path) as image:
        size = image.size[::-1]
        is_plain = image.format in ("JPEG", "PNG") and not _is_wide(image)
        if image.format == "JPEG" or (image.format == "PNG" and "exif" in image.info):
            size = image.size if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else size
    try:
        with opened(path) as image:
            if is_plain and image.format == "PNG":
                image.verify()
            elif not (is_plain and path.read_bytes().endswith(_END_OF_JPEG)):
                ImageOps.exif_transpose(image, in_place=True)
                return Look(image.size[::-1], _levels(image) if _is_wide(image) else None, True)
    except InputError:
        return Look(size, None, False)
    return Look(size, None, True)


def covering(levels: Iterable[Range]) -> Range:
    """A usual range of values that holds all of these."""
    lows, highs = zip(*levels, strict=True)
    return min(*lows, 0), next((top for top in _WHITES if max(highs) <= top), max(highs))


def _is_wide(image: Any) -> bool:
    return image.mode.startswith(("I", "F"))


def _levels(image: Any) -> Range:
    values = np.asarray(image)
    values = values[np.isfinite(values)]
    return float(values.min(initial=0)), float(values.max(initial=0))


def _as_bytes(image: Any, levels: Levels | None) -> Any:
    """Pillow would clip these values rather than scale them."""
    from PIL import Image

    low, high, of_floats = levels or Levels(*covering([_levels(image)]))
    if of_floats and image.mode == "F":
        high = of_floats
    values = np.nan_to_num(np.asarray(image, np.float64), nan=low)
    return Image.fromarray(((values - low) * 256 / (high - low)).clip(0, 255).astype(np.uint8))


class Fit(NamedTuple):
    """How an image is brought to its size, in the steps of an image processor.

    Attributes:
        crop: The share of the shorter side that is kept, or None to stretch the image instead.
    """

    crop: float | None
    resample: str

    def edge(self, height: int, width: int) -> int:
        return int(max(height, width) / (self.crop or 1) + 1e-6)

    def __call__(self, image: Any, height: int, width: int) -> Any:
        from PIL import Image

        resample = Image.Resampling[self.resample.upper()]
        if self.crop is None:
            return image.resize((width, height), resample)
        wide, high = (self.edge(height, width) * side // min(image.size) for side in image.size)
        left = (wide - width) // 2
        top = (high - height) // 2
        return image.resize((wide, high), resample).crop((left, top, left + width, top + height))


def decode(
    path: str | Path,
    height: int,
    width: int,
    channels: int,
    levels: Levels | None = None,
    fit: Fit | Processor | None = None,
) -> np.ndarray:
    """The image upright, on white where it is clear, scaled to cover the size and cut to it.

    For one of over 8 bits, `levels` are the values of black and white; by default its own.
    """
    from PIL import Image, ImageOps

    mode = "RGB" if channels == 3 else "L"
    with opened(path) as image:
        if fit is None:  # A JPEG is then decoded at a smaller scale.
            image.draft(None, (max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if _is_wide(image):
            image = _as_bytes(image, levels)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == mode else image.convert(mode)
        if fit:
            image = fit(image, height, width)
        elif image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels)
