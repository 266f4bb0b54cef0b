"""One run's account of its steps: its history, evaluations, snapshots and end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainer.config.errors import DivergedError, RunError, listing
from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.learner.metrics import StepMetrics, distances, numbers_in
from trainer.core.engine.learner.state import EvalState, TrainState
from trainer.core.engine.loop import diagnostics, faults
from trainer.core.engine.loop.layers import Probe
from trainer.core.engine.loop.listeners import ChunkEnded, Listener
from trainer.core.engine.loop.progress import Progress, Record, finite_or_none
from trainer.core.engine.loop.rewinding import passed_over
from trainer.core.engine.loop.saving import Saver
from trainer.core.engine.loop.watch import Watch
from trainer.core.engine.parameters.tables import overlay
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.protocols.task import Metrics
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import append_records
from trainer.core.engine.storage.media import write_media
from trainer.core.engine.storage.snapshots import Snapshot


@dataclass(kw_only=True)
class Recorder:
    """Takes in what the driver's steps have led to.

    Attributes:
        should_prune: Asked after each evaluation whether a search has given the run up.
        on_end: Called once the run has ended and its folder says how.
    """

    run: Run
    folder: RunFolder
    cadence: Cadence
    progress: Progress
    saver: Saver
    watch: Watch
    listeners: Sequence[Listener]
    should_prune: Callable[[], bool]
    on_end: Callable[[DivergedError | None], object]

    def __post_init__(self) -> None:
        self._goal = self.run.settings.goal
        self._probe = Probe(self.run.learner, self.run.programs.compile_other)
        self._speeds = self.run.speeds()
        self._is_pruned = False
        self._layers: list[Record] = []

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def edges(self) -> list[int]:
        """The steps at which a chunk must end for this run."""
        return [self.step, *self.watch.skips.edges]

    @property
    def owes_evaluation(self) -> bool:
        return bool(self.progress.pending and self.run.scorer)

    @property
    def is_at_last_step(self) -> bool:
        return self.step == self.cadence.steps

    @property
    def is_at_best_step(self) -> bool:
        return self.step == self.progress.best_step

    @property
    def is_over(self) -> bool:
        at_end = self.step >= self.cadence.end
        return at_end or self._is_pruned or self.progress.out_of_patience(self._goal)

    @property
    def skips_next_step(self) -> bool:
        return self.step + 1 in self.watch.skips

    def before_chunk(self, state: TrainState, batches: Batch) -> TrainState:
        """The state with a new rollout, if one is due. The coming step's layers may be measured."""
        step = self.step
        state = self.run.learner.rollouts.on_host(state, step, batches)
        if self.cadence.measures_layers(step + 1):
            _, self._layers = self._probe(state, self.run.feed.take(step, 1))
        return state

    def record(
        self, state: TrainState, metrics: StepMetrics, is_logged: np.ndarray, seconds_a_step: float
    ) -> ChunkEnded:
        """Take in the steps that have led to `state`, and raise if one of them was not sound."""
        self._keep_layers()
        speeds = self._speeds(seconds_a_step)
        if fault := self.watch.first_fault(metrics):
            sound = fault.spike.step - 1 - self.step
            self.saver.log(self.progress.absorb(metrics, is_logged[:sound], speeds))
            raise fault
        records = self._advance(state, metrics, is_logged, speeds)
        losses = {name: metrics.means(name) for name in self.run.learner.loss_names}
        means = {name: float(each.mean()) for name, each in losses.items() if each.size}
        return ChunkEnded(self.step, means, records)

    def skip(self, state: TrainState, is_logged: np.ndarray) -> tuple[TrainState, ChunkEnded]:
        if any(each.first == self.step + 1 for each in self.watch.skips.rewinds):
            self.saver.save(state)  # If the spike goes on, the next rewind has not far to go.
        state, nothing = passed_over(state, len(is_logged))
        records = self._advance(state, nothing, is_logged, {})
        return state, ChunkEnded(self.step, {}, records)

    def evaluate(self, state: TrainState, stop: Stop) -> ChunkEnded:
        """Score the state, which moves `progress.best_step` here if it is the best so far."""
        step = self.step
        chosen = state.for_evaluation(
            self.run.settings.evaluated, self.run.programs.eval_weights(state)
        )
        metrics, media = self.run.scorer(chosen, stop, self.run.settings.also)
        if media:
            cluster.by_leader(partial(write_media, self.folder.media / step, media))
        numbers = numbers_in(metrics)
        if self._goal and self._goal.metric not in numbers:
            raise RunError(
                f"eval.metric: there is no {self._goal.metric!r} among {listing(numbers)}."
            )
        self.progress.doubts = list(self._diagnose(chosen, metrics, stop))
        if not step:
            finite = {name: value for name, value in numbers.items() if np.isfinite(value)}
            self.progress.before = {n: [value, self.run.mode_of(n)] for n, value in finite.items()}
        estimates = metrics if self.run.task.is_stationary else {}
        record = self.progress.add_evaluation(numbers, self._goal, estimates)
        record |= self._distances(chosen, state)
        self.saver.log([record])
        self._is_pruned = step > 0 and not self.is_over and self.should_prune()
        return ChunkEnded(step, {}, [record])

    def announce(self, event: ChunkEnded) -> None:
        for listener in self.listeners:
            listener(event)
        arrays.import_orbax()  # Now, so that neither the first step nor the first save waits.

    def finish(self, state: TrainState) -> None:
        """Save, wait until that is durable, and note in the folder whether the run is complete."""
        self.saver.save(state)
        self.saver.wait()
        if cluster.is_leader():
            finished = self.progress.is_finished(self.cadence.steps, self._goal)
            self.folder.update_metadata(finished=finished, pruned=self._is_pruned)
        self.on_end(None)

    def rewind(self, error: DivergedError) -> TrainState | None:
        """The earlier state from which the run goes on, if it may."""
        return self.watch.rewind(error)

    def abandon(self, error: DivergedError) -> None:
        """End the run with the checkpoints that it has."""
        self.saver.settle()
        self.on_end(self.watch.last_words(error))

    def _advance(
        self,
        state: TrainState,
        metrics: StepMetrics,
        is_logged: np.ndarray,
        speeds: dict[str, float],
    ) -> list[Record]:
        progress = self.progress
        records = progress.absorb(metrics, is_logged, speeds)
        for record in records:
            record |= {f"train/{k}": v for k, v in self.run.settings_at(record["step"]).items()}
        if self.run.scorer and self.cadence.evaluates(progress.step):
            # This step's record waits for its evaluation, which a stop may put off until a resume.
            progress.pending = records.pop() if is_logged[-1] else {"step": progress.step}
        self.saver.log(records)
        faults.check_something_was_learned(progress.skipped, self.cadence.steps)
        self._keep_snapshots(state)
        return records

    def _diagnose(self, chosen: EvalState, metrics: Metrics, stop: Stop) -> Iterator[str]:
        task = self.run.task
        yield from diagnostics.about_scores(self.progress, metrics, task.modes)
        first = self.progress.losses.get("loss", {}).get("first")
        is_average = self.run.settings.evaluated != "model" and task.is_stationary
        if is_average and first and self.is_at_last_step and self.run.scorer.evaluator:
            raw = {"loss": metrics["model/loss"]} if "model/loss" in metrics else None
            raw = raw or self.run.scorer.score(chosen._replace(chosen=chosen.weights), stop)
            yield from diagnostics.about_average(
                self.run.settings.evaluated, metrics, raw, first[0]
            )

    def _distances(self, chosen: EvalState, state: TrainState) -> Record:
        teachers = self.run.learner.model_and_task.teachers
        if not (targets := {n: copy for n, copy in state.targets.items() if n not in teachers}):
            return {}
        found = distances({name: chosen.weights[name] for name in state.params}, targets)
        return {f"targets/{n}/distance": finite_or_none(float(d)) for n, d in found.items()}

    def _keep_layers(self) -> None:
        if self._layers and cluster.is_leader():
            append_records(self.folder.layers, self._layers)
        self._layers = []

    def _keep_snapshots(self, state: TrainState) -> None:
        """Each holds all of its target that can change, and comes before this step's checkpoint."""
        step = self.step
        for target, period in self.cadence.snapshot_every.items():
            if step % period == 0:
                whole = overlay(state.weights, state.targets[target])
                names = [*state.params, *self.run.network.changing]
                weights = {name: self.run.layout.fetch(whole[name]) for name in names}
                snapshot = Snapshot.of(self.folder.snapshots, target, step)
                cluster.by_leader(partial(snapshot.write, weights))
                self.progress.snapshots.setdefault(target, []).append(step)
