"""One stretch of training in a folder that is ready for it, and what came of it."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from signal import raise_signal
from typing import Any, NamedTuple

import jax

from trainer.config import schema
from trainer.config.errors import DivergedError, InputError, RunError
from trainer.config.overrides import plain
from trainer.core.assembly.experiment import Experiment, goal_of
from trainer.core.devices import cluster, machine
from trainer.core.devices.launchers import Membership
from trainer.core.devices.stopping import OUT_OF_TIME, Interrupted, Stop
from trainer.core.host import notices
from trainer.core.loop.loggers import Logger, open_loggers
from trainer.core.loop.loop import ChunkEnded, Loop
from trainer.core.loop.progress import Progress
from trainer.core.runs.plan import Plan, memory_may_run_out
from trainer.core.runs.stored import StoredRun
from trainer.core.runs.trained import TrainedModel
from trainer.core.runs.wiring import build_loop
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import read_history

_PROFILED_CHUNKS = 3


class Started(NamedTuple):
    """The run's folder is ready, and its step is being compiled."""

    folder: Path
    step: int
    steps: int
    parameters: int
    devices: str


@dataclass(frozen=True)
class Controls:
    """How to run, as against what to train. `watch` is called with Started and each ChunkEnded.

    `is_hopeless` is asked, with the run's folder and the step, after each evaluation.
    """

    stop_at: int | None = None
    profile: bool = False
    membership: Membership = field(default_factory=Membership)
    watch: Callable[[Any], None] = lambda event: None
    began: float = field(default_factory=time.monotonic)
    is_hopeless: Callable[[Path, int], bool] = lambda folder, step: False

    def __post_init__(self) -> None:
        if self.stop_at is not None and (
            not isinstance(self.stop_at, Integral) or self.stop_at < 0
        ):
            raise InputError(f"stop_at must be a step, 0 or more, not {self.stop_at!r}.")
        object.__setattr__(self, "stop_at", plain(self.stop_at, "stop_at"))


@dataclass(frozen=True)
class Outcome:
    """How a call to `run` or `resume` ended.

    Attributes:
        status: "finished", "early_stopped", "stopped" (at `stop_at`), "out_of_time" or
            "interrupted" (by `signal`).
        metrics: The latest value of each key of metrics.jsonl.
        best: The best evaluation's `step`, `metric` and `value`, if the recipe names a metric.
    """

    dir: Path
    status: str
    step: int
    steps: int
    metrics: dict[str, Any]
    best: dict[str, Any] | None = None
    signal: int | None = None

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return read_history(RunFolder(self.dir).history)

    @cached_property
    def model(self) -> Any:
        """The trained model, as `trainer.load` gives it."""
        trained, weights = TrainedModel.load(StoredRun.open(self.dir), None, None)
        return trained.network.bind(weights, jax.random.key(0))


def train(
    plan: Plan, folder: RunFolder, start: Checkpoint | None, progress: Progress, controls: Controls
) -> Outcome:
    """Train from a checkpoint, or from the plan's first weights, which are then let go."""
    experiment, recipe = plan.experiment, plan.experiment.recipe
    limit = recipe.run.max_time
    stop = Stop(controls.began + schema.seconds(limit) if limit else None, timeout_of(recipe))
    leads = cluster.is_leader()
    watch = controls.watch if leads else lambda event: None
    with _noting_failure(folder), stop.listening(), memory_may_run_out(), cluster.peers_may_fail():
        devices = machine.describe(experiment.layout.devices)
        watch(Started(folder.path, progress.step, experiment.steps, experiment.counted, devices))
        machine.mention_precision(experiment.layout.hardware, recipe.run.precision)
        try:
            loop = build_loop(plan, folder, start, progress, stop, controls.stop_at)
        except Interrupted as interruption:
            return outcome(folder, recipe, experiment.steps, progress, interruption.cause)
        if plan.weights:
            loop.save(always=True)  # The weights' source may change, or go, before the next save.
            plan.weights.clear()
        with closing(_logged(loop, plan.experiment, folder, controls.profile)) as events:
            for event in events:
                watch(event)
                prune_if_hopeless(loop, event, folder, controls)
        if leads:
            note_end(loop, experiment, folder)
    return outcome(folder, recipe, experiment.steps, progress, loop.cause or stop.signal)


