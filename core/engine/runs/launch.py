"""The one launch sequence, for `run`, `resume`, `--dry-run` and `sweep`.

`make_plan` checks everything and writes nothing. `open_run` then takes the folder, and `train` gives
the run to the driver.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.errors import DivergedError, InputError, RunError
from trainer.config.recipe import in_recipe
from trainer.config.schema import Recipe
from trainer.config.secrets import check_expanded
from trainer.core.engine.assembly.amending import amended, with_device_count
from trainer.core.engine.assembly.settings import start_jax, timeout_of
from trainer.core.engine.compile.strides import Stepper
from trainer.core.engine.data import cache
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices import machine
from trainer.core.engine.devices.memory import memory_may_run_out
from trainer.core.engine.devices.stopping import Interrupted, Stop
from trainer.core.engine.host.background import in_background
from trainer.core.engine.learner import schedule_free
from trainer.core.engine.learner.metrics import sum_of_squares
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.loop import listeners
from trainer.core.engine.loop.chunks import Chunks
from trainer.core.engine.loop.driver import Driver
from trainer.core.engine.loop.feed import Feed, StackedFeed
from trainer.core.engine.loop.layers import Probe
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.loop.recorder import Recorder
from trainer.core.engine.loop.rewinding import Skips
from trainer.core.engine.loop.saving import DeferringSaver, Saver
from trainer.core.engine.loop.watch import Watch
from trainer.core.engine.runs.coupling import check_microbatches
from trainer.core.engine.runs.outcome import Controls, Ended, Outcome, Started, outcome, with_diagnostics
from trainer.core.engine.runs.plan import Plan, build
from trainer.core.engine.runs.provenance import now, this_launch
from trainer.core.engine.runs.recording import check_plugins_can_be_copied, record, record_data
from trainer.core.engine.runs.resuming import Resumption
from trainer.core.engine.runs.sizing import sized
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.formats import FORMAT
from trainer.core.engine.storage.history import History, write_history
from trainer.core.engine.storage.metadata import versions
from trainer.core.engine.storage.staging import staging_for
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.undoing import complete_rewind
from trainer.core.engine.storage.writer import CheckpointWriter


class Ready(NamedTuple):
    """A run whose folder is locked and ready, and the point from which it trains."""

    plan: Plan
    folder: RunFolder
    start: Checkpoint | None
    progress: Progress
    controls: Controls


def launch(
    recipe: Recipe,
    source: Path,
    folder: RunFolder,
    controls: Controls,
    run: StoredRun | None = None,
) -> Outcome:
    """Train the recipe that was read from `source` in `folder`. A refusal changes nothing.

    With `run`, go on from where that stands: in its own folder, or in another as a fork.
    """
    with open_run(recipe, source, folder, controls, run) as ready:
        if isinstance(ready, Outcome):
            return ready
        cause, divergences = train({0: ready}, ready.plan.compile_stepper, ready.plan.feed)
        if divergences:
            raise divergences[0]
        if not cluster.is_alone():  # The others are about to read the folder.
            cluster.by_leader(folder.store.flush)
        experiment = ready.plan.experiment
        ended = outcome(folder, experiment.settings, ready.progress, cause)
        return with_diagnostics(ended, ready.progress, experiment.learner)


@cache.trimming_afterwards()
def make_plan(recipe: Recipe, resumed: Resumption | None = None, plan: Plan | None = None) -> Plan:
    """Build the recipe, trace its step and read its first weights. A sweep may bring its `plan`."""
    check_expanded(recipe.as_dict())
    if plan is None:
        plan = sized(Plan(resumed.build(recipe) if resumed else build(recipe, None)))
        assert plan.steps
    if resumed:
        plan = resumed.review(plan)
    else:
        check_microbatches(plan)
        check_plugins_can_be_copied(plan.experiment)
    if not (resumed and (resumed.checkpoint or resumed.is_carried)):
        plan.read_first_weights()
    return plan


@contextmanager
def open_run(
    given: Recipe,
    source: Path,
    folder: RunFolder,
    controls: Controls,
    run: StoredRun | None,
    traced: Plan | None = None,
) -> Iterator[Ready | Outcome]:
    """The run, with its folder held meanwhile, or its outcome if it has nothing left to do."""
    in_place = run is not None and run.folder is folder
    if not in_place:
        folder.check_unused()
    with in_recipe(source):
        recipe = amended(run, given) if run else given
    threads = start_jax(recipe, run)
    cluster.join(controls.membership, timeout_of(recipe))
    folder.verify_hashes |= cluster.is_alone()
    with ExitStack() as held, in_recipe(source):
        if in_place:
            cluster.by_leader(lambda: held.enter_context(folder.store.locked()))
            cluster.by_leader(partial(complete_rewind, folder))
        resumed = Resumption(run, folder, controls.stop_at, held) if run else None
        recipe = with_device_count(recipe, run) if run else recipe
        if resumed and (ended := resumed.outcome_if_unchanged(recipe)):
            yield ended
            return
        plan = make_plan(recipe, resumed, traced)

        def prepare_folder() -> None:
            plan.check_space(folder)
            if not in_place:
                held.enter_context(folder.store.locked())
            metadata = plan.experiment.metadata | {"threads": threads}
            step = resumed.progress.step if resumed else 0
            launch = this_launch(recipe, source, step, plan.is_fused)
            metadata["launches"] = [*(run.metadata.launches if run else ()), launch]
            if resumed:
                resumed.take_over(plan, given, metadata)
            else:
                _create(folder, plan, given, metadata)
            folder.store.flush()

        cluster.by_leader(prepare_folder)
        if resumed is None:
            yield Ready(plan, folder, None, Progress(), controls)
        else:
            ready = Ready(plan, folder, resumed.checkpoint, resumed.progress, controls)
            yield resumed.outcome_under(plan) or ready


def _create(folder: RunFolder, plan: Plan, given: Recipe, metadata: dict[str, Any]) -> None:
    with folder.creating():
        record_data(folder, plan.experiment.data)
        write_history(folder.history, [])
        record(
            folder,
            plan.experiment.recipe,
            given,
            metadata | {"versions": versions(), "began": FORMAT},
        )


def train(
    runs: Mapping[int, Ready], compile_stepper: Callable[[], Stepper], feed: Feed | StackedFeed
) -> tuple[float, list[DivergedError]]:
    """Train runs that have one cadence. Returns the cause of a stop, and the runs' divergences."""
    first = next(iter(runs.values()))
    settings = first.plan.experiment.settings
    stop = Stop(first.controls.began + settings.max_seconds, settings.timeout)
    unended = dict(runs)
    divergences = []

    def end(number: int, divergence: DivergedError | None) -> None:
        run = unended.pop(number)
        if divergence:
            divergences.append(divergence)
        _note_end(run.folder, diverged=str(divergence) if divergence else None)
        _tell(run, Ended(divergence))

    with (
        _noting_failure(unended),
        stop.listening(),
        memory_may_run_out(),
        cluster.peers_may_fail(),
        ExitStack() as held,
    ):
        compiling = in_background(compile_stepper)
        try:
            states = {number: _first_state(run, stop) for number, run in runs.items()}
            stepper = stop.abandonable(compiling.result)
        except Interrupted as interruption:
            return interruption.cause, []
        savers = {number: _saver(run, states[number], held) for number, run in runs.items()}
        recorders = {
            number: _recorder(run, savers[number], partial(end, number), held)
            for number, run in runs.items()
        }
        cadence = savers[min(runs)].cadence
        chunks = Chunks(feed, cadence, stepper.chunk_seconds, partial(_edges, recorders))
        try:
            cause = Driver(stepper, chunks, states, recorders, savers, stop).run()
        except InputError as error:
            # A data source can turn out to be wrong only now, when the folder has changed.
            raise RunError(*error.problems) from None
        for run in runs.values():  # Here, where a signal does not cut an upload short.
            run.folder.store.flush(waits_out_faults=False)
    return cause or stop.signal, divergences


