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
from trainer.config.secrets import check_expanded
from trainer.core.engine.assembly.plugins import plugin_files
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.assembly.settings import Settings, settings_of
from trainer.core.engine.data import cache
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices.stopping import Cause
from trainer.core.engine.host import notices
from trainer.core.engine.learner.state import to_leaves
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.restoring.forks import ForkedState
from trainer.core.engine.restoring.restore import Report
from trainer.core.engine.restoring.state import Initialization, read_initialization
from trainer.core.engine.runs import changes
from trainer.core.engine.runs.building import build, build_fork, checked, training_what_is_new
from trainer.core.engine.runs.coupling import check_microbatches
from trainer.core.engine.runs.model_changes import Effect, check_takes_effect, effect_of
from trainer.core.engine.runs.outcome import Outcome, outcome
from trainer.core.engine.runs.recording import record, record_data
from trainer.core.engine.runs.starting_point import HeldCheckpoints, Point, find_point
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder, without_allowance
from trainer.core.engine.storage.history import History
from trainer.core.engine.storage.metadata import Parent, Rewind
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.undoing import carry_over, last_recorded
from trainer.core.engine.storage.writer import retire

_ONLY_FOR_TRAINING = ("optimizer.", "schedules.", "augment.", "targets.", "params.layer_decay.")


