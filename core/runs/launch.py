"""The one launch sequence, for `run`, `resume`, `--dry-run` and `sweep`.

`make_plan` checks everything and writes nothing. `launch` then readies the folder and trains.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainer.config.recipe import in_recipe, recipe_text
from trainer.config.schema import Recipe
from trainer.core.assembly.experiment import assemble
from trainer.core.assembly.resolve import resolve
from trainer.core.data import cache
from trainer.core.devices import cluster, machine
from trainer.core.host import files
from trainer.core.loop.progress import Progress
from trainer.core.runs import changes
from trainer.core.runs.plan import Plan
from trainer.core.runs.recording import record
from trainer.core.runs.resuming import Resumption
from trainer.core.runs.stored import StoredRun, versions
from trainer.core.runs.teachers import teachers_weights, with_teachers
from trainer.core.runs.training import Controls, Outcome, timeout_of, train
from trainer.core.runs.warm_start import first_weights, inherited_encoder
from trainer.core.storage.folder import RunFolder, locked
from trainer.core.storage.formats import FORMAT
from trainer.core.storage.history import write_history


def make_plan(recipe: Recipe, resumed: Resumption | None = None) -> Plan:
    """Resolve the recipe, build its objects, trace its step and read its first weights."""
    recipe_text(recipe.as_dict())  # It must be possible to store it.
    if resumed:
        plan = Plan(
            assemble(resolve(recipe), resumed.run.data_schema, began=resumed.run.metadata.began)
        )
        resumed.review(plan)
    else:
        plan = Plan(assemble(resolve(with_teachers(recipe)), inherited=inherited_encoder(recipe)))
    if not (resumed and resumed.checkpoint):
        loaded = {"model": first_weights(plan.experiment), **teachers_weights(plan.experiment)}
        plan.weights = {name: weights for name, weights in loaded.items() if weights}
    return plan


def launch(
    recipe: Recipe,
    source: Path,
    folder: RunFolder,
    controls: Controls,
    run: StoredRun | None = None,
) -> Outcome:
    """Train the recipe that was read from `source` in `folder`. A refusal changes nothing.

    With `run`, go on from where that stands: in its own folder, or in another as a fork.
    """
    cache.trim()
    in_place = run is not None and run.folder is folder
    if not in_place:
        folder.check_unused()
    recipe = changes.inherit(recipe, run) if run else recipe
    threads = start_jax(recipe, run)
    cluster.join(controls.membership, timeout_of(recipe))
    with ExitStack() as held, in_recipe(source):
        if in_place:
            cluster.by_leader(lambda: held.enter_context(locked(folder.path)))
        resumed = Resumption(run, folder, controls.stop_at, held) if run else None
        recipe = changes.inherit_device_count(recipe, run) if run else recipe
        if resumed and resumed.has_nothing_to_do(recipe):
            return resumed.already_finished(resumed.run.recipe, resumed.run.metadata.steps)
        plan = make_plan(recipe, resumed)

        def prepare_folder() -> None:
            plan.check_space(folder)
            if not in_place:
                held.enter_context(locked(folder.path))
            metadata = plan.experiment.metadata | {"threads": threads}
            resumed.take_over(plan, metadata) if resumed else _create(folder, plan, metadata)

        cluster.by_leader(prepare_folder)
        if resumed:
            return resumed.go_on(plan, controls)
        return train(plan, folder, None, Progress(), controls)


def start_jax(recipe: Recipe, run: StoredRun | None = None) -> int:
    """Set JAX up, with the threads that `run` had unless the recipe now asks for others."""
    if run and recipe.devices.threads == run.recipe.devices.threads:
        recipe = recipe.with_values({"devices.threads": None})
    return machine.configure(recipe.devices, run.metadata.threads if run else None)


def _create(folder: RunFolder, plan: Plan, metadata: dict[str, Any]) -> None:
    with folder.creating():
        files.write_json(folder.data, plan.experiment.data.schema.to_json())
        write_history(folder.history, [])
        record(folder, plan.experiment.recipe, metadata | {"versions": versions(), "began": FORMAT})
