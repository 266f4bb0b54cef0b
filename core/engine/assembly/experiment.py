"""A whole recipe as objects, checked before anything is allocated or written."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly import optimizers
from trainer.core.engine.assembly.arguments import Bound
from trainer.core.engine.assembly.encoding import check_inherited
from trainer.core.engine.assembly.objectives import build_objectives
from trainer.core.engine.assembly.resolve import Resolved, open_data, own_name, resolve_components, settle
from trainer.core.engine.assembly.settings import Settings, settings_of
from trainer.core.engine.assembly.targets import build_targets, build_teachers
from trainer.core.engine.data.hashing import hashes_of
from trainer.core.engine.data.inputs import content_of
from trainer.core.engine.data.sources import origins_of
from trainer.core.engine.devices import machine
from trainer.core.engine.devices.rules import find_splits
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.host import files
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.learner.guard import Guard
from trainer.core.engine.learner.rollouts import Rollouts
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.learner.task import FullTask
from trainer.core.engine.native import library
from trainer.core.engine.parameters.lora import left_alone
from trainer.core.engine.parameters.names import select
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.protocols.data import DataSchema, Dataset, Inherited, Source
from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.protocols.model import HasShardingRules
from trainer.core.engine.protocols.spec import DataSpec, batch_of
from trainer.core.engine.sparse.optimizer import optimizer_of
from trainer.core.engine.storage.formats import FORMAT
from trainer.core.engine.storage.metadata import Seen


@dataclass(frozen=True)
class Past:
    """What a run has from before this launch.

    Attributes:
        schema: That which the data must still fit, if the run goes on with the data that it had.
        inherited: Otherwise, the encoder that its first weights were trained with.
        trained_since: For each weight whose optimizer state began in a fork, that step.
        ancestors: With new data, the examples that its weights and its teachers' have used.
    """

    schema: DataSchema | None = None
    inherited: Inherited | None = None
    initial_format: int = FORMAT
    seen: Seen = field(default_factory=Seen)
    trained_since: Mapping[str, int] = field(default_factory=dict)
    ancestors: Lineage = field(default_factory=Lineage)


@dataclass(frozen=True)
class Experiment:
    """A run that is ready to compile.

    Attributes:
        recipe: The resolved recipe, with every default filled in.
        frozen: The parameters that are never trained.
        counted: The number of parameters, as `count-params` gives it.
    """

    recipe: schema.Recipe
    model: Bound
    data: Dataset
    learner: Learner
    layout: Layout
    steps: int
    frozen: set[str]
    counted: int
    hooks: list[Callable[..., Any]]
    logger: Callable[..., Any] | None
    curves: Mapping[str, Curve]
    past: Past

    @property
    def tokens_per_step(self) -> int:
        return (
            self.learner.model_and_task.task.tokens_per_example or 0
        ) * self.recipe.run.batch_size

    @property
    def offset(self) -> int:
        """How many examples further on it stands in its data than its steps alone would say."""
        return self.past.seen.examples - self.past.seen.step * self.recipe.run.batch_size

    def settings_at(self, step: int) -> dict[str, float]:
        """For the log: this step's scheduled values, and the tokens so far."""
        values = {curve.key: curve.at(step - 1) for curve in self.curves.values()}
        if self.tokens_per_step:
            seen = self.past.seen
            values["tokens"] = seen.tokens + (step - seen.step) * self.tokens_per_step
        return values

    @property
    def own_metric(self) -> str:
        return own_name(self.recipe.eval.metric or "", self.recipe, self.data)

    @property
    def network(self) -> Network:
        return self.learner.model_and_task.network

    @cached_property
    def settings(self) -> Settings:
        evaluates = bool(self.data.heldout or self.data.sets or self.hooks)
        settings = settings_of(self.recipe, self.steps, evaluates)
        rollouts = self.learner.rollouts
        period = rollouts.updates if rollouts.is_on_host else None
        return replace(settings, cadence=replace(settings.cadence, collect_every=period))

    def with_table(self, table: str, other: schema.Recipe) -> ModelAndTask:
        """Its model and task as they would be with this table from an `other` recipe."""
        spec = self.data.schema.spec
        resolved = resolve_components(self.recipe.with_values({table: other.as_dict().get(table)}))
        return build_model_and_task(
            resolved, spec, resolved.build_task(self.data.schema), self.layout
        )[0]

    def with_microbatches(self, count: int) -> "Experiment":
        recipe = self.recipe.with_values({"run.microbatches": count})
        return replace(self, recipe=recipe, learner=replace(self.learner, microbatches=count))

    @property
    def metadata(self) -> dict[str, Any]:
        """What a run folder records, so that some commands need not run the model's code."""
        learnable = [p for p in self.network.parameters if p.learnable]
        parameters = {
            p.name: {"names": list(p.names), "shape": list(p.shape), "dtype": p.dtype.name}
            for p in learnable
        }
        paths = {each.name: each.path for each in self.recipe.eval.sets or ()}
        return {
            "steps": self.steps,
            "counted": self.counted,
            "parameters": parameters,
            "seen": self.past.seen,
            "trained_since": dict(self.past.trained_since),
            "tokens_per_step": self.tokens_per_step,
            "held_out": _places_of(self.data.heldout),
            "eval_sets": {name: content_of(path) for name, path in paths.items()},
        }