class Resumption:
    """The point from which the `stored` run goes on in `folder`.

    Attributes:
        checkpoint: None if the run never saved, or if a fork's state is to be made from it.
    """

    def __init__(
        self, stored: StoredRun, folder: RunFolder, stop_at: int | None, closing: ExitStack
    ) -> None:
        self._stored = stored
        self._folder = folder
        self._stop_at = stop_at
        self._forked = None if folder is stored.folder else HeldCheckpoints(closing)
        # Of several processes, each fetches only its own part.
        stored.folder.verify_hashes |= cluster.is_alone()
        find = partial(stored.folder.retrying, lambda: asdict(find_point(stored, self._forked)))
        self._point = Point(**cluster.by_leader(find))
        self.progress = Progress(**copy.deepcopy(self._point.progress))
        manifest = self._point.manifest
        self.checkpoint = (
            Checkpoint(folder.checkpoints / manifest["step"], manifest) if manifest else None
        )
        # The last step whose record is in the history. Nothing later has happened, from here on.
        self._written = last_recorded(self.progress.step, self.progress.pending)
        self._kept = set() if self._forked else set(stored.metadata.kept)
        self._scored_after = min(stored.metadata.scored_after, self._written)
        self._carried: Report | None = None
        self._since = min(stored.metadata.since, self.progress.step)
        self._before = settings_of(stored.recipe, stored.metadata.steps)
        self._earlier = [
            {"through": min(each.through, self.progress.step), "recipe": concealed(each.recipe)}
            for each in stored.metadata.earlier
        ]
        stored.report_changes(resuming=True)

    @property
    def _has_edited_code(self) -> bool:
        return any(name.endswith(".py") for name in self._stored.changed_files)

    def outcome_if_unchanged(self, recipe: schema.Recipe) -> Outcome | None:
        """That of a finished run. This needs no data, so that it, or a refusal, is quick."""
        if self._forked:
            return None
        if self.checkpoint:
            changes.check_initialization(self._stored.recipe, recipe)
        if changes.differences(self._stored.recipe, recipe):
            recipe = resolve(recipe).recipe
        changed = changes.compare(self._stored.recipe, recipe) or self._stored.changed_files
        untouched = not (changed or self._point.damaged or self._point.history_fault)
        return self._outcome_under(self._before) if untouched else None

    @cache.trimming_afterwards()
    def build_run(
        self, recipe: schema.Recipe, built: Run | None
    ) -> tuple[Run, Checkpoint | Initialization]:
        """The run with this recipe, and what its state comes from."""
        check_expanded(recipe.as_dict())
        if self.checkpoint:
            changes.check_initialization(self._stored.recipe, recipe)
        if self._forked:
            position = (self.progress.position or [None])[0]
            run = checked(build_fork(recipe, self._stored, self.progress.step, position))
        else:
            run = built or checked(build(recipe, self._stored))
        changed = self._changes(run)
        if self._forked and self.checkpoint and _needs_new_state(self.checkpoint, run, changed):
            return self._fork_state(self.checkpoint, run, changed)
        self._check_state_takes(run, changed)
        return run, self.checkpoint or read_initialization(run)

    def _changes(self, run: Run) -> changes.Changes:
        """The keys that differ from the stored run's, if it can go on from here with them."""
        step = self.progress.step
        for name, end in (("run.steps", run.steps), ("--stop-at", self._stop_at)):
            if end is not None and end < step:
                raise InputError(
                    f"{name} is {end}, but the run is already at step {step}. To go back, resume "
                    "an earlier checkpoint with --dir NEW."
                )
        changed = changes.differences(self._stored.recipe, run.recipe)
        for name, now in run.metadata["eval_sets"].items():
            if (was := self._stored.metadata.eval_sets.get(name, now)) != now:
                changed[f"eval.sets.{name}"] = was, now
        if "data.tokenizer" in changed and run.past.schema:
            changes.check_encoder(run)
        changes.check_steps_left(changed, run, step, self._stored.metadata.steps)
        if "run.microbatches" in changed or "run.batch_size" in changed:
            check_microbatches(run)
        if changed and step:
            self._earlier.append({"through": step, "recipe": concealed(self._stored.recipe_text)})
        return changed

    def _check_state_takes(self, run: Run, changed: changes.Changes) -> None:
        """Refuse changes that the state cannot take as it is, and tell what the others do."""
        step = self.progress.step
        if self.checkpoint:
            changes.check_arrays(self.checkpoint, arrays.describe(to_leaves(run.programs.shapes)))
            check_takes_effect(changed, run)
            changes.report_machine(self.checkpoint, run.origin)
        if changes.alters_training(changes.without_moves(changed)) or self._has_edited_code:
            self._since = step
            self.progress.leader = without_allowance(self.progress.leader)
        changes.report(changed, self._stored.recipe, run, step)
        before = {} if self._has_edited_code else self.progress.before
        self.progress.before = changes.still_comparable(before, changed, self._stored.recipe, run)
        if self.checkpoint:
            self._review_meaning(effect_of(changed, self._stored.recipe, run), run.steps)
        if "checkpoint.keep_every" in changed and not self._forked:
            steps = self._folder.steps()
            periodic = set(filter(self._before.retention.is_for_good, steps))
            if for_good := [s for s in steps if s in periodic or s in self._stored.metadata.kept]:
                notices.say(f"The steps that were kept for good stay: {listing(for_good)}.")
                self._kept.update(for_good)
        is_over = self.progress.is_finished(run.steps, run.settings.goal)
        idle = [key for key in changed if key.startswith(_ONLY_FOR_TRAINING)]
        if is_over and idle and not self._forked:
            raise RecipeError(f"{idle[0]}: no step is left for it to change. Raise run.steps too.")

    def _fork_state(
        self, checkpoint: Checkpoint, run: Run, changed: changes.Changes
    ) -> tuple[Run, Initialization]:
        """Begin a new state from the old one. Nothing that was measured on that compares."""
        changes.report(changed, self._stored.recipe, run, checkpoint.step)
        state = ForkedState(self._stored, checkpoint, run, changed)
        if (amended := training_what_is_new(run, state, checkpoint.step)) is not run:
            run = amended
            state = ForkedState(self._stored, checkpoint, run, changed)
        if not state.report.made:
            check_takes_effect(changed, run)
        updates = run.learner.rollouts.updates or 1
        fresh = [*state.report.made, *state.report.grown]
        if checkpoint.step % updates and any(name.startswith("carry") for name in fresh):
            raise InputError(
                f"This fork would have no rollout until its next is due. Fork at a multiple of "
                f"{updates} steps, or use [warm_start]."
            )
        original, copy = (
            Checkpoint(folder.checkpoints / checkpoint.step, checkpoint.manifest)
            for folder in (self._stored.folder, RunFolder(self._folder.parent))
        )
        initialization = state.initialization(original, copy)
        self._carried = state.report
        self.checkpoint = None
        old = self.progress
        goes_on = run.past.schema is not None
        self.progress = Progress(old.step, old.sums, old.counts, old.skipped, old.pending)
        self.progress.position = old.position if goes_on else None
        self._scored_after = self._written
        self._since = old.step
        return run, initialization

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
                "another. To score other weights, give their name to `eval` with --weights."
            )
        elif best is not None:
            notices.say(
                "Earlier evaluations no longer compare, so the best step is chosen anew. The "
                f"checkpoint of step {best} stays in {self._stored.folder.path}."
            )
            self._kept |= set() if self._forked else {best}
        self._scored_after = self._written
        progress.best_step = None
        progress.best_value = None
        progress.stale = 0

    def write_folder(self, run: Run, given: schema.Recipe, metadata: dict[str, Any]) -> None:
        """Bring the folder to this point: undo what came after it, and store the new recipe."""
        folder = self._folder
        source = self._stored.folder
        recipe = run.recipe
        with folder.creating() if self._forked else nullcontext():
            if self._forked:
                place = RunFolder(folder.parent) if self._carried else folder
                steps = {self.progress.step, self.progress.best_step}
                if (start := self._stored.metadata.start) and not self._carried:
                    steps.add(start.step)
                self._forked.copy_to(place, steps)
                source.plugins.copy_to(folder.plugins)
                recipe = _with_plugins_of(folder, source, recipe)
                if run.past.schema:
                    source.data.copy_to(folder.data)
                    source.lineage.copy_to(folder.lineage)
                else:
                    record_data(folder, run.data)
                metadata = metadata | {"parent": self._parent()}
                folder.store.sync(whole=True)
            else:
                self._set_damage_aside()
            carry_over(source, folder, self.progress.step, self._written)
            if self._carried:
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
            record(folder, recipe, given, self._stored.metadata.model_dump() | metadata | now)
        self._tidy(run.settings)

    def _parent(self) -> Parent:
        fates = self._carried._asdict() if self._carried else {}
        if self.checkpoint:
            fates = {"kept": list(self.checkpoint.arrays)}
        place = str(absolute(self._stored.folder.path))
        return Parent(dir=place, step=self.progress.step, id=self._stored.metadata.id, **fates)

    def _rewinds(self) -> list[Rewind]:
        """A fork meets for itself the spikes that still lie ahead of it."""
        rewinds = (
            self._folder.read_metadata().rewinds
            if not self._forked
            else [
                each for each in self._stored.metadata.rewinds if each.first <= self.progress.step
            ]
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

    def outcome_under(self, run: Run) -> Outcome | None:
        """None if this run leaves something to train."""
        if self._carried:
            return None
        ended = self._outcome_under(run.settings)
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
        return outcome(folder, settings, self.progress, Cause())

    def _tidy(self, settings: Settings) -> None:
        self._folder.clear_leftovers()
        retire(self._folder, settings.retention, asdict(self.progress))


def _needs_new_state(checkpoint: Checkpoint, run: Run, changed: changes.Changes) -> bool:
    wanted = arrays.describe(to_leaves(run.programs.shapes))
    is_unlike = changes.unlike_arrays(checkpoint, wanted)
    return bool(is_unlike or changes.needing_fork(changed) or run.past.inherited)


def _with_plugins_of(fork: RunFolder, source: RunFolder, recipe: schema.Recipe) -> schema.Recipe:
    """The recipe, naming the fork's copies of the plug-ins."""
    old, new = (f"{absolute(folder.plugins.path)}/" for folder in (source, fork))
    return recipe.with_values({k: v.replace(old, new, 1) for k, v in plugin_files(recipe).items()})
