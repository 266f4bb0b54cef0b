"""`inspect`: what a run's latest checkpoint holds, and whether its files are sound."""

from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.config.places import user_path
from trainer.core.engine.storage import arrays, scores
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import file_fault
from trainer.core.engine.storage.snapshots import Snapshot, snapshots_in
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.export.origin import is_export, read_origin


def inspect_run(path: Path, verify: bool = False) -> dict[str, Any]:
    """With `verify`, the result has `damaged`: what is wrong with each checkpoint, by step, and
    with each other file, by name. It also has `unchecked`: the files and folders that hold
    something with no hash.
    """
    if is_export(user_path(path)):
        if verify:
            raise InputError(f"--verify: {path} is an export, and only a run has hashes to check.")
        return read_origin(user_path(path))
    run = StoredRun.open(path)
    folder = run.folder
    result: dict[str, Any] = dict.fromkeys(("step", "digest", "devices"))
    step: int | str | None = "latest" if folder.steps() or run.metadata.has_saved else None
    if verify:
        result["damaged"], result["unchecked"] = folder.retrying(partial(_verify, folder))
        if result["damaged"]:
            step = max(set(folder.steps()) - result["damaged"].keys(), default=None)
    if run.pinned is not None:
        step = None if run.pinned in result.get("damaged", ()) else run.pinned
    if step is not None:
        result |= folder.read(step, partial(_describe, folder))
    return {
        "dir": folder.path,
        "id": run.metadata.id,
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


def _verify(folder: RunFolder) -> tuple[dict[int | str, str], list[str]]:
    """The faults, and the names of the run's parts that could not be checked in full."""
    latest, damaged = _verify_checkpoints(folder)
    found: dict[Any, str | None] = _verify_files(folder, latest)
    unchecked = []
    for name in folder.store.names():
        part = folder.store / name
        if not (name.startswith(".") or part in (folder.checkpoints, folder.frozen)):
            inside = [name] if part.is_file() else [f"{name}/{each}" for each in part.files()]
            if any(each not in found and "/__pycache__/" not in each for each in inside):
                unchecked.append(name)
    return {name: fault for name, fault in (found | damaged).items() if fault}, unchecked


def _verify_checkpoints(folder: RunFolder) -> tuple[Checkpoint | None, dict[int, str]]:
    """The latest sound one, and the faults."""
    latest = None
    faults = {}
    steps = folder.steps()
    last = folder.read_metadata().last_step_to_keep
    for step in steps:
        try:
            checkpoint = folder.open(step).verify()
            latest = checkpoint if step <= last else latest
        except DamagedError as error:
            if step in folder.steps():  # Else a live run has just retired it.
                faults[step] = error.fault
    if latest and latest.step == steps[-1]:
        best = folder.progress_at(latest)["best_step"]
        if best is not None and best not in steps:
            faults[best] = "it was the best, and is missing"
    return latest, faults


def _verify_files(folder: RunFolder, latest: Checkpoint | None) -> dict[str, str | None]:
    """The fault of each other file that has one, and None for each that is sound to its end."""
    metadata = folder.read_metadata()
    found: dict[str, str | None] = dict.fromkeys(metadata.hashes)
    if metadata.recipe is not None:  # Without this, run.json has no hash of itself either.
        found |= dict.fromkeys((folder.recipe.name, folder.metadata.name))
    found |= folder.changed_files()
    for snapshot in snapshots_in(folder.snapshots):
        found[snapshot.file.name_in(folder.store)] = None if snapshot.is_sound() else "has changed"
    for file in scores.score_files(folder):
        if (has_changed := scores.has_changed(file)) is not None:
            found[file.name_in(folder.store)] = "has changed" if has_changed else None
    if latest is None:
        return found
    for target, steps in latest.progress.get("snapshots", {}).items():
        for step in steps:
            file = Snapshot.of(folder.snapshots, target, step).file
            found.setdefault(file.name_in(folder.store), "is missing")
    logs = latest.manifest.get("checksums", {})
    if history := latest.manifest.get("history"):
        logs = logs | {folder.history.name: history}
    is_whole = folder.ends_at(latest)
    for name, written in logs.items():
        fault = file_fault(folder.store / name, written, is_whole)
        if fault or (folder.store / name).status().size == written["bytes"]:
            found[name] = fault
    return found
