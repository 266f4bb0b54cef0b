"""Frozen targets whose weights, and perhaps whose form, come from another run or from a file."""

from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.assembly.experiment import Experiment
from trainer.core.host import notices
from trainer.core.protocols.model import HostWeights
from trainer.core.runs.stored import StoredRun, read_source


def teacher_runs(recipe: schema.Recipe) -> dict[str, StoredRun]:
    paths = {name: t.path for name, t in recipe.targets.items() if t.path and Path(t.path).is_dir()}
    try:
        return {name: StoredRun.open(path) for name, path in paths.items()}
    except InputError as error:
        raise RecipeError(f"targets: {error}") from None


def with_teachers(recipe: schema.Recipe) -> schema.Recipe:
    """The recipe with each teacher's [model] written out, so that it needs no other run."""
    for name, run in teacher_runs(recipe).items():
        form = {
            "model": run.recipe_at(run.step_of(None)).as_dict()["model"],
            "outputs": run.data_schema.spec.outputs,
        }
        recipe = recipe.with_defaults(
            {f"targets.{name}.{key}": value for key, value in form.items()}
        )
    return recipe


def teachers_weights(experiment: Experiment) -> dict[str, HostWeights]:
    found = {}
    for name, settings in experiment.recipe.targets.items():
        if settings.path:
            target, lora = experiment.learner.targets[name], experiment.recipe.lora
            offered = read_source(settings, f"targets.{name}", None if target.network else lora)
            wanted = [
                p
                for p in (target.network or experiment.network).parameters
                if p.name in target.names
            ]
            if unlike := [
                p.name for p in wanted if getattr(offered.get(p.name), "shape", None) != p.shape
            ]:
                raise RecipeError(
                    f"targets.{name}.path: {listing(unlike, 5)} is absent there, or of another "
                    "shape. A teacher must take this run's data. If its form is its own, "
                    f"describe that under [targets.{name}.model]."
                )
            found[name] = {p.name: offered[p.name].astype(p.dtype, copy=False) for p in wanted}
    for name, run in teacher_runs(experiment.recipe).items():
        if _inputs(run.data_schema.encoder) != _inputs(experiment.data.schema.encoder):
            notices.warn(
                f"targets.{name}: its run encoded the data in another way than this one does."
            )
    return found


def _inputs(encoder: Any) -> list[Any]:
    table = encoder.get("encoder", {})
    return [
        table.get("numeric"),
        table.get("categorical"),
        encoder.get("alphabet"),
        encoder.get("definition"),
    ]
