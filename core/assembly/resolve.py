"""From the recipe as written to the recipe with every default, which is the one that a run stores.

`resolve` fills in what needs no data, and `open_data` and `settle` the rest.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError
from trainer.config.schema import Recipe
from trainer.core.assembly import components, optimizers
from trainer.core.assembly.arguments import Bound, parameters_of
from trainer.core.assembly.logger import read_logger
from trainer.core.host import notices
from trainer.core.learner.schedules import ENDING
from trainer.core.learner.task import FullTask
from trainer.core.protocols.data import Arrays, DataRequest, DataSchema, Dataset, Inherited
from trainer.core.protocols.model import Pinned
from trainer.core.protocols.spec import DataSpec
from trainer.core.protocols.task import HasLabel, HasSpec, Prepares
from trainer.core.tasks.supervised import takes


@dataclass(frozen=True)
class Resolved:
    """A recipe beside its components, whose arguments are checked. No data has been read."""

    recipe: Recipe
    model: Bound
    data: Bound | None
    task: Bound | None
    losses: dict[str, Bound]
    hooks: list[Bound]
    augment: list[Bound]
    logger: Callable[..., Any] | None = None

    def build_task(self, spec: DataSpec) -> FullTask:
        given = spec if self.data else None
        return components.build_task(self.task, self.losses, given, self.recipe.run.batch_size)


def resolve(recipe: Recipe) -> Resolved:
    """All that training needs. What is wrong with any component is reported together."""
    problems = Problems()
    logger = None
    with problems.collect():
        resolved = resolve_components(recipe)
    with problems.collect():
        _, defaults = optimizers.read_rules(recipe.optimizer)
    with problems.collect():
        logger = read_logger(recipe.log.logger) if recipe.log.logger else None
    if recipe.run.steps is None and recipe.run.epochs is None:
        problems.add(
            "run.steps", "is required to train. Add steps = 1000, or epochs = 10, to [run]."
        )
    problems.raise_any()
    if recipe.log.tensorboard:
        notices.import_extra("tensorboardX", "log.tensorboard")
    for name, target in recipe.targets.items():
        defaults |= {f"targets.{name}.{k}": v for k, v in schema.TARGET_KEYS[target.kind].items()}
    metric = (recipe.eval.metric or "").removeprefix("eval/") or (recipe.eval.patience and "loss")
    recipe = resolved.recipe.with_defaults(defaults).with_values({"eval.metric": metric})
    return replace(resolved, recipe=recipe, logger=logger)


def resolve_model(recipe: Recipe) -> tuple[Recipe, Bound, dict[str, Any]]:
    """The recipe with [model] filled in, the model, and its wishes for the other tables."""
    factory = components.find("model", recipe.model.kind)
    if isinstance(factory, Pinned):
        pinned = factory.pinned_arguments(recipe.model.arguments)
        recipe = recipe.with_values({f"model.{key}": value for key, value in pinned.items()})
    wishes = components.defaults_from(factory, recipe.model)
    recipe = recipe.with_defaults({k: v for k, v in wishes.items() if k.startswith("model.")})
    model = components.read_model(recipe.model)
    return recipe.with_defaults(model.defaults), model, wishes


def resolve_components(recipe: Recipe) -> Resolved:
    """The model, the data and the task, each of which may bring defaults for the others."""
    problems = Problems()
    wishes: dict[str, Any] = {}
    with problems.collect():
        recipe, model, wishes = resolve_model(recipe)
    with problems.collect():
        if recipe.task.kind:
            wishes |= components.defaults_from(
                components.find("task", recipe.task.kind), recipe.task
            )
    with problems.collect():
        recipe = recipe.with_defaults(_data_defaults(recipe, wishes))
        data = components.read_data(recipe)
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
    return Resolved(recipe.with_defaults(defaults), model, data, task, losses, hooks, augment)


def _data_defaults(recipe: Recipe, wishes: dict[str, Any]) -> dict[str, Any]:
    if (data := recipe.data) is None:
        return {}
    kind = data.kind or components.guess_data_kind(data, wishes.get("data.kind"))
    factory = components.find("data", kind)
    defaults = {"data.kind": kind, "data.holdout": 0.2, "data.split": "random"}
    if components.is_data_kind(factory):  # A plain source's keys may mean anything.
        keys = [f"data.{name}" for name in parameters_of(factory)]
        defaults |= components.defaults_from(factory, data)
        defaults |= {key: wishes[key] for key in keys if key in wishes}
    if recipe.losses:
        defaults.pop("task.kind", None)
    return defaults | ({"data.holdout": None} if data.eval_path else {})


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
    resolved: Resolved, stored: DataSchema | None, inherited: Inherited | None = None
) -> tuple[Recipe, Dataset, FullTask]:
    """The data, the task built for it, and the recipe, whose task the label may have decided."""
    recipe = resolved.recipe
    bound = resolved.task
    settings = resolved.recipe.data
    if resolved.data is None or settings is None:
        if bound is None or not makes_own_data(bound):
            raise RecipeError('data: is required to train. Add [data] with path = "...".')
        task = resolved.build_task(DataSpec({}))
        count = task.episodes if task.evaluates else 0
        spec = task.own.spec if isinstance(task.own, HasSpec) else None
        heldout = Episodes(0, count) or None
        test = Episodes(count, count) or None
        return recipe, Dataset(None, heldout, DataSchema(spec or DataSpec({})), test=test), task
    label = bound.factory.label if bound and isinstance(bound.factory, HasLabel) else None
    model = resolved.model.factory
    request = DataRequest(
        **settings.model_dump(include={*schema.Data.model_fields} - {"kind"}, exclude_none=True),
        label=label,
        scale_label=not (bound or resolved.losses) or label is not None,
        # What a function will build cannot be known before it has the data's form.
        takes_ids=inspect.isclass(model) and takes(model, "ids"),
        takes_words=inspect.isclass(model) and takes(model, "words"),
        ignored_label=bound.arguments.get("ignore_label") if bound and label else None,
        schema=stored,
        inherited=inherited,
    )
    data = components.build_data(resolved.data).open(request)
    if bound or resolved.losses:
        return recipe, data, resolved.build_task(data.schema.spec)
    y = data.schema.spec.example.get("y")
    kind = "classification" if y is not None and y.dtype.kind in "iub" else "regression"
    notices.say(f'Going by the label, task.kind = "{kind}".')
    # Once more, now that the data can be checked against what the task needs of it.
    return open_data(resolve_components(recipe.with_values({"task.kind": kind})), stored, inherited)


def settle(recipe: Recipe, data: Dataset, task: FullTask) -> tuple[Recipe, int]:
    """The recipe with the defaults that depend on the data and the task, and its steps."""
    run = recipe.run
    if not (steps := run.steps):
        if data.stream:
            raise RecipeError("run.epochs: a stream has no length. Give run.steps.")
        if data.train is None or run.epochs is None:
            raise RecipeError("run.epochs: this task has no data to pass over. Give run.steps.")
        examples = run.epochs * (data.epoch or len(data.train))
        steps = max(math.ceil(round(examples / run.batch_size, 6)), 1)
        if steps >= 2**31:
            raise RecipeError(f"run.epochs: that is {steps:,} steps, and the limit is 2**31 - 1.")
    lengths = {f"{key}.steps": steps for key, s in recipe.schedules.items() if s.kind in ENDING}
    if any(target.final_decay is not None for target in recipe.targets.values()):
        lengths["optimizer.schedule.steps"] = steps  # That decay runs over the schedule's length.
    mode = task.modes.get(recipe.eval.metric or "")
    return recipe.with_defaults({**lengths, "eval.mode": mode}), steps