def _edges(recorders: Mapping[int, Recorder]) -> list[int]:
    return [step for recorder in recorders.values() for step in recorder.edges]


def _first_state(run: Ready, stop: Stop) -> TrainState:
    experiment = run.plan.experiment
    devices = machine.describe(experiment.layout.devices)
    step = run.progress.step
    _tell(run, Started(run.folder.path, step, experiment.steps, experiment.counted, devices))
    machine.mention_precision(experiment.layout.hardware, experiment.settings.precision)
    return _restore(run, stop, run.start)


def _restore(run: Ready, stop: Stop, start: Checkpoint | None) -> TrainState:
    state = run.plan.first_state(start, stop)
    for objective in run.plan.experiment.learner.objectives:
        for name in objective.optimizer.partly_updated:
            if objective.prefix + name not in run.progress.squares:
                squares = float(sum_of_squares(state.params[name]))
                run.progress.squares[objective.prefix + name] = squares
    return state


def _saver(run: Ready, state: TrainState, held: ExitStack) -> Saver:
    plan, folder, start, progress, controls = run
    experiment = plan.experiment
    settings = experiment.settings
    held.enter_context(closing(plan.feed)).go_on_from(progress.step, progress.position)
    staging = staging_for(folder, held)
    saver = (DeferringSaver if plan.is_fused else Saver)(
        experiment.learner,
        schedule_free.eval_weights(experiment.learner, plan.feed.sample),
        plan.feed,
        replace(settings.cadence, stop_at=controls.stop_at),
        progress,
        History(folder.history if cluster.is_leader() else None),
        CheckpointWriter(
            folder, settings.retention, plan.origin, start, settings.timeout, plan.frozen, staging
        ),
    )
    # The source of loaded weights may change, or go, before the next save.
    if plan.loads_weights or controls.stop_at == 0:
        held.callback(saver.settle)
        saver.write(state)
    return saver