def assemble(
    resolved: Resolved, past: Past | None = None, layout: Layout | None = None
) -> Experiment:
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
            loaded = select(
                network.parameters, recipe.warm_start.include or [""], "warm_start.include"
            )
            loaded -= select(network.parameters, recipe.warm_start.exclude, "warm_start.exclude")
        build = partial(
            components.build_network, resolved.model, lora=recipe.lora, hardware=layout.hardware
        )
        check_inherited(data, past.inherited, network, build, loaded)

    problems = Problems()
    initial_format = past.initial_format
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
            initial_format,
            resolved.curves,
            recipe.params.layer_decay,
            layout.hardware.native,
            past.trained_since,
        )
        # A run of format 1 has whole copies of its tables' averages, and goes on with them.
        targets = build_targets(
            recipe, model_and_task, frozen, optimizer.partly_updated if initial_format > 1 else ()
        )
    for first, last in recipe.run.skip_steps or ():
        if first == 1 and last % (task.updates or 1):
            problems.add("run.skip_steps", "that skips the first rollout, but not all its updates.")
    if recipe.eval.metric and not (data.heldout or data.sets or resolved.hooks):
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
    return Experiment(
        recipe,
        resolved.model,
        data,
        learner,
        layout,
        steps,
        frozen,
        counted,
        hooks,
        resolved.logger,
        resolved.curves,
        past,
    )


def build_model_and_task(
    resolved: Resolved, spec: DataSpec, task: FullTask, layout: Layout
) -> tuple[ModelAndTask, Layout]:
    """The model and task for these devices, and the layout with the model split over them."""
    recipe = resolved.recipe
    network = components.build_network(
        resolved.model, spec, recipe.run.precision, recipe.lora, layout.hardware
    )
    teachers = build_teachers(recipe, spec, layout.hardware)
    factory = resolved.model.factory
    models_rules: Mapping[str, Sequence[str]] = (
        factory.sharding_rules if isinstance(factory, HasShardingRules) else {}
    )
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


def _places_of(source: Source | None) -> str | None:
    """A hash of where in the user's data some of these examples stand, and of their number."""
    if not source:
        return None
    sample = np.linspace(0, len(source) - 1, min(len(source), 64)).astype(int)
    places = [origin.position for each in origins_of(source, sample) for origin in each]
    return files.sha256_text(str([len(hashes_of(source).values), places]))[:12]


def _check_batch(run: schema.Run, devices: int) -> None:
    unit = run.microbatch_count * devices
    if run.batch_size % unit:
        each = f" in each of {run.microbatches} micro-batches" if run.microbatch_count > 1 else ""
        raise RecipeError(
            f"run.batch_size: {run.batch_size} does not divide among {devices} devices{each}. "
            f"Use a multiple of {unit}, such as {math.ceil(run.batch_size / unit) * unit}, "
            "or set devices.count."
        )
