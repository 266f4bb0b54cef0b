"""First weights that come from elsewhere: a pretrained model, another run or a safetensors file."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError, listing
from trainer.config.places import user_path
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.carrying import say_groups, sort_arrays
from trainer.core.engine.assembly.encoding import check_inherited
from trainer.core.engine.assembly.experiment import Experiment, assemble
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.built_in import built_in
from trainer.core.engine.host import hub
from trainer.core.engine.host import notices
from trainer.core.engine.host.tensors import Tensor, metadata_of, open_safetensors
from trainer.core.engine.parameters.lora import SCALE, A, is_adapter, merged, scale_of
from trainer.core.engine.parameters.names import Parameter, select
from trainer.core.engine.protocols.data import Inherited
from trainer.core.engine.protocols.model import HostWeights, Pretrained
from trainer.core.engine.storage.stored import StoredRun, is_run, lora_scale_in
from trainer.core.engine.storage.stores import store_at


def first_weights(experiment: Experiment) -> dict[str, HostWeights]:
    """Those that are not drawn at random, for "model" and for teachers."""
    found = {"model": _models_weights(experiment), **teachers_weights(experiment)}
    return {name: weights for name, weights in found.items() if weights}


def _models_weights(experiment: Experiment) -> HostWeights:
    """The arrays to use in place of random ones, in the model's dtypes. Reports what it found."""
    recipe = experiment.recipe
    model = experiment.model.factory
    parameters = experiment.network.parameters
    loaded: HostWeights = {}
    if isinstance(model, Pretrained) and (own := model.pretrained_weights(recipe.model.arguments)):
        source = recipe.model.arguments.get("pretrained", recipe.model.kind)
        wanted = [p for p in parameters if not is_adapter(p.name)]
        own = _without_other_heads(own, wanted, experiment.data.schema.spec.outputs)
        loaded |= _take(own, wanted, source, "model.pretrained")
    if settings := recipe.warm_start:
        names = {p.name for p in parameters}
        if settings.include:
            names = select(parameters, settings.include, "warm_start.include")
        names -= select(parameters, settings.exclude, "warm_start.exclude")
        wanted = [p for p in parameters if p.name in names]
        stored = _read_source(settings, "warm_start", recipe.lora)
        origins = _renamed(stored, settings.rename or {})
        offered = _from_pytorch({new: stored[old] for new, old in origins.items()}, origins, wanted)
        loaded |= _take(offered, wanted, settings.path, "warm_start")
    return loaded


def left_random(experiment: Experiment) -> set[str]:
    """The parameters that a pretrained model or a warm start does not have."""
    if not experiment.frozen:
        return set()
    with notices.hushed():
        loaded = _models_weights(experiment)
    return experiment.frozen - loaded.keys() if loaded else set()


def training_too(experiment: Experiment, names: Collection[str]) -> Experiment:
    """The experiment, in which [lora] no longer freezes these parameters that are partly random."""
    recipe = experiment.recipe
    if not (idle := sorted(experiment.frozen.intersection(names))):
        return experiment
    frozen = select(experiment.network.parameters, recipe.params.freeze, "params.freeze")
    if not recipe.lora or frozen.intersection(idle):
        raise RecipeError(
            f"params.freeze: {listing(sorted(frozen.intersection(idle)), 4)} would stay as drawn "
            "at random, being neither loaded nor trained. Leave those out of params.freeze."
        )
    notices.say(f"lora.train: {listing(idle, 4)} will be trained too, not being loaded.")
    train = [*recipe.lora.train, *(f"^{re.escape(name)}$" for name in idle)]
    with notices.hushed():
        resolved = resolve(recipe.with_values({"lora.train": train}))
        return assemble(resolved, experiment.past, experiment.layout)


def _without_other_heads(
    offered: HostWeights, wanted: list[Parameter], outputs: int | None
) -> HostWeights:
    """A head for another number of classes is drawn anew."""
    heads = {p.name: p.shape for p in wanted if p.shape[:1] == (outputs,)}
    return {
        name: array
        for name, array in offered.items()
        if name not in heads or array.shape == heads[name] or array.shape[1:] != heads[name][1:]
    }


def inherited_encoder(recipe: schema.Recipe) -> Inherited | None:
    """The encoder that the weights of [warm_start], or else of a teacher, were trained with."""
    settings = recipe.warm_start
    if not (settings and is_run(settings.path)):
        teachers = list(_teacher_runs(recipe).values())
        return _taught_by(teachers[0]) if teachers else None
    if settings.encoder is False:
        return None
    try:
        before = StoredRun.open(settings.path).data_schema
    except InputError as error:
        raise RecipeError(f"warm_start.path: {error}") from None
    return Inherited(before.encoder, not (settings.include or settings.exclude), spec=before.spec)


