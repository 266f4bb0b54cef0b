"""From a resolved recipe to a Run: opening the data, tracing the model, sharing out its weights."""

import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError
from trainer.core.engine.assembly import components, optimizers
from trainer.core.engine.assembly.encoding import check_inherited
from trainer.core.engine.assembly.objectives import build_objectives
from trainer.core.engine.assembly.resolve import (
    Resolved,
    open_data,
    settle,
)
from trainer.core.engine.assembly.run import Past, Run
from trainer.core.engine.assembly.targets import build_targets, build_teachers
from trainer.core.engine.devices import machine
from trainer.core.engine.devices.rules import find_splits
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.learner.guard import Guard
from trainer.core.engine.learner.rollouts import Rollouts
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.learner.task import FullTask
from trainer.core.engine.native import library
from trainer.core.engine.parameters.lora import left_alone
from trainer.core.engine.parameters.names import Parameter, select
from trainer.core.engine.protocols.spec import DataSpec, batch_of
from trainer.core.engine.sparse.optimizer import optimizer_of


def assemble(resolved: Resolved, past: Past | None = None, layout: Layout | None = None) -> Run:
    """Open the data, trace the model and set up its optimizer.

    The `layout` is by default the one that the recipe asks of this machine.
    """
    past = past or Past()
    layout = layout or machine.find_layout(resolved.recipe.devices)
    _check_batch(resolved.recipe.run, layout.shards)
    recipe, data, task = open_data(resolved, past.schema, past.inherited, past.ancestors)
    recipe = recipe.with_defaults({"devices.kernels": "native" if library.is_built() else "jax"})
    recipe, steps = settle(recipe, data, task, past.seen)
    model_and_task, layout = build_model_and_task(resolved, data.schema.spec, task, layout)
    network = model_and_task.network
    if past.inherited and past.inherited.by != "teacher":
        loaded = {p.name for p in network.parameters}
        if recipe.warm_start and not past.inherited.whole:
            loaded = warm_started(network.parameters, recipe.warm_start)
        build = partial(
            components.build_network, resolved.model, lora=recipe.lora, hardware=layout.hardware
        )
        check_inherited(data, past.inherited, network, build, loaded)

    problems = Problems()
    if network.is_quantized and not recipe.lora:
        raise RecipeError("model.quantize: weights of 4 bits cannot be trained. Add [lora].")
    learnable = [p for p in network.parameters if p.learnable]
    frozen: set[str] = set()
    with problems.collect():
        frozen = select(learnable, recipe.params.freeze, "params.freeze")
        frozen |= left_alone(learnable, recipe.lora)
    with problems.collect():
        uncounted = frozen | select(learnable, recipe.params.exclude, "params.exclude")
    with problems.collect():
        optimizer = optimizers.build_optimizer(
            recipe.optimizer,
            network.parameters,
            frozen,
            resolved.curves,
            recipe.params.layer_decay,
            layout.hardware.native,
            past.trained_since,
        )
        targets = build_targets(
            recipe,
            model_and_task,
            frozen,
            optimizer.partly_updated if past.has_lazy_targets else (),
        )
    for first, last in recipe.run.skip_steps or ():
        if first == 1 and last % (task.updates or 1):
            problems.add("run.skip_steps", "that skips the first rollout, but not all its updates.")
    if recipe.eval.metric and not (data.is_scored or resolved.hooks):
        problems.add(
            "eval.metric", "there is no held-out data. Set data.holdout or data.eval_path."
        )
    problems.raise_any()

    network.hold_statistics(frozen, recipe.params.freeze)
    objectives = build_objectives(recipe.losses, network, optimizer)
    optimizer = optimizer_of(
        {name: group for o in objectives for name, group in o.optimizer.groups.items()}
    )
    tolerance = model_and_task.spike_tolerance if recipe.run.on_spike == "skip" else None
    learner = Learner(
        model_and_task,
        objectives,
        optimizer,
        targets,
        recipe.run.microbatch_count,
        Guard(recipe.run.on_nonfinite == "skip", tolerance),
        layout.spread,
        layout.hardware.platform,
        Rollouts(model_and_task, task.updates),
    )
    if task.updates:
        state = jax.eval_shape(learner.init, np.uint32(0), {})
        batch = batch_of(data.schema.spec, recipe.run.batch_size) if data.train else {}
        learner = replace(learner, rollouts=learner.rollouts.placed(state, batch))
    counted = sum(p.size for p in learnable if p.name not in uncounted)
    hooks = resolved.build_hooks(data.schema)
    return Run(
        recipe=recipe,
        model=resolved.model,
        data=data,
        learner=learner,
        layout=layout,
        steps=steps,
        frozen=frozen,
        counted=counted,
        hooks=hooks,
        logger=resolved.logger,
        curves=resolved.curves,
        past=past,
    )


def warm_started(parameters: list[Parameter], settings: schema.WarmStart) -> set[str]:
    """The names of those that a warm start loads."""
    included = select(parameters, settings.include or [""], "warm_start.include")
    return included - select(parameters, settings.exclude, "warm_start.exclude")


def build_model_and_task(
    resolved: Resolved, spec: DataSpec, task: FullTask, layout: Layout
) -> tuple[ModelAndTask, Layout]:
    """The model and task for these devices, and the layout with the model split over them."""
    recipe = resolved.recipe
    network = components.build_network(
        resolved.model, spec, recipe.run.precision, recipe.lora, layout.hardware
    )
    teachers = build_teachers(recipe, spec, layout.hardware)
    models_rules = getattr(resolved.model.factory, "sharding_rules", {})
    splits = find_splits(recipe.devices.rules or [], models_rules, network.parameters, layout.sizes)
    layout = layout.with_splits(splits)
    for each in (network, *teachers.values()):
        each.adapter.gather_on_use(layout.gathers(each.parameters))
    augment = [
        partial(each.factory, **({"spec": spec} if each.asks_for("spec") else {}) | each.arguments)
        for each in resolved.augment
    ]
    return ModelAndTask(
        network, task, teachers, resolved.data is not None, layout.hardware, augment
    ), layout


def _check_batch(run: schema.Run, devices: int) -> None:
    unit = run.microbatch_count * devices
    if run.batch_size % unit:
        each = f" in each of {run.microbatches} micro-batches" if run.microbatch_count > 1 else ""
        raise RecipeError(
            f"run.batch_size: {run.batch_size} does not divide among {devices} devices{each}. "
            f"Use a multiple of {unit}, such as {math.ceil(run.batch_size / unit) * unit}, "
            "or set devices.count."
        )
