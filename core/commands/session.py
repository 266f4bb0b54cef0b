"""One stretch of training in a folder that is ready for it, and what came of it."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from trainer.config import schema
from trainer.config.errors import DivergedError, InputError, RunError
from trainer.core import cluster, machine, notices
from trainer.core.assembly.experiment import Experiment, goal_of
from trainer.core.assembly.launch import Launch, memory_may_run_out
from trainer.core.journal import Journal
from trainer.core.loggers import open_loggers
from trainer.core.loop import Advanced, Loop
from trainer.core.stopping import OUT_OF_TIME, Interrupted, Stop
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import read_history
from trainer.core.storage.weights import HostWeights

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
    """How to run, as against what to train. `watch` is called with Started and each Advanced."""

    stop_at: int | None = None
    profile: bool = False
    membership: cluster.Membership = field(default_factory=cluster.Membership)
    watch: Callable[[Started | Advanced], None] = lambda event: None
    began: float = field(default_factory=time.monotonic)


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


def train(
    launch: Launch,
    folder: RunFolder,
    start: Checkpoint | HostWeights,
    journal: Journal,
    controls: Controls,
) -> Outcome:
    """Train from a checkpoint, or from first weights, which are emptied to free their memory."""
    experiment, recipe = launch.experiment, launch.experiment.recipe
    limit = recipe.run.max_time
    stop = Stop(controls.began + schema.seconds(limit) if limit else None, timeout_of(recipe))
    leads = cluster.is_leader()
    watch = controls.watch if leads else lambda event: None
    with stop.listening(), memory_may_run_out(), cluster.peers_may_fail():
        devices = machine.describe(experiment.layout.devices)
        watch(Started(folder.path, journal.step, experiment.steps, experiment.counted, devices))
        try:
            loop = launch.loop(folder, start, journal, stop, controls.stop_at)
        except Interrupted as interruption:
            return outcome(folder, recipe, experiment.steps, journal, interruption.cause)
        if start and not isinstance(start, Checkpoint):
            loop.save(always=True)  # The weights' source may change, or go, before the next save.
            start.clear()
        with closing(_logged(loop, launch.experiment, folder, controls.profile)) as events:
            for event in events:
                watch(event)
        if leads:
            folder.update_facts(finished=is_finished(recipe, experiment.steps, journal))
    return outcome(folder, recipe, experiment.steps, journal, loop.cause or stop.signal)


def _logged(
    loop: Loop, experiment: Experiment, folder: RunFolder, profile: bool
) -> Generator[Advanced, None, None]:
    """Run the loop, and give each record to the loggers."""
    leads = cluster.is_leader()
    own = experiment.logger if leads else None
    board = folder.path / "tensorboard" if leads and experiment.recipe.log.tensorboard else None
    with (
        open_loggers(own, board, lambda: read_history(folder.history)) as loggers,
        closing(loop.run()) as chunks,
    ):
        try:
            for event in _profiled(chunks, folder.path / "profile") if profile else chunks:
                for record, log in itertools.product(event.records, loggers):
                    log(dict(record))
                yield event
        except DivergedError as error:
            if leads:
                folder.update_facts(diverged=str(error))
            raise
        except InputError as error:
            # A data source can turn out to be wrong only now, when the folder has changed.
            raise RunError(*error.problems) from None


def is_finished(recipe: schema.Recipe, steps: int, journal: Journal) -> bool:
    return not journal.pending and (
        journal.step >= steps or journal.out_of_patience(goal_of(recipe))
    )


def outcome(
    folder: RunFolder, recipe: schema.Recipe, steps: int, journal: Journal, cause: float = 0
) -> Outcome:
    if cause > OUT_OF_TIME:
        status = "interrupted"
    elif is_finished(recipe, steps, journal):
        status = "finished" if journal.step >= steps else "early_stopped"
    else:
        status = "out_of_time" if cause else "stopped"
    metrics = {
        k: v for record in read_history(folder.history) for k, v in record.items() if k != "step"
    }
    best = None
    if journal.best_step is not None:
        best = {
            "step": journal.best_step,
            "metric": recipe.eval.metric,
            "value": journal.best_value,
        }
    signal = int(cause) if status == "interrupted" else None
    return Outcome(folder.path, status, journal.step, steps, metrics, best, signal)


def timeout_of(recipe: schema.Recipe) -> float:
    return schema.seconds(recipe.devices.timeout)


def _profiled(chunks: Iterator[Advanced], folder: Path) -> Iterator[Advanced]:
    """The same events, with a trace taken of the first few chunks."""
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        for _, event in zip(range(_PROFILED_CHUNKS), chunks, strict=False):
            yield event
    trace = max(folder.rglob("perfetto_trace.json.gz"), default=folder)
    notices.say(f"Wrote a profile to {trace}. Open it at ui.perfetto.dev.")
    yield from chunks
