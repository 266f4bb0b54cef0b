"""From [[schedules]] to Curves, each beside the table and the argument that follows it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError
from trainer.config.overrides import numbered, value_at
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.arguments import Bound, bind, parameters_of
from trainer.core.engine.learner.curves import Curve

_SCHEDULED = re.compile(
    r"(optimizer(\.groups\.\d+)?|task|(losses|augment)\.\d+)\.\w+"
    r"|targets\.[\w-]+\.decay|data\.sources\.\d+\.weight"
)


def read_curves(recipe: schema.Recipe) -> dict[str, Curve]:
    """By their keys, in which a loss or a source is numbered even if the recipe names it."""
    problems = Problems()
    curves: dict[str, Curve] = {}
    for index, table in enumerate(recipe.schedules or ()):
        with problems.collect():
            key = _numbered(recipe, table.key, f"schedules.{index}.key")
            if key in curves:
                raise RecipeError(f"schedules.{index}.key: {table.key} has a schedule already.")
            curves[key] = _curve(table, f"schedules.{index}")
            schedule = recipe.optimizer.schedule
            if key.endswith(".learning_rate") and schedule and schedule.cooldown:
                curves[key] = replace(curves[key], level_from=schedule.cooldown[0])
    problems.raise_any()
    return curves


def of_table(curves: Mapping[str, Curve], table: str) -> dict[str, Curve]:
    parts = {key.rpartition("."): curve for key, curve in curves.items()}
    return {name: curve for (home, _, name), curve in parts.items() if home == table}


def following(bound: Bound, curves: Mapping[str, Curve]) -> Bound:
    """The component with these curves in place of those arguments, which must be floats."""
    for name, curve in curves.items():
        if not isinstance(bound.arguments.get(name), float):
            raise RecipeError(f"schedules: {curve.key} is not a float, so it cannot follow one.")
    return replace(bound, arguments=bound.arguments | dict(curves))


def own_function(kind: str, arguments: Mapping[str, object], key: str, offered: str) -> Bound:
    """A user's function of the step, which may ask for one more thing that is `offered`."""
    function = plugins.resolve(kind, f"{key}.kind")
    if not (callable(function) and parameters_of(function)):
        raise RecipeError(f"{key}.kind: must name a function of (step, ...).")
    return bind(function, arguments, key, supplied=[next(iter(parameters_of(function))), offered])


def _curve(table: schema.Curve, key: str) -> Curve:
    if ":" in table.kind:
        bound = own_function(table.kind, table.arguments, key, "points")
        points = {"points": table.points} if table.points and bound.asks_for("points") else {}
        return Curve(
            table.key, (), function=replace(bound, arguments=bound.arguments | points).partial
        )
    if not table.points:
        raise RecipeError(f"{key}.points: is required, such as [[0, 0.1], [500, 0]].")
    return Curve(table.key, [(step, float(value)) for step, value in table.points], table.kind)


def _numbered(recipe: schema.Recipe, key: str, where: str) -> str:
    tables = recipe.as_dict()
    found = numbered(tables, key)
    *parents, _ = found.split(".")
    try:
        value_at(tables, parents)
    except (LookupError, TypeError, ValueError):
        raise RecipeError(f"{where}: the recipe has no table {'.'.join(parents)}.") from None
    if not _SCHEDULED.fullmatch(found):
        raise RecipeError(
            f"{where}: {key} cannot follow a schedule. A float of the optimizer, a group, "
            "the task, a loss or an augmentation can, as can a target's decay and a "
            "source's weight."
        )
    return found
