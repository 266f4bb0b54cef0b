"""The loop on the host: feed a chunk of steps, account for it, evaluate, save, stop."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from trainer.config.errors import DivergedError, RunError
from trainer.core import cluster
from trainer.core.cadence import Cadence
from trainer.core.embedding import NO_STRAY
from trainer.core.evaluation import report_strays
from trainer.core.feed import Feed
from trainer.core.journal import Goal, Journal, Record
from trainer.core.readings import Reading, sum_of_squares
from trainer.core.snapshot import snapshot
from trainer.core.state import State
from trainer.core.step import Learner
from trainer.core.stopping import Interrupted, Stop
from trainer.core.storage import arrays
from trainer.core.storage.history import History
from trainer.core.storage.writer import CheckpointWriter

# A chunk is sized to take about this long, which bounds the wait for a signal to be answered.
_CHUNK_SECONDS = 0.3


class Advanced(NamedTuple):
    """A chunk has ended, and these records were added to the history."""

    step: int
    loss: float | None
    records: list[Record]


@dataclass
class Loop:
    """A run in progress.

    Attributes:
        advance: `Learner.steps`, compiled. It consumes the state that it is given.
        evaluate: From a state to its metrics; None without held-out data.
        cause: Why the loop stopped early, as in `Stop.cause`.
    """

    learner: Learner
    advance: Callable[..., tuple[State, Reading]]
    evaluate: Callable[[State], dict[str, Any]] | None
    feed: Feed
    history: History
    checkpoints: CheckpointWriter
    cadence: Cadence
    goal: Goal | None
    stop: Stop
    state: State
    journal: Journal
    cause: float = 0

    def __post_init__(self) -> None:
        known, params = self.journal.squares, self.state.params
        self.journal.squares = {
            name: known[name] if name in known else float(sum_of_squares(params[name]))
            for name in self.learner.optimizer.tables
        }
        self._saved = _moment(asdict(self.journal))
        self._saved_at = time.monotonic()
        self._pace = 1  # The most steps for the next chunk.
        self._count = self._plan(self.journal.step)
        self._accounted = True  # Whether the journal and history describe the state.

    def run(self) -> Generator[Advanced, None, None]:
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

    def _train(self) -> Iterator[Advanced]:
        journal = self.journal
        if journal.pending:
            yield self._evaluate()
        while journal.step < self.cadence.end and not journal.out_of_patience(self.goal):
            event, seconds_a_step = self._chunk()
            yield event
            arrays.preload()  # Only the first call imports: after the first step, before a save.
            if journal.pending:
                if journal.step == self.cadence.steps:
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
            if overdue_anywhere or self.cadence.saves(journal.step):
                self.save()

    def _chunk(self) -> tuple[Advanced, float]:
        began, step, count = time.monotonic(), self.journal.step, self._count
        logged = self.cadence.logs(step + 1 + np.arange(self.feed.capacity))
        feed = self.feed.take(step, count)
        self._accounted = False
        self.state, readings = self.advance(self.state, feed, logged, np.int32(count))

        self._count = self._plan(step + count)
        if self._count:
            self.feed.prepare(step + count, self._count)
        readings = jax.tree.map(lambda rows: rows[:count], jax.device_get(readings))
        seconds_a_step = (time.monotonic() - began) / count

        good = self._good_steps(readings)
        speed = self.feed.batch_size / seconds_a_step
        rates = {"examples_per_second": speed, **self.learner.task.rates(speed)}
        records = self.journal.absorb(readings, logged[:good], rates)
        if good == count and self.evaluate and self.cadence.evaluates(step + count):
            self.journal.pending = records.pop() if logged[count - 1] else {"step": step + count}
        self.history.append(records)
        if good < count:
            self._fail(jax.tree.map(lambda rows: rows[good], readings), step + good + 1)
        self._accounted = True
        losses = readings.metrics["loss"][readings.finite]
        loss = float(losses.mean()) if losses.size else None
        return Advanced(step + count, loss, records), seconds_a_step

    def _plan(self, step: int) -> int:
        return min(self._pace, self.cadence.until_pause(step))

    def _good_steps(self, readings: Reading) -> int:
        """How many steps came before the first that ends the run."""
        good = readings.finite | self.learner.skip_nonfinite
        for strays in readings.strays.values():
            good = good & (strays == NO_STRAY)
        return len(good) if good.all() else int(good.argmin())

    def _fail(self, reading: Reading, step: int) -> None:
        report_strays(self.learner.network, reading.strays, f"At step {step}")
        loss = reading.metrics["loss"]
        fault = "the update was not finite" if np.isfinite(loss) else f"the loss was {loss}"
        remedy = "Try a lower optimizer.learning_rate, optimizer.clip_norm"
        if spoiled := self.feed.not_finite(step - 1):
            remedy = f"That batch's {spoiled[0]!r} holds NaN or infinity. Mend the data"
        raise DivergedError(
            f"Training diverged at step {step}: {fault}. Earlier checkpoints are kept. {remedy}, "
            'or set run.on_nonfinite = "skip".'
        )

    def _evaluate(self) -> Advanced:
        assert self.evaluate is not None
        try:
            record = self.journal.judge(self.evaluate(self.state), self.goal)
        except RunError:
            if cluster.is_alone():
                self.save()
            raise
        self.history.append([record])
        if self.journal.best_step == self.journal.step:
            self.save()
        return Advanced(self.journal.step, None, [record])

    def save(self, always: bool = False) -> None:
        """Start to save, if anything has happened since the last time."""
        journal = asdict(self.journal)
        if always or _moment(journal) != self._saved:
            self.history.sync()
            self.checkpoints.save(snapshot(self.learner, self.state), journal)
            self._saved, self._saved_at = _moment(journal), time.monotonic()


def _moment(journal: dict[str, Any]) -> tuple[int, bool]:
    return journal["step"], journal["pending"] is None
