"""A run folder: where things are in it, who may write to it, and which checkpoint to use."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainer.config.errors import InputError, RunError, listing
from trainer.core.host import files, notices
from trainer.core.storage.checkpoint import Checkpoint, DamagedError, check_format

Result = TypeVar("Result")

_LOCK = ".lock"
_UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run. The recipe is written last, so a folder that has one is complete."""

    path: Path

    recipe = property(lambda self: self.path / "recipe.toml")
    metadata = property(lambda self: self.path / "run.json")
    data = property(lambda self: self.path / "data.json")
    history = property(lambda self: self.path / "metrics.jsonl")
    plugins = property(lambda self: self.path / "plugins")
    checkpoints = property(lambda self: self.path / "checkpoints")
    staging = property(lambda self: self.path / ".staging")

    @property
    def exists(self) -> bool:
        return self.recipe.is_file() and self.metadata.is_file()

    @classmethod
    def locate(cls, path: "str | os.PathLike[str]") -> tuple["RunFolder", int | None]:
        """The run at `path`, and a step if `path` is one of its checkpoints."""
        path = Path(path).expanduser()
        whole = files.absolute(path)
        folder, step = cls(path), None
        if whole.parent.name == "checkpoints" and whole.name.isdecimal() and not folder.exists:
            root = path.parent.parent if path.parent.name == "checkpoints" else whole.parent.parent
            folder, step = cls(root), int(whole.name)
        if not folder.exists:
            state = "is not a run folder" if path.exists() else "does not exist"
            raise InputError(
                f"{path} {state}. A run is the folder that `trainer run` made, such as runs/NAME."
            )
        check_format(folder.path, folder.read_metadata().get("format"))
        return folder, step

    def read_metadata(self) -> dict[str, Any]:
        return files.read_json(self.metadata)

    def update_metadata(self, **changes: Any) -> None:
        metadata = self.read_metadata()
        if any(metadata.get(name) != value for name, value in changes.items()):
            files.write_json(self.metadata, metadata | changes)

    def read_data_schema(self) -> dict[str, Any]:
        stored = files.read_json(self.data)
        # The first release kept the label's scale only in a table's encoder.
        label = stored["encoder"].get("encoder", {}).get("label", {})
        stored["spec"].setdefault("label_scale", label.get("scale", 1.0))
        return stored

    def check_unused(self) -> None:
        """Refuse a folder that holds anything but the leftovers of a run killed as it began."""
        if self.exists:
            raise InputError(
                f"{self.path} already holds a run. Continue it with `trainer resume {self.path}`, "
                "or choose another folder with --dir."
            )
        if self.path.exists():
            entries = set(os.listdir(self.path)) if self.path.is_dir() else {self.path.name}
            if entries - {_LOCK} and _UNFINISHED not in entries:
                raise InputError(f"{self.path} is not empty. Choose another folder with --dir.")

    @contextmanager
    def creating(self) -> Iterator[None]:
        """Fill a new folder, under its lock. If that is cut short, the folder counts as unused."""
        self.check_unused()
        with files.writing(self.path):
            (self.path / _UNFINISHED).touch()
            for leftover in (self.checkpoints, self.plugins, self.staging):
                shutil.rmtree(leftover, ignore_errors=True)
            yield
            (self.path / _UNFINISHED).unlink()
            files.sync(self.path.absolute().parent)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint folder, sound or not."""
        names = os.listdir(self.checkpoints) if self.checkpoints.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.checkpoints / str(step))

    def latest_sound(self) -> tuple[Checkpoint | None, dict[int, DamagedError]]:
        """The latest sound checkpoint, if the run ever saved, and the faults of later ones."""
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.steps()):
            try:
                return self.open(step).verify(), damaged
            except DamagedError as error:
                damaged[step] = error
        if damaged or self.read_metadata().get("has_saved"):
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
        while True:
            before = self.steps()
            try:
                return use(self._choose(step))
            except Exception:
                if set(before) <= set(self.steps()):
                    raise

    def _choose(self, step: int | str) -> Checkpoint:
        if isinstance(step, int):
            if step not in self.steps():
                kept = listing(self.steps(), 20) or "none"
                raise InputError(f"{self.path} has no checkpoint at step {step}. It has: {kept}.")
            return self.open(step).verify()
        latest, damaged = self.latest_sound()
        if latest is None:
            raise InputError(f"{self.path} has no checkpoint yet.")
        for error in (error for number, error in damaged.items() if number in self.steps()):
            notices.warn(f"{error} Going by step {latest.step} instead.")
        best = latest.manifest["journal"]["best_step"]
        if step == "best" and best is None:
            raise InputError(
                f"{self.path} has no best checkpoint: that needs eval.metric and one evaluation."
            )
        if step == "latest" or best in (None, latest.step):
            return latest
        try:
            return self._choose(best)
        except (DamagedError, InputError) as error:
            if step == "best":
                raise
            notices.warn(f"{error} That was the best step; using step {latest.step} instead.")
            return latest

    def set_aside(self, step: int) -> Path:
        """Move a damaged checkpoint out of the way, never over an earlier one."""
        names = itertools.chain([str(step)], (f"{step}-{n}" for n in itertools.count(2)))
        place = next(p for name in names if not (p := self.path / "damaged" / name).exists())
        with files.writing(place):
            place.parent.mkdir(exist_ok=True)
            (self.checkpoints / str(step)).rename(place)
        return place

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the one writer of `folder`. The kernel frees the lock however this process ends."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / _LOCK).open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder} is in use: another process is writing to it. Wait for that one to end, "
                "or stop it."
            ) from None
        except OSError as error:
            notices.warn(
                f"{folder} cannot be locked ({files.reason(error)}), so a second process that "
                "writes to it would not be refused."
            )
        yield
