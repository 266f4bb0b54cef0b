"""`run`: train a recipe."""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError, command_line, listing
from trainer.config.overrides import Overrides, flatten, parse_overrides
from trainer.config.places import Place, user_path
from trainer.config.recipe import FROM_PYTHON, find_recipe, read_recipe, recipe_from
from trainer.core.engine.assembly import live, plugins
from trainer.core.engine.assembly.amending import with_own_plugins
from trainer.core.engine.host import notices
from trainer.core.engine.host.trust import trusting
from trainer.core.engine.runs.launch import launch
from trainer.core.engine.runs.outcome import Controls, Outcome, pass_signal_on
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.commands.closing import with_diagnosis
from trainer.core.tools.commands.progress import TrainingDisplay, showing_notices


def run(
    recipe: Place | Mapping[str, Any],
    dir: Place | None = None,
    set: Overrides | None = None,
    stop_at: int | None = None,
    resume: bool = False,
    progress: bool | None = None,
    trust: bool = False,
) -> Outcome:
    """Train a recipe, as `trainer run` does.

    Args:
        recipe: A TOML file, the name of a shipped recipe, or a dict, which may hold live objects.
        dir: The run folder; by default `runs/<recipe name>`.
        set: Overrides, as `{"run.steps": 100}` or `["run.steps=100"]`.
        stop_at: Save and return after this step.
        resume: Continue the run in `dir` if there is one.
        progress: Whether to show a progress bar; by default, for a dict.
        trust: Agree to run what the run in `dir`, or a teacher's, names or holds.

    Raises:
        InputError: The input is wrong, and nothing was changed.
        RunError: The run failed.
    """
    is_dict = isinstance(recipe, Mapping)
    with ExitStack() as shown:
        controls = Controls(stop_at)
        if is_dict if progress is None else progress:
            display = shown.enter_context(TrainingDisplay(redraws=True))
            shown.enter_context(showing_notices(display.say))
            controls = Controls(stop_at, watch=display)
        if isinstance(recipe, Mapping):
            source = FROM_PYTHON
            checked = recipe_from(live.named(recipe), parse_overrides(set))
            dir = dir or _unused_folder(resume)
            _say_how_to_resume(checked, dir)
        else:
            source = find_recipe(recipe)
            checked = read_recipe(source, parse_overrides(set))
        with trusting(trust):
            ended = run_recipe(checked, source, dir, resume, controls)
    return pass_signal_on(ended)


def _unused_folder(resume: bool) -> Path:
    if resume:
        raise InputError("resume=True needs dir, since a dict has no name to find its run by.")
    folders = (Path("runs", f"python-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _say_how_to_resume(recipe: schema.Recipe, dir: Place) -> None:
    flat = flatten(recipe.as_dict()).items()
    held = [k.removesuffix(".kind") for k, v in flat if str(v).startswith(plugins.LIVE_PREFIX)]
    if held:
        notices.say(
            f"The run folder cannot hold your live {listing(held)}. To resume or load this run in "
            "another process, make the same again and call "
            f"trainer.run(recipe, {str(dir)!r}, resume=True)."
        )
    else:
        notices.say(
            f"This run can be resumed wherever its code imports: {command_line('resume', dir)}"
        )


def run_recipe(
    recipe: schema.Recipe, source: Path, dir: Place | None, resume: bool, controls: Controls
) -> Outcome:
    folder = RunFolder(user_path(dir or Path("runs", source.stem)))
    stored = StoredRun.open(folder.path) if resume and folder.exists else None
    if stored:
        recipe = with_own_plugins(recipe, stored)
        folder = stored.folder
    return with_diagnosis(partial(launch, recipe, source, folder, stored=stored), folder, controls)
