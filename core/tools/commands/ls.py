"""`ls`: how each run under a folder stands. It reads only small files, and needs no JAX."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import tomli

from trainer.config.errors import TrainerError
from trainer.config.places import user_path
from trainer.core.engine.storage.checkpoint import MANIFEST, Checkpoint
from trainer.core.engine.storage.folder import RunFolder, runs_in
from trainer.core.engine.storage.history import last_records
from trainer.core.tools.commands.progress import is_training_loss

_SPEED = "train/examples_per_second"


def list_runs(root: Path | None) -> dict[str, Any]:
    root = user_path(root) if root else Path("runs" if Path("runs").is_dir() else ".")
    return {"dir": root, "runs": list(map(_describe, runs_in(root)))}


def _describe(folder: RunFolder) -> dict[str, Any]:
    row: dict[str, Any] = {"dir": folder.path, "status": "failed", "bytes": folder.store.size()}
    row |= dict.fromkeys(("id", "step", "steps", "best", "age", "error", "parent"))
    row |= dict.fromkeys(("loss", "steps_per_second", "seconds_left"))
    try:
        return row | folder.retrying(lambda: _read(folder))
    except (TrainerError, OSError, ValueError, KeyError) as error:
        return row | {"error": str(error)}


def _read(folder: RunFolder) -> dict[str, Any]:
    is_running = folder.store.is_locked()
    metadata = folder.read_metadata()
    error = None if is_running else metadata.diverged or metadata.failed
    status = "failed" if error else "finished" if metadata.finished else "stopped"
    recipe = tomli.loads(metadata.recipe or folder.recipe.get().decode())
    steps = folder.steps()
    step = saved = max(steps, default=0)
    best = None
    latest = Checkpoint.open(folder.checkpoints / saved, byte_for_byte=False) if steps else None
    if latest and (progress := folder.progress_at(latest))["best_step"] is not None:
        metric = recipe["eval"]["metric"]
        best = {"step": progress["best_step"], "metric": metric, "value": progress["best_value"]}
    records = last_records(folder.history)
    if is_running:  # Otherwise it would go on from its checkpoint, whatever it has logged.
        step = max([saved, *(record["step"] for record in records)])
    losses = [v for r in records for v in [v for k, v in r.items() if is_training_loss(k)][:1]]
    speeds = [r[_SPEED] for r in records if r.get(_SPEED) and r["step"] > metadata.seen.step]
    speed = median(speeds) / recipe["run"]["batch_size"] if speeds else None
    left = (metadata.steps - step) / speed if speed and not (error or metadata.pruned) else None
    parts = folder.metadata, folder.history, folder.checkpoints / saved / MANIFEST
    written = [part for part in parts if part.is_file()]
    return {
        "id": metadata.id,
        "status": "running" if is_running else status,
        "step": step,
        "steps": metadata.steps,
        "loss": losses[-1] if losses else None,
        "steps_per_second": speed,
        "seconds_left": 0 if metadata.finished else left,
        "best": best,
        "age": max(time.time() - max(part.status().modified for part in written), 0),
        "error": error,
        "parent": metadata.parent and metadata.parent.model_dump(include={"dir", "step"}),
    }
