"""Evaluating a stored run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax

from trainer.config.errors import InputError
from trainer.core.engine.assembly.amending import on_fewer_devices
from trainer.core.engine.assembly.assemble import build_model_and_task
from trainer.core.engine.assembly.data import serving_kind
from trainer.core.engine.assembly.resolve import open_data, resolve_components
from trainer.core.engine.assembly.settings import settings_of
from trainer.core.engine.devices import machine
from trainer.core.engine.evaluation.scorer import Scorer
from trainer.core.engine.inference.trained import check_weights
from trainer.core.engine.learner.state import EvalState, TrainState, from_leaves, to_leaves
from trainer.core.engine.learner.task import asked_for
from trainer.core.engine.protocols.data import Dataset, ReadsFiles
from trainer.core.engine.protocols.spec import Json, PyTree, strip_weak_types
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.weights import read_copy, read_weights


def scorer_of(
    run: StoredRun, step: int, path: str | None = None, changes: Mapping[str, Json] | None = None
) -> Scorer:
    """For the run's model at this step, on its held-out data or on the file at `path`."""
    recipe = run.recipe_at(step).with_values(changes or {})
    schema = run.data_schema
    resolved = resolve_components(recipe)
    hooks = resolved.build_hooks(schema)
    data = Dataset(None, None, schema)
    task = None
    if path is None or any("data" in asked_for(hook, 1) for hook in hooks):
        _, data, task = open_data(resolved, schema)
    source = data.test or data.heldout
    if path is not None:
        has_file = resolved.data and {"path", "source", "sources"} & set(resolved.data.arguments)
        kind = serving_kind(resolved.data) if resolved.data and has_file else None
        if not isinstance(kind, ReadsFiles):
            raise InputError(f"--data {path}: this run's data does not come from a file.")
        source = kind.read(path, schema)
        data = replace(data, parts={}, sets={}, questions={})
    task = task or resolved.build_task(schema)
    resolved = replace(resolved, recipe=on_fewer_devices(resolved.recipe))
    model_and_task, layout = build_model_and_task(
        resolved, schema.spec, task, machine.find_layout(resolved.recipe.devices)
    )
    batch_size = settings_of(recipe, run.metadata.steps).eval_batch_size
    data = replace(data, heldout=source)
    return Scorer(model_and_task, data, hooks, batch_size, layout, recipe.is_pretrained)


def chosen_state(run: StoredRun, name: str, scorer: Scorer, checkpoint: Checkpoint) -> EvalState:
    """With the weights of this name as those to evaluate."""
    network = scorer.model_and_task.network
    weights = check_weights(network, run.weights_in(checkpoint, name), run.recipe)
    state = load_eval_state(scorer, checkpoint, list(run.recipe.targets))
    return state._replace(chosen=scorer.layout.place_weights(weights))


def load_eval_state(scorer: Scorer, checkpoint: Checkpoint, targets: Sequence[str]) -> EvalState:
    """All of a checkpoint that evaluation reads, with no weights chosen yet."""
    task = scorer.model_and_task.task
    layout = scorer.layout
    carry = jax.eval_shape(lambda: strip_weak_types(task.init(jax.random.key(0))))
    counters: PyTree = arrays.read(checkpoint, ["step", "key"])
    like = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=layout.replicated),
        TrainState(counters["step"], counters["key"], {}, {}, {}, {}, carry),
    )
    restored = from_leaves(arrays.restore(checkpoint, to_leaves(like)), like)
    state = restored.for_evaluation("model", {})
    if not (task.reads_targets or any("targets" in asked_for(hook, 0) for hook in scorer.hooks)):
        return state
    model = read_weights(checkpoint, "model", [], [])
    copies = {name: read_copy(checkpoint, name) for name in targets}
    return state._replace(weights=layout.place_weights(model), targets=layout.place_weights(copies))
