"""Continuing a run in its folder or in a fork: what a change does to it and to its files."""

import copy
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError, listing
from trainer.config.places import absolute
from trainer.config.recipe import concealed
from trainer.core.engine.assembly import changes
from trainer.core.engine.assembly.experiment import Experiment
from trainer.core.engine.assembly.forks import build_fork
from trainer.core.engine.assembly.plugins import plugin_files
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.assembly.settings import Settings, settings_of
from trainer.core.engine.devices import cluster
from trainer.core.engine.host import notices
from trainer.core.engine.learner.state import to_leaves
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.runs.carrying import Carrying
from trainer.core.engine.runs.coupling import check_microbatches
from trainer.core.engine.runs.model_changes import Effect, check_takes_effect, effect_of
from trainer.core.engine.runs.outcome import Outcome, outcome
from trainer.core.engine.runs.plan import Plan, build
from trainer.core.engine.runs.recording import record, record_data
from trainer.core.engine.runs.starting_point import HeldCheckpoints, Point, find_point
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import History
from trainer.core.engine.storage.metadata import Parent, Rewind
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.undoing import carry_over, last_recorded
from trainer.core.engine.storage.writer import retire

_ONLY_FOR_TRAINING = ("optimizer.", "schedules.", "augment.", "targets.", "params.layer_decay.")


