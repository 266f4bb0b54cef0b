"""`run`: train a recipe, or only describe what that would take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import in_recipe
from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.places import Place, user_path
from trainer.config.recipe import find_recipe, read_recipe
from trainer.core.devices import machine
from trainer.core.runs.changes import use_own_plugins
from trainer.core.runs.launch import launch, make_plan, start_jax
from trainer.core.runs.plan import device_bytes, memory_may_run_out
from trainer.core.runs.stored import StoredRun
from trainer.core.runs.training import Controls, Outcome, pass_signal_on
from trainer.core.storage.folder import RunFolder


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
    return pass_signal_on(run_recipe(checked, source, dir, resume, Controls(stop_at)))


def run_recipe(
    recipe: schema.Recipe, source: Path, dir: Place | None, resume: bool, controls: Controls
) -> Outcome:
    folder = RunFolder(user_path(dir or Path("runs", source.stem)))
    if resume and folder.exists:
        stored = StoredRun.open(folder.path)
        return launch(use_own_plugins(recipe, stored), source, stored.folder, controls, stored)
    return launch(recipe, source, folder, controls)


def dry_run(recipe: schema.Recipe, source: Path) -> Mapping[str, Any]:
    """What a run would be: its recipe, groups, count and memory on a device."""
    start_jax(recipe)
    with in_recipe(source):
        plan = make_plan(recipe)
    experiment, shapes = plan.experiment, plan.shapes
    groups = {
        name: f"{label} ({group.kind})"
        for label, group in experiment.learner.optimizer.groups.items()
        for name in group.names
    }
    memory = {
        part: device_bytes(getattr(shapes, part)) for part in ("weights", "optimizer", "targets")
    }
    memory["task"] = device_bytes(shapes.carry)
    with memory_may_run_out():
        analysis = plan.compile(plan.steps.program).memory_analysis()
    memory["step"] = getattr(analysis, "temp_size_in_bytes", 0)
    return {
        "recipe": experiment.recipe.as_dict(),
        "steps": experiment.steps,
        "devices": machine.describe(experiment.layout.devices),
        "parameters": [
            p.as_dict() | {"group": groups.get(p.name, "frozen" if p.learnable else p.role)}
            for p in experiment.network.parameters
        ],
        "total": experiment.counted,
        "memory": memory | {"total": sum(memory.values())},
    }
