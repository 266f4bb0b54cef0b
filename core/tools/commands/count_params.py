"""`count-params`: how many parameters a model trains, from shapes alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flax import nnx

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.places import user_path
from trainer.config.recipe import find_recipe, in_recipe, overridden, read_recipe
from trainer.config.secrets import check_expanded
from trainer.core.engine.assembly import components, resolve
from trainer.core.engine.parameters.adapters.nnx import describe
from trainer.core.engine.parameters.counting import Count, count
from trainer.core.engine.parameters.network import adapter_for
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.restoring.teachers import inherited_encoder
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.stored import StoredRun


def count_params(
    source: Any,
    scope: str | None = None,
    exclude: str | Iterable[str] = (),
    set: Overrides | None = None,
) -> Count:
    """Count the trainable parameters of a recipe, a run or a live model, allocating none.

    Args:
        scope: Count only under this path, such as "blocks/0".
        exclude: Regexes for names to leave out, beside the recipe's `params.exclude`.
        set: Overrides for the recipe.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    if adapter := adapter_for(source):
        # NNX's adapter would change the user's own module.
        found = (
            describe(source).values()
            if isinstance(source, nnx.Module)
            else adapter(source, None).parameters
        )
        return count(sorted(found, key=lambda p: p.name), schema.Params(), scope, exclude)
    if _is_run(user_path(source)):
        return _count_run(StoredRun.open(source), scope, exclude, parse_overrides(set))
    path = find_recipe(source)
    recipe = read_recipe(path, parse_overrides(set))
    with in_recipe(path):
        check_expanded(recipe.model.arguments, "model")
        _, model, _ = resolve.resolve_model(recipe)
        spec = _spec(recipe) if components.needs_data(model) else None
        parameters = components.build_network(model, spec, lora=recipe.lora).parameters
        return count(parameters, recipe.params, scope, exclude, recipe.lora)


def _count_run(
    run: StoredRun, scope: str | None, exclude: list[str], overrides: dict[str, Any]
) -> Count:
    """From what the run has recorded, so that none of its code is executed."""
    with in_recipe(run.source):
        recipe = overridden(run.stored_recipe, overrides) if overrides else run.stored_recipe
        if all(key.startswith("params.") for key in overrides):
            parameters = run.parameters
        elif run.needs_of_trust(run.recipe_text):
            raise InputError(
                f"--set {next(iter(overrides))}: counting a run executes none of its code, so only "
                f"[params] can change. To execute it, count its recipe: {run.source}"
            )
        else:
            _, model, _ = resolve.resolve_model(recipe)
            spec = run.data_schema.spec
            parameters = components.build_network(model, spec, lora=recipe.lora).parameters
        return count(parameters, recipe.params, scope, exclude, recipe.lora)


def _is_run(path: Path) -> bool:
    return RunFolder(path).exists or path.absolute().parent.name == "checkpoints"


def _spec(recipe: schema.Recipe) -> DataSpec | None:
    resolved = resolve.resolve_components(recipe)
    has_data = resolved.data or resolve.makes_own_data(resolved.task)
    if not has_data:
        return None
    return resolve.open_data(resolved, None, inherited_encoder(recipe))[1].schema.spec
