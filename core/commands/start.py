"""`run`: from a recipe file to a new run folder, or to a dry run's report."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import in_recipe
from trainer.core import cluster, files, machine
from trainer.core.assembly import experiment as assembly
from trainer.core.assembly.launch import Launch, device_bytes
from trainer.core.assembly.stored import versions, write_recipe
from trainer.core.assembly.warm_start import first_weights
from trainer.core.commands.session import Controls, Outcome, timeout_of, train
from trainer.core.journal import Journal
from trainer.core.storage.checkpoint import FORMAT
from trainer.core.storage.folder import RunFolder, locked
from trainer.core.storage.history import write_history


def start_run(
    recipe: schema.Recipe, source: Path, folder: RunFolder, controls: Controls
) -> Outcome:
    """Train the recipe that was read from `source`. Nothing is written until all of it checks."""
    folder.check_unused()
    threads = machine.configure(recipe.devices)
    cluster.join(controls.membership, timeout_of(recipe))
    with in_recipe(source):
        launch = Launch(assembly.assemble(assembly.check(recipe)))
        experiment = launch.experiment
        weights = first_weights(experiment.recipe, experiment.learner.network.parameters)

    def create() -> None:
        launch.check_space(folder)
        held.enter_context(locked(folder.path))
        with folder.creating():
            facts = {"format": FORMAT, "versions": versions(), "threads": threads}
            files.write_json(folder.facts, facts | experiment.facts)
            files.write_json(folder.data, experiment.data.fitted.to_json())
            write_history(folder.history, [])
            write_recipe(folder, experiment.recipe, {})

    with ExitStack() as held, in_recipe(source):
        cluster.by_leader(create)
        return train(launch, folder, weights, Journal(), controls)


def dry_run(recipe: schema.Recipe, source: Path) -> Mapping[str, Any]:
    """What a run would be, from shapes alone: its recipe, groups, count and memory on a device."""
    machine.configure(recipe.devices)
    with in_recipe(source):
        launch = Launch(assembly.assemble(assembly.check(recipe)))
        experiment, shapes = launch.experiment, launch.shapes
        parameters = experiment.learner.network.parameters
        if experiment.recipe.warm_start:
            first_weights(experiment.recipe, parameters)
    groups = {
        name: f"{label} ({group.kind})"
        for label, group in experiment.learner.optimizer.groups.items()
        for name in group.names
    }
    memory = {
        "weights": device_bytes(shapes.weights),
        "optimizer": device_bytes(shapes.optimizer),
        "targets": device_bytes(shapes.targets),
        "task": device_bytes(shapes.carry),
        "step": getattr(launch.compile().memory_analysis(), "temp_size_in_bytes", 0),
    }
    return {
        "recipe": experiment.recipe.as_dict(),
        "steps": experiment.steps,
        "devices": machine.describe(experiment.layout.devices),
        "parameters": [
            {
                "name": p.name,
                "shape": list(p.shape),
                "dtype": p.dtype.name,
                "group": groups.get(p.name, "frozen" if p.learnable else p.role),
            }
            for p in parameters
        ],
        "total": experiment.counted,
        "memory": memory | {"total": sum(memory.values())},
    }
