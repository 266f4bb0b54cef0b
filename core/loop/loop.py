"""The loop on the host: feed a chunk of steps, account for it, evaluate, save, stop.

A run saves when its cadence says so, at a new best, before its last evaluation, and whenever it
stops with steps that are sound and not yet saved.
"""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from trainer.config.errors import RunError
from trainer.core.compile.strides import Advance, joined
from trainer.core.devices import cluster
from trainer.core.devices.stopping import Interrupted, Stop
from trainer.core.learner.metrics import StepMetrics
from trainer.core.learner.state import TrainState
from trainer.core.learner.step import Learner
from trainer.core.loop import faults
from trainer.core.loop.cadence import Cadence
from trainer.core.loop.feed import Feed
from trainer.core.loop.progress import Goal, Progress, Record
from trainer.core.loop.saving import checked_leaves
from trainer.core.parameters.network import Weights
from trainer.core.storage import arrays
from trainer.core.storage.history import History
from trainer.core.storage.writer import CheckpointWriter

# A chunk is sized to take about this long, which bounds the wait for a signal to be answered.
_CHUNK_SECONDS = 0.3


class ChunkEnded(NamedTuple):
    """A chunk has ended, and these records were added to the history."""

    step: int
    losses: dict[str, float]
    records: list[Record]


