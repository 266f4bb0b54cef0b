"""What a caller gives to a launch, what it is told meanwhile, and what it gets back."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from signal import raise_signal
from typing import Any, NamedTuple

import jax

from trainer.config.errors import DivergedError, InputError
from trainer.config.overrides import plain
from trainer.core.engine.assembly.settings import Settings
from trainer.core.engine.devices.launchers import Membership
from trainer.core.engine.devices.stopping import Cause
from trainer.core.engine.inference.trained import TrainedModel
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.loop import diagnostics, layers
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import read_history, read_records
from trainer.core.engine.storage.start import score_changes
from trainer.core.engine.storage.stored import StoredRun


class Started(NamedTuple):
    """The run's folder is ready, and its step is being compiled.

    Attributes:
        figures: The keys of the history that tell how training goes, if it has them.
        metric: The key of the held-out score that matters most.
        also: The weights that are scored beside the chosen ones.
    """

    folder: Path
    step: int
    steps: int
    parameters: int
    devices: str
    figures: list[str]
    metric: str
    also: list[str]


class Ended(NamedTuple):
    """The run has stopped training, and its folder says how."""

    divergence: DivergedError | None


@dataclass(frozen=True)
class Controls:
    """How to run, as against what to train.

    Attributes:
        watch: Called with Started, each ChunkEnded, and Ended.
        should_prune: Asked after each evaluation.
        anew: Keys whose value the run found for itself, and is asked to find again.
    """

    stop_at: int | None = None
    profile: bool = False
    membership: Membership = field(default_factory=Membership)
    watch: Callable[[Any], None] = lambda event: None
    began: float = field(default_factory=time.monotonic)
    should_prune: Callable[[RunFolder], bool] = lambda folder: False
    anew: tuple[str, ...] = ()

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
        metrics: The latest training metrics, and the scores of the latest evaluation.
        best: The best evaluation's `step`, `metric` and `value`, if the recipe names a metric.
        doubts: For a run that has ended, sentences on what is wrong with its result.
        rewinds: For each rewind, the `step` of its spike and the `skip_steps` that it chose.
        parent: For a fork, its parent's `dir` and `step`, and the arrays `kept`, `grown`, `made`
            and `dropped`.
        changes: If step 0 was scored, the `step` that will be used and its `scores`, each with its
            `metric`, its values `before` and `after`, and a `verdict`. And whether it `can_blend`.
    """

    dir: Path
    status: str
    step: int
    steps: int
    metrics: dict[str, Any]
    best: dict[str, Any] | None = None
    signal: int | None = None
    doubts: list[str] = field(default_factory=list)
    rewinds: list[dict[str, Any]] = field(default_factory=list)
    parent: dict[str, Any] | None = None
    changes: dict[str, Any] | None = None

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return read_history(RunFolder(self.dir).history)

    @cached_property
    def model(self) -> Any:
        """The trained model, as `trainer.load` gives it."""
        trained, weights = TrainedModel.load(StoredRun.open(self.dir), None, None)
        return trained.network.bind(weights, jax.random.key(0))


def outcome(folder: RunFolder, settings: Settings, progress: Progress, cause: Cause) -> Outcome:
    steps = settings.cadence.steps
    if cause.signal:
        status = "interrupted"
    elif progress.is_finished(steps, settings.goal):
        status = "finished" if progress.step >= steps else "early_stopped"
    else:
        status = "out_of_time" if cause.out_of_time else "stopped"
    best = {"step": progress.best_step, "metric": settings.metric, "value": progress.best_value}
    metadata = folder.read_metadata()
    final_step = progress.step if status in ("finished", "early_stopped") else 0
    return Outcome(
        folder.path,
        status,
        progress.step,
        steps,
        _latest_metrics(folder, max(metadata.scored_after + 1, final_step)),
        best if progress.best_step is not None else None,
        cause.signal or None,
        rewinds=[{"step": r.step, "skip_steps": [r.first, r.last]} for r in metadata.rewinds],
        parent=metadata.parent.model_dump() if metadata.parent else None,
        changes=_changes(folder, progress),
    )


def _latest_metrics(folder: RunFolder, first: int) -> dict[str, Any]:
    """The scores are those of one evaluation, at the step `first` or later."""
    training: dict[str, Any] = {}
    scores: dict[str, Any] = {}
    for record in read_history(folder.history):
        step = record.pop("step")
        training |= {key: record.pop(key) for key in list(record) if key.startswith("train/")}
        if record and step >= first:
            scores = record
    return training | scores


def _changes(folder: RunFolder, progress: Progress) -> dict[str, Any] | None:
    step = progress.best_step or progress.step
    found = score_changes(folder, step, progress.before)
    scores = [each._asdict() for each in found]
    can_blend = folder.read_metadata().start is not None
    return {"step": step, "scores": scores, "can_blend": can_blend} if found else None


def with_diagnostics(
    ended: Outcome, folder: RunFolder, progress: Progress, learner: Learner
) -> Outcome:
    if ended.status not in ("finished", "early_stopped"):
        return ended
    found = layers.findings(read_records(folder.layers))
    if learner.model_and_task.task.is_stationary:
        found += diagnostics.about_training(progress, learner.loss_names[0])
    return replace(ended, doubts=[*found, *progress.doubts])


def pass_signal_on(ended: Outcome) -> Outcome:
    """Now that the run is saved, let the signal that stopped it do what the program expects."""
    if ended.signal:
        raise_signal(ended.signal)
    return ended
