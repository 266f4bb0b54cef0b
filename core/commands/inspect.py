"""`inspect`: what a run's latest checkpoint holds, and whether its files are sound."""

from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.errors import RunError
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.snapshots import Snapshot, snapshots_in
from trainer.core.storage.stored import StoredRun


def inspect_run(path: Path, verify: bool = False) -> dict[str, Any]:
    """With `verify`, the result has `damaged`: what is wrong with each checkpoint, by step, and
    with each other file, by name.
    """
    run = StoredRun.open(path)
    folder = run.folder
    result: dict[str, Any] = dict.fromkeys(("step", "digest", "devices"))
    if verify:
        result["damaged"] = _faults(folder)
    try:
        if folder.steps() or run.metadata.has_saved or run.pinned is not None:
            result |= folder.read(
                "latest" if run.pinned is None else run.pinned, partial(_describe, folder)
            )
    except RunError:
        if not result.get("damaged"):
            raise
    return {
        "dir": folder.path,
        **result,
        "steps": run.metadata.steps,
        "checkpoints": folder.steps(),
        "diverged": run.metadata.diverged,
        "launches": [launch.model_dump() for launch in run.metadata.launches],
    }


def _describe(folder: RunFolder, checkpoint: Checkpoint) -> dict[str, Any]:
    manifest = checkpoint.manifest
    progress = folder.progress_at(checkpoint)
    return {
        **{key: manifest[key] for key in ("step", "format", "devices", "device_kind", "versions")},
        "digest": arrays.digest(checkpoint),
        "bytes": sum(file["bytes"] for file in manifest["files"].values()),
        "best_step": progress["best_step"],
        "best_value": progress["best_value"],
        "skipped": progress["skipped"],
    }


def _faults(folder: RunFolder) -> dict[int | str, str]:
    faults: dict[Any, str] = dict(folder.changed_files())
    latest = None
    for step in folder.steps():
        try:
            latest = folder.open(step).verify()
        except DamagedError as error:
            if step in folder.steps():  # Else a live run has just retired it.
                faults[step] = error.fault
    for snapshot in snapshots_in(folder.snapshots):
        if not snapshot.is_sound():
            faults[snapshot.file.name_in(folder.store)] = "has changed"
    for target, steps in (latest.progress.get("snapshots", {}) if latest else {}).items():
        for file in (Snapshot.of(folder.snapshots, target, step).file for step in steps):
            if not file.exists():
                faults[file.name_in(folder.store)] = "is missing"
    if fault := folder.history_fault(latest):
        faults[folder.history.name] = fault
    return faults
