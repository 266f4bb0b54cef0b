"""The arrays that training never changes, kept once in `frozen/<step>` for many checkpoints.

Runs in one folder that have the same ones, as adapters on one base do, share their files through
hard links. Each run is still whole by itself.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import jax

from trainer.core.engine.devices import cluster
from trainer.core.engine.host import notices
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import FROZEN, Checkpoint, DamagedError, hash_files
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.staging import Staging
from trainer.core.engine.storage.store import Status, Store


class FrozenArrays:
    """Gives each new checkpoint its entry for the arrays with these `names`.

    It goes on with those of the checkpoint that the run `start`s from, while they stay untouched.
    """

    def __init__(self, folder: RunFolder, names: Collection[str], start: Checkpoint | None) -> None:
        self.names = sorted(names)
        self._folder = folder
        entry = start.manifest.get(FROZEN) if start else None
        self._entry = entry if entry and entry["names"] == self.names else None
        self._stamps = self._stamp()

    def entry(
        self, staging: Staging, leaves: Mapping[str, jax.Array], step: int, patience: float
    ) -> dict[str, Any]:
        if not self.names:
            return {}
        if self._entry and cluster.by_leader(lambda: self._stamp() != self._stamps):
            notices.warn(
                f"The files in {self._folder.frozen} have been touched. Writing them anew."
            )
            self._entry = None
        if not self._entry:
            staged = self._folder.staging / f"{FROZEN}-{step}"
            own = {n: leaves[n] for n in self.names}
            if not (written := self._link_to_sibling(staged, own)):
                place = self._folder.frozen / step
                written = staging.start(staged, place, own, patience, waits=True)()
            self._entry = cluster.by_leader(
                lambda: self._commit(staged, step, written, arrays.describe(own))
            )
            self._stamps = self._stamp()
        return {FROZEN: self._entry}

    def _link_to_sibling(
        self, staged: Store, own: Mapping[str, jax.Array]
    ) -> dict[str, Any] | None:
        """Stage another run's files, if they prove to hold these arrays. Else leave only a mark.

        That is an empty file with their digest as its name, by which later runs find them.
        """
        if staged.is_remote or not cluster.is_alone():
            return None
        digest = arrays.digest_of([own])
        for found in self._folder.store.parent.matching(f"*/{FROZEN}/*/{digest}"):
            with suppress(Exception):  # Orbax reports damage in many ways.
                found.parent.link_to(staged)
                written = {"files": hash_files(staged)}
                linked = Checkpoint(staged, written | {"arrays": arrays.describe(own)})
                if arrays.digest(linked) == digest:
                    return written
            staged.discard()
        (staged / digest).put("")
        return None

    def _commit(
        self, staged: Store, step: int, written: dict[str, Any], forms: dict[str, Any]
    ) -> dict[str, Any]:
        place = self._folder.frozen / str(step)
        arrays.check_opens(Checkpoint(staged, written | {"arrays": forms}))
        place.discard()  # No checkpoint has come as far as to need it.
        staged.commit_to(place)
        self._folder.store.sync()
        return {"step": step, "names": self.names, **written}

    def _stamp(self) -> list[Status] | None:
        with suppress(OSError):
            if self._entry and cluster.is_leader():
                place = self._folder.frozen / str(self._entry["step"])
                return [(place / name).status() for name in self._entry["files"]]
        return None


def retire_frozen(folder: RunFolder) -> None:
    """Remove those that no checkpoint needs, as after a change in what is frozen."""
    with suppress(DamagedError):  # Nobody knows what that one needs.
        if len(stored := folder.frozen.names()) > 1:
            used = [folder.open(step).frozen for step in folder.steps()]
            for unused in set(stored) - {each.folder.name for each in used if each}:
                (folder.frozen / unused).discard()
