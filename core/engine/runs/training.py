"""Giving open runs to the driver, each with its state, its saver and its recorder."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from trainer.config.errors import DivergedError, InputError, RunError
from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.assembly.feed import Feed, StackedFeed
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.compile.strides import Stepper
from trainer.core.engine.devices import cluster, machine
from trainer.core.engine.devices.memory import memory_may_run_out
from trainer.core.engine.devices.stopping import Cause, Interrupted, Stop
from trainer.core.engine.host.background import in_background
from trainer.core.engine.learner.metrics import sum_of_squares
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.loop import listeners
from trainer.core.engine.loop.chunks import Chunks
from trainer.core.engine.loop.driver import Driver
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.loop.recorder import Recorder
from trainer.core.engine.loop.saving import DeferringSaver, Saver
from trainer.core.engine.loop.watch import Watch
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.restoring.state import (
    Initialization,
    initial_state,
    restored_state,
    state_at,
)
from trainer.core.engine.runs.outcome import (
    Controls,
    Ended,
    Started,
)
from trainer.core.engine.runs.provenance import now
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import History
from trainer.core.engine.storage.staging import staging_for
from trainer.core.engine.storage.writer import CheckpointWriter


class OpenRun(NamedTuple):
    """A run whose folder is locked and ready.

    Attributes:
        start: The checkpoint that it goes on from, or what its new state is made of.
    """

    run: Run
    folder: RunFolder
    start: Checkpoint | Initialization
    progress: Progress
    controls: Controls


def train(
    runs: Mapping[int, OpenRun],
    compile_stepper: Callable[[], Stepper],
    feed: Feed | StackedFeed,
    base: Collection[str] = (),
) -> tuple[Cause, list[DivergedError]]:
    """Train runs that have one cadence. Returns the cause of a stop, and the runs' divergences.

    They hold one copy of the frozen arrays in `base`.
    """
    first = next(iter(runs.values()))
    settings = first.run.settings
    stop = Stop(first.controls.began + settings.max_seconds, settings.timeout)
    unended = dict(runs)
    divergences = []

    def end(number: int, divergence: DivergedError | None) -> None:
        opened = unended.pop(number)
        if divergence:
            divergences.append(divergence)
        _note_end(opened.folder, diverged=str(divergence) if divergence else None)
        _tell(opened, Ended(divergence))

    with (
        _noting_failure(unended),
        stop.listening(),
        memory_may_run_out(),
        cluster.peers_may_fail(),
        ExitStack() as held,
    ):
        compiling = in_background(compile_stepper)
        is_loaded = {number: _loads_weights(opened) for number, opened in runs.items()}
        try:
            states = _first_states(runs, base, stop)
            stepper = stop.abandonable(compiling.result)
        except Interrupted as interruption:
            return interruption.cause, []
        cadence = replace(settings.cadence, stop_at=first.controls.stop_at)
        savers = {}
        recorders = {}
        for number, opened in runs.items():
            savers[number] = saver = _saver(opened, cadence, held)
            # The source of loaded weights may change, or go, before the next save.
            if is_loaded[number] or cadence.stop_at == 0:
                held.callback(saver.settle)
                saver.write(states[number])
            recorders[number] = _recorder(opened, saver, partial(end, number), held)
        chunks = Chunks(feed, cadence, stepper.chunk_seconds, partial(_edges, recorders))
        try:
            cause = Driver(stepper, chunks, states, recorders, savers, stop).run()
        except InputError as error:
            # A data source can turn out to be wrong only now, when the folder has changed.
            raise RunError(*error.problems) from None
        for opened in runs.values():  # Here, where a signal does not cut an upload short.
            opened.folder.store.flush(waits_out_faults=False)
    return cause, divergences


def _edges(recorders: Mapping[int, Recorder]) -> list[int]:
    return [step for recorder in recorders.values() for step in recorder.edges]


def _loads_weights(opened: OpenRun) -> bool:
    start = opened.start
    return isinstance(start, Initialization) and bool(start.weights or start.is_scored)


def _first_states(
    runs: Mapping[int, OpenRun], names: Collection[str], stop: Stop
) -> dict[int, TrainState]:
    states = {}
    base: Weights = {}
    for number, opened in runs.items():
        state = _first_state(opened, base, stop)
        states[number] = state._replace(buffers=state.buffers | base)
        base = {name: states[number].buffers[name] for name in names}
    later = [opened for opened in list(runs.values())[1:] if isinstance(opened.start, Checkpoint)]
    if base and later:  # The pretrained model may have changed between their first launches.
        stored = {f"model/{name}": array for name, array in base.items()}
        digest = arrays.digest_of([stored])
        for opened in later:
            if arrays.digest(cast(Checkpoint, opened.start), stored) != digest:
                raise InputError(f"{opened.folder.path} has another base. Go on without --fuse.")
    return states


def _first_state(opened: OpenRun, shared: Collection[str], stop: Stop) -> TrainState:
    run, folder, start, progress, _ = opened
    devices = machine.describe(run.layout.devices)
    # The loss of a task that collects its own rollouts says little, and GRPO's is 0.
    names = [name for name in run.task.modes if not (run.task.updates and name.endswith("loss"))]
    shown = (
        [f"train/{n}" for n in names],
        f"eval/{run.settings.metric or 'loss'}",
        run.settings.also,
    )
    _tell(opened, Started(folder.path, progress.step, run.steps, run.counted, devices, *shown))
    machine.mention_precision(run.layout.hardware, run.settings.precision)
    if isinstance(start, Checkpoint):
        return _following_norms(opened, restored_state(run, start, shared))
    return _following_norms(opened, initial_state(run, start, stop, shared))


def _following_norms(opened: OpenRun, state: TrainState) -> TrainState:
    """The host follows each table's norm from the rows that change, and needs it to begin with."""
    squares = opened.progress.squares
    for objective in opened.run.learner.objectives:
        for name in objective.optimizer.partly_updated:
            if objective.prefix + name not in squares:
                squares[objective.prefix + name] = float(sum_of_squares(state.params[name]))
    return state


