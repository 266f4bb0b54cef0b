"""`eval`: a checkpoint's metrics on its held-out data or on another file."""

from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError, in_recipe
from trainer.config.overrides import Overrides
from trainer.core import machine
from trainer.core.assembly import components
from trainer.core.assembly.experiment import eval_batch_size, open_data
from trainer.core.assembly.launch import memory_may_run_out
from trainer.core.assembly.stored import Step, StoredRun
from trainer.core.assembly.trained import Rebuilt, rebuild
from trainer.core.evaluation import Evaluator
from trainer.core.sharding import Layout
from trainer.core.source import Source
from trainer.core.step import Subject
from trainer.core.stopping import Stop
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.weights import read_weights, section
from trainer.core.task import Task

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
    rebuilt = rebuild(run)
    recipe = rebuilt.recipe
    name = weights or recipe.eval.weights
    layout = Layout(machine.find_devices(recipe.devices), recipe.devices.sharding == "fsdp")

    def load(checkpoint: Checkpoint) -> Subject:
        model = layout.place_weights(rebuilt.check(read_weights(checkpoint, "model", [])))
        copies = {
            target: layout.place_weights(section(checkpoint, f"targets/{target}"))
            for target in recipe.targets
        }
        chosen = model | copies.get(name, {})
        if name not in ("model", *copies):
            chosen = layout.place_weights(read_weights(checkpoint, name, list(copies)))
        counters = jax.device_put(arrays.read(checkpoint, ["key", "step"]), layout.replicated)
        return Subject(chosen, model, copies, counters["key"], counters["step"])

    with in_recipe(run.folder.recipe), memory_may_run_out():
        subject = run.folder.read(run.choose(step), load)
        source, task = _examples(run, rebuilt, data)
        metrics = Evaluator(rebuilt.network, task, source, eval_batch_size(recipe), layout)(
            subject, Stop()
        )
    return {"step": int(subject.step), "weights": name, **metrics}


def _examples(run: StoredRun, rebuilt: Rebuilt, path: str | None) -> tuple[Source, Task]:
    recipe = rebuilt.recipe
    kind, task = components.read_data(recipe), components.read_task(recipe)
    assert task is not None
    if path is not None:
        if kind is None or recipe.data is None or "path" not in recipe.data.arguments:
            raise InputError(f"--data {path}: this run's data does not come from a file.")
        task.attach(run.fitted)
        return kind.read(path, run.fitted), task
    data, task = open_data(recipe, rebuilt.model, kind, task, run.fitted)
    if (source := data.fresh or data.heldout) is None:
        raise InputError(f"{run.folder.path} held no data out. Name a file to score with --data.")
    return source, task
