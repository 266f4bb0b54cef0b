"""scores/<name>/<step>.json: what `eval --watch` has found. Writing one needs no lock."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer.config.errors import RunError
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.formats import SEAL, seal_of, sealed
from trainer.core.engine.storage.store import Store


def unscored(folder: RunFolder, name: str) -> list[Checkpoint]:
    """A step that a rewind has saved again counts as new."""
    found = []
    for step in folder.steps():
        with suppress(DamagedError):
            checkpoint = folder.open(step)
            file = _file(folder, name, step)
            is_scored = file.is_file() and not has_changed(file)
            if not is_scored or file.get_json()["checkpoint"] != _identity(checkpoint):
                found.append(checkpoint)
    return found


def write(folder: RunFolder, name: str, checkpoint: Checkpoint, metrics: Mapping[str, Any]) -> None:
    numbers = {k: v for k, v in metrics.items() if isinstance(v, float) and math.isfinite(v)}
    rewinds = len(folder.read_metadata().rewinds)
    record = {"checkpoint": _identity(checkpoint), "metrics": numbers, "rewinds": rewinds}
    _file(folder, name, checkpoint.step).put(sealed(record))


def as_records(folder: RunFolder) -> list[dict[str, Any]]:
    """As records of the history, under the keys scores/NAME/METRIC."""
    rewinds = folder.read_metadata().rewinds
    records = []
    for file in score_files(folder):
        if has_changed(file):
            raise RunError(f"{file} has changed since it was written. Delete it.")
        stored = file.get_json()
        step = int(file.path.stem)
        # A later rewind to before this step has discarded the weights that were scored.
        if all(step <= (each.to or 0) for each in rewinds[stored.get("rewinds", len(rewinds)) :]):
            named = {f"scores/{file.parent.name}/{k}": v for k, v in stored["metrics"].items()}
            records.append({"step": step, **named})
    return records


def score_files(folder: RunFolder) -> list[Store]:
    names = folder.scores.files()
    return [folder.scores / name for name in names if re.fullmatch(r"[^/]+/\d+\.json", name)]


def has_changed(file: Store) -> bool | None:
    """None for a score that was written with no hash."""
    content = file.get()
    with suppress(ValueError, KeyError, AttributeError):
        record = json.loads(content)
        if record.keys() == {"checkpoint", "metrics"}:
            return None
        del record[SEAL]
        return content != sealed(record).encode()
    return True


def _file(folder: RunFolder, name: str, step: int) -> Store:
    return folder.scores / re.sub(r"[^\w-]+", "_", name) / f"{step}.json"


def _identity(checkpoint: Checkpoint) -> str:
    return seal_of(checkpoint.manifest["files"])
