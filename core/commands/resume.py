"""`resume`: continue a run in its folder, or in a fork of it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.recipe import read_recipe
from trainer.core.runs.launch import launch
from trainer.core.runs.stored import StoredRun
from trainer.core.runs.training import Controls, Outcome, pass_signal_on
from trainer.core.storage.folder import RunFolder

Place = str | os.PathLike[str]


def resume(
    run: Place, set: Overrides | None = None, stop_at: int | None = None, dir: Place | None = None
) -> Outcome:
    """Continue a run, or one of its checkpoints, as `trainer resume` does. `dir` forks it."""
    return pass_signal_on(resume_run(run, parse_overrides(set), dir, Controls(stop_at)))


def resume_run(
    run: Place, overrides: Mapping[str, Any], dir: Place | None, controls: Controls
) -> Outcome:
    stored = StoredRun.open(run)
    recipe = read_recipe(stored.folder.recipe, overrides)
    if recipe.eval.metric != stored.recipe.eval.metric and "eval.mode" not in overrides:
        recipe = recipe.with_values({"eval.mode": None})  # That one belongs to the old metric.
    folder = RunFolder(Path(dir).expanduser()) if dir else stored.folder
    return launch(recipe, stored.folder.recipe, folder, controls, stored)
