"""`resume`: continuing a run in its folder, or in a fork of it."""

import shutil
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from trainer.config import schema
from trainer.config.errors import InputError, in_recipe
from trainer.config.validation import validate
from trainer.core import cluster, files, machine, notices
from trainer.core.assembly import changes
from trainer.core.assembly import experiment as assembly
from trainer.core.assembly.launch import Launch
from trainer.core.assembly.stored import StoredRun, plugin_keys, write_recipe
from trainer.core.assembly.warm_start import first_weights
from trainer.core.commands.session import Controls, Outcome, is_finished, outcome, timeout_of, train
from trainer.core.journal import Journal
from trainer.core.state import to_leaves
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.storage.folder import RunFolder, locked
from trainer.core.storage.history import read_history, write_history
from trainer.core.storage.writer import Retention, amend, retire


def resume_run(
    run: StoredRun, recipe: schema.Recipe, source: Path, fork: RunFolder | None, controls: Controls
) -> Outcome:
    """Continue `run` under `recipe`, which was read from `source`. A refusal changes nothing."""
    if fork:
        fork.check_unused()
    changes.inherit(recipe, run)
    threads = _configure(run, recipe)
    cluster.join(controls.membership, timeout_of(recipe))
    folder = fork or run.folder
    with ExitStack() as held, in_recipe(source):

        def choose() -> dict:
            if not fork:
                held.enter_context(locked(folder.path))
            return asdict(_starting_point(run, forking=fork is not None))

        point = Point(**cluster.by_leader(choose))
        checkpoint = None if point.step is None else run.folder.open(point.step)
        journal = Journal(**checkpoint.manifest["journal"]) if checkpoint else Journal()
        run.report_changed_plugins()
        changes.inherit_device_count(recipe, run)
        parts = assembly.check(recipe)
        # Compared before the data is opened, so that a refusal or a finished run is quick.
        untouched = not (changes.compare(run.recipe, parts.recipe) or fork or point.damaged)
        if untouched and is_finished(recipe, run.facts["steps"], journal):
            cluster.by_leader(lambda: _tidy(folder, run.recipe, journal))
            return _already_finished(folder, run.recipe, run.facts["steps"], journal)

        launch = Launch(assembly.assemble(parts, run.fitted))
        recipe, steps = launch.experiment.recipe, launch.experiment.steps
        _check_ahead(journal.step, steps, controls.stop_at)
        if checkpoint:
            changes.check_arrays(checkpoint, arrays.describe(to_leaves(launch.shapes)))
            changes.report_machine(checkpoint, launch.origin)
        changed = changes.compare(run.recipe, recipe)
        changes.report(changed, run.recipe, launch.experiment, journal.step)
        _review_best(journal, changed, steps, point.best_is_lost)

        def prepare() -> None:
            launch.check_space(folder)
            if fork:
                held.enter_context(locked(fork.path))
                with fork.creating():
                    _copy(run, fork, point, journal)
                    _take_over(fork, launch, _rehomed(recipe, run, fork), run, journal)
            else:
                for step in point.damaged:
                    notices.say(f"Set the damaged step {step} aside in {folder.set_aside(step)}.")
                _take_over(folder, launch, recipe, run, journal)
            folder.update_facts(threads=threads)

        parameters = launch.experiment.learner.network.parameters
        weights = {} if checkpoint else first_weights(recipe, parameters)
        cluster.by_leader(prepare)
        if is_finished(recipe, steps, journal):
            return _already_finished(folder, recipe, steps, journal)
        if not checkpoint:
            notices.say("The run had not saved yet, so it goes on from step 0.")
        start = folder.open(journal.step) if checkpoint else weights
        return train(launch, folder, start, journal, controls)


def _configure(run: StoredRun, recipe: schema.Recipe) -> int:
    """Set JAX up with the threads that the run had, unless the recipe now asks for others."""
    unchanged = {"threads": None} if recipe.devices.threads == run.recipe.devices.threads else {}
    return machine.configure(recipe.devices.model_copy(update=unchanged), run.facts["threads"])


