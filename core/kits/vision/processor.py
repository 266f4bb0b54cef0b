"""An image processor of transformers, which a run stores as its JSON."""

import json
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.host import files, notices

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic")  # In the order of Pillow's numbers.


class Effect(NamedTuple):
    """What a processor does to values from 0 to 1, and the size that it gives a square image."""

    mean: list[float]
    std: list[float]
    bgr: bool
    size: list[int]


class Processor(NamedTuple):
    settings: str

    @property
    def effect(self) -> Effect:
        return _loaded(self.settings)[1]

    @property
    def resizing(self) -> dict[str, Any]:
        """The `size`, `resample` and `crop` or `stretch` that come nearest to what it does."""
        library, effect = _loaded(self.settings)
        resample = dict(enumerate(FILTERS)).get(library.resample, "bilinear")
        keys = {"size": effect.size, "resample": resample}
        size = json.loads(library.to_json_string()).get("size") or {}
        edge = size.get("shortest_edge")
        share = getattr(library, "crop_pct", None)
        is_uncut = [size.get("height"), size.get("width")] == effect.size
        if library.do_center_crop and size and not is_uncut:
            return keys | {"crop": min(max(effect.size) / (edge or size["height"]), 1.0)}
        if edge is None or (share and edge >= 384):  # From there on, ConvNeXt's does not crop.
            return keys | {"stretch": True}
        return keys | {"crop": share or 1.0}

    def __call__(self, image: Any, height: int, width: int) -> Any:
        """The image as the processor cuts it, but still in bytes, which the model normalizes."""
        from PIL import Image, ImageOps

        library, (mean, std, bgr, _) = _loaded(self.settings)
        values = _pixels(library, image, len(mean)) * std + mean
        values = np.rint(255 * (values[..., ::-1] if bgr else values)).clip(0, 255)
        cut = Image.fromarray(values.astype(np.uint8).squeeze()).convert(image.mode)
        return cut if cut.size == (width, height) else ImageOps.fit(cut, (width, height))


def _pixels(library: Any, image: Any, channels: int) -> np.ndarray:
    (pixels,) = library(image.convert("RGB" if channels == 3 else "L"))["pixel_values"]
    return np.moveaxis(np.asarray(pixels), 0, -1)


@lru_cache(maxsize=4)
def _loaded(settings: str) -> tuple[Any, Effect]:
    """Three plain images show its effect, whichever of its many settings cause that."""
    from PIL import Image

    transformers = notices.import_extra("transformers", "data.processor", "trainer[torch]")
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "preprocessor_config.json").write_text(settings)
            library = transformers.AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )
        channels = 1 if np.shape(json.loads(settings).get("image_mean")) == (1,) else 3
        colours = (Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red"))
        plain = np.array([_pixels(library, image, channels) for image in colours], float)
        _, height, width, _ = plain.shape
    except (ValueError, OSError, TypeError) as error:
        raise RecipeError(f"data.processor: it cannot be used: {files.reason(error)}") from None
    black, white, red = plain[:, height // 2, width // 2]
    std = 1 / (white - black)
    bgr = bool(((red - black) * std).argmax() == 2)
    mean, std = ([float(f"{value:.6g}") + 0 for value in each] for each in (-black * std, std))
    return library, Effect(mean, std, bgr, [height, width])
