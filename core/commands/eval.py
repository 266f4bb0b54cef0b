"""`eval`: a checkpoint's metrics on its held-out data or on another file."""

from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError, in_recipe
from trainer.config.overrides import Overrides
from trainer.core.assembly import components
from trainer.core.assembly.experiment import eval_batch_size
from trainer.core.assembly.resolve import open_data, resolve_components
from trainer.core.devices import machine
from trainer.core.devices.stopping import Stop
from trainer.core.learner.step import EvalState
from trainer.core.loop.evaluation import Evaluator
from trainer.core.protocols.data import Source
from trainer.core.protocols.task import Task
from trainer.core.runs.plan import memory_may_run_out
from trainer.core.runs.stored import Step, StoredRun
from trainer.core.runs.trained import TrainedModel
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.weights import read_weights, section

_SPLIT_KEYS = ("data.holdout", "data.split", "data.split_seed")


def evaluate_run(
    path: Path,
    data: str | None = None,
    weights: str | None = None,
    step: Step = None,
    set: Overrides | None = None,
) -> dict[str, Any]:
    run = StoredRun.open(path, set)
    resplit = [key for key in run.overrides if key in _SPLIT_KEYS]
    if resplit and data is None:
        raise InputError(
            f"--set {resplit[0]}: another split would score rows that the run trained on. "
            "Name a file to score with --data."
        )
    machine.configure(run.recipe.devices)
    recipe = run.recipe
    name = weights or recipe.eval.weights
    layout = machine.find_layout(recipe.devices)

    def load(checkpoint: Checkpoint) -> EvalState:
        model = layout.place_weights(read_weights(checkpoint, "model", []))
        copies = {
            target: layout.place_weights(section(checkpoint, f"targets/{target}"))
            for target in recipe.targets
        }
        chosen = model | copies.get(name, {})
        if name not in ("model", *copies):
            chosen = layout.place_weights(read_weights(checkpoint, name, list(copies)))
        counters = jax.device_put(arrays.read(checkpoint, ["key", "step"]), layout.replicated)
        return EvalState(chosen, model, copies, counters["key"], counters["step"])

    with in_recipe(run.folder.recipe), memory_may_run_out():
        eval_state = run.folder.read(run.choose(step), load)
        trained = TrainedModel(run, int(eval_state.step))
        trained.check(eval_state.model)
        source, task = _examples(run, data)
        evaluator = Evaluator(trained.network, task, source, eval_batch_size(recipe), layout)
        metrics = evaluator(eval_state, Stop())
    return {"step": int(eval_state.step), "weights": name, **metrics}


def _examples(run: StoredRun, path: str | None) -> tuple[Source, Task]:
    resolved, schema = resolve_components(run.recipe), run.data_schema
    if path is not None:
        if not (resolved.data and resolved.task and "path" in resolved.data.arguments):
            raise InputError(f"--data {path}: this run's data does not come from a file.")
        task = components.build_task(resolved.task, schema.spec, run.recipe.run.batch_size)
        return components.build_data(resolved.data).read(path, schema), task
    _, data, task = open_data(resolved, schema)
    if (source := data.fresh or data.heldout) is None:
        raise InputError(f"{run.folder.path} held no data out. Name a file to score with --data.")
    return source, task
