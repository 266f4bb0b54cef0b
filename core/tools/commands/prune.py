"""`prune`: delete what no run under a folder needs to resume, or to give its best weights."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, RunError, TrainerError
from trainer.config.places import user_path
from trainer.core.engine.assembly.settings import settings_of
from trainer.core.engine.storage.folder import RunFolder, runs_in
from trainer.core.engine.storage.store import InUseError, Store
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.writer import remove, unwanted_steps


def prune(root: Path, deletes: bool) -> dict[str, Any]:
    """Each run has the `paths` that go and their `bytes`, or why it was `skipped`."""
    runs = [_prune(folder, deletes) for folder in runs_in(user_path(root))]
    if not runs:
        raise InputError(f"{root} is not a run, and holds none.")
    return {"dir": root, "deleted": deletes, "bytes": sum(r["bytes"] for r in runs), "runs": runs}


def _prune(folder: RunFolder, deletes: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"dir": folder.path, "paths": [], "bytes": 0, "skipped": None}
    row["error"] = None
    try:
        if folder.store.is_locked():
            raise InUseError()
        with folder.store.locked() if deletes else nullcontext():
            for place in folder.retrying(partial(_unneeded, folder)):
                size = place.size()
                if deletes and place == folder.staging:
                    place.delete()
                elif deletes:
                    remove(folder, place)
                row["paths"].append(place.name_in(folder.store))
                row["bytes"] += size
    except InUseError:
        row["skipped"] = "it is in use"
    except (TrainerError, OSError) as error:
        row["skipped"] = row["error"] = str(error)
    return row


def _unneeded(folder: RunFolder) -> list[Store]:
    """In an order that is safe to cut short. Nothing goes if the latest or best is damaged."""
    run = StoredRun(folder)
    metadata = run.metadata
    if metadata.rewinds and not metadata.rewinds[-1].done:
        raise RunError("It was killed in the middle of a rewind. Resume it first.")
    steps = folder.steps()
    unwanted = []
    if steps:
        retention = settings_of(run.stored_recipe, metadata.steps).retention
        retention = replace(retention, last=1, reach=None if metadata.finished else retention.reach)
        best = folder.progress_at(folder.open(steps[-1]))["best_step"]
        unwanted = unwanted_steps(folder, retention, {"best_step": best})
    kept = [folder.open(step) for step in steps if step not in unwanted]
    frozen = {checkpoint.frozen.folder.name for checkpoint in kept if checkpoint.frozen}
    places = [folder.staging, *(folder.checkpoints / step for step in unwanted)]
    places += [folder.frozen / name for name in folder.frozen.names() if name not in frozen]
    places += [folder.discarded, folder.store / "damaged"]
    places = [place for place in places if place.files()]
    if set(places) - {folder.staging} and (steps or metadata.has_saved):
        folder.verify_hashes = True
        for step in ("latest", "preferred"):
            folder.read(step, lambda checkpoint: None)
    return places
