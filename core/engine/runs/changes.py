"""A key takes effect, or is refused: what may change when a run goes on, and what is said of it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError
from trainer.config.overrides import flatten
from trainer.config.secrets import WITHHELD
from trainer.config.validation import shown
from trainer.core.built_in import built_in
from trainer.core.engine.assembly.curves import read_curves
from trainer.core.engine.assembly.optimizers import rate_schedule
from trainer.core.engine.assembly.resolve import open_data, resolve
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.host import notices
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.metadata import versions

Changes = dict[str, tuple[Any, Any]]

NEW_RUN = "Start a new run, which can take weights from this one with [warm_start]."
_FORK = "To change it, fork the run with --dir NEW, or start a new one with [warm_start]."
# Why these keys cannot change in the run's own folder. A fork takes them.
_NEEDS_FORK = {
    r"run\.batch_size": "it decides which examples each step reads (run.microbatches saves memory)",
    r"run\.seed": "it decides the order of the data",
    r"optimizer(\.groups\.\d+)?\.kind": "the optimizer's state belongs to it",
    r"task\.env": "the replay belongs to it",
    r"lora\.(alpha|rank)": "the adapters' weights were made with the old value",
    r"targets\.[\w-]+\.(path|weights|model\..*|outputs|width)": (
        "the target's weights were made with the old value"
    ),
}
_INITIALIZES = re.compile(r"model\.(pretrained|revision)|warm_start\..*")
# These change no example. The last three only say whether some data is refused.
_FREE = ("data.workers", "data.truncate", "data.may_drop", "data.skip_missing")
_WATCHING = (
    *("log.", "eval.", "checkpoint.", "devices.", *_FREE),
    *("run.steps", "run.epochs", "run.tokens", "run.max_time", "run.on_spike"),
)
_MOVABLE = ("data.path", "data.eval_path", "data.tokenizer", "data.source.path")


def differences(before: schema.Recipe, after: schema.Recipe) -> Changes:
    """The keys that differ, with both values as they are stored. A secret may always change."""
    old = flatten(before.as_stored())
    new = flatten(after.as_stored())
    ignored = ["devices.platform", "devices.count"]
    if "model.revision" not in old:  # What was not recorded cannot have changed.
        ignored.append("model.revision")
    for key in old.keys() & new.keys():
        if WITHHELD in str(old[key]) and "${env:" in str(new[key]):
            ignored.append(key)
    keys = (key for key in old | new if key not in ignored)
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def alters_data(key: str, was: Any, now: Any) -> bool:
    key = re.sub(r"^data\.sources\.\d+", "data", key)
    is_free = key in _FREE or (key in _MOVABLE and was and now)
    is_read_by_data = key.startswith("data.") or key == "task.ignore_label"
    return is_read_by_data and not is_free


def alters_training(changes: Changes) -> bool:
    """Whether the steps so far would have gone another way under the new recipe."""
    spikes_are_skipped = "skip" in changes.get("run.on_spike", ())
    return spikes_are_skipped or any(not key.startswith(_WATCHING) for key in changes)


def without_moves(changes: Changes) -> Changes:
    """Of the changes that a run's state has taken, those that do more than name another place."""
    return {
        key: change
        for key, change in changes.items()
        if not (key.startswith("data.") or _INITIALIZES.fullmatch(key))
    }


def needing_fork(changes: Changes) -> list[str]:
    """Why a run cannot go on in its own folder with each of those changes that need a fork."""
    refused = []
    for key, (was, now) in changes.items():
        why = next((why for keys, why in _NEEDS_FORK.items() if re.fullmatch(keys, key)), None)
        if alters_data(key, was, now):
            why = "the examples, or their order or encoding, would change"
        if why:
            refused.append(refusal(key, was, now, why, _FORK))
    return refused


def refusal(key: str, was: Any, now: Any, why: str, advice: str) -> str:
    return f"{key}: was {_text(was)}, and cannot become {_text(now)}: {why}. {advice}"


def compare(before: schema.Recipe, after: schema.Recipe) -> Changes:
    """The differences, unless one of them needs a fork."""
    changes = differences(before, after)
    if refused := needing_fork(changes):
        raise RecipeError(*refused)
    return changes


def check_initialization(before: schema.Recipe, after: schema.Recipe) -> None:
    """Refuse another source of initial weights for a run that has its own by now."""
    for key, (was, now) in differences(before, after).items():
        if key == "eval.at_start":
            raise RecipeError(refusal(key, was, now, "the run has started", NEW_RUN))
        if _INITIALIZES.fullmatch(key) and not _has_moved(was, now):
            why = "it only says where the initial weights come from"
            raise RecipeError(refusal(key, was, now, why, NEW_RUN))


def still_comparable(
    scores: dict[str, Any], changes: Changes, before: schema.Recipe, run: Run
) -> dict[str, Any]:
    """Those of these earlier scores that the run still takes in the same way."""
    if any(key.startswith(("task.", "losses.", "eval.hooks")) for key in changes):
        return {}
    sets = run.recipe.eval.sets or ()
    void = {
        e.name for e in before.eval.sets or () if e not in sets or f"eval.sets.{e.name}" in changes
    }
    return {name: each for name, each in scores.items() if void.isdisjoint(name.split("/")[:-1])}


def _has_moved(was: Any, now: Any) -> bool:
    old, new = Path(str(was)), Path(str(now))
    return old.is_absolute() and old.name == new.name and not old.exists()


def check_steps_left(changes: Changes, run: Run, step: int, steps: int) -> None:
    """Refuse changes for steps that are past, and more than the run's `steps` at a rate of 0."""
    was, now = changes.get("run.skip_steps", (None, None))
    for first, last in now or ():
        if first <= step and not any(a <= first and min(last, step) <= b for a, b in was or ()):
            raise RecipeError(
                f"run.skip_steps: the run has already trained step {first}. To undo that, resume "
                "an earlier checkpoint with --dir NEW."
            )
    groups = run.learner.optimizer.groups.values()
    moving = [group for group in groups if group.learning_rate or "learning_rate" in group.curves]
    last = run.steps - 1
    if last >= steps and moving and not any(group.rate(last) for group in moving):
        raise RecipeError(
            "run.steps: the learning rate's schedule has come to 0 by then, so the added steps "
            f"would train nothing. Stretch it with optimizer.schedule.steps={run.steps}, or "
            "lengthen its points. A cooldown is over: fork the run that it came from."
        )


def check_encoder(run: Run) -> None:
    """Refuse a tokenizer that has not merely moved. The run would go on using its own."""
    now = open_data(resolve(run.recipe), None)[1].schema
    identity = built_in("tokenizer", "identity")
    if identity(now.encoder) != identity(run.data.schema.encoder):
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


def report(changes: Changes, before: schema.Recipe, run: Run, step: int) -> None:
    for key, (was, now) in changes.items():
        notices.say(f"{key}: {_text(was)} -> {_text(now)}")
    if not any(
        key.startswith(("run.steps", "run.epochs", "run.tokens", "optimizer.")) for key in changes
    ):
        return
    last = run.steps - 1
    now, end = (_rate(run.recipe, at) for at in (step, last))
    notices.say(
        f"Learning rate at step {step + 1}: was {_rate(before, step):.4g}, is now {now:.4g}; at "
        f"the end, {end:.4g}."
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
