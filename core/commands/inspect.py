"""`inspect`: what a run's latest checkpoint holds, and whether its checkpoints are sound."""

from pathlib import Path
from typing import Any

from trainer.config.errors import RunError
from trainer.core.runs.stored import StoredRun
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.storage.folder import RunFolder


def inspect_run(path: Path, verify: bool = False) -> dict[str, Any]:
    """With `verify`, the result has `damaged`: what is wrong with each checkpoint, by step."""
    run = StoredRun.open(path)
    folder = run.folder
    result: dict[str, Any] = dict.fromkeys(("step", "digest", "devices"))
    if verify:
        result["damaged"] = _faults(folder)
    try:
        if folder.steps() or run.metadata.get("has_saved") or run.pinned is not None:
            result |= folder.read("latest" if run.pinned is None else run.pinned, _describe)
    except RunError:
        if not result.get("damaged"):
            raise
    return {
        "dir": folder.path,
        **result,
        "steps": run.metadata["steps"],
        "checkpoints": folder.steps(),
        "diverged": run.metadata.get("diverged"),
    }


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest, progress = checkpoint.manifest, checkpoint.manifest["journal"]
    return {
        **{key: manifest[key] for key in ("step", "format", "devices", "device_kind", "versions")},
        "digest": arrays.digest(checkpoint),
        "bytes": sum(file["bytes"] for file in manifest["files"].values()),
        "best_step": progress["best_step"],
        "best_value": progress["best_value"],
        "skipped": progress["skipped"],
    }


def _faults(folder: RunFolder) -> dict[int, str]:
    faults = {}
    for step in folder.steps():
        try:
            folder.open(step).verify()
        except DamagedError as error:
            if step in folder.steps():  # Else a live run has just retired it.
                faults[step] = error.fault
    return faults
