"""Continuing a run in its folder or in a fork: what a change does to it and to its files."""

import copy
import shutil
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError, listing
from trainer.config.places import absolute
from trainer.core.assembly.resolve import resolve
from trainer.core.devices import cluster
from trainer.core.host import files, notices
from trainer.core.learner.state import to_leaves
from trainer.core.loop.progress import Progress
from trainer.core.runs import changes
from trainer.core.runs.meaning import Effect, effect_of
from trainer.core.runs.plan import Plan
from trainer.core.runs.recording import record
from trainer.core.runs.starting_point import HeldCheckpoints, Point, find_point
from trainer.core.runs.stored import StoredRun, plugin_files
from trainer.core.runs.training import Outcome, is_finished, outcome
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import History, read_history, write_history
from trainer.core.storage.media import media_at, media_steps
from trainer.core.storage.snapshots import snapshots_in
from trainer.core.storage.writer import Retention, retire


class Resumption:
    """The point from which `run` goes on in `folder`.

    Attributes:
        checkpoint: None if the run never saved.
    """

    def __init__(
        self, run: StoredRun, folder: RunFolder, stop_at: int | None, closing: ExitStack
    ) -> None:
        self.run, self._folder, self._stop_at = run, folder, stop_at
        self._forked = None if folder is run.folder else HeldCheckpoints(closing)
        find = partial(run.folder.retrying, lambda: asdict(find_point(run, self._forked)))
        self._point = Point(**cluster.by_leader(find))
        self.progress, manifest = (
            Progress(**copy.deepcopy(self._point.progress)),
            self._point.manifest,
        )
        self.checkpoint = (
            Checkpoint(folder.checkpoints / str(manifest["step"]), manifest) if manifest else None
        )
        # The last step whose record is in the history. Nothing later has happened, from here on.
        self._written = self.progress.step - (self.progress.pending is not None)
        self._kept = set() if self._forked else set(run.metadata.kept)
        self._scored_after = min(run.metadata.scored_after, self._written)
        self._earlier = [
            {"through": min(each.through, self.progress.step), "recipe": each.recipe}
            for each in run.metadata.earlier
        ]
        run.report_changes(resuming=True)

    def has_nothing_to_do(self, recipe: schema.Recipe) -> bool:
        """Asked before the data is opened, so that a refusal or a finished run is quick."""
        changed = changes.compare(self.run.recipe, resolve(recipe).recipe) or self.run.changed_files
        untouched = not (
            changed or self._forked or self._point.damaged or self._point.history_fault
        )
        return untouched and is_finished(recipe, self.run.metadata.steps, self.progress)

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
        if "data.tokenizer" in changed:
            changes.check_encoder(experiment)
        changes.report(changed, self.run.recipe, experiment, step)
        if self.checkpoint:
            self._review_meaning(effect_of(changed, self.run.recipe, plan), experiment.steps)
        if "checkpoint.keep_every" in changed and not self._forked:
            retention = Retention.of(self.run.recipe.checkpoint, self._folder)
            if for_good := list(filter(retention.is_for_good, self._folder.steps())):
                notices.say(f"The steps that were kept for good stay: {listing(for_good)}.")
                self._kept.update(for_good)

    def _review_meaning(self, effect: Effect, steps: int) -> None:
        """Choose the best step anew if its checkpoint is gone, or its score no longer compares."""
        progress, best = self.progress, self.progress.best_step
        at_the_end = progress.step >= steps and not progress.pending
        if effect.rewired_by and progress.step:
            message = f"{effect.rewired_by}: this changes what the weights saved so far compute"
            if at_the_end:
                raise InputError(
                    f"{message}, and no step is left to train them. Raise run.steps too."
                )
            notices.warn(f"{message}. The earlier checkpoints are still read with the old model.")
            text = self.run.metadata.recipe or self.run.folder.recipe.read_text("utf-8")
            self._earlier.append({"through": progress.step, "recipe": text})
        edited = any(name.endswith(".py") for name in self.run.changed_files) and not at_the_end
        if not (self._point.best_is_lost or effect.rescored or edited):
            return
        if self._point.best_is_lost:
            notices.say(f"The best step, {best}, has no sound checkpoint any more.")
        elif best is not None and at_the_end:
            raise InputError(
                "That change would discard the best checkpoint, with no step left to choose "
                "another. To score other weights, use: trainer eval RUN --weights NAME"
            )
        elif best is not None:
            notices.say(
                "Earlier evaluations no longer compare, so the best step is chosen anew. The "
                f"checkpoint of step {best} stays in {self.run.folder.path}."
            )
            self._kept |= set() if self._forked else {best}
        self._scored_after = self._written
        progress.best_step, progress.best_value, progress.stale = None, None, 0

    def take_over(self, plan: Plan, metadata: dict[str, Any]) -> None:
        """Bring the folder to this point: undo what came after it, and store the new recipe."""
        folder, source, recipe = self._folder, self.run.folder, plan.experiment.recipe
        with folder.creating() if self._forked else nullcontext():
            if self._forked:
                self._forked.copy_to(folder, {self.progress.step, self.progress.best_step})
                recipe = _copy_files(source, folder, recipe)
            else:
                self._set_damage_aside()
            write_history(folder.history, read_history(source.history, through=self._written))
            _carry_over(source, folder, self.progress.step, self._written)
            if self.checkpoint and self._point.history_fault:
                amended = self.checkpoint.amended(
                    self._point.progress, History(folder.history).sync()
                )
                amended.write_manifest(folder.staging)
            now = {
                "kept": sorted(self._kept),
                "scored_after": self._scored_after,
                "earlier": self._earlier,
            }
            now |= {
                "diverged": None,
                "failed": None,
                "pruned": False,
                "finished": False,
                "has_saved": bool(self.checkpoint),
            }
            record(folder, recipe, self.run.metadata.model_dump() | metadata | now)
        self._tidy(recipe)

    def _set_damage_aside(self) -> None:
        folder = self._folder
        for step in self._point.damaged:
            place = folder.set_aside(folder.checkpoints / str(step))
            notices.say(f"Set the damaged step {step} aside in {place}.")
        if self._point.history_fault and folder.history.exists():
            notices.say(
                f"Kept the history as it was in {folder.set_aside(folder.history, keep=True)}."
            )

    def outcome_under(self, plan: Plan) -> Outcome | None:
        """None if this plan leaves something to train."""
        recipe, steps = plan.experiment.recipe, plan.experiment.steps
        if is_finished(recipe, steps, self.progress):
            return self.already_finished(recipe, steps)
        if not self.checkpoint:
            notices.say("The run had not saved yet, so it goes on from step 0.")
        return None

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
        self._folder.clear_leftovers()
        retire(self._folder, Retention.of(recipe.checkpoint, self._folder), self.progress.best_step)


def _carry_over(source: RunFolder, folder: RunFolder, step: int, evaluated: int) -> None:
    """Leave `folder` with just the snapshots up to `step` and the media up to `evaluated`."""
    kept = {snapshot.path: snapshot.step <= step for snapshot in snapshots_in(source.path)}
    for shown in media_steps(source.path):
        kept |= dict.fromkeys(media_at(source.path, shown).values(), shown <= evaluated)
    for path, stays in kept.items():
        if folder is not source and stays:
            with files.replacing(folder.path / path.relative_to(source.path)) as partial_copy:
                shutil.copyfile(path, partial_copy)
        elif folder is source and not stays:
            with files.writing(path):
                path.unlink()


def _copy_files(source: RunFolder, fork: RunFolder, recipe: schema.Recipe) -> schema.Recipe:
    """Give a fork the run's data schema and plug-ins, and return the recipe that names those."""
    if source.plugins.is_dir():
        shutil.copytree(source.plugins, fork.plugins)
    shutil.copyfile(source.data, fork.data)
    files.sync_tree(fork.path)
    old, new = (f"{absolute(folder.plugins)}/" for folder in (source, fork))
    return recipe.with_values({k: v.replace(old, new, 1) for k, v in plugin_files(recipe).items()})
