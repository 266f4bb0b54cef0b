"""`run --dry-run`: what a run would be and would take, here or on GPUs that are not here."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError
from trainer.config.recipe import in_recipe
from trainer.config.schema import Recipe
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.assembly.settings import start_jax
from trainer.core.engine.compile import estimate, hlo
from trainer.core.engine.compile.gpus import GPU, parse_target
from trainer.core.engine.devices import machine
from trainer.core.engine.devices.memory import device_bytes
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.host import notices
from trainer.core.engine.runs.building import build
from trainer.core.engine.runs.launch import new_run
from trainer.core.engine.runs.sizing import Footprint, fewest_microbatches


def dry_run(recipe: Recipe, source: Path, on: str | None = None) -> dict[str, Any]:
    """A run's recipe, groups, count and memory on a device. `on` is `KIND[:COUNT]`."""
    if on is None:
        start_jax(recipe)
        with in_recipe(source):
            return _describe(Footprint(new_run(recipe)[0]))

    gpu, count = parse_target(on)
    available = int(gpu.memory * machine.memory_fraction())
    start_jax(recipe.with_values({"devices.platform": "cpu"}))
    with in_recipe(source):
        footprint = footprint_on(recipe, gpu.devices(_count(recipe, on, count)), available)
        fits = footprint.fits(available)
        return _describe(footprint) | {
            "fits": fits,
            "needed": footprint.peak,
            "available": available,
            "evaluation_memory": footprint.evaluation,
            "suggestion": None if fits else _suggestion(recipe, footprint.run, available),
            "estimate": _estimate(footprint, gpu),
        }


def footprint_on(recipe: Recipe, devices: list[Any], available: int) -> Footprint:
    """If "auto" finds no number of micro-batches that fits, this is the footprint of one."""
    run = _run_on(recipe, devices)
    footprint = Footprint(run)
    if recipe.run.microbatches == "auto":
        found = fewest_microbatches(run, available)
        footprint = found or Footprint(run.with_microbatches(1))
    new_run(recipe, footprint.run)  # The first weights are checked too.
    return footprint


def _run_on(recipe: Recipe, devices: list[Any]) -> Run:
    layout = Layout(devices, recipe.devices.sharding == "fsdp", recipe.devices.mesh)
    return build(recipe, None, layout)


def _count(recipe: Recipe, on: str, given: int | None) -> int:
    mesh = recipe.devices.mesh
    count = recipe.devices.count
    asked = math.prod(mesh.values()) if mesh else count
    if given and asked and given != asked:
        key = "devices.mesh" if mesh else "devices.count"
        raise InputError(f"--on {on}: {key} asks for {asked} devices. Change one of the two.")
    return given or asked or 1


def _describe(footprint: Footprint) -> dict[str, Any]:
    run = footprint.run
    shapes = footprint.run.programs.shapes
    groups = {
        name: f"{label} ({group.kind})"
        for label, group in run.learner.optimizer.groups.items()
        for name in group.names
    }
    memory = {
        "weights": device_bytes(shapes.weights),
        "optimizer": device_bytes(shapes.optimizer),
        "targets": device_bytes(shapes.targets),
        "task": device_bytes(shapes.carry),
        "step": footprint.step,
    }
    usage = run.data.usage
    sources = {"sources": usage(run.steps, run.settings.batch_size)} if usage else {}
    return (
        _example(run)
        | sources
        | {
            "recipe": run.recipe.as_stored(),
            "steps": run.steps,
            "devices": machine.describe(run.layout.devices),
            "parameters": [
                p.as_dict()
                | ({} if p.packed_axis is None else {"dtype": "nf4"})
                | {"group": groups.get(p.name, "frozen" if p.learnable else p.role)}
                for p in run.network.parameters
            ],
            "total": run.counted,
            "memory": memory | {"total": sum(memory.values())},
        }
    )


def _example(run: Run) -> dict[str, Any]:
    train = run.data.train
    show = run.data.show
    if not (train and show):
        return {}
    return {"example": show({name: array[0] for name, array in train[np.arange(1)].items()})}


def _estimate(footprint: Footprint, gpu: GPU) -> dict[str, Any]:
    run = footprint.run
    kernels = hlo.kernels(footprint.steps[0].as_text() or "", len(run.layout.devices))
    by_kind = estimate.seconds_by_kind(kernels, gpu)
    seconds = sum(by_kind.values())
    sent = sum(each.times * each.bytes for each in kernels if each.kind == "communication")
    figures = {"step_seconds": seconds, "seconds": by_kind, "communication_bytes": int(sent)}
    if tokens := run.task.tokens_per_example:
        figures["tokens_per_second"] = tokens * run.recipe.run.batch_size / seconds
    return figures


def _suggestion(recipe: Recipe, run: Run, available: int) -> list[str] | None:
    """The first changes with which it fits, when compiled with as few micro-batches as will do."""
    notices.say("It does not fit. Compiling it with other settings.")
    devices = run.layout.devices
    tried = run.recipe.run.microbatch_count
    for changes in _remedies(run):
        changed = _run_on(recipe.with_values(changes), devices) if changes else run
        found = fewest_microbatches(changed, available, least=1 if changes else tried + 1)
        if found:
            count = found.run.recipe.run.microbatches
            changes = changes | ({"run.microbatches": count} if count != tried else {})
            return [f"{key}={str(value).lower()}" for key, value in changes.items()]
    return None


def _remedies(run: Run) -> Iterator[dict[str, Any]]:
    """Ever more changes, beginning with none. Only the last alters the result beyond rounding."""
    recipe = run.recipe
    layout = run.layout
    can_remat = recipe.model.arguments.get("remat") in (False, "mlp", "elementwise")
    can_halve = recipe.run.precision == "float32" and layout.hardware.has_bfloat16
    remedies = [
        ("devices.sharding", "fsdp", layout.shards > 1 and recipe.devices.sharding != "fsdp"),
        ("eval.batch_size", layout.shards, (recipe.eval.batch_size or 0) > layout.shards),
        ("model.remat", True, can_remat),
        ("run.precision", "bfloat16", can_halve),
    ]
    changes: dict[str, Any] = {}
    yield changes
    for key, value, applies in remedies:
        if applies:
            changes = changes | {key: value}
            yield changes