@dataclass
class Loop:
    """A run in progress.

    Attributes:
        advance: Takes a chunk's steps. It consumes the state that it is given.
        averaged: From a state to the arrays that stand in for its own in evaluation.
        evaluate: From a state to its metrics; None without held-out data.
        speeds: From the seconds that a step took to the figures that are logged about it.
        keep_snapshots: Given the state at a pause, writes those targets' snapshots that are due.
        holds_best: Whether a best state may wait in memory for the next save.
        cause: Why the loop stopped early, as in `Stop.cause`.
    """

    learner: Learner
    advance: Advance
    averaged: Callable[[TrainState], Weights]
    evaluate: Callable[[TrainState], dict[str, Any]] | None
    speeds: Callable[[float], dict[str, float]]
    keep_snapshots: Callable[[TrainState, int], None]
    feed: Feed
    history: History
    checkpoints: CheckpointWriter
    cadence: Cadence
    goal: Goal | None
    stop: Stop
    state: TrainState
    progress: Progress
    holds_best: bool = False
    is_pruned: bool = False
    cause: float = 0

    def __post_init__(self) -> None:
        self._saved = _position(asdict(self.progress))
        self._saved_at = time.monotonic()
        self._pace = 1  # The most steps for a chunk.
        self._count = self._length_from(self.progress.step)  # The steps of the next chunk.
        self._held: tuple[Any, ...] | None = None  # A best checkpoint that is yet to be written.
        self.accounted = True  # Whether the progress and history describe the state.

    def run(self) -> Generator[ChunkEnded, None, None]:
        """Train to the end, or until told to stop. Either way every finished step is saved."""
        try:
            try:
                yield from self._train()
            except Interrupted as interruption:
                self.cause = interruption.cause
            except (Exception, GeneratorExit) as error:
                # A fault in the user's data source or logger need not cost the steps before it.
                if self.accounted and cluster.is_alone() and not isinstance(error, RunError):
                    self.save()
                raise
            self.save(always=self.cadence.stop_at == 0)
            self.checkpoints.wait()
        except (Exception, GeneratorExit):
            self.checkpoints.settle()  # No save may outlive the lock on the folder.
            raise
        finally:
            self.feed.close()

    @property
    def is_over(self) -> bool:
        return self.progress.step >= self.cadence.end or self.progress.out_of_patience(self.goal)

    def _train(self) -> Iterator[ChunkEnded]:
        yield from self.evaluations()
        while not self.is_over:
            event, seconds_a_step = self._chunk()
            yield event
            arrays.import_orbax()  # Now, so that neither the first step nor the first save waits.
            yield from self.evaluations()
            self.between_chunks(seconds_a_step)

    def between_chunks(self, seconds_a_step: float) -> None:
        """Stop or save if it is time. All processes act alike, on the greatest of their values."""
        overdue: float = time.monotonic() - self._saved_at > self.cadence.save_seconds
        cause, overdue, save_failed, seconds_a_step = cluster.greatest(
            [self.stop.cause, overdue, self.checkpoints.has_failed, seconds_a_step],
            self.stop.timeout,
        )
        self._pace = int(np.clip(_CHUNK_SECONDS / seconds_a_step, 1, 8 * self._pace))
        self._pace = min(self._pace, self.feed.capacity)
        if save_failed:
            self.checkpoints.wait()  # It raises the failure.
        if cause:
            raise Interrupted(cause)
        if overdue or self.cadence.saves(self.progress.step):
            self.save()

    def _chunk(self) -> tuple[ChunkEnded, float]:
        began, step, count = time.monotonic(), self.progress.step, self._count
        is_logged, end = self.cadence.logs(step + 1 + np.arange(self.feed.capacity)), step + count
        batches = self.feed.take(step, count)
        self.accounted = False
        self.state, parts = self.advance(self.state, batches, is_logged, count)

        self._count = self._length_from(end)
        if self._count:  # The next chunk's batches are read while the devices work on this one.
            self.feed.prepare(end, self._count)
        metrics = joined(parts, count)
        seconds_a_step = (time.monotonic() - began) / count
        return self.account(metrics, is_logged[:count], seconds_a_step), seconds_a_step

    def account(
        self, metrics: StepMetrics, is_logged: np.ndarray, seconds_a_step: float
    ) -> ChunkEnded:
        """Take in the steps that have led to the state, and raise if one of them ends the run."""
        step, count = self.progress.step, len(is_logged)
        end = step + count
        sound = faults.sound_steps(self.learner, metrics)
        records = self.progress.absorb(metrics, is_logged[:sound], self.speeds(seconds_a_step))
        if sound == count and self.evaluate and self.cadence.evaluates(end):
            # This step's record waits for its evaluation, which a stop may put off until a resume.
            self.progress.pending = records.pop() if is_logged[count - 1] else {"step": end}
        self.history.append(records)
        if sound < count:
            faults.fail(self.learner, self.feed, metrics, sound, step + sound + 1)
        faults.check_something_was_learned(self.progress.skipped, self.cadence.steps)
        self.keep_snapshots(self.state, end)
        self.accounted = True
        means = {
            f"{o.prefix}loss": metrics.means(f"{o.prefix}loss") for o in self.learner.objectives
        }
        losses = {name: float(each.mean()) for name, each in means.items() if each.size}
        return ChunkEnded(end, losses, records)

    def _length_from(self, step: int) -> int:
        return min(self._pace, self.cadence.until_pause(step))

    def evaluations(self) -> Iterator[ChunkEnded]:
        """The evaluation of this step, if one is due."""
        if not (self.progress.pending and self.evaluate):
            return
        if self.progress.step == self.cadence.steps:
            self.save()  # What may be the run's first evaluation must not risk its steps.
        try:
            record = self.progress.judge(self.evaluate(self.state), self.goal)
        except RunError:
            if cluster.is_alone():
                self.save()
            raise
        self.history.append([record])
        if self.progress.best_step == self.progress.step:
            self.save(later=self.holds_best)
        yield ChunkEnded(self.progress.step, {}, [record])

    def save(self, always: bool = False, later: bool = False) -> None:
        """Start to save, if anything has happened since the last time."""
        self.progress.position = self.feed.position(self.progress.step)
        progress = asdict(self.progress)
        if always or _position(progress) != self._saved:
            leaves = checked_leaves(self.learner, self.state, self.averaged(self.state))
            checkpoint = leaves, progress, self.history.sync()
            if later:
                self._held = checkpoint
                return
            self.save_held()
            self.checkpoints.save(*checkpoint)
            self._saved, self._saved_at = _position(progress), time.monotonic()

    def save_held(self) -> None:
        held, self._held = self._held, None
        if held:
            self.checkpoints.save(*held)


def _position(progress: dict[str, Any]) -> tuple[int, bool]:
    return progress["step"], progress["pending"] is None
