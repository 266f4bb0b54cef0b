"""`ls`: how each run under a folder stands. It reads only small files, and needs no JAX."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, TrainerError
from trainer.config.places import user_path
from trainer.config.recipe import read_recipe
from trainer.core.engine.storage.checkpoint import MANIFEST
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import last_step
from trainer.core.engine.storage.store import Store
from trainer.core.engine.storage.stores import store_at


def list_runs(root: Path | None) -> dict[str, Any]:
    root = user_path(root) if root else Path("runs" if Path("runs").is_dir() else ".")
    if not (store_at(root).is_remote or root.is_dir()):
        raise InputError(f"{root} is not a folder.")
    return {"dir": root, "runs": list(map(_describe, _runs_in(store_at(root))))}


def _runs_in(place: Store) -> Iterator[RunFolder]:
    if (folder := RunFolder(place.path)).exists:
        yield folder
        return
    for name in place.folders():
        if not name.startswith("."):
            yield from _runs_in(place / name)


def _describe(folder: RunFolder) -> dict[str, Any]:
    row: dict[str, Any] = {"dir": folder.path, "status": "failed"}
    row |= dict.fromkeys(("step", "steps", "best", "age", "error", "parent"))
    try:
        return row | folder.retrying(lambda: _read(folder))
    except (TrainerError, OSError) as error:
        return row | {"error": str(error)}


def _read(folder: RunFolder) -> dict[str, Any]:
    is_running = folder.store.is_locked()
    metadata = folder.read_metadata()
    error = None if is_running else metadata.diverged or metadata.failed
    status = "failed" if error else "finished" if metadata.finished else "stopped"
    step = max(folder.steps(), default=0)
    best = None
    if (
        folder.steps()
        and (progress := folder.progress_at(folder.open(step)))["best_step"] is not None
    ):
        recipe = read_recipe(folder.recipe.path, text=metadata.recipe, reads_environment=False)
        metric = recipe.eval.metric
        best = {"step": progress["best_step"], "metric": metric, "value": progress["best_value"]}
    parts = folder.metadata, folder.history, folder.checkpoints / step / MANIFEST
    written = [part for part in parts if part.is_file()]
    return {
        "status": "running" if is_running else status,
        # A run that is not running would go on from its checkpoint, whatever it has logged.
        "step": max(step, last_step(folder.history)) if is_running else step,
        "steps": metadata.steps,
        "best": best,
        "age": max(time.time() - max(part.status().modified for part in written), 0),
        "error": error,
        "parent": metadata.parent and metadata.parent.model_dump(include={"dir", "step"}),
    }
