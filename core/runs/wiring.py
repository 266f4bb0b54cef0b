"""From a plan to a Loop: compile it, make or restore its state, and connect it to the folder."""

from functools import partial
from typing import Any

from trainer.config import schema
from trainer.config.errors import RunError, listing
from trainer.core.assembly.experiment import Experiment, goal_of
from trainer.core.devices import cluster
from trainer.core.devices.stopping import Stop
from trainer.core.host.background import in_background
from trainer.core.learner.metrics import sum_of_squares
from trainer.core.learner.state import TrainState
from trainer.core.loop.averaged import Averaged
from trainer.core.loop.cadence import Cadence
from trainer.core.loop.loop import Loop
from trainer.core.loop.progress import Progress
from trainer.core.parameters.lag import overlay
from trainer.core.runs.coupling import warn_of_coupling
from trainer.core.runs.plan import Plan
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import History
from trainer.core.storage.media import write_media
from trainer.core.storage.snapshots import Snapshot
from trainer.core.storage.writer import CheckpointWriter, Retention


def build_loop(
    plan: Plan,
    folder: RunFolder,
    start: Checkpoint | None,
    progress: Progress,
    stop: Stop,
    stop_at: int | None,
    is_fused: bool = False,
) -> Loop:
    """The Loop of a trial that `is_fused` takes no steps of its own."""
    experiment, recipe, learner = plan.experiment, plan.experiment.recipe, plan.experiment.learner
    compiling: Any = in_background(
        (lambda: None) if is_fused else partial(plan.steps.compiled, plan.compile)
    )
    state, averaged = plan.first_state(start, stop), Averaged(learner, plan.feed)
    plan.feed.go_on_from(progress.step, progress.position)
    warn_of_coupling(experiment, state.for_evaluation("model", {}), stop)
    for objective in learner.objectives:
        for table in objective.optimizer.tables:
            if objective.prefix + table not in progress.squares:
                progress.squares[objective.prefix + table] = float(
                    sum_of_squares(state.params[table])
                )

    def evaluate(state: TrainState) -> dict[str, Any]:
        metrics, media = plan.scorer(
            state.for_evaluation(recipe.eval.weights, averaged(state)), stop
        )
        if media:
            cluster.by_leader(
                lambda: write_media(folder.path / "media" / str(progress.step), media)
            )
        if recipe.eval.metric and not isinstance(metrics.get(recipe.eval.metric), float):
            raise RunError(
                f"eval.metric: there is no {recipe.eval.metric!r} among {listing(metrics)}."
            )
        return metrics

    retention = Retention.of(recipe.checkpoint, folder)
    return Loop(
        learner=learner,
        advance=stop.abandonable(compiling.result),
        averaged=averaged,
        evaluate=evaluate if plan.scorer else None,
        speeds=plan.speeds(is_fused),
        keep_snapshots=partial(_keep_snapshots, experiment, folder),
        feed=plan.feed,
        history=History(folder.history if cluster.is_leader() else None),
        checkpoints=CheckpointWriter(
            folder, retention, plan.origin, start, stop.timeout, plan.frozen
        ),
        cadence=_cadence(recipe, experiment.steps, stop_at, bool(plan.scorer)),
        goal=goal_of(recipe),
        stop=stop,
        state=state,
        progress=progress,
        holds_best=is_fused,
    )


def _keep_snapshots(
    experiment: Experiment, folder: RunFolder, state: TrainState, step: int
) -> None:
    """Each holds all of its target that can change, and comes before a checkpoint of `step`."""
    for name, settings in experiment.recipe.targets.items():
        if settings.snapshot_every and step % settings.snapshot_every == 0:
            whole = overlay(state.weights, state.targets[name])
            weights = {
                n: experiment.layout.fetch(whole[n])
                for n in (*state.params, *experiment.network.changing)
            }
            cluster.by_leader(partial(Snapshot.of(folder.path, name, step).write, weights))


def _cadence(recipe: schema.Recipe, steps: int, stop_at: int | None, evaluates: bool) -> Cadence:
    every = recipe.checkpoint.every
    return Cadence(
        steps=steps,
        log_every=recipe.log.every,
        eval_every=recipe.eval.every if evaluates else None,
        save_every=tuple(p for p in (every, recipe.checkpoint.keep_every) if isinstance(p, int)),
        snapshot_every=tuple(t.snapshot_every for t in recipe.targets.values() if t.snapshot_every),
        save_seconds=schema.seconds(every) if isinstance(every, str) else float("inf"),
        stop_at=stop_at,
    )
