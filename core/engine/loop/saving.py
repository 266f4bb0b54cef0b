"""When a run's state is saved, and the check that it is finite first."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RunError, listing
from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.devices import cluster
from trainer.core.engine.learner.state import TrainState, to_leaves
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.loop.faults import Fault
from trainer.core.engine.loop.progress import Progress, Record
from trainer.core.engine.loop.spikes import failure_at
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import Json
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.history import History
from trainer.core.engine.storage.writer import CheckpointWriter


class _Content(NamedTuple):
    leaves: Weights
    progress: dict[str, Json]
    history: dict[str, Json]


@dataclass
class Saver:
    """Saves a state together with the progress and the history that describe it."""

    run: Run
    cadence: Cadence
    progress: Progress
    history: History
    writer: CheckpointWriter

    def __post_init__(self) -> None:
        self._has_failed = False
        self._note_saved()

    def log(self, records: list[Record]) -> None:
        with self._may_fail():
            self.history.append(records)

    def is_due(self) -> bool:
        """Whether the cadence asks for a save. Raises if the last one failed on any process."""
        is_late = time.monotonic() - self._saved_at > self.cadence.save_seconds
        overdue, failed = cluster.greatest([is_late, self.writer.has_failed], self.writer.timeout)
        if failed:
            self.wait()
        return bool(overdue) or self.cadence.saves(self.progress.step)

    def save(self, state: TrainState) -> None:
        """Start to save in the background, if anything has happened since the last time."""
        if self._position() != self._saved:
            self.write(state)

    def save_best(self, state: TrainState) -> None:
        self.save(state)

    def write(self, state: TrainState) -> None:
        with self._may_fail():
            self.writer.save(*self._content(state))
        self._note_saved()

    def wait(self) -> None:
        with self._may_fail():
            self.writer.wait()

    def rescue(self, state: TrainState) -> None:
        """Save while an error is on its way up, unless writing is what failed."""
        is_consumed = any(array.is_deleted() for array in jax.tree.leaves(state))
        if cluster.is_alone() and not (is_consumed or self._has_failed):
            with suppress(RunError):
                self.save(state)

    def settle(self) -> None:
        """Wait for the save in progress, but leave its failure unsaid."""
        self.writer.settle()

    def flush(self) -> None:
        """Have all that is meant to be saved in the folder."""
        self.settle()
        self.wait()

    def go_back(self, checkpoint: Checkpoint | None, progress: dict[str, Json]) -> None:
        """Go on as from a resume, now that the folder ends with this checkpoint."""
        vars(self.progress).update(vars(Progress(**copy.deepcopy(progress))))
        self.history.reopen()
        self.writer.go_on_from(checkpoint)
        self.run.feed.close()
        self.run.feed.go_on_from(self.progress.step, self.progress.position)
        self._note_saved()

    def _content(self, state: TrainState) -> _Content:
        self.progress.position = self.run.feed.position(self.progress.step)
        leaves = checked_leaves(self.run.learner, state, self.run.programs.eval_weights(state))
        return _Content(leaves, asdict(self.progress), self.history.sync())

    def _position(self) -> tuple[int, bool]:
        return self.progress.step, self.progress.pending is None

    def _note_saved(self) -> None:
        self._saved = self._position()
        self._saved_at = time.monotonic()

    @contextmanager
    def _may_fail(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._has_failed = True
            raise


class DeferringSaver(Saver):
    """Keeps a best state in memory until the next save, as a fused sweep finds very many."""

    _best: _Content | None = None

    def save_best(self, state: TrainState) -> None:
        self._best = self._content(state)

    def write(self, state: TrainState) -> None:
        self._write_best()
        super().write(state)

    def settle(self) -> None:
        with suppress(RunError):
            self._write_best()
        super().settle()

    def _write_best(self) -> None:
        best = self._best
        self._best = None
        if best:
            with self._may_fail():
                self.writer.save(*best)


def checked_leaves(learner: Learner, state: TrainState, eval_weights: Weights) -> Weights:
    """The state by name and, under "averaged/", the weights that replace its own in evaluation."""
    leaves = to_leaves(state) | {f"averaged/{name}": array for name, array in eval_weights.items()}
    floats = {
        name: array
        for name, array in leaves.items()
        if jnp.issubdtype(array.dtype, jnp.floating) and not name.startswith("guard/")
    }
    # A finite sum proves its terms finite, and needs no memory. Only the others need a closer look.
    suspects = [
        name for name, total in jax.device_get(_sums(floats)).items() if not np.isfinite(total)
    ]
    if bad := [name for name in suspects if not _is_sound(learner, name, leaves[name])]:
        step = int(state.step)
        message = f"Training diverged by step {step}: {listing(bad, 3)} held values that are "
        # Without this save, it would have shown in the next step's loss.
        raise Fault(f"{message}not finite.", failure_at(step + 1, learner.loss_names[0]))
    return leaves


@jax.jit
def _sums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: array.sum() for name, array in arrays.items()}


def _is_sound(learner: Learner, name: str, array: jax.Array) -> bool:
    """Constants and a task's carry may hold infinities on purpose, as attention masks do."""
    networks = [learner.model_and_task.network, *learner.model_and_task.teachers.values()]
    constants = [p.name for network in networks for p in network.parameters if p.role == "buffer"]
    if name.startswith("carry") or any(name.endswith(f"/{constant}") for constant in constants):
        return not jnp.isnan(array).any()
    return bool(jnp.isfinite(array).all())
