"""Saving in the background: write aside, hash, open, sync, rename, and only then retire."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from trainer.config.errors import RunError, command_line
from trainer.core.engine.devices import cluster
from trainer.core.engine.host import files, notices
from trainer.core.engine.host.background import in_background
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.checksums import checksums_at
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.formats import FORMAT
from trainer.core.engine.storage.frozen import FrozenArrays, retire_frozen
from trainer.core.engine.storage.staging import Staging, Written
from trainer.core.engine.storage.store import Store
from trainer.core.engine.storage.undoing import last_recorded

# A save may take the cluster's timeout plus the time to write at this many bytes a second.
_SLOWEST_DISK = 10 * 2**20


@dataclass(frozen=True)
class Retention:
    """Keep the `last` so many checkpoints, the best, and those at multiples of `every`.

    A run that may rewind by as much as `reach` steps also keeps one from that far back.
    """

    last: int
    every: int | None = None
    reach: int | None = None

    def anchors(self, steps: list[int]) -> list[int]:
        """The latest that is far enough back, and those that will be in their turn."""
        if not (self.reach and steps):
            return []
        anchor = max((step for step in steps if step <= steps[-1] - self.reach), default=steps[0])
        firsts = {step // self.reach: step for step in reversed(steps) if step > anchor}
        return [anchor, *firsts.values()]

    def is_for_good(self, step: int) -> bool:
        return bool(self.every and step % self.every == 0)

    def retires(self, steps: list[int], kept: Collection[int | None]) -> list[int]:
        return [
            step for step in steps[: -self.last] if step not in kept and not self.is_for_good(step)
        ]


class CheckpointWriter:
    """Saves one checkpoint at a time. With several processes, all make the same calls.

    Args:
        origin: What each manifest says about the devices and libraries that wrote it.
        start: The checkpoint that the run continues from.
        frozen: The names of the arrays that never change.
    """

    def __init__(
        self,
        folder: RunFolder,
        retention: Retention,
        origin: Mapping[str, Any],
        start: Checkpoint | None = None,
        timeout: float = 120,
        frozen: Collection[str] = (),
        staging: Staging | None = None,
    ) -> None:
        self._staging = staging or Staging(folder)
        self._folder = folder
        self._retention = retention
        self._origin = origin
        self.timeout = timeout
        self._frozen_names = frozen
        self._waiting_limit = timeout
        self.go_on_from(start)

    def go_on_from(self, start: Checkpoint | None) -> None:
        self._newest = start.step if start else None
        self._frozen = FrozenArrays(self._folder, self._frozen_names, start)
        self._saving: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._saving and self._saving.done() and self._saving.exception())

    def save(
        self, leaves: Mapping[str, jax.Array], progress: dict[str, Any], history: dict[str, Any]
    ) -> None:
        """Start a save. When this returns, the arrays may be donated to the next step."""
        self.wait()
        step = progress["step"]
        if step == self._newest:
            cluster.by_leader(lambda: self._amend(progress, history))
            return
        manifest = {"format": FORMAT, "step": step, **self._origin, "progress": progress}
        manifest |= {"history": history, "arrays": arrays.describe(leaves)}
        staged = self._folder.staging / str(step)
        # Only other processes can be waited for in vain; a slow disk alone is no reason to fail.
        patience = 7 * 86400.0 if cluster.is_alone() else self._patience(leaves)
        try:
            self._staging.make_room()
            manifest |= self._frozen.entry(self._staging, leaves, step, patience)
            own = {name: leaves[name] for name in leaves.keys() - self._frozen.names}
            written = self._staging.start(staged, self._folder.checkpoints / step, own, patience)
        except Exception as error:
            raise self._failure(step, error) from None
        self._saving = in_background(lambda: self._finish(written, staged, manifest))
        self._newest = step
        self._waiting_limit = patience

    def wait(self) -> None:
        """Wait for the save in progress. If it failed on any process, raise on all."""
        saving = self._saving
        self._saving = None
        if saving:
            cluster.together(saving.result, self._waiting_limit)

    def settle(self) -> None:
        """Give the save in progress its chance to finish, while another error is on its way up."""
        if self._saving:
            with suppress(RunError, TimeoutError):
                self._saving.result(None if cluster.is_alone() else self.timeout)

    def _patience(self, leaves: Mapping[str, jax.Array]) -> float:
        return self.timeout + sum(array.nbytes for array in leaves.values()) / _SLOWEST_DISK

    def _finish(self, written: Written, staged: Store, manifest: dict[str, Any]) -> None:
        try:
            manifest = manifest | written()
            if cluster.is_leader():
                self._commit(Checkpoint(staged, manifest))
        except Exception as error:
            raise self._failure(manifest["step"], error) from None

    def _commit(self, staged: Checkpoint) -> None:
        folder = self._folder
        arrays.check_opens(staged)
        self._with_checksums(staged).write_manifest()
        staged.folder.commit_to(folder.checkpoints / staged.step)
        folder.update_metadata(has_saved=True)
        folder.parent.discard()
        retire(folder, self._retention, staged.progress)

    def _amend(self, progress: dict[str, Any], history: dict[str, Any]) -> None:
        folder = self._folder
        amended = folder.open(progress["step"]).amended(progress, history)
        self._with_checksums(amended).write_manifest(folder.staging)
        retire(folder, self._retention, progress)

    def _with_checksums(self, checkpoint: Checkpoint) -> Checkpoint:
        evaluated = last_recorded(checkpoint.step, checkpoint.progress["pending"])
        checksums = checksums_at(self._folder, checkpoint.step, evaluated)
        return Checkpoint(checkpoint.folder, checkpoint.manifest | {"checksums": checksums})

    def _failure(self, step: int, error: Exception) -> RunError:
        if cluster.is_leader():
            self._folder.staging.discard()
        steps = self._folder.steps()
        kept = f"The checkpoint at step {steps[-1]} is whole" if steps else "Nothing was saved yet"
        return RunError(
            f"Could not save step {step} in {self._folder.path}: {files.reason(error)}. {kept}. "
            f"When that is mended, run: {command_line('resume', self._folder.store)}"
        )


def retire(folder: RunFolder, retention: Retention, progress: Mapping[str, Any]) -> None:
    for step in unwanted_steps(folder, retention, progress):
        remove(folder, folder.checkpoints / step)
    retire_frozen(folder)


def remove(folder: RunFolder, part: Store) -> None:
    """It leaves by a rename, so it is never there in part."""
    retired = folder.staging / f"retired-{part.name}"
    part.move_to(retired)
    retired.delete()


def unwanted_steps(
    folder: RunFolder, retention: Retention, progress: Mapping[str, Any]
) -> list[int]:
    steps = folder.steps()
    metadata = folder.read_metadata()
    kept = [progress["best_step"], *metadata.kept]
    replayable = [step for step in steps if step >= metadata.since]
    for anchor in retention.anchors(replayable):
        with suppress(DamagedError):
            kept += [anchor, folder.open(anchor).progress["best_step"]]
    if (worst := progress.get("worst")) and worst["score"] > 1:  # For `trainer explain`.
        kept += [step for step in replayable if step < worst["step"]][-1:]
    return retention.retires(steps, kept)


def check_disk_space(
    folder: RunFolder, checkpoint_bytes: int, copies: int, frozen_bytes: int
) -> None:
    """Refuse a disk with no room for one checkpoint; warn of one that cannot hold `copies`."""
    free = folder.store.free_bytes()
    size = notices.size_text(checkpoint_bytes)
    once = 0 if folder.frozen.exists() else frozen_bytes
    if free < checkpoint_bytes + once:
        raise RunError(
            f"Too little room for {folder.path}: a checkpoint needs "
            f"{notices.size_text(checkpoint_bytes + once)}, and "
            f"{notices.size_text(free)} is free. Free some space, or choose a disk with --dir."
        )
    if free < once + checkpoint_bytes * (copies - len(folder.steps())):
        notices.warn(
            f"The disk may fill: this run holds up to {copies} checkpoints of {size}, and "
            f"{notices.size_text(free)} is free. Free some space, or lower checkpoint.keep."
        )