def _saver(opened: OpenRun, cadence: Cadence, held: ExitStack) -> Saver:
    run, folder, start, progress, _ = opened
    held.enter_context(closing(run.feed)).go_on_from(progress.step, progress.position)
    writer = CheckpointWriter(
        folder,
        run.settings.retention,
        run.origin,
        start if isinstance(start, Checkpoint) else None,
        run.settings.timeout,
        run.frozen_arrays,
        staging_for(folder, held),
    )
    history = History(folder.history if cluster.is_leader() else None)
    kind = DeferringSaver if run.layout.hardware.is_fused else Saver
    return kind(run, cadence, progress, history, writer)


def _recorder(
    opened: OpenRun, saver: Saver, on_end: Callable[[DivergedError | None], None], held: ExitStack
) -> Recorder:
    run, folder, _, progress, controls = opened

    def restore(checkpoint: Checkpoint | None) -> TrainState:
        return _following_norms(opened, state_at(run, checkpoint))

    return Recorder(
        run=run,
        folder=folder,
        cadence=saver.cadence,
        progress=progress,
        saver=saver,
        watch=Watch(run, folder, progress, saver, restore),
        listeners=[*map(held.enter_context, _listeners(opened)), partial(_tell, opened)],
        should_prune=partial(controls.should_prune, folder),
        on_end=on_end,
    )


def _listeners(opened: OpenRun) -> Iterator[AbstractContextManager[listeners.Listener]]:
    run, folder, _, _, controls = opened
    if cluster.is_leader() and run.settings.tensorboard:
        yield listeners.tensorboard(folder)
    if cluster.is_leader() and run.logger:
        yield listeners.logging_to(run.logger(run=folder.path, recipe=run.recipe.as_stored()))
    if controls.profile:
        yield listeners.profiling(folder)


def _tell(opened: OpenRun, event: object) -> None:
    if cluster.is_leader():
        opened.controls.watch(event)


@contextmanager
def _noting_failure(unended: Mapping[int, OpenRun]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        field = "diverged" if isinstance(error, DivergedError) else "failed"
        for opened in unended.values():
            message = opened.run.recipe.without_secrets(str(error) or repr(error))
            _note_end(opened.folder, **{field: message})
        raise


def _note_end(folder: RunFolder, **fields: str | None) -> None:
    if cluster.is_leader():
        with suppress(RunError, OSError):  # The disk may be the very cause.
            *earlier, last = folder.read_metadata().launches
            launches = [*earlier, last.model_copy(update={"ended": now()})]
            folder.update_metadata(launches=launches, **fields)