def _taught_by(run: StoredRun) -> Inherited:
    return Inherited(run.data_schema.encoder, True, "teacher", spec=run.data_schema.spec)


def _teacher_runs(recipe: schema.Recipe) -> dict[str, StoredRun]:
    paths = {name: t.path for name, t in recipe.targets.items() if t.path and is_run(t.path)}
    try:
        return {name: StoredRun.open(path) for name, path in paths.items()}
    except InputError as error:
        raise RecipeError(f"targets: {error}") from None


def with_teachers(recipe: schema.Recipe, is_trained: bool | None = None) -> schema.Recipe:
    """The recipe with each teacher's [model] written out, so that it needs no other run.

    `is_trained` says whether its task starts from trained weights; by default, a warm start does.
    """
    for name, run in _teacher_runs(recipe).items():
        form = {
            "model": run.recipe_at(run.step_of(None)).as_dict()["model"],
            "outputs": run.data_schema.spec.outputs,
        }
        recipe = recipe.with_defaults(
            {f"targets.{name}.{key}": value for key, value in form.items()}
        )
    is_trained = bool(recipe.warm_start) if is_trained is None else is_trained
    return recipe.with_defaults(_reference_targets(recipe) if is_trained else {})


def _reference_targets(recipe: schema.Recipe) -> dict[str, Any]:
    """The targets with which a task remembers its first weights, where those have adapters.

    Otherwise it finds those weights by turning the adapters off.
    """
    if not (recipe.lora and recipe.task.kind):
        return {}
    # A scheduled key, such as GRPO's beta, may be absent or 0 at first.
    scheduled = {s.key: 1.0 for s in recipe.schedules or () if s.key.startswith("task.")}
    task = recipe.with_values(scheduled).task
    suggested = components.defaults_from(components.find("task", recipe.task.kind), task)
    return {key: value for key, value in suggested.items() if key.startswith("targets.")}


def teachers_weights(experiment: Experiment, known: Collection[str] = ()) -> dict[str, HostWeights]:
    found = {}
    runs = _teacher_runs(experiment.recipe)
    for name, settings in experiment.recipe.targets.items():
        if settings.path and name not in known:
            target = experiment.learner.targets[name]
            lora = experiment.recipe.lora
            offered = _read_source(settings, f"targets.{name}", None if target.network else lora)
            wanted = [
                p
                for p in (target.network or experiment.network).parameters
                if p.name in target.names
            ]
            if name in runs:
                offered = _for_this_data(experiment, name, runs[name], offered)
            if unlike := [
                p.name for p in wanted if getattr(offered.get(p.name), "shape", None) != p.shape
            ]:
                raise RecipeError(
                    f"targets.{name}.path: {listing(unlike, 5)} is absent there, or of another "
                    "shape. A teacher must take this run's data. If its form is its own, "
                    f"describe that under [targets.{name}.model]."
                )
            found[name] = {p.name: offered[p.name].astype(p.dtype, copy=False) for p in wanted}
        elif settings.model and name not in known:
            found[name] = _pretrained_teacher(experiment, name, settings.model)
    return found


def _for_this_data(
    experiment: Experiment, name: str, run: StoredRun, weights: HostWeights
) -> HostWeights:
    """A teacher's weights, checked to read this run's data, with zeros for any new categories."""
    table = experiment.recipe.targets[name].model
    network = experiment.learner.targets[name].network or experiment.network
    model = components.read_model(table, f"targets.{name}.model") if table else experiment.model
    before = run.data_schema.spec
    spec = replace(experiment.data.schema.spec, outputs=before.outputs)
    data = replace(experiment.data, schema=replace(experiment.data.schema, spec=spec))
    build = partial(components.build_network, model, hardware=experiment.layout.hardware)
    shapes = {p.name: p.shape for p in network.parameters}
    check_inherited(data, _taught_by(run), network, build, shapes)
    if before.vocabularies == spec.vocabularies:
        return weights
    stored = {name: array.shape for name, array in weights.items()}
    grown = sort_arrays(stored, shapes, {name: name for name in shapes}).grown
    added = {name: [(0, n) for n in np.subtract(shapes[name], stored[name])] for name in grown}
    return weights | {name: np.pad(np.asarray(weights[name]), added[name]) for name in grown}


