"""`run` and `resume` as the command line and Python call them."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.recipe import find_recipe, read_recipe
from trainer.core.assembly.changes import use_own_plugins
from trainer.core.assembly.stored import StoredRun
from trainer.core.commands.resume import resume_run
from trainer.core.commands.session import Controls, Outcome
from trainer.core.commands.start import start_run
from trainer.core.storage.folder import RunFolder

Place = str | os.PathLike[str]


def run(
    recipe: Place,
    dir: Place | None = None,
    set: Overrides | None = None,
    stop_at: int | None = None,
    resume: bool = False,
) -> Outcome:
    """Train a recipe, as `trainer run` does.

    Args:
        recipe: A TOML file, or the name of a shipped recipe.
        dir: The run folder; by default `runs/<recipe name>`.
        set: Overrides, as `{"run.steps": 100}` or `["run.steps=100"]`.
        stop_at: Save and return after this step.
        resume: Continue the run in `dir` if there is one.

    Raises:
        InputError: The input is wrong, and nothing was changed.
        RunError: The run failed.
    """
    source = find_recipe(recipe)
    checked = read_recipe(source, parse_overrides(set))
    return _answer_signal(run_recipe(checked, source, dir, resume, _controls(stop_at)))


def resume(
    run: Place, set: Overrides | None = None, stop_at: int | None = None, dir: Place | None = None
) -> Outcome:
    """Continue a run, or one of its checkpoints, as `trainer resume` does. `dir` forks it."""
    return _answer_signal(resume_folder(run, parse_overrides(set), dir, _controls(stop_at)))


def run_recipe(
    recipe: schema.Recipe, source: Path, dir: Place | None, resume: bool, controls: Controls
) -> Outcome:
    folder = RunFolder(Path(dir or Path("runs", source.stem)).expanduser())
    if resume and folder.exists:
        stored = StoredRun.open(folder.path)
        return resume_run(stored, use_own_plugins(recipe, stored), source, None, controls)
    return start_run(recipe, source, folder, controls)


def resume_folder(
    run: Place, overrides: Mapping[str, Any], dir: Place | None, controls: Controls
) -> Outcome:
    stored = StoredRun.open(run)
    recipe = read_recipe(stored.folder.recipe, overrides)
    if recipe.eval.metric != stored.recipe.eval.metric and "eval.mode" not in overrides:
        recipe.eval.mode = None  # The stored one belongs to the old metric.
    fork = RunFolder(Path(dir).expanduser()) if dir else None
    return resume_run(stored, recipe, stored.folder.recipe, fork, controls)


def _controls(stop_at: int | None) -> Controls:
    if stop_at is not None and (not isinstance(stop_at, int) or stop_at < 0):
        raise InputError(f"stop_at must be a step, 0 or more, not {stop_at!r}.")
    return Controls(stop_at=stop_at)


def _answer_signal(outcome: Outcome) -> Outcome:
    """Now that the run is saved, let the signal that stopped it do what the program expects."""
    if outcome.signal:
        signal.raise_signal(outcome.signal)
    return outcome
