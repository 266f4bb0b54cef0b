"""A run folder: where things are in it, who may write to it, and which checkpoint to use."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from trainer.config.errors import InputError, RunError, command_line, listing
from trainer.config.places import Place, absolute, as_url, user_path
from trainer.core.engine.host import files
from trainer.core.engine.storage.checkpoint import FROZEN, MANIFEST, Checkpoint, DamagedError
from trainer.core.engine.storage.history import file_fault, last_step
from trainer.core.engine.storage.metadata import (
    Metadata,
    read_metadata,
    update_metadata,
)
from trainer.core.engine.storage.store import LEASE, LOCK, Store
from trainer.core.engine.storage.stores import store_at

Result = TypeVar("Result")


class RunFolder:
    """The parts of a run. run.json is written last, so a folder that has one is complete."""

    def __init__(self, place: Path | Store) -> None:
        self.store = place if isinstance(place, Store) else store_at(as_url(place) or place)
        self.path = self.store.path
        self.verify_hashes = not self.store.is_remote  # Else a file is hashed only if it is read.
        self.recipe = self.store / "recipe.toml"
        self.metadata = self.store / "run.json"
        self.data = self.store / "data.json"
        self.lineage = self.store / "lineage.safetensors"
        self.history = self.store / "metrics.jsonl"
        self.layers = self.store / "layers.jsonl"
        self.spikes = self.store / "spikes.jsonl"
        self.discarded = self.store / "discarded"
        self.plugins = self.store / "plugins"
        self.checkpoints = self.store / "checkpoints"
        self.frozen = self.store / FROZEN
        self.snapshots = self.store / "snapshots"
        self.media = self.store / "media"
        self.scores = self.store / "scores"
        self.tracked = self.store / "tracked"
        self.staging = self.store / ".staging"
        self.parent = self.store / ".parent"  # The checkpoint that a new fork takes its state from.
        self._unfinished = self.store / ".unfinished"
        self.parts = [part for part in vars(self).values() if isinstance(part, Store)][1:]

    @property
    def exists(self) -> bool:
        began = self.recipe.is_file() or (self.data.is_file() and not self._unfinished.exists())
        return began and self.metadata.is_file() and not self._awaits_first_state

    @property
    def _awaits_first_state(self) -> bool:
        return self.parent.exists() and not self.steps()

    @classmethod
    def locate(cls, path: Place) -> tuple["RunFolder", int | None]:
        """The run at `path`, and a step if `path` is one of its checkpoints."""
        path = user_path(path)
        whole = absolute(path)
        folder = cls(path)
        step = None
        if whole.parent.name == "checkpoints" and whole.name.isdecimal() and not folder.exists:
            root = path.parent.parent if path.parent.name == "checkpoints" else whole.parent.parent
            folder = cls(root)
            step = int(whole.name)
        if (folder._unfinished.exists() or folder.parent.exists()) and not folder.exists:
            raise InputError(
                f"{path} was stopped while it was being made, before any step. Give the command "
                "that made it again."
            )
        if folder.data.is_file() and not folder.metadata.is_file():
            raise RunError(f"{folder.metadata} is missing. Restore it from a backup.")
        if not folder.exists:
            state = "is not a run folder" if folder.store.exists() else "does not exist"
            raise InputError(
                f"{path} {state}. A run is the folder that `trainer run` made, such as runs/NAME."
            )
        folder.read_metadata()
        return folder, step

    def read_metadata(self) -> Metadata:
        return read_metadata(self.metadata)[0]

    def update_metadata(self, **changes: Any) -> None:
        update_metadata(self.metadata, changes)

    def hash_files(self) -> dict[str, str]:
        """The hashes for `Metadata.hashes`."""
        code = [f"plugins/{name}" for name in self.plugins.files() if name.endswith(".py")]
        names = [
            name for name in (self.data.name, self.lineage.name, *code) if "/.partial-" not in name
        ]
        return {n: (self.store / n).sha256() for n in names if (self.store / n).is_file()}

    def changed_files(self) -> dict[str, str]:
        """What is wrong with each file, beside the checkpoints and the history, by its name."""
        metadata, unsealed = read_metadata(self.metadata)
        expected = dict(metadata.hashes)
        found = self.hash_files()
        if metadata.recipe is not None:
            expected[self.recipe.name] = files.sha256_text(metadata.recipe)
        if self.recipe.is_file():
            found[self.recipe.name] = self.recipe.sha256()
        faults = {self.metadata.name: "has lost its hash"} if unsealed else {}
        for name in (name for name in expected if found.get(name) != expected[name]):
            faults[name] = "has changed" if name in found else "is missing"
        return faults

    def history_fault(self, checkpoint: Checkpoint | None) -> str | None:
        """What is wrong with the history that led up to this checkpoint."""
        if not (checkpoint and (written := checkpoint.manifest.get("history"))):
            return None
        return file_fault(self.history, written, self.ends_at(checkpoint))

    def ends_at(self, checkpoint: Checkpoint) -> bool:
        """Whether the run has finished there, so that nothing was written after it."""
        return self.read_metadata().finished and checkpoint.step == max(self.steps(), default=None)

    def progress_at(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """A checkpoint's progress, without a best step that a change of recipe has made void."""
        progress = checkpoint.progress
        metadata = self.read_metadata()
        if checkpoint.step <= metadata.since:
            progress = progress | {"leader": without_allowance(progress.get("leader"))}
        if (best := progress["best_step"]) is None or best > metadata.scored_after:
            return progress
        return progress | {"best_step": None, "best_value": None, "stale": 0}

    def check_unused(self) -> None:
        """Refuse a folder that holds anything but the leftovers of a run killed as it began."""
        if self.exists:
            raise InputError(
                f"{self.path} already holds a run. Choose another folder with --dir, or continue "
                f"it: {command_line('resume', self.store)}"
            )
        has_trained = self.metadata.is_file() and self.steps()
        has_entries = self.store.is_file() or set(self.store.names()) - {LOCK, LEASE}
        if has_trained or (has_entries and not (self._unfinished.exists() or self.parent.exists())):
            raise InputError(f"{self.path} is not empty. Choose another folder with --dir.")

    @contextmanager
    def creating(self) -> Iterator[None]:
        """Fill a new folder, under its lock. If that is cut short, the folder counts as unused."""
        self.check_unused()
        self._unfinished.append(b"")
        self.store.sync()
        self.metadata.delete()
        for leftover in (self.checkpoints, self.frozen, self.plugins, self.parent):
            leftover.discard()
        self.lineage.delete()
        self.store.write_barrier()
        with files.writing(self.path):
            yield
        self.clear_leftovers()
        store_at(self.path.absolute().parent).sync()

    def steps(self) -> list[int]:
        """The steps that have a checkpoint folder, sound or not."""
        names = self.checkpoints.committed(MANIFEST)
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.checkpoints / step)

    def verified(self, step: int) -> Checkpoint:
        return self.open(step).verify(hashes=self.verify_hashes)

    def latest_sound(self) -> tuple[Checkpoint | None, dict[int, DamagedError]]:
        """The latest sound checkpoint, if the run ever saved, and the faults of later ones."""
        damaged: dict[int, DamagedError] = {}
        last = self.read_metadata().last_step_to_keep
        for step in (step for step in reversed(self.steps()) if step <= last):
            try:
                return self.verified(step), damaged
            except DamagedError as error:
                if step not in self.steps():  # A live run has retired it meanwhile.
                    return self.latest_sound()
                damaged[step] = error
        # A copy of a bucket may hold a first checkpoint that was still being uploaded.
        has_manifest = any((self.checkpoints / step / MANIFEST).exists() for step in damaged)
        if has_manifest or self.read_metadata().has_saved:
            raise RunError(
                *map(str, damaged.values()),
                f"{self.path} has no sound checkpoint left. Restore one from a backup, or start "
                "again in another folder.",
            )
        return None, damaged

    def read(self, step: int | str, use: Callable[[Checkpoint], Result]) -> Result:
        """`use` of the verified checkpoint at a step, "latest", "best" or "preferred".

        "preferred" is the best where there is one. A live run may retire a checkpoint while it is
        being read; then the choice is made again.
        """
        try:
            return self.retrying(lambda: use(self._choose(step)))
        except DamagedError:
            if self.verify_hashes:
                raise
        self.verify_hashes = True
        return self.read(step, use)

    def retrying(self, work: Callable[[], Result]) -> Result:
        """The result of `work`, which is begun again if it fails and a checkpoint has gone."""
        while True:
            before = self.steps()
            try:
                return work()
            except Exception:
                if set(before) <= set(self.steps()):
                    raise

    def _choose(self, step: int | str) -> Checkpoint:
        if isinstance(step, int):
            if step not in self.steps():
                kept = listing(self.steps(), 20) or "none"
                raise InputError(f"{self.path} has no checkpoint at step {step}. It has: {kept}.")
            return self.verified(step)
        metadata = self.read_metadata()
        steps = [each for each in self.steps() if each <= metadata.last_step_to_keep]
        while steps and not metadata.finished and self._was_being_uploaded(steps[-1]):
            steps.pop()
        if not steps:
            self.latest_sound()  # It raises if the run has ever saved.
            raise InputError(f"{self.path} has no checkpoint yet.")
        chosen = steps[-1]
        try:
            if metadata.finished and self.history.is_file():  # Its last checkpoint may have gone.
                chosen = max(chosen, last_step(self.history))
            best = self.progress_at(self.open(chosen))["best_step"]
            if step == "best" and best is None:
                raise InputError(
                    f"{self.path} has no best checkpoint: that needs eval.metric and one "
                    "evaluation."
                )
            if step != "latest" and best is not None:
                chosen = best
            return self.verified(chosen)
        except DamagedError as error:  # Another checkpoint would give another result.
            others = listing((each for each in steps if each != chosen), 20) or "none"
            raise (InputError if step == "preferred" else RunError)(
                f"{error} To use another, name it with --step N or as {self.checkpoints}/N. The "
                f"others are: {others}."
            ) from None

    def _was_being_uploaded(self, step: int) -> bool:
        """A copy of a bucket may hold a checkpoint's shards, which go up before its manifest."""
        checkpoint = self.checkpoints / step
        return not (checkpoint / MANIFEST).is_file() and (checkpoint / "shards").exists()

    def sound_before(self, step: int) -> Iterator[Checkpoint]:
        """The checkpoints that today's recipe takes to this step, the latest first."""
        since = self.read_metadata().since
        for each in reversed(self.steps()):
            if since <= each < step:
                with suppress(DamagedError):
                    checkpoint = self.verified(each)
                    yield checkpoint

    def place_for_damaged(self, name: str) -> Store:
        """Where something damaged can be set aside without replacing anything."""
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        places = (self.store / "damaged" / name for name in names)
        return next(place for place in places if not place.exists())

    def clear_leftovers(self) -> None:
        """Remove what a killed process would have removed."""
        self.staging.discard()
        self._unfinished.delete()
        if self.steps():
            self.parent.discard()
        for name in self.store.names():
            if name.startswith(".partial-"):
                (self.store / name).delete()


def without_allowance(leader: dict[str, Any] | None) -> dict[str, Any] | None:
    """Steps that train another way get no allowance for noise until one has beaten the leader."""
    return leader and leader | {"parts": []}


def runs_in(root: Path) -> Iterator[RunFolder]:
    """The run at `root`, or else all those below it."""
    if not (store_at(root).is_remote or root.is_dir()):
        raise InputError(f"{root} is not a folder.")
    if (folder := RunFolder(root)).exists:
        yield folder
        return
    for name in folder.store.folders():
        if not name.startswith("."):
            yield from runs_in(folder.path / name)
