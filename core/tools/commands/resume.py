"""`resume`: continue a run in its folder, or in a fork of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from trainer.config.errors import InputError
from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.places import Place, user_path
from trainer.config.recipe import in_recipe, overridden, recipe_file_text
from trainer.core.engine.assembly.amending import cooldown_keys, stale_keys, with_changes
from trainer.core.engine.host.trust import trusting
from trainer.core.engine.runs.launch import launch
from trainer.core.engine.runs.outcome import Controls, Outcome, pass_signal_on
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.commands.closing import with_diagnosis


def resume(
    run: Place,
    set: Overrides | None = None,
    stop_at: int | None = None,
    dir: Place | None = None,
    cooldown: int | None = None,
    trust: bool = False,
) -> Outcome:
    """Continue a run, or one of its checkpoints, as `trainer resume` does.

    Args:
        dir: Forks it into this folder, where it may take any change.
        cooldown: The fork's steps, over which its rate falls linearly to 0.
        trust: Agree to run its code, if you have not run the same before.
    """
    with trusting(trust):
        ended = resume_run(run, parse_overrides(set), dir, Controls(stop_at), cooldown)
    return pass_signal_on(ended)


def resume_run(
    run: Place,
    overrides: Mapping[str, Any],
    dir: Place | None,
    controls: Controls,
    cooldown: int | None = None,
) -> Outcome:
    stored = StoredRun.open(run)
    if cooldown is not None:
        if not dir or cooldown < 1:
            raise InputError("--cooldown: it takes 1 step or more, in a fork. Add --dir NEW.")
        step = stored.folder.read(
            "latest" if stored.pinned is None else stored.pinned, lambda checkpoint: checkpoint.step
        )
        stored = replace(stored, pinned=step)  # The run may still be training.
        overrides = {**overrides, **cooldown_keys(stored.recipe, step, cooldown)}
    try:
        return _resume(stored, overrides, dir, controls)
    except InputError as error:
        if stored.changed_files.get(stored.folder.recipe.name) != "has changed":
            raise
        undo = f"{stored.folder.recipe} has been edited. To undo that, delete it and resume."
        raise InputError(*error.problems, undo) from None


def _resume(
    stored: StoredRun, overrides: Mapping[str, Any], dir: Place | None, controls: Controls
) -> Outcome:
    path = stored.source
    recipe = before = stored.given_recipe
    file = stored.folder.recipe
    if file.name in stored.changed_files and file.exists():
        edited = stored.trusted(recipe_file_text(file.local()))
        recipe = with_changes(recipe, stored.recipe, edited)
    with in_recipe(path):
        recipe = overridden(recipe, overrides)
        recipe = recipe.without(stale_keys(stored.recipe, overrides))
    inherits_mode = recipe.eval.mode == before.eval.mode and "eval.mode" not in overrides
    if recipe.eval.metric != before.eval.metric and inherits_mode:
        recipe = recipe.with_values({"eval.mode": None})  # That one belongs to the old metric.
    if overrides.get("run.microbatches") == "auto":
        controls = replace(controls, anew=("run.microbatches",))
    folder = RunFolder(user_path(dir)) if dir else stored.folder
    return with_diagnosis(partial(launch, recipe, path, folder, stored=stored), folder, controls)
