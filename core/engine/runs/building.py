"""Building a Run from a recipe: a new one, one that goes on, or a fork."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from trainer.config import schema
from trainer.config.errors import RecipeError, listing
from trainer.config.recipe import recipe_text
from trainer.core.engine.assembly.assemble import assemble
from trainer.core.engine.assembly.resolve import modes_of, resolve
from trainer.core.engine.assembly.run import Past, Run
from trainer.core.engine.data.hashing import merged
from trainer.core.engine.data.inputs import DataChangedError
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.host import notices
from trainer.core.engine.parameters.names import select
from trainer.core.engine.protocols.data import Inherited
from trainer.core.engine.protocols.spec import Json
from trainer.core.engine.restoring.ancestry import ancestors_of, files_of, lineage_of_run
from trainer.core.engine.restoring.forks import ForkedState
from trainer.core.engine.restoring.state import models_weights
from trainer.core.engine.restoring.teachers import inherited_encoder, with_teachers
from trainer.core.engine.runs import changes
from trainer.core.engine.runs.sizing import sized
from trainer.core.engine.storage.metadata import Seen
from trainer.core.engine.storage.stored import StoredRun


def build(recipe: schema.Recipe, stored: StoredRun | None, layout: Layout | None = None) -> Run:
    """A new run, or the `stored` one with this recipe."""
    recipe_text(recipe.as_dict())  # It must be possible to store it.
    if stored:
        metadata = stored.metadata
        past = Past(
            stored.data_schema,
            None,
            metadata.has_lazy_targets,
            metadata.seen,
            metadata.trained_since,
        )
        return assemble(resolve(recipe), past, layout)
    past = Past(inherited=inherited_encoder(recipe), ancestors=ancestors_of(recipe))
    run = assemble(resolve(with_teachers(recipe)), past, layout)
    return training_too(run, _left_random(run))


def build_fork(recipe: schema.Recipe, stored: StoredRun, step: int, position: Json) -> Run:
    """It goes on in the old data if that is unchanged, and else begins the new with the old ids."""
    has_new_task = recipe.task.kind != stored.recipe.task.kind
    resolved = resolve(with_teachers(recipe, is_trained=has_new_task))
    metadata = stored.metadata
    steps = step - metadata.seen.step
    examples = metadata.seen.examples + steps * stored.recipe.run.batch_size
    tokens = metadata.seen.tokens + steps * stored.tokens_per_step
    past = Past(has_lazy_targets=metadata.has_lazy_targets, trained_since=metadata.trained_since)
    changed = changes.differences(stored.recipe, resolved.recipe)
    if not any(changes.alters_data(key, *values) for key, values in changed.items()):
        is_alike = "run.batch_size" not in changed
        seen = metadata.seen if is_alike else Seen(step=step, examples=examples, tokens=tokens)
        with suppress(DataChangedError):
            return assemble(resolved, replace(past, schema=stored.data_schema, seen=seen))
    before = stored.data_schema
    inherited = Inherited(before.encoder, True, "fork", step, position, before.spec)
    ancestors = lineage_of_run(stored, files_of(recipe))
    if any(re.fullmatch(r"targets\.[\w-]+\.path", key) for key in changed):
        ancestors = merged(ancestors, ancestors_of(recipe.with_values({"warm_start": None})))
    seen = Seen(step=step, tokens=tokens)
    return assemble(resolved, replace(past, inherited=inherited, seen=seen, ancestors=ancestors))


def _left_random(run: Run) -> set[str]:
    """The parameters that a pretrained model or a warm start does not have."""
    if not run.frozen:
        return set()
    with notices.hushed():
        loaded = models_weights(run)
    return run.frozen - loaded.keys() if loaded else set()


def training_too(run: Run, names: Collection[str]) -> Run:
    """The run, in which [lora] no longer freezes these parameters that are partly random."""
    recipe = run.recipe
    if not (idle := sorted(run.frozen.intersection(names))):
        return run
    frozen = select(run.network.parameters, recipe.params.freeze, "params.freeze")
    if not recipe.lora or frozen.intersection(idle):
        raise RecipeError(
            f"params.freeze: {listing(sorted(frozen.intersection(idle)), 4)} would stay as drawn "
            "at random, being neither loaded nor trained. Leave those out of params.freeze."
        )
    notices.say(f"lora.train: {listing(idle, 4)} will be trained too, not being loaded.")
    train = [*recipe.lora.train, *(f"^{re.escape(name)}$" for name in idle)]
    with notices.hushed():
        resolved = resolve(recipe.with_values({"lora.train": train}))
        return assemble(resolved, run.past, run.layout)


def training_what_is_new(run: Run, state: ForkedState, step: int) -> Run:
    """The fork, with all of its new weights trained, and counting their updates from this step."""
    random = [*state.report.made, *state.report.grown]
    run = training_too(run, [name.removeprefix("model/") for name in random])
    since = state.trained_since(run, step)
    if since == run.past.trained_since:
        return run
    with notices.hushed():
        return assemble(resolve(run.recipe), replace(run.past, trained_since=since), run.layout)


def checked(run: Run) -> Run:
    """The run with its micro-batches settled and its step traced, which is the last check."""
    if run.data.workers:
        notices.import_extra("grain", "data.workers")
    if run.settings.metric:
        _check_metric(run, run.own_metric)
    run = sized(run)
    if not run.layout.hardware.is_fused:  # The step of a whole group is traced in its place.
        _ = run.programs.steps
    return run


def _check_metric(run: Run, metric: str) -> None:
    """Refuse a metric that the task does not declare, unless it reports it and has a mode."""
    model_and_task = run.learner.model_and_task
    task = model_and_task.task
    known = [name for name in modes_of(task, run.data) if name not in task.modes]
    has_examples = run.data.heldout or run.data.sets
    known += filter(task.promises, task.modes if has_examples else ())
    if metric not in known and not run.hooks:  # What those return is known only once they have run.
        known += run.programs.lower_scoring(model_and_task).out_info.sums if has_examples else ()
        if metric not in known:
            names = listing(dict.fromkeys(known))
            raise RecipeError(f"eval.metric: this task has no {metric!r}. It has: {names}.")
    if run.settings.goal is None:
        raise RecipeError(f'eval.mode: is required for the metric {metric!r}: "min" or "max".')
