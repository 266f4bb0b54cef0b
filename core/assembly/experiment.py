"""A whole recipe as objects, checked before anything is allocated or written."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError, listing
from trainer.core import machine, notices
from trainer.core.assembly import components, optimizers, plugins
from trainer.core.assembly.arguments import Bound
from trainer.core.data.request import DataKind
from trainer.core.journal import Goal
from trainer.core.names import Parameter, select
from trainer.core.sharding import Layout
from trainer.core.source import Dataset, Fitted
from trainer.core.step import Learner
from trainer.core.targets import Target
from trainer.core.task import Task

_DEFAULT_DECAY = 0.999
# Averaging a table with more values than this costs more than a typical step.
_LARGE_TABLE = 2**20


@dataclass(frozen=True)
class Parts:
    """A recipe's components with their arguments checked. No data has been read."""

    recipe: schema.Recipe
    model: Bound
    data: DataKind | None
    task: Task | None
    rules: list[optimizers.Rule]
    logger: Callable[..., Any] | None


@dataclass(frozen=True)
class Experiment:
    """A run that is ready to compile.

    Attributes:
        recipe: The resolved recipe, with every default filled in.
        counted: The number of parameters, as `count-params` gives it.
    """

    recipe: schema.Recipe
    data: Dataset
    learner: Learner
    layout: Layout
    steps: int
    counted: int
    logger: Callable[..., Any] | None

    @property
    def facts(self) -> dict[str, Any]:
        """What a run folder records, so that some commands need not run the model's code."""
        learnable = [p for p in self.learner.network.parameters if p.learnable]
        parameters = {p.name: {"names": list(p.names), "shape": list(p.shape)} for p in learnable}
        return {"steps": self.steps, "counted": self.counted, "parameters": parameters}


def check(recipe: schema.Recipe) -> Parts:
    """Find the components and check their arguments, reporting all errors together."""
    recipe = recipe.model_copy(deep=True)
    problems, rules, logger = Problems(), [], None
    model, data, task = components.read_all(recipe, problems)
    with problems.collect():
        rules = optimizers.read_rules(recipe.optimizer)
    with problems.collect():
        logger = plugins.resolve(recipe.log.logger, "log.logger") if recipe.log.logger else None
        if logger is not None and not callable(logger):
            problems.add("log.logger", "must name a function that takes a record, or a class.")
    if recipe.run.steps is None and recipe.run.epochs is None:
        problems.add(
            "run.steps", "is required to train. Add steps = 1000, or epochs = 10, to [run]."
        )
    problems.raise_any()
    if recipe.log.tensorboard:
        notices.import_extra("tensorboardX", "log.tensorboard")
    for target in recipe.targets.values():
        if target.kind == "ema":
            target.decay = _DEFAULT_DECAY if target.decay is None else target.decay
            target.every, target.warmup = target.every or 1, bool(target.warmup)
    recipe.eval.metric = recipe.eval.metric and recipe.eval.metric.removeprefix("eval/")
    if recipe.eval.patience and not recipe.eval.metric:
        recipe.eval.metric = "loss"
    return Parts(recipe, model, data, task, rules, logger)


def assemble(parts: Parts, fitted: Fitted | None = None) -> Experiment:
    """Open the data, trace the model and set up its optimizer. A resumed run gives `fitted`."""
    recipe = parts.recipe
    layout = Layout(machine.find_devices(recipe.devices), recipe.devices.sharding == "fsdp")
    _check_batch(recipe.run, len(layout.devices))
    data, task = open_data(parts.recipe, parts.model, parts.data, parts.task, fitted)
    steps = _count_steps(recipe.run, data)
    for schedule in schedules(recipe).values():
        if schedule.kind not in ("constant", "inverse_sqrt"):
            schedule.steps = schedule.steps or steps
    network = components.build_network(parts.model, data.fitted.spec, recipe.run.precision)

    problems = Problems()
    learnable = [p for p in network.parameters if p.learnable]
    frozen: set[str] = set()
    with problems.collect():
        frozen = select(learnable, recipe.params.freeze, "params.freeze")
    with problems.collect():
        uncounted = frozen | select(learnable, recipe.params.exclude, "params.exclude")
    with problems.collect():
        optimizer = optimizers.build_optimizer(
            recipe.optimizer, parts.rules, network.parameters, frozen
        )
    with problems.collect():
        targets = dict(_targets(recipe, network.parameters, frozen))
    with problems.collect():
        _check_evaluation(recipe.eval, data, task)
    problems.raise_any()

    skip = recipe.run.on_nonfinite == "skip"
    learner = Learner(
        network, task, optimizer, targets, recipe.run.microbatches, skip, layout.spread
    )
    counted = sum(p.size for p in learnable if p.name not in uncounted)
    return Experiment(recipe, data, learner, layout, steps, counted, parts.logger)


