"""Taking a run's files back to an earlier step, for a resume, a fork or a rewind."""

from contextlib import suppress

from trainer.core.engine.storage.checkpoint import MANIFEST, DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import read_history, read_records, write_history
from trainer.core.engine.storage.media import media_at, media_steps
from trainer.core.engine.storage.metadata import Rewind
from trainer.core.engine.storage.snapshots import snapshots_in
from trainer.core.engine.storage.store import Store


def last_recorded(step: int, pending: object) -> int:
    """The last step in the history of a run that stands at `step`, and may owe its evaluation."""
    return step - (pending is not None)


def carry_over(source: RunFolder, folder: RunFolder, step: int, recorded: int) -> None:
    """Leave `folder`, which may be `source`, with what that had written when it stood at `step`."""
    write_history(folder.history, read_history(source.history, recorded))
    for theirs, ours in ((source.layers, folder.layers), (source.spikes, folder.spikes)):
        if theirs.exists():
            write_history(ours, read_records(theirs, step))
    for file, stays in _shown(source, step, recorded).items():
        if folder is not source and stays:
            file.copy_to(folder.store / file.name_in(source.store))
        elif folder is source and not stays:
            file.delete()


def begin_rewind(folder: RunFolder, rewind: Rewind) -> None:
    """From this one write on, the rewind counts as made, whatever becomes of the process."""
    rewinds = [*folder.read_metadata().rewinds, rewind]
    folder.update_metadata(rewinds=rewinds, has_saved=rewind.to is not None)
    folder.store.write_barrier()


def complete_rewind(folder: RunFolder) -> None:
    """Set aside all that the last rewind has undone. If that is cut short, it can be repeated."""
    metadata = folder.read_metadata()
    if not metadata.rewinds or (rewind := metadata.rewinds[-1]).done:
        return
    aside = RunFolder(folder.discarded / len(metadata.rewinds))
    step = recorded = rewind.to or 0
    if rewind.to is not None:
        with suppress(DamagedError):  # A resume then goes on from the checkpoint before it.
            recorded = last_recorded(step, folder.open(step).progress["pending"])
    for later in reversed(folder.steps()):
        if later > metadata.last_step_to_keep:
            _set_aside(folder.checkpoints / later, aside.checkpoints / later)
    for file in (folder.history, folder.layers, folder.spikes):
        if not (aside.store / file.name).exists():
            file.copy_to(aside.store / file.name)
    for file, stays in _shown(folder, step, recorded).items():
        if not stays:
            file.move_to(aside.store / file.name_in(folder.store))
    carry_over(folder, folder, step, recorded)
    folder.store.write_barrier()
    done = rewind.model_copy(update={"done": True})
    folder.update_metadata(rewinds=[*metadata.rewinds[:-1], done])
    folder.store.write_barrier()


def _set_aside(checkpoint: Store, place: Store) -> None:
    """A bucket moves by copying and then deleting, so after a kill both may be there in part."""
    if place.exists() and not (checkpoint / MANIFEST).exists():
        checkpoint.delete()
    else:
        place.delete()
        checkpoint.move_to(place)


def _shown(folder: RunFolder, step: int, recorded: int) -> dict[Store, bool]:
    """The snapshots and the media, and whether each was there by that step."""
    files = {snapshot.file: snapshot.step <= step for snapshot in snapshots_in(folder.snapshots)}
    for shown in media_steps(folder.media):
        files |= dict.fromkeys(media_at(folder.media, shown).values(), shown <= recorded)
    return files
