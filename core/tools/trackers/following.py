"""Sending a run's history to a tracker, so that each curve there has every step once.

A thread reads the history's file, so training never waits for it. An exact resume repeats steps
that the tracker already has, and those are passed over. Where the run has gone another way from an
earlier step, as after a rewind, a new tracked run takes the whole history.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from trainer.config.errors import TrainerError
from trainer.config.overrides import flatten
from trainer.config.schema import Recipe
from trainer.core.built_in import built_in
from trainer.core.engine.host import files, notices
from trainer.core.engine.host.background import in_background
from trainer.core.engine.loop.progress import Record
from trainer.core.engine.runs.changes import alters_training
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import last_step, parse_records
from trainer.core.engine.storage.metadata import Metadata

PERIOD = 2.0
PATIENCE = 30.0  # The seconds for which a run that has ended waits for its tracker.
_LONGEST_PAUSE = 60.0
# The trials of a sweep take turns at a tracker, and only the first waits for one that is down.
_turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
_given_up: dict[str, float] = {}


@dataclass(frozen=True)
class Tracked:
    """tracked/<tracker>.json: the tracked run that a run now writes to.

    Attributes:
        parent: The `id` of the tracked run that it branched from.
        through: No later step has been sent to it.
        rewinds: How many the run had made by then.
        course: A hash of all that decided the records by then.
    """

    id: str
    parent: str | None
    branches: int = 0
    through: int = -1
    rewinds: int = 0
    course: str = ""


class Client(Protocol):
    """One tracked run. It is made from the recipe's table, a Tracked, a name and the recipe."""

    def send(self, records: list[Record]) -> None:
        """Add those that the tracker does not have yet. The first call has the whole history."""

    def close(self, status: str) -> None:
        """The run is "finished", "failed" or "stopped"."""


@contextmanager
def following(recipe: Recipe, folder: RunFolder) -> Iterator[None]:
    followers = [_Follower(name, recipe, folder) for name in recipe.log.trackers]
    threads = [in_background(follower.follow) for follower in followers]
    try:
        yield
    finally:
        for follower in followers:
            follower.has_ended.set()
        for follower, thread in zip(followers, threads, strict=True):
            is_down = time.monotonic() < _given_up.get(follower.name, 0)
            with suppress(TimeoutError):
                thread.result(0 if is_down else PATIENCE)
            follower.is_abandoned = True
            if not thread.done() and not is_down:
                _given_up[follower.name] = time.monotonic() + _LONGEST_PAUSE
            if not (thread.done() and thread.result()):
                notices.say(
                    f"log.{follower.name}: the tracker lacks some of this run's records. The next "
                    "resume sends them, even if the run has finished."
                )


class _Follower:
    def __init__(self, name: str, recipe: Recipe, folder: RunFolder) -> None:
        self.name = name
        self.has_ended = threading.Event()
        self.is_abandoned = False
        self._recipe = recipe
        self._folder = folder
        self._file = folder.tracked / f"{name}.json"
        self._client: Client | None = None
        self._offset = 0
        metadata = folder.read_metadata()
        self._tracked = _read(folder, name) or Tracked(metadata.id, _parent_of(metadata, name))
        if not self._tracked.id.startswith(metadata.id):  # The folder is a copy of another run.
            self._tracked = Tracked(metadata.id, self._tracked.id)
        if (course := _course_of(recipe, metadata)) != self._tracked.course:
            has_begun = folder.history.status().size
            self._go_back(last_step(folder.history) if has_begun else -1, course=course)

    def follow(self) -> bool:
        """Until the run has ended. Returns whether the tracker then has everything."""
        pause = PERIOD
        while True:
            is_last = self.has_ended.is_set()
            try:
                with _turns[self.name]:
                    self._send(is_last)
            except Exception as error:
                if pause == PERIOD and not self.is_abandoned:
                    reason = self._recipe.without_secrets(str(error) or repr(error))
                    notices.say(
                        f"log.{self.name}: {reason.splitlines()[0][:300]} (Training goes on.)"
                    )
                if is_last:
                    return False
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._close("stopped")
            else:
                if is_last:
                    return True
                pause = PERIOD
            self.has_ended.wait(pause)

    def _send(self, is_last: bool) -> None:
        metadata = self._folder.read_metadata()
        if undone := metadata.rewinds[self._tracked.rewinds :]:
            if not undone[-1].done:
                return None
            self._go_back(min(each.to or 0 for each in undone), rewinds=len(metadata.rewinds))
        self._client = self._client or self._connect()
        content = self._folder.history.get(start=self._offset)
        content = content[: content.rfind(b"\n") + 1]
        if self._folder.read_metadata().rewinds != metadata.rewinds:
            return self._send(is_last)
        if records := parse_records(content):
            self._note(through=max(self._tracked.through, records[-1]["step"]))
            self._client.send(records)
        self._offset += len(content)
        if is_last:
            metadata = self._folder.read_metadata()
            status = "finished" if metadata.finished else "stopped"
            self._client.close("failed" if metadata.diverged or metadata.failed else status)
        return None

    def _connect(self) -> Client:
        stored = self._recipe.as_stored()
        del stored["log"]
        make: Callable[..., Client] = built_in("tracker", self.name)
        self._offset = 0
        settings = self._recipe.log.trackers[self.name]
        return make(settings, self._tracked, self._folder.path.absolute().name, stored)

    def _close(self, status: str) -> None:
        if self._client:
            with suppress(Exception):
                self._client.close(status)
        self._client = None

    def _go_back(self, step: int, **changes: Any) -> None:
        """The run goes another way after this step, and no tracker can take points back."""
        old = self._tracked
        if old.through > step:
            self._close("stopped")
            branches = old.branches + 1
            new = f"{self._folder.read_metadata().id}-{branches}"
            changes |= {"id": new, "parent": old.id, "branches": branches, "through": -1}
        self._note(**changes)

    def _note(self, **changes: Any) -> None:
        if self.is_abandoned:  # The folder may have another writer by now.
            raise TimeoutError
        tracked = replace(self._tracked, **changes)
        self._file.put_json(asdict(tracked))
        self._tracked = tracked


def _read(folder: RunFolder, name: str) -> Tracked | None:
    with suppress(TrainerError, TypeError):
        return Tracked(**(folder.tracked / f"{name}.json").get_json())
    return None


def _parent_of(metadata: Metadata, name: str) -> str | None:
    """For a fork, the tracked run that its parent writes to."""
    if not (metadata.parent and (parent := metadata.parent.id)):
        return None
    tracked = _read(RunFolder(Path(metadata.parent.dir)), name)
    return tracked.id if tracked and tracked.id.startswith(parent) else parent


def _course_of(recipe: Recipe, metadata: Metadata) -> str:
    keys = {
        key: value
        for key, value in flatten(recipe.as_stored()).items()
        if key.startswith(("eval.", "log.every")) or alters_training({key: (value, value)})
        if not str(value).startswith("/")
    }
    others = metadata.steps, metadata.hashes, metadata.eval_sets, metadata.scored_after
    return files.sha256_text(ascii([sorted(keys.items()), *others]))
