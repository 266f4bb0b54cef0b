"""media/<step>/NAME.png and .txt: what the evaluation hooks have shown."""

import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.core.host import files

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's numbers for grey, RGB and RGBA.


def write_media(folder: Path, media: Mapping[str, Any]) -> None:
    """Write strings and trainer.Images under their names."""
    for name, value in media.items():
        if isinstance(value, str):
            files.write_text(folder / f"{name}.txt", value)
        else:
            with files.replacing(folder / f"{name}.png") as partial:
                partial.write_bytes(_png(value.pixels))


def media_steps(run: Path) -> list[int]:
    return sorted(int(path.name) for path in run.glob("media/*") if path.name.isdecimal())


def media_at(run: Path, step: int) -> dict[str, Path]:
    folder = run / "media" / str(step)
    paths = [path for path in sorted(folder.rglob("[!.]*")) if path.suffix in (".png", ".txt")]
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def _png(pixels: Any) -> bytes:
    """Written here because no package that a plain install has can do it."""
    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