def _review_best(journal: Journal, changed: changes.Changes, steps: int, is_lost: bool) -> None:
    """Forget the best step if its checkpoint is gone, or the changes make its score meaningless."""
    at_the_end = journal.step >= steps and not journal.pending
    if rewired := [key for key in changes.REWIRING if key in changed and journal.step]:
        message = f"{rewired[0]}: this changes what the weights saved so far compute"
        if at_the_end:
            raise InputError(f"{message}, and no step is left to train them. Raise run.steps too.")
        notices.warn(f"{message}, in the earlier checkpoints too.")
    if journal.best_step is None:
        return
    if is_lost:
        notices.say(f"The best step, {journal.best_step}, has no sound checkpoint any more.")
    elif not changed.keys() & changes.JUDGING:
        return
    elif at_the_end:
        raise InputError(
            "That change would discard the best checkpoint, with no step left to choose "
            "another. To score other weights, use: trainer eval RUN --weights NAME"
        )
    else:
        notices.say("Earlier evaluations no longer compare, so the best step is chosen anew.")
    journal.best_step, journal.best_value, journal.stale = None, None, 0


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


def _check_ahead(step: int, steps: int, stop_at: int | None) -> None:
    for name, end in (("run.steps", steps), ("--stop-at", stop_at)):
        if end is not None and end < step:
            raise InputError(
                f"{name} is {end}, but the run is already at step {step}. To go back, resume an "
                "earlier checkpoint with --dir NEW."
            )


def _copy(run: StoredRun, fork: RunFolder, point: Point, journal: Journal) -> None:
    """Give a fork all that the run had at its starting point, but for the recipe."""
    source = run.folder
    for step in {point.step, journal.best_step} & set(source.steps()) - set(point.damaged):
        shutil.copytree(source.checkpoints / str(step), fork.checkpoints / str(step))
    if source.plugins.is_dir():
        shutil.copytree(source.plugins, fork.plugins)
    shutil.copyfile(source.data, fork.data)
    files.write_json(fork.facts, run.facts)
    write_history(fork.history, read_history(source.history))
    files.sync_tree(fork.path)


def _rehomed(recipe: schema.Recipe, run: StoredRun, fork: RunFolder) -> schema.Recipe:
    """The recipe with the fork's copies of the plug-ins in place of the run's."""
    raw, old, new = recipe.as_dict(), *(f"{files.absolute(f.plugins)}/" for f in (run.folder, fork))
    for table, key in plugin_keys(raw):
        if table[key].startswith(old):
            table[key] = new + table[key].removeprefix(old)
    return validate(raw)


def _take_over(
    folder: RunFolder, launch: Launch, recipe: schema.Recipe, run: StoredRun, journal: Journal
) -> None:
    """Bring the folder to the starting point: undo what came after it, and store the new recipe."""
    written = journal.step - (journal.pending is not None)
    write_history(folder.history, read_history(folder.history, through=written))
    account = asdict(journal)
    if journal.step in folder.steps() and folder.open(journal.step).manifest["journal"] != account:
        amend(folder, account)
    folder.update_facts(**launch.experiment.facts, diverged=None, finished=False)
    write_recipe(folder, recipe, run.facts["plugins"])
    _tidy(folder, recipe, journal)


def _tidy(folder: RunFolder, recipe: schema.Recipe, journal: Journal) -> None:
    """Remove what a killed process would have removed."""
    folder.clear_staging()
    retire(folder, Retention.of(recipe.checkpoint), journal.best_step)


def _already_finished(
    folder: RunFolder, recipe: schema.Recipe, steps: int, journal: Journal
) -> Outcome:
    cluster.by_leader(lambda: folder.update_facts(finished=True))
    key = "run.steps" if journal.step >= steps else "eval.patience"
    notices.say(
        f"{folder.path} has already finished, at step {journal.step}. To go on, raise {key} with "
        "--set."
    )
    return outcome(folder, recipe, steps, journal)
