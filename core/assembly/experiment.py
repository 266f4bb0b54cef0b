"""A whole recipe as objects, checked before anything is allocated or written."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError
from trainer.core.assembly import components, optimizers
from trainer.core.assembly.arguments import Bound
from trainer.core.assembly.resolve import Resolved, open_data, settle
from trainer.core.devices import machine
from trainer.core.devices.sharding import Layout
from trainer.core.host import notices
from trainer.core.learner.step import Learner
from trainer.core.learner.targets import Target
from trainer.core.loop.progress import Goal
from trainer.core.parameters.names import Parameter, select
from trainer.core.protocols.data import DataSchema, Dataset, Inherited
from trainer.core.storage.formats import FORMAT

# Averaging a table with more values than this costs more than a typical step.
_LARGE_TABLE = 2**20


@dataclass(frozen=True)
class Experiment:
    """A run that is ready to compile.

    Attributes:
        recipe: The resolved recipe, with every default filled in.
        counted: The number of parameters, as `count-params` gives it.
    """

    recipe: schema.Recipe
    model: Bound
    data: Dataset
    learner: Learner
    layout: Layout
    steps: int
    counted: int
    logger: Callable[..., Any] | None

    @property
    def metadata(self) -> dict[str, Any]:
        """What a run folder records, so that some commands need not run the model's code."""
        learnable = [p for p in self.learner.network.parameters if p.learnable]
        parameters = {p.name: {"names": list(p.names), "shape": list(p.shape)} for p in learnable}
        return {"steps": self.steps, "counted": self.counted, "parameters": parameters}


def assemble(
    resolved: Resolved,
    stored: DataSchema | None = None,
    inherited: Inherited | None = None,
    began: int = FORMAT,
) -> Experiment:
    """Open the data, trace the model and set up its optimizer.

    A resumed run gives its `stored` schema, and the format in which it `began`.
    """
    layout = machine.find_layout(resolved.recipe.devices)
    _check_batch(resolved.recipe.run, len(layout.devices))
    recipe, data, task = open_data(resolved, stored, inherited)
    recipe, steps = settle(recipe, data, task)
    network = components.build_network(resolved.model, data.schema.spec, recipe.run.precision)

    problems = Problems()
    learnable = [p for p in network.parameters if p.learnable]
    frozen: set[str] = set()
    with problems.collect():
        frozen = select(learnable, recipe.params.freeze, "params.freeze")
    with problems.collect():
        uncounted = frozen | select(learnable, recipe.params.exclude, "params.exclude")
    with problems.collect():
        optimizer = optimizers.build_optimizer(recipe.optimizer, network.parameters, frozen, began)
    with problems.collect():
        targets = dict(_targets(recipe, network.parameters, frozen))
    if recipe.eval.metric and data.heldout is None:
        problems.add(
            "eval.metric", "there is no held-out data. Set data.holdout or data.eval_path."
        )
    problems.raise_any()

    network.hold_statistics(frozen, recipe.params.freeze)
    if recipe.run.batch_size == recipe.run.microbatches and network.statistics:
        notices.warn(
            "Each micro-batch has one example, so BatchNorm normalizes it against itself alone, "
            "which leaves nothing of a dense layer's output. Raise run.batch_size, lower "
            "run.microbatches, or use LayerNorm."
        )
    skip = recipe.run.on_nonfinite == "skip"
    learner = Learner(
        network, task, optimizer, targets, recipe.run.microbatches, skip, layout.spread
    )
    counted = sum(p.size for p in learnable if p.name not in uncounted)
    return Experiment(
        recipe, resolved.model, data, learner, layout, steps, counted, resolved.logger
    )


def goal_of(recipe: schema.Recipe) -> Goal | None:
    settings = recipe.eval
    metric, mode = settings.metric, settings.mode
    return Goal(metric, mode, settings.patience) if metric and mode else None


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


def _targets(
    recipe: schema.Recipe, parameters: list[Parameter], frozen: set[str]
) -> Iterator[tuple[str, Target]]:
    for name, settings in recipe.targets.items():
        # A frozen weight never moves, so a copy of it would only take memory.
        live = frozen | select(parameters, settings.exclude, f"targets.{name}.exclude")
        copied = [p for p in parameters if p.name not in live]
        keys = settings.model_dump(include=set(schema.TARGET_KEYS[settings.kind]))
        target = Target(tuple(p.name for p in copied), **keys)
        for table in copied:
            if table.role == "table" and table.size > _LARGE_TABLE and target.every == 1:
                notices.warn(
                    f"targets.{name} reads and writes all of {table.name} "
                    f"({notices.size_text(table.bytes)}) on every step, while the optimizer "
                    "touches only a batch's rows. "
                    f'Set every = 100, or exclude = ["{table.name}"].'
                )
        yield name, target
