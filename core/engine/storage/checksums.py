"""The size and CRC-32 of what a run has shown by each checkpoint: layers, spikes and media.

A CRC can be continued from its value. So a save reads only what is new, and a file that has been
damaged meanwhile is not taken for sound.
"""

import re
import zlib
from contextlib import suppress
from functools import partial
from itertools import takewhile

from trainer.core.engine.storage.checkpoint import DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.media import media_at, media_steps

Checksums = dict[str, dict[str, int]]
_EMPTY = {"bytes": 0, "crc32": 0}


def checksums_at(folder: RunFolder, step: int, evaluated: int) -> Checksums:
    """Of the logs through `step` and the media through `evaluated`, which a resume keeps."""
    found: Checksums = {}
    for latest in folder.steps()[-1:]:
        with suppress(DamagedError):
            found = folder.open(latest).manifest.get("checksums", {})
    for file in (folder.layers, folder.spikes):
        if file.is_file():
            known = found.get(file.name, _EMPTY)
            lines = file.get(start=known["bytes"]).splitlines(keepends=True)
            content = b"".join(takewhile(partial(_is_by, step), lines))
            found[file.name] = _continued(known, content)
            file.sync()
    known_steps = {int(name.split("/")[1]) for name in found if name.startswith("media/")}
    for shown in media_steps(folder.media):
        if shown <= evaluated and shown not in known_steps:
            for file in media_at(folder.media, shown).values():
                found[file.name_in(folder.store)] = _continued(_EMPTY, file.get())
    return found


def _continued(known: dict[str, int], content: bytes) -> dict[str, int]:
    return {"bytes": known["bytes"] + len(content), "crc32": zlib.crc32(content, known["crc32"])}


def _is_by(step: int, line: bytes) -> bool:
    """The run goes on appending while a checkpoint is saved."""
    found = re.search(rb'"step": (\d+)[,}]', line)
    return line.endswith(b"\n") and not (found and int(found[1]) > step)
