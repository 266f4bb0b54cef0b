"""Continuing a run in its folder or in a fork: where from, and what becomes of its files."""

import shutil
from contextlib import nullcontext
from dataclasses import asdict, dataclass

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.core.assembly.resolve import resolve
from trainer.core.devices import cluster
from trainer.core.host import files, notices
from trainer.core.learner.state import to_leaves
from trainer.core.loop.progress import Progress
from trainer.core.runs import changes
from trainer.core.runs.plan import Plan
from trainer.core.runs.stored import StoredRun, plugin_files, write_recipe
from trainer.core.runs.training import Controls, Outcome, is_finished, outcome, train
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import read_history, write_history
from trainer.core.storage.writer import Retention, amend, retire


class Resumption:
    """The point from which `run` goes on in `folder`.

    Attributes:
        checkpoint: None if the run never saved.
    """

    def __init__(self, run: StoredRun, folder: RunFolder, stop_at: int | None) -> None:
        self.run, self._folder, self._stop_at = run, folder, stop_at
        self._forks = folder is not run.folder
        self._point = Point(**cluster.by_leader(lambda: asdict(_starting_point(run, self._forks))))
        self.checkpoint = None if self._point.step is None else run.folder.open(self._point.step)
        self.progress = Progress(**self.checkpoint.manifest["journal"] if self.checkpoint else {})
        run.report_changed_plugins()

    def has_nothing_to_do(self, recipe: schema.Recipe) -> bool:
        """Asked before the data is opened, so that a refusal or a finished run is quick."""
        changed = changes.compare(self.run.recipe, resolve(recipe).recipe)
        untouched = not (changed or self._forks or self._point.damaged)
        return untouched and is_finished(recipe, self.run.metadata["steps"], self.progress)

    def review(self, plan: Plan) -> None:
        """Refuse a plan that cannot go on from here, and tell what it changes."""
        experiment, step = plan.experiment, self.progress.step
        for name, end in (("run.steps", experiment.steps), ("--stop-at", self._stop_at)):
            if end is not None and end < step:
                raise InputError(
                    f"{name} is {end}, but the run is already at step {step}. To go back, resume "
                    "an earlier checkpoint with --dir NEW."
                )
        if self.checkpoint:
            changes.check_arrays(self.checkpoint, arrays.describe(to_leaves(plan.shapes)))
            changes.report_machine(self.checkpoint, plan.origin)
        changed = changes.compare(self.run.recipe, experiment.recipe)
        changes.report(changed, self.run.recipe, experiment, step)
        _review_best(self.progress, changed, experiment.steps, self._point.best_is_lost)

    def take_over(self, plan: Plan) -> None:
        """Bring the folder to this point: undo what came after it, and store the new recipe."""
        folder, progress, recipe = self._folder, self.progress, plan.experiment.recipe
        with folder.creating() if self._forks else nullcontext():
            if self._forks:
                _copy(self.run, folder, self._point, progress)
                recipe = _rehomed(recipe, self.run, folder)
            for step in () if self._forks else self._point.damaged:
                notices.say(f"Set the damaged step {step} aside in {folder.set_aside(step)}.")
            written = progress.step - (progress.pending is not None)
            write_history(folder.history, read_history(folder.history, through=written))
            if self.checkpoint and self.checkpoint.manifest["journal"] != asdict(progress):
                amend(folder, asdict(progress))
            folder.update_metadata(**plan.experiment.metadata, diverged=None, finished=False)
            write_recipe(folder, recipe, self.run.metadata["plugins"])
            self._tidy(recipe)

    def go_on(self, plan: Plan, controls: Controls) -> Outcome:
        recipe, steps = plan.experiment.recipe, plan.experiment.steps
        if is_finished(recipe, steps, self.progress):
            return self.already_finished(recipe, steps)
        if not self.checkpoint:
            notices.say("The run had not saved yet, so it goes on from step 0.")
        start = self.checkpoint and self._folder.open(self.checkpoint.step)
        return train(plan, self._folder, start, self.progress, controls)

    def already_finished(self, recipe: schema.Recipe, steps: int) -> Outcome:
        folder, step = self._folder, self.progress.step
        cluster.by_leader(lambda: self._tidy(recipe))
        cluster.by_leader(lambda: folder.update_metadata(finished=True))
        key = "run.steps" if step >= steps else "eval.patience"
        notices.say(
            f"{folder.path} has already finished, at step {step}. To go on, raise {key} with --set."
        )
        return outcome(folder, recipe, steps, self.progress)

    def _tidy(self, recipe: schema.Recipe) -> None:
        """Remove what a killed process would have removed."""
        self._folder.clear_staging()
        retire(self._folder, Retention.of(recipe.checkpoint), self.progress.best_step)