def prune_if_hopeless(loop: Loop, event: ChunkEnded, folder: RunFolder, controls: Controls) -> None:
    is_scored = any(key.startswith("eval/") for record in event.records for key in record)
    if is_scored and not loop.is_over and controls.is_hopeless(folder.path, event.step):
        loop.cadence, loop.is_pruned = replace(loop.cadence, stop_at=event.step), True


def note_end(loop: Loop, experiment: Experiment, folder: RunFolder) -> None:
    finished = is_finished(experiment.recipe, experiment.steps, loop.progress)
    folder.update_metadata(finished=finished, pruned=loop.is_pruned)


def loggers_of(experiment: Experiment, folder: RunFolder) -> AbstractContextManager[list[Logger]]:
    leads, own = cluster.is_leader(), None
    if experiment.logger and leads:
        own = partial(experiment.logger, run=folder.path, recipe=experiment.recipe.as_dict())
    board = folder.path / "tensorboard" if leads and experiment.recipe.log.tensorboard else None
    return open_loggers(own, board, lambda: read_history(folder.history))


@contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        field = "diverged" if isinstance(error, DivergedError) else "failed"
        if cluster.is_leader():
            with suppress(RunError, OSError):  # The disk may be the very cause.
                folder.update_metadata(**{field: str(error) or repr(error)})
        raise


def _logged(
    loop: Loop, experiment: Experiment, folder: RunFolder, profile: bool
) -> Generator[ChunkEnded, None, None]:
    """Run the loop, and give each record to the loggers."""
    with loggers_of(experiment, folder) as loggers, closing(loop.run()) as chunks:
        try:
            for event in _profiled(chunks, folder.path / "profile") if profile else chunks:
                for record, log in itertools.product(event.records, loggers):
                    log(dict(record))
                yield event
        except InputError as error:
            # A data source can turn out to be wrong only now, when the folder has changed.
            raise RunError(*error.problems) from None


def is_finished(recipe: schema.Recipe, steps: int, progress: Progress) -> bool:
    return not progress.pending and (
        progress.step >= steps or progress.out_of_patience(goal_of(recipe))
    )


def outcome(
    folder: RunFolder, recipe: schema.Recipe, steps: int, progress: Progress, cause: float = 0
) -> Outcome:
    if cause > OUT_OF_TIME:
        status = "interrupted"
    elif is_finished(recipe, steps, progress):
        status = "finished" if progress.step >= steps else "early_stopped"
    else:
        status = "out_of_time" if cause else "stopped"
    metrics = {
        k: v for record in read_history(folder.history) for k, v in record.items() if k != "step"
    }
    best = {"step": progress.best_step, "metric": recipe.eval.metric, "value": progress.best_value}
    signal = int(cause) if status == "interrupted" else None
    return Outcome(
        folder.path,
        status,
        progress.step,
        steps,
        metrics,
        best if progress.best_step is not None else None,
        signal,
    )


def pass_signal_on(ended: Outcome) -> Outcome:
    """Now that the run is saved, let the signal that stopped it do what the program expects."""
    if ended.signal:
        raise_signal(ended.signal)
    return ended


def timeout_of(recipe: schema.Recipe) -> float:
    return schema.seconds(recipe.devices.timeout)


def _profiled(chunks: Iterator[ChunkEnded], folder: Path) -> Iterator[ChunkEnded]:
    """The same events, with a trace taken of the first few chunks."""
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        for _, event in zip(range(_PROFILED_CHUNKS), chunks, strict=False):
            yield event
    trace = max(folder.rglob("perfetto_trace.json.gz"), default=folder)
    notices.say(f"Wrote a profile to {trace}. Open it at ui.perfetto.dev.")
    yield from chunks
