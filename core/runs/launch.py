"""The one launch sequence, for `run`, `resume`, `--dry-run` and `sweep`.

`make_plan` checks everything and writes nothing. `launch` then readies the folder and trains.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config.recipe import in_recipe, recipe_text
from trainer.config.schema import Recipe
from trainer.core.assembly.experiment import Experiment, assemble
from trainer.core.assembly.resolve import resolve
from trainer.core.data import cache
from trainer.core.devices import cluster, machine
from trainer.core.devices.sharding import Layout
from trainer.core.host import files
from trainer.core.loop.progress import Progress
from trainer.core.runs import changes
from trainer.core.runs.coupling import warn_of_lone_examples
from trainer.core.runs.plan import Plan
from trainer.core.runs.recording import record
from trainer.core.runs.resuming import Resumption
from trainer.core.runs.sizing import sized
from trainer.core.runs.stored import StoredRun, versions
from trainer.core.runs.teachers import teachers_weights, with_teachers
from trainer.core.runs.training import Controls, Outcome, timeout_of, train
from trainer.core.runs.warm_start import first_weights, inherited_encoder
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder, locked
from trainer.core.storage.formats import FORMAT
from trainer.core.storage.history import write_history


class Ready(NamedTuple):
    """A run whose folder is locked and ready, and the point from which it trains."""

    plan: Plan
    folder: RunFolder
    start: Checkpoint | None
    progress: Progress


def build(recipe: Recipe, run: StoredRun | None, layout: Layout | None = None) -> Experiment:
    """Resolve the recipe and build its objects, for a new run or to go on with `run`."""
    recipe_text(recipe.as_dict())  # It must be possible to store it.
    if run:
        return assemble(resolve(recipe), run.data_schema, began=run.metadata.began, layout=layout)
    return assemble(
        resolve(with_teachers(recipe)), inherited=inherited_encoder(recipe), layout=layout
    )


def make_plan(recipe: Recipe, resumed: Resumption | None = None, plan: Plan | None = None) -> Plan:
    """Build the recipe, trace its step and read its first weights. A sweep may bring its `plan`."""
    if plan is None:
        plan = sized(Plan(build(recipe, resumed.run if resumed else None)))
        assert plan.steps
    warn_of_lone_examples(plan.experiment)
    if resumed:
        resumed.review(plan)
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
    with readied(recipe, source, folder, controls, run) as ready:
        return ready if isinstance(ready, Outcome) else train(*ready, controls)


@contextmanager
def readied(
    recipe: Recipe,
    source: Path,
    folder: RunFolder,
    controls: Controls,
    run: StoredRun | None,
    traced: Plan | None = None,
) -> Iterator[Ready | Outcome]:
    """The run, with its folder held meanwhile, or its outcome if it has nothing left to do."""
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
            yield resumed.already_finished(resumed.run.recipe, resumed.run.metadata.steps)
            return
        plan = make_plan(recipe, resumed, traced)

        def prepare_folder() -> None:
            plan.check_space(folder)
            if not in_place:
                held.enter_context(locked(folder.path))
            metadata = plan.experiment.metadata | {"threads": threads}
            resumed.take_over(plan, metadata) if resumed else _create(folder, plan, metadata)

        cluster.by_leader(prepare_folder)
        if resumed is None:
            yield Ready(plan, folder, None, Progress())
        else:
            yield resumed.outcome_under(plan) or Ready(
                plan, folder, resumed.checkpoint, resumed.progress
            )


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
