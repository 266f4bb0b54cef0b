"""What may change when a run is resumed, and what the user is told about it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError
from trainer.config.overrides import flatten
from trainer.config.validation import shown
from trainer.core.assembly.curves import read_curves
from trainer.core.assembly.experiment import Experiment
from trainer.core.assembly.first_weights import wished_targets
from trainer.core.assembly.optimizers import rate_schedule
from trainer.core.assembly.plugins import plugin_files
from trainer.core.assembly.resolve import open_data, resolve
from trainer.core.data.tokenizer import identity
from trainer.core.host import notices
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.metadata import versions
from trainer.core.storage.stored import StoredRun

Changes = dict[str, tuple[Any, Any]]

_FORK = "To change it, fork the run with --dir NEW, or start a new one with [warm_start]."
_FIXED = {
    "run.batch_size": "it decides which examples each step reads (run.microbatches saves memory)",
    "run.seed": "it decides the order of the data",
    "optimizer.kind": "the optimizer's state belongs to it",
    "task.env": "the replay belongs to it",
}
_WATCHING = (
    *("log.", "eval.", "checkpoint.", "devices.", "data.workers"),
    *("run.steps", "run.epochs", "run.tokens", "run.max_time", "run.on_spike"),
)
_MOVABLE = ("data.path", "data.eval_path", "data.tokenizer", "data.source.path")


def as_begun(recipe: schema.Recipe, run: StoredRun) -> schema.Recipe:
    """The recipe that a run began from, with its copies of the plug-ins and its micro-batches."""
    if recipe.run.microbatches == "auto":
        recipe = recipe.with_values({"run.microbatches": run.recipe.run.microbatches})
    stored = plugin_files(run.recipe)
    copies = {}
    for key, path in plugin_files(recipe).items():
        candidates = [stored.get(key, ""), *stored.values()]
        copies[key] = next(
            (ours for ours in candidates if Path(ours).name == Path(path).name), path
        )
    return recipe.with_values(copies)


def inherit(recipe: schema.Recipe, run: StoredRun) -> schema.Recipe:
    """The recipe with what the run settled when it began, where it does not say otherwise."""
    before = run.recipe
    settled = {
        "task.kind": before.task.kind,
        "devices.platform": run.metadata.devices.get("platform"),
        "devices.kernels": run.kernels,
    }
    if (recipe.eval.metric or "loss").removeprefix("eval/") == before.eval.metric:
        settled["eval.mode"] = before.eval.mode
    for name, target in before.as_dict()["targets"].items():
        if name in recipe.targets and recipe.targets[name].path:
            settled |= {f"targets.{name}.{key}": target.get(key) for key in ("model", "outputs")}
        elif name in recipe.targets and recipe.targets[name].model and "model" in target:
            settled |= {f"targets.{name}.model.{key}": v for key, v in target["model"].items()}
            settled |= _kept_keys(before, recipe, ["tokenizer"])
    recipe = _with_same_base(recipe, before)
    if recipe.task.kind == before.task.kind:
        recipe = recipe.with_defaults(
            wished_targets(before, only=before.targets) if before.warm_start else {}
        )
    if any(target.final_decay is not None for target in recipe.targets.values()):
        recipe = recipe.with_defaults({"optimizer.schedule": {}})
    lengths = {
        f"{key}.steps": s.steps
        for key, s in before.rate_schedules.items()
        if key in recipe.rate_schedules
    }
    return recipe.with_defaults(settled | lengths)


def _with_same_base(recipe: schema.Recipe, before: schema.Recipe) -> schema.Recipe:
    """A run keeps the pretrained model that it began from, wherever that name has moved since."""
    was = before.model.arguments
    if not was.get("pretrained") or was["pretrained"] != recipe.model.arguments.get("pretrained"):
        return recipe
    if "revision" in was:
        recipe = recipe.with_values({"model.revision": was["revision"]})
    settled = {"model.tied": was["tied"]} if "tied" in was else {}
    if "architecture" in was:  # All that its files decided, so that it needs no download.
        settled |= {f"model.{k}": was[k] for k in ("architecture", "mean", "std") if k in was}
        settled |= _kept_keys(
            before, recipe, ["size", "crop", "stretch", "resample", "context", "pack"]
        )
        if before.lora and recipe.lora and not recipe.lora.train:
            recipe = recipe.with_values({"lora.train": before.lora.train})
    tokenizer = before.data.arguments.get("tokenizer", "") if before.data else ""
    if recipe.data and str(tokenizer).startswith(str(was["pretrained"])):
        settled["data.tokenizer"] = tokenizer
    return recipe.with_defaults(settled)


def _kept_keys(before: schema.Recipe, recipe: schema.Recipe, keys: list[str]) -> dict[str, Any]:
    was = before.data.arguments if before.data and recipe.data else {}
    kind = {"data.kind": before.data.kind} if before.data and was else {}
    return kind | {f"data.{key}": was[key] for key in keys if key in was}


def without_machine(recipe: schema.Recipe) -> tuple[schema.Recipe, dict[str, Any]]:
    """The recipe as a run stores it, and apart from it the keys that belong to this machine."""
    machine = recipe.devices.model_dump(include={"platform", "count"}, exclude_none=True)
    return recipe.with_values({f"devices.{key}": None for key in machine}), machine


def inherit_device_count(recipe: schema.Recipe, run: StoredRun) -> schema.Recipe:
    """The recipe with as few devices as the run was told to use, where this machine has more."""
    count = run.metadata.devices.get("count")
    fits = (
        count
        and not recipe.devices.mesh
        and jax.process_count() == 1
        and count <= jax.device_count()
    )
    return recipe.with_defaults({"devices.count": count}) if fits else recipe


def on_fewer_devices(recipe: schema.Recipe) -> schema.Recipe:
    """The recipe without a mesh that this machine is too small for."""
    if math.prod((recipe.devices.mesh or {}).values()) <= jax.device_count():
        return recipe
    return recipe.with_values({"devices.mesh": None, "devices.rules": None})


def differences(before: schema.Recipe, after: schema.Recipe) -> Changes:
    """The keys that differ, with both values."""
    old = flatten(before.as_dict())
    new = flatten(after.as_dict())
    ignored = ["devices.platform", "devices.count"]
    # Before format 3, no run had these.
    ignored += [key for key in ("model.revision", "devices.kernels") if key not in old]
    keys = (key for key in {**old, **new} if key not in ignored)
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def alters_data(key: str, was: Any, now: Any) -> bool:
    key = re.sub(r"^data\.sources\.\d+", "data", key)
    is_free = key == "data.workers" or (key in _MOVABLE and was and now)
    return key.startswith("data.") and not is_free


def refusals(changes: Changes) -> list[str]:
    """Why a run cannot go on in its own folder with each of those changes that need a fork."""
    refused = []
    for key, (was, now) in changes.items():
        why = _FIXED.get(key)
        if alters_data(key, was, now):
            why = "the examples, or their order or encoding, would change"
        if key in ("lora.alpha", "lora.rank"):
            why = "the adapters' weights were made with the old value"
        if re.fullmatch(r"targets\.[\w-]+\.(path|weights|model\..*|outputs|width)", key):
            why = "the target's weights were made with the old value"
        if why:
            refused.append(
                f"{key}: was {_text(was)}, and cannot become {_text(now)}: {why}. {_FORK}"
            )
    return refused


def compare(before: schema.Recipe, after: schema.Recipe) -> Changes:
    """The differences, unless one of them needs a fork."""
    changes = differences(before, after)
    if refused := refusals(changes):
        raise RecipeError(*refused)
    return changes


def alters_training(changes: Changes) -> bool:
    """Whether the steps so far would have gone another way under the new recipe."""
    spikes_are_skipped = "skip" in changes.get("run.on_spike", ())
    return spikes_are_skipped or any(not key.startswith(_WATCHING) for key in changes)


def check_encoder(experiment: Experiment) -> None:
    """Refuse a tokenizer that has not merely moved. The run would go on using its own."""
    now = open_data(resolve(experiment.recipe), None)[1].schema
    if identity(now.encoder) != identity(experiment.data.schema.encoder):
        raise RecipeError(
            "data.tokenizer: this is not the one that the run began with, so its ids would mean "
            "something else. Start a new run, and choose among its weights with [warm_start]."
        )


def unlike_arrays(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> list[str]:
    """A line for each array that the checkpoint and the wanted state do not have alike."""
    stored, wanted = (
        {
            name: form
            for name, form in arrays.items()
            if not name.startswith(("averaged/", "guard/"))
        }
        for arrays in (checkpoint.arrays, wanted)
    )

    def form(arrays: Mapping[str, Any], name: str) -> str:
        return f"{arrays[name]['dtype']}{arrays[name]['shape']}" if name in arrays else "absent"

    names = [name for name in {**stored, **wanted} if stored.get(name) != wanted.get(name)]
    return [f"  {name}: was {form(stored, name)}, is now {form(wanted, name)}" for name in names]


def check_arrays(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> None:
    if lines := unlike_arrays(checkpoint, wanted):
        more = [f"  and {len(lines) - 10} more"] if len(lines) > 10 else []
        raise InputError(
            f"The model, optimizer or targets no longer have the arrays of {checkpoint.folder}:",
            *lines[:10],
            *more,
            _FORK,
        )


def report(changes: Changes, before: schema.Recipe, experiment: Experiment, step: int) -> None:
    for key, (was, now) in changes.items():
        notices.say(f"{key}: {_text(was)} -> {_text(now)}")
    was, now = changes.get("run.skip_steps", (None, None))
    if past := [each for each in now or () if each[0] <= step and each not in (was or ())]:
        notices.warn(
            f"run.skip_steps: the run has already trained step {past[0][0]}. To undo that, resume "
            "an earlier checkpoint with --dir NEW."
        )
    if not any(
        key.startswith(("run.steps", "run.epochs", "run.tokens", "optimizer.")) for key in changes
    ):
        return
    last = experiment.steps - 1
    now, end = (_rate(experiment.recipe, at) for at in (step, last))
    notices.say(
        f"Learning rate at step {step + 1}: was {_rate(before, step):.4g}, is now {now:.4g}; at "
        f"the end, {end:.4g}."
    )
    schedule = experiment.recipe.optimizer.schedule
    if schedule and not schedule.cooldown and schedule.steps and schedule.steps < experiment.steps:
        tell = notices.say if end else notices.warn
        tell(
            f"The schedule keeps its length of {schedule.steps} steps, and the rate then stays at "
            f"{end:.4g}. To stretch it, add --set optimizer.schedule.steps={experiment.steps}."
        )


def report_machine(checkpoint: Checkpoint, origin: Mapping[str, Any]) -> None:
    """Say why the result may differ in its last bits from an unbroken run's."""
    was, now = ({**m["versions"], **m} for m in (checkpoint.manifest, origin))
    keys = ["devices", "device_kind", *(name for name in versions() if name != "python")]
    if unlike := [
        f"{key} {was.get(key)} -> {now[key]}" for key in keys if was.get(key) != now[key]
    ]:
        notices.say(
            f"This is not the set-up that wrote step {checkpoint.step} ({'; '.join(unlike)}). The "
            "same examples follow, but the last bits may differ from an unbroken run."
        )


def _rate(recipe: schema.Recipe, step: int) -> float:
    schedule = rate_schedule(recipe.optimizer.schedule or schema.Schedule(), "optimizer")
    curve = read_curves(recipe).get("optimizer.learning_rate")
    return float(
        (curve.at(step) if curve else recipe.optimizer.learning_rate or 0) * schedule(step)
    )


def _text(value: Any) -> str:
    return "unset" if value is None else shown(value)
