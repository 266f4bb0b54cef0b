"""What one run does about a spike or a NaN: warn, rewind or end."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainer.config.errors import DivergedError
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.devices import cluster
from trainer.core.engine.host import notices
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.loop import faults
from trainer.core.engine.loop.faults import Fault
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.loop.rewinding import Skips, plan_rewind, steps_to_skip
from trainer.core.engine.loop.saving import Saver
from trainer.core.engine.loop.spikes import Spike, find_spikes
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import append_records, read_records
from trainer.core.engine.storage.metadata import Rewind
from trainer.core.engine.storage.undoing import begin_rewind, complete_rewind

_APART = 16  # Spikes that are closer together count as one.
_SOON = 32
_MOST_WARNINGS = 3


@dataclass
class Watch:
    """Every process sees the same metrics, and so comes to the same decisions.

    Attributes:
        restore: Gives the state of a checkpoint or, for None, the run's first state.
    """

    run: Run
    folder: RunFolder
    progress: Progress
    saver: Saver
    restore: Callable[[Checkpoint | None], TrainState]

    def __post_init__(self) -> None:
        self.skips = Skips(self.run.settings.skip_steps, self.folder.read_metadata().rewinds)
        self._on_spike = self.run.settings.on_spike
        self._warnings = 0

    def first_fault(self, metrics: StepMetrics) -> Fault | None:
        """The first of a chunk's steps that the run may not go on from."""
        learner = self.run.learner
        progress = self.progress
        sound = faults.sound_steps(learner, metrics)
        tolerance = learner.model_and_task.spike_tolerance
        for spike in find_spikes(progress, metrics, sound, learner.loss_names, tolerance):
            if self._on_spike in ("rewind", "stop"):
                return Fault(f"Training spiked at step {spike.step}: {spike.words}.", spike)
            if progress.spiked is None or spike.step > progress.spiked + _APART:
                self._note(spike)
                self._warn(spike)
            progress.spiked = spike.step
        if sound == len(metrics.finite):
            return None
        return faults.fault_at(learner, metrics, sound, progress.step + sound + 1)

    def rewind(self, error: DivergedError) -> TrainState | None:
        """The earlier state from which the run goes on, if it may. Its files go back too."""
        if self._on_spike != "rewind" or not isinstance(error, Fault):
            return None
        spike = error.spike
        if not (steps := steps_to_skip(spike, self.skips.rewinds, self.run.steps)):
            return None
        self.saver.flush()
        if not (found := cluster.by_leader(lambda: self._go_back(spike, *steps))):
            return None
        rewind = Rewind(**found)
        self.skips.rewinds.append(rewind)
        notices.say(
            f"{error} Going back to step {rewind.to or 0}, to skip steps {rewind.first} to "
            f"{rewind.last}. To see why: {self._command(spike.step)}"
        )
        checkpoint = None if rewind.to is None else self.folder.open(rewind.to)
        self.saver.go_back(checkpoint, self.folder.progress_at(checkpoint) if checkpoint else {})
        return self.restore(checkpoint)

    def last_words(self, error: DivergedError) -> DivergedError:
        """The error that ends the run, with what led to it and what is left."""
        if not isinstance(error, Fault):
            return error
        lines = [str(error)]
        if cause := self._cause(error.spike):
            lines.append(f"The trouble began at step {cause.step}, where {cause.words}.")
        if self._on_spike == "rewind":
            count = len(self.skips.rewinds)
            lines.append(f"It has given up after {count} rewind(s), as that does not help.")
        steps = self.folder.steps()
        lines.append(f"Step {steps[-1]} is saved." if steps else "Nothing had been saved yet.")
        self._note(error.spike, fatal=True, cause=cause and cause.step)
        return Fault(f"{' '.join(lines)} To see why: {self._command()}", error.spike)

    def _go_back(self, spike: Spike, first: int, last: int) -> dict[str, object] | None:
        if not (rewind := plan_rewind(self.folder, spike, first, last)):
            return None
        self._note(spike)
        begin_rewind(self.folder, rewind)
        complete_rewind(self.folder)
        if not cluster.is_alone():  # The others are about to read the folder.
            self.folder.store.flush()
        return rewind.model_dump()

    def _cause(self, failure: Spike) -> Spike | None:
        """The first spike that came just before the failure, or that the loss never left."""
        for record in read_records(self.folder.spikes):
            spike = Spike(*map(record.get, Spike._fields))  # type: ignore[arg-type]
            recent = self.progress.losses.get(spike.name, {}).get("recent", [0])
            is_soon = failure.step - spike.step <= _SOON
            if spike.score > 1 and (is_soon or np.median(recent[-8:]) > spike.limit):
                return spike
        return None

    def _note(self, spike: Spike, **more: object) -> None:
        if cluster.is_leader():
            append_records(self.folder.spikes, [spike._asdict() | more])

    def _warn(self, spike: Spike) -> None:
        self._warnings += 1
        if self._warnings > _MOST_WARNINGS or not cluster.is_leader():
            return
        done = " That update was skipped." if self._on_spike == "skip" else ""
        if self._warnings == _MOST_WARNINGS:
            done += f" Later spikes are only listed in {self.folder.spikes}."
        notices.warn(
            f"A spike at step {spike.step}: {spike.words}.{done} To see why: "
            f"{self._command(spike.step)}"
        )

    def _command(self, step: int | None = None) -> str:
        command = f"trainer explain {shlex.quote(str(self.folder.store))}"
        return command if step is None else f"{command} --step {step}"
