"""From [targets] to Targets."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from trainer.config import schema
from trainer.config.errors import RecipeError
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.curves import of_table, read_curves
from trainer.core.engine.host import notices
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.learner.targets import Target, ema_rate, power_rate
from trainer.core.engine.parameters.names import select
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.sparse.lazy_ema import LazyTarget

# Averaging all of a table with more values than this costs more than a typical step.
_LARGE_TABLE = 2**20
# For each kind, from its table and the schedule's length: how often it moves, and at what rate.
_MOTIONS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "ema": lambda t, length: (t.every, ema_rate(t.decay, t.final_decay, length, t.warmup, t.every)),
    "periodic": lambda t, length: (t.every, None),
    "power": lambda t, length: (1, power_rate(t.width)),
    "frozen": lambda t, length: (None, None),
}


def build_teachers(recipe: schema.Recipe, spec: DataSpec, hardware: Hardware) -> dict[str, Network]:
    """The networks of the targets that have a model of their own."""
    return {
        name: components.build_network(
            components.read_model(target.model, f"targets.{name}.model"),
            replace(spec, outputs=target.outputs or spec.outputs),
            recipe.run.precision,
            hardware=hardware,
        )
        for name, target in recipe.targets.items()
        if target.model
    }


def build_targets(
    recipe: schema.Recipe, model_and_task: ModelAndTask, frozen: set[str], by_rows: Collection[str]
) -> dict[str, Target]:
    """The tables `by_rows` are averaged lazily."""
    targets = {}
    curves = read_curves(recipe)
    length = recipe.optimizer.schedule and recipe.optimizer.schedule.steps
    for name, settings in recipe.targets.items():
        key = f"targets.{name}"
        teacher = model_and_task.teachers.get(name)
        if teacher and (settings.include or settings.exclude):
            raise RecipeError(
                f"{key}: a model of its own is copied whole, so it takes no include or exclude."
            )
        parameters = (teacher or model_and_task.network).parameters
        names = select(parameters, settings.include or [""], f"{key}.include")
        names -= select(parameters, settings.exclude, f"{key}.exclude")
        if not (
            settings.path or teacher
        ):  # A frozen weight never moves, so a copy would only take memory.
            names -= frozen
        copied = [p for p in parameters if p.name in names]
        every, rate = _MOTIONS[settings.kind](
            settings.model_copy(update=of_table(curves, key)), length
        )
        lazy = tuple(p.name for p in copied if rate and p.name in by_rows)
        kind = partial(LazyTarget, tables=lazy) if lazy else Target
        targets[name] = kind(tuple(p.name for p in copied), every, rate, teacher)
        for table in copied if every == 1 else ():
            if table.role == "table" and table.size > _LARGE_TABLE and table.name not in lazy:
                notices.warn(
                    f"{key} reads and writes all of {table.name} "
                    f"({notices.size_text(table.bytes)}) "
                    f'on every step. Set every = 100, or exclude = ["{table.name}"].'
                )
    return targets
