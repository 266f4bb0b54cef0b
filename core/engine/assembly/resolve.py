"""From the recipe as written to the recipe with every default, which is the one that a run stores.

`resolve` fills in what needs no data, and `open_data` and `settle` the rest.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from trainer.config import schema
from trainer.config.errors import InputError, Problems, RecipeError
from trainer.config.overrides import apply_overrides
from trainer.config.schema import Recipe
from trainer.config.validation import validate
from trainer.core.built_in import built_in
from trainer.core.engine.assembly import components, optimizers
from trainer.core.engine.assembly.arguments import Bound, check_types
from trainer.core.engine.assembly.curves import following, of_table, read_curves
from trainer.core.engine.assembly.data import (
    data_defaults,
    open_as,
    read_data,
    serving_kind,
    with_sets,
)
from trainer.core.engine.assembly.logger import read_logger
from trainer.core.engine.host import notices
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.schedules import ENDING
from trainer.core.engine.learner.task import FullTask
from trainer.core.engine.parameters.calling import takes
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    HasText,
    Inherited,
)
from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.protocols.model import HasDefaults, NamesClasses, Pinned
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.protocols.task import HasLabel, HasSpec, Prepares
from trainer.core.engine.protocols.text import TextCodec
from trainer.core.engine.storage.metadata import Seen


@dataclass(frozen=True)
class Resolved:
    """A recipe beside its components, whose arguments are checked. No data has been read.

    Attributes:
        suggested: What the model and the task would have other tables say, by dotted key.
    """

    recipe: Recipe
    model: Bound
    data: Bound | None
    task: Bound | None
    losses: dict[str, Bound]
    hooks: list[Bound]
    augment: list[Bound]
    curves: dict[str, Curve]
    suggested: dict[str, Any]
    logger: Callable[..., Any] | None = None

    def build_task(self, schema: DataSchema) -> FullTask:
        codec = partial(self._codec, schema)
        task = self.task and components.with_tokenizer(self.task, codec)
        losses = {
            name: components.with_tokenizer(each, codec) for name, each in self.losses.items()
        }
        spec = schema.spec if self.data else None
        return components.build_task(task, losses, spec, self.recipe.run.batch_size)

    def build_hooks(self, schema: DataSchema) -> list[Callable[..., Any]]:
        codec = partial(self._codec, schema)
        return [components.with_tokenizer(hook, codec).partial for hook in self.hooks]

    def _codec(self, schema: DataSchema) -> TextCodec | None:
        kind = serving_kind(self.data) if self.data else None
        return kind.text_codec(schema) if isinstance(kind, HasText) else None


def resolve(recipe: Recipe) -> Resolved:
    """All that training needs. What is wrong with any component is reported together."""
    problems = Problems()
    recipe = _with_first_values(recipe)
    logger = None
    with problems.collect():
        resolved = resolve_components(recipe)
    with problems.collect():
        _, defaults = optimizers.read_rules(recipe.optimizer)
    with problems.collect():
        logger = read_logger(recipe.log.logger) if recipe.log.logger else None
    for name, settings in recipe.log.trackers.items():
        with problems.collect():
            built_in("tracker", name).check(settings)
    if not (recipe.run.steps or recipe.run.epochs or recipe.run.tokens):
        problems.add(
            "run.steps", "is required to train. Add steps = 1000, or epochs = 10, to [run]."
        )
    problems.raise_any()
    if recipe.log.tensorboard:
        notices.import_extra("tensorboardX", "log.tensorboard")
    for name, target in recipe.targets.items():
        defaults |= {f"targets.{name}.{k}": v for k, v in schema.TARGET_KEYS[target.kind].items()}
        if (
            "warmup" in schema.TARGET_KEYS[target.kind]
            and target.decay is None
            and target.final_decay is None
        ):
            defaults[f"targets.{name}.warmup"] = True  # Else a short run's would be its start.
    metric = (recipe.eval.metric or "").removeprefix("eval/") or (recipe.eval.patience and "loss")
    recipe = resolved.recipe.with_defaults(defaults).with_values({"eval.metric": metric})
    return replace(resolved, recipe=recipe, logger=logger)


def _with_first_values(recipe: Recipe) -> Recipe:
    """The recipe with a value for each scheduled key. All its points must be valid there."""
    curves = read_curves(recipe)
    for key, curve in curves.items():
        values = [value for _, value in curve.points] or [curve.at(0)]
        for value in {min(values), max(values)}:
            with_it = validate(apply_overrides(recipe.as_dict(), {key: value}))
            if key.startswith("optimizer."):
                optimizers.read_rules(with_it.optimizer)
            elif not key.startswith("targets."):
                resolve_components(with_it.with_defaults({k: c.at(0) for k, c in curves.items()}))
    return recipe.with_defaults({key: curve.at(0) for key, curve in curves.items()})


def resolve_model(recipe: Recipe) -> tuple[Recipe, Bound, dict[str, Any]]:
    """The recipe with [model] filled in, the model, and its suggested for the other tables."""
    factory = components.find("model", recipe.model.kind)
    if isinstance(factory, Pinned | HasDefaults):
        check_types(factory, recipe.model.arguments, "model")
    if isinstance(factory, Pinned):
        pinned = factory.pinned_arguments(recipe.model.arguments)
        recipe = recipe.with_values({f"model.{key}": value for key, value in pinned.items()})
    suggested = components.defaults_from(factory, recipe.model, data=recipe.as_dict().get("data"))
    recipe = recipe.with_defaults({k: v for k, v in suggested.items() if k.startswith("model.")})
    if recipe.lora and not recipe.lora.train and "lora.train" in suggested:
        recipe = recipe.with_values({"lora.train": suggested["lora.train"]})
    model = components.read_model(recipe.model)
    return recipe.with_defaults(model.defaults), model, suggested


def _with_pretrained_teachers(recipe: Recipe) -> tuple[Recipe, dict[str, Any]]:
    """The recipe with their tables filled in, and the tokenizer that they would have it use."""
    suggested: dict[str, Any] = {}
    for name, target in recipe.targets.items():
        if target.model and not target.path:
            alone = recipe.with_values({"model": target.model.model_dump(), "lora": None})
            alone, _, own = resolve_model(alone)
            recipe = recipe.with_values({f"targets.{name}.model": alone.as_dict()["model"]})
            suggested |= {key: value for key, value in own.items() if key == "data.tokenizer"}
    return recipe, suggested


def task_defaults(recipe: Recipe) -> dict[str, Any]:
    """The kind of data that the task prefers. A stored recipe holds the other suggested itself."""
    task = components.find("task", recipe.task.kind) if recipe.task.kind else None
    return components.defaults_from(task, recipe.task)


def resolve_components(recipe: Recipe) -> Resolved:
    """The model, the data and the task, each of which may bring defaults for the others."""
    problems = Problems()
    suggested: dict[str, Any] = {}
    with problems.collect():
        recipe, model, suggested = resolve_model(recipe)
    with problems.collect():
        recipe, theirs = _with_pretrained_teachers(recipe)
        suggested = theirs | suggested
    with problems.collect():
        if recipe.task.kind:
            suggested |= components.defaults_from(
                components.find("task", recipe.task.kind), recipe.task
            )
    curves = read_curves(recipe)
    data = None
    with problems.collect():
        if recipe.data:
            defaults = data_defaults(recipe.data, suggested)
            recipe = recipe.with_defaults(defaults | ({"task.kind": None} if recipe.losses else {}))
            data = read_data(recipe.data, suggested, curves) if recipe.data else None
    with problems.collect():
        task = components.read_task(recipe)
    with problems.collect():
        losses = components.read_losses(recipe)
    with problems.collect():
        hooks = components.read_hooks(recipe)
    with problems.collect():
        augment = components.read_augment(recipe)
    problems.raise_any()
    parts = [part for part in (data, task, *losses.values(), *hooks, *augment) if part]
    defaults = {key: value for part in parts for key, value in part.defaults.items()}
    if task:
        task = following(task, of_table(curves, "task"))
    for index, prefix in enumerate(losses):
        losses[prefix] = following(losses[prefix], of_table(curves, f"losses.{index}"))
    augment = [following(a, of_table(curves, f"augment.{i}")) for i, a in enumerate(augment)]
    recipe = recipe.with_defaults(defaults)
    return Resolved(recipe, model, data, task, losses, hooks, augment, curves, suggested)


@dataclass(frozen=True)
class Episodes:
    """Numbers that stand in for the held-out examples of a task that needs no data."""

    first: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return {"episode": (self.first + indices).astype(np.int32)}


def makes_own_data(task: Bound | None) -> bool:
    return task is not None and isinstance(task.factory, Prepares) and not task.requires("spec")


def open_data(
    resolved: Resolved,
    stored: DataSchema | None,
    inherited: Inherited | None = None,
    ancestors: Lineage | None = None,
) -> tuple[Recipe, Dataset, FullTask]:
    """The data, the task built for it, and the recipe, whose task the label may have decided."""
    recipe = resolved.recipe
    bound = resolved.task
    settings = resolved.recipe.data
    if resolved.data is None or settings is None:
        if bound is None or not makes_own_data(bound):
            raise RecipeError('data: is required to train. Add [data] with path = "...".')
        if recipe.eval.sets:
            raise RecipeError("eval.sets: this task has no [data], so it cannot score a file.")
        task = resolved.build_task(DataSchema(DataSpec({})))
        count = task.episodes if task.evaluates else 0
        spec = task.own.spec if isinstance(task.own, HasSpec) else None
        heldout = Episodes(0, count) or None
        test = Episodes(count, count) or None
        return recipe, Dataset(None, heldout, DataSchema(spec or DataSpec({})), test=test), task
    ancestors = stored.ancestors() if stored else ancestors
    label = bound.factory.label if bound and isinstance(bound.factory, HasLabel) else None
    model = resolved.model.factory
    request = DataRequest(
        label=label,
        scale_label=not (bound or resolved.losses) or label is not None,
        # What a function will build cannot be known before it has the data's form.
        takes_ids=inspect.isclass(model) and takes(model, "ids"),
        takes_words=inspect.isclass(model) and takes(model, "words"),
        ignored_label=bound.arguments.get("ignore_label") if bound and label else None,
        schema=stored,
        inherited=inherited,
        seed=recipe.run.seed,
        ancestors=ancestors,
    )
    if isinstance(model, NamesClasses) and not (stored or inherited):
        request = replace(request, classes=model.class_names(recipe.model.arguments))
    if stored and stored.readings:
        data = _open_as_before(recipe, stored, request)
    else:
        data = open_as(settings, resolved.data, request)
    data = replace(data, schema=replace(data.schema, ancestors=lambda: ancestors))
    if bound or resolved.losses:
        data = with_sets(recipe, resolved.suggested, data)
        return recipe, data, resolved.build_task(data.schema)
    y = data.schema.spec.example.get("y")
    kind = "classification" if y is not None and y.dtype.kind in "iub" else "regression"
    notices.say(f'Going by the label, task.kind = "{kind}".')
    # Once more, now that the data can be checked against what the task needs of it.
    resolved = resolve_components(recipe.with_values({"task.kind": kind}))
    return open_data(resolved, stored, inherited, ancestors)


def _open_as_before(recipe: Recipe, stored: DataSchema, request: DataRequest) -> Dataset:
    refusals = []
    for keys in stored.readings:
        try:
            read = resolve_components(recipe.with_defaults(keys))
            assert read.data and read.recipe.data
            return open_as(read.recipe.data, read.data, request)
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def settle(recipe: Recipe, data: Dataset, task: FullTask, seen: Seen) -> tuple[Recipe, int]:
    """The recipe with the defaults that depend on the data and the task, and its steps."""
    steps = recipe.run.steps or seen.step + _steps_left(recipe.run, data, task, seen)
    if steps >= 2**31:
        key = "epochs" if recipe.run.epochs else "tokens"
        raise RecipeError(f"run.{key}: that is {steps:,} steps, and the limit is 2**31 - 1.")
    ending = [key for key, s in recipe.rate_schedules.items() if s.kind in ENDING or ":" in s.kind]
    lengths = {f"{key}.steps": steps for key in ending}
    if any(target.final_decay is not None for target in recipe.targets.values()):
        lengths["optimizer.schedule.steps"] = steps  # That decay runs over the schedule's length.
    mode = mode_of(recipe.eval.metric or "", recipe, data, task)
    return recipe.with_defaults({**lengths, "eval.mode": mode}), steps


def mode_of(metric: str, recipe: Recipe, data: Dataset, task: FullTask) -> str | None:
    modes = modes_of(task, data)
    return modes.get(metric) or modes.get(own_name(metric, recipe, data))


def modes_of(task: FullTask, data: Dataset) -> dict[str, str]:
    """Whether "min" or "max" is best, for the task's metrics and those of sets of questions."""
    sets = data.questions.items()
    return task.modes | {f"{n}/{key}": mode for n, each in sets for key, mode in each.modes.items()}


def own_name(metric: str, recipe: Recipe, data: Dataset) -> str:
    """The task's name for a metric, without those of the weights and the set that it is about."""
    for names in (recipe.also_scored, [*data.parts, *data.sets]):
        first, slash, rest = metric.partition("/")
        metric = rest if slash and first in names else metric
    return metric


def _steps_left(run: schema.Run, data: Dataset, task: FullTask, seen: Seen) -> int:
    if run.tokens:
        if not task.tokens_per_example:
            raise RecipeError("run.tokens: this task does not count tokens. Give run.steps.")
        examples = (run.tokens - seen.tokens) / task.tokens_per_example
    elif data.stream:
        raise RecipeError("run.epochs: a stream or a mixture has no length. Give run.steps.")
    elif data.train is None or run.epochs is None:
        raise RecipeError("run.epochs: this task has no data to pass over. Give run.steps.")
    else:
        examples = run.epochs * (data.epoch or len(data.train)) - seen.examples
    return max(math.ceil(round(examples / run.batch_size, 6)), 0 if seen.step else 1)
