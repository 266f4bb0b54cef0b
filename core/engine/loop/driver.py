"""The loop on the host: take a chunk of steps, record it, evaluate, save, and see whether to stop.

It drives one run, or all the trials of a fused sweep. Each has a number, a state, a recorder
and a saver.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainer.config.errors import DivergedError
from trainer.core.engine.compile.strides import Stepper
from trainer.core.engine.devices.stopping import Cause, Interrupted, Stop
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.loop.chunks import Chunk, Chunks
from trainer.core.engine.loop.recorder import Recorder
from trainer.core.engine.loop.saving import Saver


class Driver:
    """Trains runs to their ends.

    Attributes:
        states: The state of each run that is still training. Only a sound state is ever here, so
            any of them may be saved.
        stop: Notes SIGTERM, Ctrl-C and the time limit. Nothing is cut short when they come:
            `stop.check()` raises Interrupted after the chunk, or between an evaluation's batches.
    """

    def __init__(
        self,
        stepper: Stepper,
        chunks: Chunks,
        states: dict[int, TrainState],
        recorders: Mapping[int, Recorder],
        savers: Mapping[int, Saver],
        stop: Stop,
    ) -> None:
        self.stepper = stepper
        self.chunks = chunks
        self.states = states
        self.recorders = recorders
        self.savers = savers
        self.stop = stop

    def run(self) -> Cause:
        """Train until all have ended or a stop is asked for."""
        try:
            self._review_all()  # A resumed run may owe an evaluation, as may a rewound one.
            while self.states:
                if not any(self.recorders[run].owes_evaluation for run in self.states):
                    self._take_chunk()
                self._review_all()
                self.stop.check()
            return Cause(self.stop.signal)
        except Interrupted as interruption:
            while self.states:
                with self._may_diverge(run := min(self.states)):
                    self._save_and_end(run)
            return interruption.cause
        finally:
            if not self.stop.is_forced:  # A second Ctrl-C ends the process at once.
                self._complete_saves()

    def _take_chunk(self) -> None:
        """Advance the runs that are furthest behind. Trials may stand at different steps."""
        began = time.monotonic()
        steps = {run: self.recorders[run].step for run in self.states}
        chunk = self.chunks.after(min(steps.values()))
        training = {}
        for run in (run for run in steps if steps[run] == chunk.start):
            if self.recorders[run].skips_next_step:
                self._skip(run, chunk)
            else:
                training[run] = self.recorders[run].before_chunk(self.states[run], chunk.batches)
        if training:
            self._train(training, chunk, began)

    def _skip(self, run: int, chunk: Chunk) -> None:
        recorder = self.recorders[run]
        with self._may_diverge(run):
            self.states[run], event = recorder.skip(
                self.states[run], chunk.is_logged[: chunk.length]
            )
            recorder.announce(event)

    def _train(self, states: dict[int, TrainState], chunk: Chunk, began: float) -> None:
        wait = self.stepper.start(states, chunk.batches, chunk.is_logged, chunk.length)
        self.chunks.prefetch(chunk.start + chunk.length)  # While the devices work.
        results = wait()
        seconds_a_step = (time.monotonic() - began) / chunk.length
        self.chunks.resize(seconds_a_step, self.stop.timeout)

        is_logged = chunk.is_logged[: chunk.length]
        for run, (state, metrics) in results.items():
            recorder = self.recorders[run]
            del self.states[run]  # The old state is used up, and the new one is not yet checked.
            with self._may_diverge(run):
                # This raises DivergedError for a NaN or a spike that the recipe does not allow.
                event = recorder.record(state, metrics, is_logged, seconds_a_step)
                self.states[run] = state
                recorder.announce(event)

    def _review_all(self) -> None:
        for run in list(self.states):
            with self._may_diverge(run):
                self._review(run)

    def _review(self, run: int) -> None:
        """Evaluate, save or end the run, as its step calls for."""
        state = self.states[run]
        recorder = self.recorders[run]
        saver = self.savers[run]
        if recorder.owes_evaluation:
            if recorder.is_at_last_step:
                saver.save(state)  # So that a crash in this evaluation costs no steps.
            event = recorder.evaluate(state, self.stop)
            if recorder.is_at_best_step:
                saver.save_best(state)
            recorder.announce(event)
        if recorder.is_over:
            self._save_and_end(run)
        elif saver.is_due():
            saver.save(state)

    def _save_and_end(self, run: int) -> None:
        self.recorders[run].finish(self.states.pop(run))

    @contextmanager
    def _may_diverge(self, run: int) -> Iterator[None]:
        """A run that diverges goes back to an earlier state, or else ends alone, with no save."""
        try:
            yield
        except DivergedError as error:
            self.states.pop(run, None)
            if earlier := self.recorders[run].rewind(error):
                self.states[run] = earlier
            else:
                self.recorders[run].abandon(error)

    def _complete_saves(self) -> None:
        """If an error such as a logger's has cut runs short, save them. Then wait for all saves."""
        for run, state in self.states.items():
            self.savers[run].rescue(state)
        for saver in self.savers.values():
            saver.settle()  # No save may outlive the lock on its folder.