def open_data(
    recipe: schema.Recipe,
    model: Bound,
    kind: DataKind | None,
    task: Task | None,
    fitted: Fitted | None,
) -> tuple[Dataset, Task]:
    """The data, and the task attached to it, which the label decides if the recipe did not."""
    data = task.dataset(recipe.run.batch_size) if task else None
    if data and kind:
        raise RecipeError(f"data: the {recipe.task.kind} task makes its own. Remove [data].")
    if data is None:
        if kind is None:
            raise RecipeError('data: is required to train. Add [data] with path = "...".')
        data = kind.open(components.data_request(recipe, model, task, fitted))
    if task is None:
        label = data.fitted.spec.example.get("y")
        is_class = label is not None and label.dtype.kind in "iub"
        recipe.task.kind = "classification" if is_class else "regression"
        notices.say(f'Going by the label, task.kind = "{recipe.task.kind}".')
        task = components.read_task(recipe)
        assert task is not None
        # Once more, now that the data can be checked against what the task needs of it.
        return open_data(recipe, model, kind, task, fitted)
    task.attach(data.fitted)
    return data, task


def schedules(recipe: schema.Recipe) -> dict[str, schema.Schedule]:
    """The schedules that the recipe writes out, by their table's key."""
    rules: dict[str, schema.Rule] = {"optimizer": recipe.optimizer}
    rules |= {f"optimizer.groups.{i}": group for i, group in enumerate(recipe.optimizer.groups)}
    return {key: rule.schedule for key, rule in rules.items() if rule.schedule}


def goal_of(recipe: schema.Recipe) -> Goal | None:
    settings = recipe.eval
    return (
        Goal(settings.metric, settings.mode, settings.patience)
        if settings.metric and settings.mode
        else None
    )


def eval_batch_size(recipe: schema.Recipe) -> int:
    return recipe.eval.batch_size or recipe.run.batch_size // recipe.run.microbatches


def _check_batch(run: schema.Run, devices: int) -> None:
    unit = run.microbatches * devices
    if run.batch_size % unit:
        each = f" in each of {run.microbatches} micro-batches" if run.microbatches > 1 else ""
        raise RecipeError(
            f"run.batch_size: {run.batch_size} does not divide among {devices} devices{each}. "
            f"Use a multiple of {unit}, such as {math.ceil(run.batch_size / unit) * unit}, "
            "or set devices.count."
        )


def _count_steps(run: schema.Run, data: Dataset) -> int:
    if run.steps:
        return run.steps
    if data.train is None or run.epochs is None:
        raise RecipeError("run.epochs: this task has no data to pass over. Give run.steps.")
    steps = math.ceil(round(run.epochs * (data.epoch or len(data.train)) / run.batch_size, 6))
    if steps >= 2**31:
        raise RecipeError(f"run.epochs: that is {steps:,} steps, and the limit is 2**31 - 1.")
    return max(steps, 1)


def _targets(
    recipe: schema.Recipe, parameters: list[Parameter], frozen: set[str]
) -> Iterator[tuple[str, Target]]:
    for name, settings in recipe.targets.items():
        # A frozen weight never moves, so a copy of it would only take memory.
        live = frozen | select(parameters, settings.exclude, f"targets.{name}.exclude")
        copied = [p for p in parameters if p.name not in live]
        target = Target(
            tuple(p.name for p in copied),
            settings.every or 1,
            settings.decay,
            bool(settings.warmup),
        )
        for table in copied:
            if table.role == "table" and table.size > _LARGE_TABLE and target.every == 1:
                notices.warn(
                    f"targets.{name} reads and writes all of {table.name} "
                    f"({notices.size_text(table.bytes)}) on every step, while the optimizer "
                    "touches only a batch's rows. "
                    f'Set every = 100, or exclude = ["{table.name}"].'
                )
        yield name, target


def _check_evaluation(settings: schema.Eval, data: Dataset, task: Task) -> None:
    if settings.metric is None:
        return
    if data.heldout is None:
        raise RecipeError(
            "eval.metric: there is no held-out data. Set data.holdout or data.eval_path."
        )
    if settings.metric in task.modes:
        settings.mode = settings.mode or task.modes[settings.metric]  # type: ignore[assignment]
    elif task.knows_its_metrics:
        raise RecipeError(
            f"eval.metric: this task has no {settings.metric!r}. It has: {listing(task.modes)}."
        )
    elif settings.mode is None:
        raise RecipeError(
            f'eval.mode: is required for the metric {settings.metric!r}: "min" or "max".'
        )
