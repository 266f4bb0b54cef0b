"""First weights that come from elsewhere: a pretrained model, another run or a safetensors file."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.assembly.experiment import Experiment
from trainer.core.host import notices
from trainer.core.parameters.lora import is_adapter
from trainer.core.parameters.names import Parameter, select
from trainer.core.protocols.data import Inherited
from trainer.core.protocols.model import HostWeights, Pretrained
from trainer.core.runs.stored import StoredRun, read_source
from trainer.core.runs.teachers import teacher_runs


def first_weights(experiment: Experiment) -> HostWeights:
    """The arrays to use in place of random ones, in the model's dtypes. Reports what it found."""
    recipe, model = experiment.recipe, experiment.model.factory
    parameters = experiment.network.parameters
    loaded: HostWeights = {}
    if isinstance(model, Pretrained) and (own := model.pretrained_weights(recipe.model.arguments)):
        source = recipe.model.arguments.get("pretrained", recipe.model.kind)
        loaded |= _take(
            own, [p for p in parameters if not is_adapter(p.name)], source, "model.pretrained"
        )
    if settings := recipe.warm_start:
        names = {p.name for p in parameters}
        if settings.include:
            names = select(parameters, settings.include, "warm_start.include")
        names -= select(parameters, settings.exclude, "warm_start.exclude")
        wanted = [p for p in parameters if p.name in names]
        offered = _renamed(read_source(settings, "warm_start", recipe.lora), settings.rename or {})
        loaded |= _take(offered, wanted, settings.path, "warm_start")
    return loaded


def inherited_encoder(recipe: schema.Recipe) -> Inherited | None:
    """The encoder that the weights of [warm_start], or else of a teacher, were trained with."""
    settings = recipe.warm_start
    if not (settings and Path(settings.path).is_dir()):
        teachers = list(teacher_runs(recipe).values())
        return Inherited(teachers[0].data_schema.encoder, whole=False) if teachers else None
    if settings.encoder is False:
        return None
    try:
        encoder = StoredRun.open(settings.path).data_schema.encoder
    except InputError as error:
        raise RecipeError(f"warm_start.path: {error}") from None
    return Inherited(encoder, whole=not (settings.include or settings.exclude))


def _renamed(offered: HostWeights, rules: Mapping[str, str]) -> HostWeights:
    """The weights under new names, by each regex and its replacement in turn."""
    names = {name: name for name in offered}
    for pattern, replacement in rules.items():
        if not any(
            Parameter((name,), (), np.dtype("f")).matches(pattern) for name in names.values()
        ):
            raise RecipeError(
                f"warm_start.rename: '{pattern}' matches none of {listing(names.values(), 6)}."
            )
        try:
            names = {old: re.sub(pattern, replacement, new) for old, new in names.items()}
        except (re.error, IndexError) as error:
            raise RecipeError(
                f"warm_start.rename: '{replacement}' cannot be used: {error}."
            ) from None
    for name, count in Counter(names.values()).most_common(1):
        if count > 1:
            raise RecipeError(f"warm_start.rename: {count} arrays would all be called {name}.")
    return {new: offered[old] for old, new in names.items()}


def _take(offered: HostWeights, wanted: list[Parameter], source: str, key: str) -> HostWeights:
    found = {p: name for p in wanted for name in reversed(p.names) if name in offered}
    if unlike := [
        f"{p.name} is {offered[name].shape} there and {p.shape} here"
        for p, name in found.items()
        if offered[name].shape != p.shape
    ]:
        raise RecipeError(f"{key}: {listing(unlike, 5)}. Leave them out with warm_start.exclude.")
    if not found:
        raise RecipeError(
            f"{key}: {source} has none of the weights wanted. It has: {listing(offered, 6)}."
        )
    groups = {
        "loaded": [p.name for p in found],
        "missing, left random": [p.name for p in wanted if p not in found],
        "unused": [name for name in offered if name not in found.values()],
    }
    lines = [
        f"  {len(names)} {what}"
        + (f": {listing(names, 3 if len(names) > 8 else 8)}" if names else "")
        for what, names in groups.items()
    ]
    notices.say("\n".join([f"First weights from {source}:", *lines]))
    return {p.name: offered[name].astype(p.dtype, copy=False) for p, name in found.items()}
