"""Finding and decoding image files, with Pillow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError
from trainer.core.host import files, notices

# What Pillow opens beyond these, such as EPS through Ghostscript, is no picture to train on.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
_ENDINGS += (".ppm", ".pgm", ".pbm")  # type: ignore[assignment]
_ORIENTATION = 0x0112


def find_pictures(folder: Path) -> tuple[list[str], list[str]]:
    """The relative paths of the pictures under `folder`, and of its other files but hidden ones."""
    found = []
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        prefix = Path(place).relative_to(folder)
        found += [(prefix / name).as_posix() for name in names if not name.startswith(".")]
    pictures = {name for name in found if name.lower().endswith(_ENDINGS)}
    return sorted(pictures), sorted(set(found) - pictures)


@contextmanager
def opened(path: str | Path) -> Iterator[Any]:
    pillow = notices.import_extra("PIL.Image", "A folder of images", "pillow")
    try:
        with pillow.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        unknown = isinstance(error, pillow.UnidentifiedImageError)
        reason = "it is not a picture in a known format" if unknown else files.reason(error)
        raise InputError(f"{path} cannot be read: {reason}. Mend or remove it.") from None


def upright_size(image: Any) -> tuple[int, int]:
    """The height and width that a viewer shows."""
    is_turned = image.format != "PNG" and image.getexif().get(_ORIENTATION, 1) > 4
    return image.size if is_turned else image.size[::-1]


def decode(path: str | Path, height: int, width: int, channels: int) -> np.ndarray:
    """The picture upright, on white where it is clear, scaled to cover the size and cut to it."""
    from PIL import Image, ImageOps

    mode = "RGB" if channels == 3 else "L"
    with opened(path) as image:
        image.draft(None, (max(height, width),) * 2)  # A JPEG is then decoded at a smaller scale.
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip these 16 bits rather than scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == mode else image.convert(mode)
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels)
