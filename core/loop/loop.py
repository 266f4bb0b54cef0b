"""The loop on the host: feed a chunk of steps, account for it, evaluate, save, stop."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from trainer.config.errors import DivergedError, RunError
from trainer.core.devices import cluster
from trainer.core.devices.stopping import Interrupted, Stop
from trainer.core.learner.metrics import StepMetrics, sum_of_squares
from trainer.core.learner.state import TrainState
from trainer.core.learner.step import Learner
from trainer.core.loop.cadence import Cadence
from trainer.core.loop.evaluation import report_strays
from trainer.core.loop.feed import Feed
from trainer.core.loop.progress import Goal, Progress, Record
from trainer.core.loop.snapshot import snapshot
from trainer.core.parameters.embedding import NO_STRAY
from trainer.core.parameters.network import Weights
from trainer.core.storage import arrays
from trainer.core.storage.history import History
from trainer.core.storage.writer import CheckpointWriter

# A chunk is sized to take about this long, which bounds the wait for a signal to be answered.
_CHUNK_SECONDS = 0.3


class ChunkEnded(NamedTuple):
    """A chunk has ended, and these records were added to the history."""

    step: int
    loss: float | None
    records: list[Record]


@dataclass
class Loop:
    """A run in progress.

    Attributes:
        advance: `Learner.steps`, compiled. It consumes the state that it is given.
        averaged: From a state to the arrays that stand in for its own in evaluation.
        evaluate: From a state to its metrics; None without held-out data.
        cause: Why the loop stopped early, as in `Stop.cause`.
    """

    learner: Learner
    advance: Callable[..., tuple[TrainState, StepMetrics]]
    averaged: Callable[[TrainState], Weights]
    evaluate: Callable[[TrainState], dict[str, Any]] | None
    feed: Feed
    history: History
    checkpoints: CheckpointWriter
    cadence: Cadence
    goal: Goal | None
    stop: Stop
    state: TrainState
    progress: Progress
    cause: float = 0

    def __post_init__(self) -> None:
        known, params = self.progress.squares, self.state.params
        self.progress.squares = {
            name: known[name] if name in known else float(sum_of_squares(params[name]))
            for name in self.learner.optimizer.tables
        }
        self._saved = _moment(asdict(self.progress))
        self._saved_at = time.monotonic()
        self._pace = 1  # The most steps for the next chunk.
        self._count = self._plan(self.progress.step)
        self._accounted = True  # Whether the progress and history describe the state.

    def run(self) -> Generator[ChunkEnded, None, None]:
        """Train to the end, or until told to stop. Either way every finished step is saved."""
        try:
            yield from self._train()
        except Interrupted as interruption:
            self.cause = interruption.cause
        except RunError:
            self.checkpoints.settle()
            raise
        except (Exception, GeneratorExit):
            # A fault in the user's data source or logger need not cost the steps before it.
            if self._accounted and cluster.is_alone():
                self.save()
            self.checkpoints.settle()
            raise
        self.save(always=self.cadence.stop_at == 0)
        self.checkpoints.wait()

    def _train(self) -> Iterator[ChunkEnded]:
        progress = self.progress
        if progress.pending:
            yield self._evaluate()
        while progress.step < self.cadence.end and not progress.out_of_patience(self.goal):
            event, seconds_a_step = self._chunk()
            yield event
            arrays.preload()  # Only the first call imports: after the first step, before a save.
            if progress.pending:
                if progress.step == self.cadence.steps:
                    self.save()  # What may be the run's first evaluation must not risk its steps.
                yield self._evaluate()

            overdue = time.monotonic() - self._saved_at > self.cadence.save_seconds
            cause, overdue_anywhere, failed, seconds_a_step = cluster.greatest(
                [self.stop.cause, overdue, self.checkpoints.has_failed, seconds_a_step],
                self.stop.timeout,
            )
            self._pace = int(np.clip(_CHUNK_SECONDS / seconds_a_step, 1, 8 * self._pace))
            self._pace = min(self._pace, self.feed.capacity)
            if failed:
                self.checkpoints.wait()
            if cause:
                raise Interrupted(cause)
            if overdue_anywhere or self.cadence.saves(progress.step):
                self.save()

    def _chunk(self) -> tuple[ChunkEnded, float]:
        began, step, count = time.monotonic(), self.progress.step, self._count
        logged = self.cadence.logs(step + 1 + np.arange(self.feed.capacity))
        feed = self.feed.take(step, count)
        self._accounted = False
        self.state, metrics = self.advance(
            self.state, feed, *jax.device_put((logged, np.int32(count)))
        )

        self._count = self._plan(step + count)
        if self._count:
            self.feed.prepare(step + count, self._count)
        metrics = jax.tree.map(lambda rows: rows[:count], jax.device_get(metrics))
        seconds_a_step = (time.monotonic() - began) / count

        good = self._good_steps(metrics)
        speed = self.feed.batch_size / seconds_a_step
        rates = {"examples_per_second": speed}
        if tokens := self.learner.task.tokens_per_example:
            rates["tokens_per_second"] = speed * tokens
        records = self.progress.absorb(metrics, logged[:good], rates)
        if good == count and self.evaluate and self.cadence.evaluates(step + count):
            self.progress.pending = records.pop() if logged[count - 1] else {"step": step + count}
        self.history.append(records)
        if good < count:
            self._fail(jax.tree.map(lambda rows: rows[good], metrics), step + good + 1)
        if self.progress.skipped == self.cadence.steps:
            raise DivergedError(
                f"Nothing was learned: all {self.cadence.steps:,} steps were skipped, because the "
                'loss or its gradient was not finite. Set run.on_nonfinite = "stop" to see why.'
            )
        self._accounted = True
        losses = metrics.means("loss")
        loss = float(losses.mean()) if losses.size else None
        return ChunkEnded(step + count, loss, records), seconds_a_step

    def _plan(self, step: int) -> int:
        return min(self._pace, self.cadence.until_pause(step))

    def _good_steps(self, metrics: StepMetrics) -> int:
        """How many steps came before the first that ends the run."""
        good = metrics.finite | self.learner.skip_nonfinite
        for strays in metrics.strays.values():
            good = good & (strays == NO_STRAY)
        return len(good) if good.all() else int(good.argmin())

    def _fail(self, row: StepMetrics, step: int) -> None:
        report_strays(self.learner.network, row.strays, f"At step {step}")
        loss = row.sums["loss"][0]
        fault = "the update was not finite" if np.isfinite(loss) else f"the loss was {loss}"
        remedy = "Try a lower optimizer.learning_rate, optimizer.clip_norm"
        if spoiled := self.feed.not_finite(step - 1):
            remedy = f"That batch's {spoiled[0]!r} holds NaN or infinity. Mend the data"
        raise DivergedError(
            f"Training diverged at step {step}: {fault}. Earlier checkpoints are kept. {remedy}, "
            'or set run.on_nonfinite = "skip".'
        )

    def _evaluate(self) -> ChunkEnded:
        assert self.evaluate is not None
        try:
            record = self.progress.judge(self.evaluate(self.state), self.goal)
        except RunError:
            if cluster.is_alone():
                self.save()
            raise
        self.history.append([record])
        if self.progress.best_step == self.progress.step:
            self.save()
        return ChunkEnded(self.progress.step, None, [record])

    def save(self, always: bool = False) -> None:
        """Start to save, if anything has happened since the last time."""
        progress = asdict(self.progress)
        if always or _moment(progress) != self._saved:
            leaves = snapshot(self.learner, self.state, self.averaged(self.state))
            self.checkpoints.save(leaves, progress, self.history.sync())
            self._saved, self._saved_at = _moment(progress), time.monotonic()


def _moment(progress: dict[str, Any]) -> tuple[int, bool]:
    return progress["step"], progress["pending"] is None
