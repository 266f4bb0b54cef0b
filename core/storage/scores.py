"""scores/<name>/<step>.json: what `eval --watch` has found. Writing one needs no lock."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer.core.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.formats import seal_of
from trainer.core.storage.store import Store


def unscored(folder: RunFolder, name: str) -> list[Checkpoint]:
    """A step that a rewind has saved again counts as new."""
    found = []
    for step in folder.steps():
        with suppress(DamagedError):
            checkpoint = folder.open(step)
            file = _file(folder, name, step)
            if not file.is_file() or file.get_json()["checkpoint"] != _identity(checkpoint):
                found.append(checkpoint)
    return found


def write(folder: RunFolder, name: str, checkpoint: Checkpoint, metrics: Mapping[str, Any]) -> None:
    numbers = {k: v for k, v in metrics.items() if isinstance(v, float) and math.isfinite(v)}
    record = {"checkpoint": _identity(checkpoint), "metrics": numbers}
    _file(folder, name, checkpoint.step).put_json(record)


def as_records(folder: RunFolder) -> list[dict[str, Any]]:
    """As records of the history, under the keys scores/NAME/METRIC."""
    outdated = {
        f"{name}/{checkpoint.step}.json"
        for name in folder.scores.names()
        for checkpoint in unscored(folder, name)
    }
    records = []
    for path in folder.scores.files():
        if path not in outdated and (found := re.fullmatch(r"([^/]+)/(\d+)\.json", path)):
            metrics = (folder.scores / path).get_json()["metrics"]
            named = {f"scores/{found[1]}/{key}": value for key, value in metrics.items()}
            records.append({"step": int(found[2]), **named})
    return records


def _file(folder: RunFolder, name: str, step: int) -> Store:
    return folder.scores / re.sub(r"[^\w-]+", "_", name) / f"{step}.json"


def _identity(checkpoint: Checkpoint) -> str:
    return seal_of(checkpoint.manifest["files"])
