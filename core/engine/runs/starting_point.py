"""Which checkpoint a run goes on from, and copying it for a fork while the run may still train."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from trainer.config.errors import InputError
from trainer.core.engine.host import notices
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.store import Store
from trainer.core.engine.storage.stored import StoredRun


@dataclass(frozen=True)
class Point:
    """What the leader found, in a form that it can send to the other processes.

    Attributes:
        manifest: That of the checkpoint to go on from; None if the run never saved.
        damaged: The steps found damaged on the way to it.
    """

    manifest: dict[str, Any] | None
    progress: dict[str, Any]
    damaged: list[int]
    best_is_lost: bool
    history_fault: str | None


class HeldCheckpoints:
    """Checkpoints with their files open, so that they can be copied even once retired."""

    def __init__(self, closing: ExitStack) -> None:
        self._closing = closing
        self._held: list[tuple[Checkpoint, dict[str, BinaryIO]]] = []

    def hold(self, checkpoints: list[Checkpoint]) -> None:
        def opened(file: Store) -> BinaryIO:
            return self._closing.enter_context(file.open())

        self._held = [
            (c, {n: opened(c.folder / n) for n in c.manifest["files"]}) for c in checkpoints
        ]

    def copy_to(self, fork: RunFolder, steps: set[int | None]) -> None:
        for checkpoint, opened in self._held:
            if checkpoint.step in steps:
                copy = Checkpoint(fork.checkpoints / checkpoint.step, checkpoint.manifest)
                for name, file in opened.items():
                    (copy.folder / name).put(file)
                if checkpoint.frozen and copy.frozen and not copy.frozen.folder.exists():
                    checkpoint.frozen.folder.link_to(copy.frozen.folder)
                copy.verify().write_manifest()


def find_point(run: StoredRun, held: HeldCheckpoints | None) -> Point:
    """The latest sound checkpoint, or the one named. For a fork, it and the best are `held`."""
    folder = run.folder
    checkpoint: Checkpoint | None
    faults: dict[int, DamagedError] = {}
    if run.pinned is None:
        checkpoint, faults = folder.latest_sound()
    else:
        checkpoint = folder.read(run.pinned, lambda chosen: chosen)
        if run.pinned != folder.steps()[-1] and not held:
            raise InputError(
                f"{folder.path} has gone on to step {folder.steps()[-1]}. To go back to step "
                f"{run.pinned} without losing that work, fork it: add --dir NEW."
            )
    if checkpoint is None:
        return Point(None, {}, sorted(faults), False, None)
    progress = folder.progress_at(checkpoint)
    wanted = [checkpoint]
    if (best := progress["best_step"]) not in (None, checkpoint.step):
        try:
            wanted.append(folder.verified(best))
        except DamagedError as error:
            if best in folder.steps():
                faults[best] = error
            elif run.pinned is None and folder.steps()[-1] > max([checkpoint.step, *faults]):
                return find_point(run, held)  # A live run has found a new best meanwhile.
    is_lost = best is not None and best not in [each.step for each in wanted]
    if held:
        start = run.metadata.start
        if start and start.step in set(folder.steps()) - {each.step for each in wanted}:
            with suppress(DamagedError):  # Only a blend needs it.
                wanted.append(folder.verified(start.step))
        held.hold(wanted)
    for fault in faults.values():
        notices.warn(f"{fault} Going on from step {checkpoint.step}.")
    if history_fault := folder.history_fault(checkpoint):
        notices.warn(
            f"{folder.history} {history_fault}. No weight depends on it, so the run goes on."
        )
    return Point(checkpoint.manifest, progress, sorted(faults), is_lost, history_fault)