def _recorder(
    run: Ready, saver: Saver, on_end: Callable[[DivergedError | None], None], held: ExitStack
) -> Recorder:
    plan = run.plan
    folder = run.folder
    experiment = plan.experiment
    settings = experiment.settings
    skips = Skips(settings.skip_steps, folder.read_metadata().rewinds)
    return Recorder(
        folder,
        saver,
        Watch(folder, saver, settings.on_spike, skips, partial(_restore, run, Stop())),
        Probe(experiment.learner, plan.compile_other),
        plan.scorer,
        settings.evaluated,
        settings.also,
        settings.goal,
        plan.speeds(),
        experiment.settings_at,
        [*map(held.enter_context, _listeners(run)), partial(_tell, run)],
        partial(run.controls.should_prune, folder),
        on_end,
    )


def _listeners(run: Ready) -> Iterator[AbstractContextManager[listeners.Listener]]:
    experiment = run.plan.experiment
    if cluster.is_leader() and experiment.settings.tensorboard:
        yield listeners.tensorboard(run.folder)
    if cluster.is_leader() and experiment.logger:
        logger = experiment.logger(run=run.folder.path, recipe=experiment.recipe.as_stored())
        yield listeners.logging_to(logger)
    if run.controls.profile:
        yield listeners.profiling(run.folder)


def _tell(run: Ready, event: object) -> None:
    if cluster.is_leader():
        run.controls.watch(event)


@contextmanager
def _noting_failure(unended: Mapping[int, Ready]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        field = "diverged" if isinstance(error, DivergedError) else "failed"
        for run in unended.values():
            message = run.plan.experiment.recipe.without_secrets(str(error) or repr(error))
            _note_end(run.folder, **{field: message})
        raise


def _note_end(folder: RunFolder, **fields: str | None) -> None:
    if cluster.is_leader():
        with suppress(RunError, OSError):  # The disk may be the very cause.
            *earlier, last = folder.read_metadata().launches
            launches = [*earlier, last.model_copy(update={"ended": now()})]
            folder.update_metadata(launches=launches, **fields)
