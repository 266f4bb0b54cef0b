"""Targets that have weights of their own, from another run, a file or a pretrained model."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.built_in import built_in
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.encoding import check_inherited
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.host import hub, notices
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.protocols.data import Inherited
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.restoring.restore import restore
from trainer.core.engine.restoring.sources import pretrained_weights, read_source
from trainer.core.engine.storage.stored import StoredRun, is_run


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


def _taught_by(stored: StoredRun) -> Inherited:
    return Inherited(stored.data_schema.encoder, True, "teacher", spec=stored.data_schema.spec)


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
    for name, stored in _teacher_runs(recipe).items():
        form: dict[str, Any] = {
            "model": stored.recipe_at(stored.step_of(None)).as_dict()["model"],
            "outputs": stored.data_schema.spec.outputs,
        }
        if stored.metadata.is_quantized:  # Its adapters are merged, which takes more than 4 bits.
            form["model"].pop("quantize", None)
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


def teachers_weights(run: Run, known: Collection[str] = ()) -> dict[str, HostWeights]:
    """Those of each teacher but the `known`, which a fork has from its checkpoint."""
    found = {}
    for name, settings in run.recipe.targets.items():
        if settings.path and name not in known:
            found[name] = _stored_teacher(run, name, settings)
        elif settings.model and name not in known:
            found[name] = _pretrained_teacher(run, name, settings.model)
    networks = run.learner.model_and_task.teachers
    return {n: nf4.packed(w, networks.get(n, run.network).parameters) for n, w in found.items()}


def _stored_teacher(run: Run, name: str, settings: schema.Target) -> HostWeights:
    """A teacher that is a run gets rows of zeros for the categories that are new to it."""
    target = run.learner.targets[name]
    network = target.network or run.network
    lora = None if target.network else run.recipe.lora
    source = read_source(settings, f"targets.{name}", lora, network.parameters)
    wanted = {p.name: p for p in network.parameters if p.name in target.names}
    taken, report = restore(source, wanted)
    may_grow = False
    if stored := _teacher_runs(run.recipe).get(name):
        _check_reads_data(run, name, stored, network)
        may_grow = stored.data_schema.spec.vocabularies != run.data.schema.spec.vocabularies
    if unlike := report.made if may_grow else report.made + report.grown:
        raise RecipeError(
            f"targets.{name}.path: {listing(unlike, 5)} is absent there, or of another "
            "shape. A teacher must take this run's data. If its form is its own, "
            f"describe that under [targets.{name}.model]."
        )
    for each in report.grown:
        added = np.subtract(wanted[each].shape, taken[each].shape)
        taken[each] = np.pad(np.asarray(taken[each]), [(0, count) for count in added])
    return {each: array.astype(wanted[each].dtype, copy=False) for each, array in taken.items()}


def _check_reads_data(run: Run, name: str, stored: StoredRun, network: Network) -> None:
    table = run.recipe.targets[name].model
    model = components.read_model(table, f"targets.{name}.model") if table else run.model
    spec = replace(run.data.schema.spec, outputs=stored.data_schema.spec.outputs)
    data = replace(run.data, schema=replace(run.data.schema, spec=spec))
    build = partial(components.build_network, model, hardware=run.layout.hardware)
    check_inherited(data, _taught_by(stored), network, build, [p.name for p in network.parameters])


def _pretrained_teacher(run: Run, name: str, table: schema.Model) -> HostWeights:
    key = f"targets.{name}.model.pretrained"
    wanted = run.learner.model_and_task.teachers[name].parameters
    loaded = pretrained_weights(table, wanted, key, run.data.schema.spec.outputs)
    if not loaded:
        raise RecipeError(f"{key}: {table.kind} has no `pretrained_weights` to load.")
    if lacking := [p.name for p in wanted if p.learnable and p.name not in loaded]:
        raise RecipeError(f"{key}: it has no {listing(lacking, 3)} that fits this run's data.")
    tokenizer = run.recipe.as_dict().get("data", {}).get("tokenizer")
    if tokenizer:
        try:
            with notices.hushed():
                theirs = built_in("tokenizer", "read")(str(hub.source_of(table.arguments)), None)
        except RecipeError as error:
            raise RecipeError(f"{key}: its tokenizer is needed to check the ids. {error}") from None
        identity = built_in("tokenizer", "identity")
        if identity(theirs) != identity(run.data.schema.encoder):
            raise RecipeError(
                f"{key}: its tokenizer gives other ids than data.tokenizer, which is {tokenizer}. "
                "Choose a teacher with the student's tokenizer, or name the teacher's there."
            )
    return loaded
