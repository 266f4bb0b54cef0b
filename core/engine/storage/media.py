"""media/<step>/NAME.png and .txt: what the evaluation hooks have shown."""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

from trainer.core.engine.storage.store import Store

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's numbers for grey, RGB and RGBA.


def write_media(folder: Store, media: Mapping[str, Any]) -> None:
    """Write strings and trainer.Images under their names."""
    for name, value in media.items():
        if isinstance(value, str):
            (folder / f"{name}.txt").put(value)
        else:
            (folder / f"{name}.png").put(as_png(value.pixels))


def media_steps(media: Store) -> list[int]:
    return sorted(int(name) for name in media.names() if name.isdecimal())


def media_at(media: Store, step: int) -> dict[str, Store]:
    names = [name for name in (media / step).files() if name.endswith((".png", ".txt"))]
    return {name[:-4]: media / step / name for name in names if "/." not in f"/{name}"}


def as_png(pixels: Any) -> bytes:
    """Written here because no package that a plain install has can do it."""
    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