class Resumption:
    """The point from which `run` goes on in `folder`.

    Attributes:
        checkpoint: None if the run never saved, or if a fork's state is to be made from it.
    """

    def __init__(
        self, run: StoredRun, folder: RunFolder, stop_at: int | None, closing: ExitStack
    ) -> None:
        self.run = run
        self._folder = folder
        self._stop_at = stop_at
        self._forked = None if folder is run.folder else HeldCheckpoints(closing)
        run.folder.verify_hashes |= cluster.is_alone()  # Of several, each fetches only its own part.
        find = partial(run.folder.retrying, lambda: asdict(find_point(run, self._forked)))
        self._point = Point(**cluster.by_leader(find))
        self.progress = Progress(**copy.deepcopy(self._point.progress))
        manifest = self._point.manifest
        self.checkpoint = (
            Checkpoint(folder.checkpoints / manifest["step"], manifest) if manifest else None
        )
        # The last step whose record is in the history. Nothing later has happened, from here on.
        self._written = last_recorded(self.progress.step, self.progress.pending)
        self._kept = set() if self._forked else set(run.metadata.kept)
        self._scored_after = min(run.metadata.scored_after, self._written)
        self._carrying: Carrying | None = None
        self._since = min(run.metadata.since, self.progress.step)
        self._before = settings_of(run.recipe, run.metadata.steps)
        self._earlier = [
            {"through": min(each.through, self.progress.step), "recipe": concealed(each.recipe)}
            for each in run.metadata.earlier
        ]
        run.report_changes(resuming=True)

    @property
    def _has_edited_code(self) -> bool:
        return any(name.endswith(".py") for name in self.run.changed_files)

    def outcome_if_unchanged(self, recipe: schema.Recipe) -> Outcome | None:
        """That of a finished run. This needs no data, so that it, or a refusal, is quick."""
        if self._forked:
            return None
        if self.checkpoint:
            changes.check_initialization(self.run.recipe, recipe)
        if changes.differences(self.run.recipe, recipe):
            recipe = resolve(recipe).recipe
        changed = changes.compare(self.run.recipe, recipe) or self.run.changed_files
        untouched = not (changed or self._point.damaged or self._point.history_fault)
        return self._outcome_under(self._before) if untouched else None

    def build(self, recipe: schema.Recipe) -> Experiment:
        if self.checkpoint:
            changes.check_initialization(self.run.recipe, recipe)
        if not self._forked:
            return build(recipe, self.run)
        position = (self.progress.position or [None])[0]
        return build_fork(recipe, self.run, self.progress.step, position)

    def review(self, plan: Plan) -> Plan:
        """Refuse a plan that cannot go on from here, and tell what it changes."""
        experiment = plan.experiment
        step = self.progress.step
        for name, end in (("run.steps", experiment.steps), ("--stop-at", self._stop_at)):
            if end is not None and end < step:
                raise InputError(
                    f"{name} is {end}, but the run is already at step {step}. To go back, resume "
                    "an earlier checkpoint with --dir NEW."
                )
        changed = changes.differences(self.run.recipe, experiment.recipe)
        for name, now in experiment.metadata["eval_sets"].items():
            if (was := self.run.metadata.eval_sets.get(name, now)) != now:
                changed[f"eval.sets.{name}"] = was, now
        if "data.tokenizer" in changed and experiment.past.schema:
            changes.check_encoder(experiment)
        changes.check_steps_left(changed, experiment, step, self.run.metadata.steps)
        if "run.microbatches" in changed or "run.batch_size" in changed:
            check_microbatches(plan)
        if changed and step:
            self._earlier.append({"through": step, "recipe": concealed(self.run.recipe_text)})
        wanted = arrays.describe(to_leaves(plan.shapes))
        if self._forked and self.checkpoint:
            is_new = changes.needing_fork(changed) or experiment.past.inherited
            if is_new or changes.unlike_arrays(self.checkpoint, wanted):
                changes.report(changed, self.run.recipe, experiment, step)
                return self._carry(self.checkpoint, plan, changed)
        if self.checkpoint:
            changes.check_arrays(self.checkpoint, wanted)
            check_takes_effect(changed, experiment)
            changes.report_machine(self.checkpoint, plan.origin)
        if changes.alters_training(changed) or self._has_edited_code:
            self._since = step
        changes.report(changed, self.run.recipe, experiment, step)
        if self.checkpoint:
            self._review_meaning(effect_of(changed, self.run.recipe, plan), experiment.steps)
        if "checkpoint.keep_every" in changed and not self._forked:
            steps = self._folder.steps()
            periodic = set(filter(self._before.retention.is_for_good, steps))
            if for_good := [s for s in steps if s in periodic or s in self.run.metadata.kept]:
                notices.say(f"The steps that were kept for good stay: {listing(for_good)}.")
                self._kept.update(for_good)
        is_over = self.progress.is_finished(experiment.steps, experiment.settings.goal)
        idle = [key for key in changed if key.startswith(_ONLY_FOR_TRAINING)]
        if is_over and idle and not self._forked:
            raise RecipeError(f"{idle[0]}: no step is left for it to change. Raise run.steps too.")
        return plan

    def _carry(self, checkpoint: Checkpoint, plan: Plan, changed: changes.Changes) -> Plan:
        """Begin a new state from the old one. Nothing that was measured on that compares."""
        self._carrying = Carrying(self.run, checkpoint, plan)
        if (amended := self._carrying.amended(checkpoint.step)) is not plan.experiment:
            plan = Plan(amended)
            self._carrying = Carrying(self.run, checkpoint, plan)
        if not self._carrying.sorted.made:
            check_takes_effect(changed, plan.experiment)
        updates = plan.experiment.learner.rollouts.updates or 1
        fresh = [*self._carrying.sorted.made, *self._carrying.sorted.grown]
        if checkpoint.step % updates and any(name.startswith("carry") for name in fresh):
            raise InputError(
                f"This fork would have no rollout until its next is due. Fork at a multiple of "
                f"{updates} steps, or use [warm_start]."
            )
        original, copy = (
            Checkpoint(folder.checkpoints / checkpoint.step, checkpoint.manifest)
            for folder in (self.run.folder, RunFolder(self._folder.parent.path))
        )
        self._carrying.read_weights(original)
        self._carrying.say(checkpoint.step)
        self._carrying.hand_over(copy)
        self.checkpoint = None
        old = self.progress
        goes_on = plan.experiment.past.schema is not None
        self.progress = Progress(old.step, old.sums, old.counts, old.skipped, old.pending)
        self.progress.position = old.position if goes_on else None
        self._scored_after = self._written
        self._since = old.step
        return plan

    @property
    def is_carried(self) -> bool:
        return self._carrying is not None

    def _review_meaning(self, effect: Effect, steps: int) -> None:
        """Choose the best step anew if its checkpoint is gone, or its score no longer compares."""
        progress = self.progress
        best = self.progress.best_step
        at_the_end = progress.step >= steps and not progress.pending
        if effect.rewired_by and progress.step:
            message = f"{effect.rewired_by}: this changes what the weights saved so far compute"
            if at_the_end:
                raise InputError(
                    f"{message}, and no step is left to train them. Raise run.steps too."
                )
            notices.say(f"{message}. The earlier checkpoints are still read with the old model.")
        edited = self._has_edited_code and not at_the_end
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
        progress.best_step = None
        progress.best_value = None
        progress.stale = 0

    def take_over(self, plan: Plan, given: schema.Recipe, metadata: dict[str, Any]) -> None:
        """Bring the folder to this point: undo what came after it, and store the new recipe."""
        folder = self._folder
        source = self.run.folder
        recipe = plan.experiment.recipe
        with folder.creating() if self._forked else nullcontext():
            if self._forked:
                place = RunFolder(folder.parent.path) if self._carrying else folder
                self._forked.copy_to(place, {self.progress.step, self.progress.best_step})
                source.plugins.copy_to(folder.plugins)
                recipe = _with_plugins_of(folder, source, recipe)
                if plan.experiment.past.schema:
                    source.data.copy_to(folder.data)
                    source.lineage.copy_to(folder.lineage)
                else:
                    record_data(folder, plan.experiment.data)
                metadata = metadata | {"parent": self._parent()}
                folder.store.sync(whole=True)
            else:
                self._set_damage_aside()
            carry_over(source, folder, self.progress.step, self._written)
            if self._carrying:
                folder.snapshots.delete()  # They are of another state.
            if self.checkpoint and self._point.history_fault:
                amended = self.checkpoint.amended(
                    self._point.progress, History(folder.history).sync()
                )
                amended.write_manifest(folder.staging)
            now = {
                "kept": sorted(self._kept),
                "scored_after": self._scored_after,
                "earlier": self._earlier,
                "since": self._since,
                "rewinds": self._rewinds(),
            }
            now |= {
                "diverged": None,
                "failed": None,
                "pruned": False,
                "finished": False,
                "has_saved": bool(self.checkpoint),
            }
            record(folder, recipe, given, self.run.metadata.model_dump() | metadata | now)
        self._tidy(plan.experiment.settings)

    def _parent(self) -> Parent:
        fates = self._carrying.sorted._asdict() if self._carrying else {}
        if self.checkpoint:
            fates = {"kept": list(self.checkpoint.arrays)}
        return Parent(dir=str(absolute(self.run.folder.path)), step=self.progress.step, **fates)

    def _rewinds(self) -> list[Rewind]:
        """A fork meets for itself the spikes that still lie ahead of it."""
        rewinds = (
            self._folder.read_metadata().rewinds
            if not self._forked
            else [each for each in self.run.metadata.rewinds if each.first <= self.progress.step]
        )
        return [each.model_copy(update={"done": True}) for each in rewinds]

    def _set_damage_aside(self) -> None:
        folder = self._folder
        for step in self._point.damaged:
            place = folder.place_for_damaged(str(step))
            (folder.checkpoints / step).move_to(place)
            notices.say(f"Set the damaged step {step} aside in {place}.")
        if self._point.history_fault and folder.history.exists():
            place = folder.place_for_damaged(folder.history.name)
            folder.history.copy_to(place)
            notices.say(f"Kept the history as it was in {place}.")

    def outcome_under(self, plan: Plan) -> Outcome | None:
        """None if this plan leaves something to train."""
        if self._carrying:
            return None
        ended = self._outcome_under(plan.experiment.settings)
        if not (ended or self.checkpoint):
            notices.say("The run had not saved yet, so it goes on from step 0.")
        return ended

    def _outcome_under(self, settings: Settings) -> Outcome | None:
        folder = self._folder
        step = self.progress.step
        steps = settings.cadence.steps
        if not self.progress.is_finished(steps, settings.goal):
            return None
        cluster.by_leader(lambda: self._tidy(settings))
        cluster.by_leader(lambda: folder.update_metadata(finished=True))
        key = "run.steps" if step >= steps else "eval.patience"
        notices.say(
            f"{folder.path} has already finished, at step {step}. To go on, raise {key} with --set."
        )
        return outcome(folder, settings, self.progress)

    def _tidy(self, settings: Settings) -> None:
        self._folder.clear_leftovers()
        retire(self._folder, settings.retention, asdict(self.progress))


def _with_plugins_of(fork: RunFolder, source: RunFolder, recipe: schema.Recipe) -> schema.Recipe:
    """The recipe, naming the fork's copies of the plug-ins."""
    old, new = (f"{absolute(folder.plugins.path)}/" for folder in (source, fork))
    return recipe.with_values({k: v.replace(old, new, 1) for k, v in plugin_files(recipe).items()})
