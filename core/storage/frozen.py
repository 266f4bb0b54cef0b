"""The arrays that training never changes, kept once in `frozen/<step>` for many checkpoints."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from trainer.core.devices import cluster
from trainer.core.host import files, notices
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import FROZEN, Checkpoint, DamagedError, hash_files
from trainer.core.storage.folder import RunFolder


class FrozenStore:
    """Gives each new checkpoint its entry for the arrays with these `names`.

    It goes on with those of the checkpoint that the run `start`s from, while they stay untouched.
    """

    def __init__(self, folder: RunFolder, names: Collection[str], start: Checkpoint | None) -> None:
        self.names, self._folder = sorted(names), folder
        entry = start.manifest.get(FROZEN) if start else None
        self._entry = entry if entry and entry["names"] == self.names else None
        self._stamps = self._stamp()

    def entry(self, leaves: Mapping[str, jax.Array], step: int, patience: float) -> dict[str, Any]:
        if not self.names:
            return {}
        if self._entry and cluster.by_leader(lambda: self._stamp() != self._stamps):
            notices.warn(
                f"The files in {self._folder.frozen} have been touched. Writing them anew."
            )
            self._entry = None
        if not self._entry:
            staged, own = (
                self._folder.staging / f"{FROZEN}-{step}",
                {n: leaves[n] for n in self.names},
            )
            staged.mkdir(parents=True, exist_ok=True)
            arrays.start_writing(staged, own, patience, waits=True)()
            self._entry = cluster.by_leader(
                lambda: self._commit(staged, step, arrays.describe(own))
            )
            self._stamps = self._stamp()
        return {FROZEN: self._entry}

    def _commit(self, staged: Path, step: int, forms: dict[str, Any]) -> dict[str, Any]:
        hashes, place = hash_files(staged), self._folder.frozen / str(step)
        arrays.check_opens(Checkpoint(staged, {"files": hashes, "arrays": forms}))
        files.sync_tree(staged)
        self._folder.frozen.mkdir(exist_ok=True)
        shutil.rmtree(place, ignore_errors=True)  # No checkpoint has come as far as to need it.
        staged.rename(place)
        for each in (self._folder.frozen, self._folder.path):
            files.sync(each)
        return {"step": step, "names": self.names, "files": hashes}

    def _stamp(self) -> list[tuple[int, int]] | None:
        with suppress(OSError):
            if self._entry:
                place = self._folder.frozen / str(self._entry["step"])
                found = [(place / name).stat() for name in self._entry["files"]]
                return [(status.st_size, status.st_mtime_ns) for status in found]
        return None


def retire_frozen(folder: RunFolder) -> None:
    """Remove those that no checkpoint needs, as after a change in what is frozen."""
    with suppress(DamagedError):  # Nobody knows what that one needs.
        if len(stores := list(folder.frozen.glob("*"))) > 1:
            used = [folder.open(step).frozen for step in folder.steps()]
            for unused in set(stores) - {each.folder for each in used if each}:
                shutil.rmtree(unused, ignore_errors=True)