def _review_best(progress: Progress, changed: changes.Changes, steps: int, is_lost: bool) -> None:
    """Forget the best step if its checkpoint is gone, or the changes make its score meaningless."""
    at_the_end = progress.step >= steps and not progress.pending
    if rewired := [key for key in changes.REWIRING if key in changed and progress.step]:
        message = f"{rewired[0]}: this changes what the weights saved so far compute"
        if at_the_end:
            raise InputError(f"{message}, and no step is left to train them. Raise run.steps too.")
        notices.warn(f"{message}, in the earlier checkpoints too.")
    if progress.best_step is None:
        return
    if is_lost:
        notices.say(f"The best step, {progress.best_step}, has no sound checkpoint any more.")
    elif not changed.keys() & changes.JUDGING:
        return
    elif at_the_end:
        raise InputError(
            "That change would discard the best checkpoint, with no step left to choose "
            "another. To score other weights, use: trainer eval RUN --weights NAME"
        )
    else:
        notices.say("Earlier evaluations no longer compare, so the best step is chosen anew.")
    progress.best_step, progress.best_value, progress.stale = None, None, 0


@dataclass(frozen=True)
class Point:
    """The checkpoint to continue from, if there is one, and those found damaged on the way."""

    step: int | None
    damaged: list[int]
    best_is_lost: bool


def _starting_point(run: StoredRun, forking: bool) -> Point:
    folder = run.folder
    checkpoint: Checkpoint | None
    faults: dict[int, DamagedError] = {}
    if run.pinned is None:
        checkpoint, faults = folder.latest_sound()
    else:
        checkpoint = folder.read(run.pinned, lambda chosen: chosen)
        if run.pinned != folder.steps()[-1] and not forking:
            raise InputError(
                f"{folder.path} has gone on to step {folder.steps()[-1]}. To go back to step "
                f"{run.pinned} without losing that work, fork it: add --dir NEW."
            )
    best = checkpoint.manifest["journal"]["best_step"] if checkpoint else None
    if checkpoint and best != checkpoint.step and best in folder.steps():
        try:
            folder.open(best).verify()
        except DamagedError as error:
            faults[best] = error
    for fault in faults.values():
        notices.warn(f"{fault} Going on from step {checkpoint and checkpoint.step}.")
    is_lost = best is not None and (best in faults or best not in folder.steps())
    return Point(checkpoint.step if checkpoint else None, sorted(faults), is_lost)


def _copy(run: StoredRun, fork: RunFolder, point: Point, progress: Progress) -> None:
    """Give a fork all but the recipe of what the run had at its starting point."""
    source = run.folder
    for step in {point.step, progress.best_step} & set(source.steps()) - set(point.damaged):
        shutil.copytree(source.checkpoints / str(step), fork.checkpoints / str(step))
    if source.plugins.is_dir():
        shutil.copytree(source.plugins, fork.plugins)
    shutil.copyfile(source.data, fork.data)
    files.write_json(fork.metadata, run.metadata)
    write_history(fork.history, read_history(source.history))
    files.sync_tree(fork.path)


def _rehomed(recipe: schema.Recipe, run: StoredRun, fork: RunFolder) -> schema.Recipe:
    """The recipe with the fork's copies of the plug-ins in place of the run's."""
    old, new = (f"{files.absolute(folder.plugins)}/" for folder in (run.folder, fork))
    return recipe.with_values({k: v.replace(old, new, 1) for k, v in plugin_files(recipe).items()})
