"""`ls`: how each run under a folder stands. It reads only small files, and needs no JAX."""

import os
import time
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, TrainerError
from trainer.config.places import user_path
from trainer.config.recipe import read_recipe
from trainer.core.storage.folder import RunFolder, is_locked
from trainer.core.storage.history import last_step


def list_runs(root: Path | None) -> dict[str, Any]:
    root = user_path(root) if root else Path("runs" if Path("runs").is_dir() else ".")
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    runs = []
    for place, folders, _ in os.walk(root):
        is_run = RunFolder(Path(place)).exists
        folders[:] = [] if is_run else sorted(n for n in folders if not n.startswith("."))
        runs += [_describe(RunFolder(Path(place)))] if is_run else []
    return {"dir": root, "runs": runs}


def _describe(folder: RunFolder) -> dict[str, Any]:
    row: dict[str, Any] = {"dir": folder.path, "status": "failed"}
    row |= dict.fromkeys(("step", "steps", "best", "age", "error"))
    try:
        return row | folder.retrying(lambda: _read(folder))
    except (TrainerError, OSError) as error:
        return row | {"error": str(error)}


def _read(folder: RunFolder) -> dict[str, Any]:
    is_running, metadata = is_locked(folder.path), folder.read_metadata()
    error = None if is_running else metadata.diverged or metadata.failed
    status = "failed" if error else "finished" if metadata.finished else "stopped"
    step, best = max(folder.steps(), default=0), None
    if (
        folder.steps()
        and (progress := folder.progress_at(folder.open(step)))["best_step"] is not None
    ):
        metric = read_recipe(folder.recipe, text=metadata.recipe).eval.metric
        best = {"step": progress["best_step"], "metric": metric, "value": progress["best_value"]}
    written = [
        path for path in (folder.metadata, folder.history, folder.checkpoints) if path.exists()
    ]
    return {
        "status": "running" if is_running else status,
        # A run that is not running would go on from its checkpoint, whatever it has logged.
        "step": max(step, last_step(folder.history)) if is_running else step,
        "steps": metadata.steps,
        "best": best,
        "age": max(time.time() - max(path.stat().st_mtime for path in written), 0),
        "error": error,
    }