def _pretrained_teacher(experiment: Experiment, name: str, table: schema.Model) -> HostWeights:
    key = f"targets.{name}.model.pretrained"
    model = components.find("model", table.kind)
    own = model.pretrained_weights(table.arguments) if isinstance(model, Pretrained) else None
    if not own:
        raise RecipeError(f"{key}: {table.kind} has no `pretrained_weights` to load.")
    wanted = experiment.learner.model_and_task.teachers[name].parameters
    own = _without_other_heads(own, wanted, experiment.data.schema.spec.outputs)
    loaded = _take(own, wanted, table.arguments["pretrained"], key)
    if lacking := [p.name for p in wanted if p.learnable and p.name not in loaded]:
        raise RecipeError(f"{key}: it has no {listing(lacking, 3)} that fits this run's data.")
    tokenizer = experiment.recipe.as_dict().get("data", {}).get("tokenizer")
    if tokenizer:
        try:
            with notices.hushed():
                theirs = built_in("tokenizer", "read")(str(hub.source_of(table.arguments)), None)
        except RecipeError as error:
            raise RecipeError(f"{key}: its tokenizer is needed to check the ids. {error}") from None
        identity = built_in("tokenizer", "identity")
        if identity(theirs) != identity(experiment.data.schema.encoder):
            raise RecipeError(
                f"{key}: its tokenizer gives other ids than data.tokenizer, which is {tokenizer}. "
                "Choose a teacher with the student's tokenizer, or name the teacher's there."
            )
    return loaded


def _read_source(
    settings: schema.WarmStart | schema.Target, key: str, lora: schema.Lora | None
) -> HostWeights:
    """The weights that the `path` and `weights` of the recipe's table `key` name.

    A run's adapters are merged in, unless the model that takes them has the same `lora`.
    """
    path = user_path(str(settings.path))
    try:
        if is_run(path):
            run = StoredRun.open(path)
            weights = run.weights(settings.weights)[1]
            return weights if run.recipe.lora == lora else merged(weights, run.lora_scale)
        if settings.weights:
            raise InputError("`weights` chooses among a run's, but this path is a file.")
        path = store_at(path).local()
        weights = open_safetensors(path)
        if lora and _has_adapters_of(weights, path, lora):
            return weights
        return merged(weights, lora_scale_in(path, weights))
    except InputError as error:
        raise RecipeError(f"{key}.path: {error}") from None


def _has_adapters_of(weights: HostWeights, file: Path, lora: schema.Lora) -> bool:
    """Whether each adapter in the file is one that `lora` makes, of the same rank and scale."""
    scale = metadata_of(file).get(SCALE)
    layers = {
        n.removesuffix(A): a.shape for n, a in weights.items() if n.endswith(f"/{A}") or n == A
    }
    kernels = [Parameter((f"{n}kernel", f"{n}weight"), (), np.dtype("f")) for n in layers]
    return (
        (float(scale) == scale_of(lora) if scale else lora.alpha is not None)
        and all(shape[-1] == lora.rank for shape in layers.values())
        and all(any(map(kernel.matches, lora.match)) for kernel in kernels)
    )


def _from_pytorch(
    offered: HostWeights, origins: Mapping[str, str], wanted: list[Parameter]
) -> HostWeights:
    """Each `weight` that has been renamed to a `kernel`, with its axes in Flax's order.

    PyTorch puts the outputs first, except in GPT-2's layers, whose shapes then fit as they are.
    """
    shapes = {name: p.shape for p in wanted for name in p.names}
    names = [
        n for n in offered if n in shapes and n.endswith("kernel") and origins[n].endswith("weight")
    ]
    turned = {name: _outputs_last(offered[name]) for name in names if len(shapes[name]) > 1}
    if not turned or any(offered[n].shape == shapes[n] != turned[n].shape for n in turned):
        return offered
    notices.say(f"warm_start: transposed {len(turned)} kernel(s) from PyTorch's layout.")
    return offered | turned


def _outputs_last(weight: Any) -> Any:
    axes = (*range(2, len(weight.shape)), 1, 0)
    return Tensor(tuple(weight.shape[axis] for axis in axes), lambda: np.transpose(weight, axes))


def _renamed(offered: HostWeights, rules: Mapping[str, str]) -> dict[str, str]:
    """The old name for each new one, which comes of each regex and its replacement in turn."""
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
    return {new: old for old, new in names.items()}


def _take(offered: HostWeights, wanted: list[Parameter], source: str, key: str) -> HostWeights:
    sources = {p.name: name for p in wanted for name in reversed(p.names) if name in offered}
    shapes = {p.name: p.shape for p in wanted}
    found = sort_arrays({name: a.shape for name, a in offered.items()}, shapes, sources)
    if unlike := [
        f"{name} is {offered[stored].shape} there and {shapes[name]} here"
        for name, stored in sources.items()
        if name not in found.kept and not (key == "warm_start" and name in found.grown)
    ]:
        raise RecipeError(f"{key}: {listing(unlike, 5)}. Leave them out with warm_start.exclude.")
    if not sources:
        raise RecipeError(
            f"{key}: {source} has none of the weights wanted. It has: {listing(offered, 6)}."
        )
    groups = {
        "loaded": found.kept + found.grown,
        "missing, left random": found.made,
        "unused": found.dropped,
    }
    say_groups(f"First weights from {source}:", groups)
    return {
        p.name: offered[sources[p.name]].astype(p.dtype, copy=False)
        for p in wanted
        if p.name in sources
    }
