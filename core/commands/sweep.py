"""`sweep`: one ordinary run for each point of a grid and each seed, all in this process."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from trainer.config import schema
from trainer.config.errors import DivergedError, InputError
from trainer.config.grid import MAX_TRIALS
from trainer.config.recipe import in_recipe, read_recipe
from trainer.core.assembly.resolve import resolve
from trainer.core.host import files, notices
from trainer.core.runs import changes
from trainer.core.runs.launch import launch, make_plan, start_jax
from trainer.core.runs.ranking import INCIDENTAL, compare_trials, find_trials
from trainer.core.runs.stored import StoredRun
from trainer.core.runs.training import Controls
from trainer.core.storage.folder import RunFolder, locked

_LONGEST_NAME = 120


def sweep(
    source: Path,
    axes: Sequence[tuple[str, list[Any]]],
    seeds: int,
    folder: Path,
    overrides: Mapping[str, Any],
    controls: Controls,
) -> dict[str, Any]:
    """Run what has not finished, and compare all. The result has `signal` if one stopped it."""
    trials = _plan(source, axes, seeds, folder, overrides)
    if RunFolder(folder).exists:
        raise InputError(f"{folder} is a run. A sweep needs a folder of its own.")
    begun = {path: StoredRun.open(path) for path in trials if RunFolder(path).exists}
    trials |= {path: changes.use_own_plugins(trials[path], run) for path, run in begun.items()}
    start_jax(next(iter(trials.values())), next(iter(begun.values()), None))
    _check(source, trials, begun)
    with locked(folder):
        for number, (path, recipe) in enumerate(trials.items(), 1):
            run, title = begun.get(path), f"Trial {number} of {len(trials)}: {path.name}"
            if done := [
                end for end in ("diverged", "finished") if run and getattr(run.metadata, end)
            ]:
                notices.say(f"{title} has already {done[0]}.")
                continue
            notices.say(title)
            try:
                place, afresh = (
                    run.folder if run else RunFolder(path),
                    replace(controls, began=monotonic()),
                )
                outcome = launch(recipe, source, place, afresh, run)
            except DivergedError as error:
                notices.say(str(error))
                continue
            if outcome.signal:
                return {"dir": folder, "signal": outcome.signal, "rows": []}
    return {"dir": folder, **compare_trials(find_trials(list(trials)))}


def _plan(
    source: Path,
    axes: Sequence[tuple[str, list[Any]]],
    seeds: int,
    folder: Path,
    overrides: Mapping[str, Any],
) -> dict[Path, schema.Recipe]:
    """Each trial's folder and recipe. Names come from the values, so that a grid can grow."""
    keys = [key for key, _ in axes]
    if len(set(keys)) < len(keys):
        raise InputError("--grid: a key is given twice. List all its values in one --grid.")
    if "run.seed" in keys and seeds > 1:
        raise InputError("--seeds and --grid run.seed both choose seeds. Use one of them.")
    if (count := seeds * math.prod(len(values) for _, values in axes)) > MAX_TRIALS:
        raise InputError(f"That is {count:,} trials, and the limit is {MAX_TRIALS:,}.")
    trials = {}
    for values in itertools.product(*(values for _, values in axes)):
        point = dict(zip(keys, values, strict=True))
        first = read_recipe(source, {**overrides, **point}).run.seed
        for seed in range(first, first + seeds):
            settings = {**point, "run.seed": seed}
            trials[folder / _name(settings)] = read_recipe(source, {**overrides, **settings})
    return trials


def _name(settings: Mapping[str, Any]) -> str:
    ends = [key.rpartition(".")[2] for key in settings]
    keys = ends if len(set(ends)) == len(ends) else list(settings)
    values = [
        v if isinstance(v, str) else json.dumps(v, separators=("-", "-"), default=str)
        for v in settings.values()
    ]
    name = ",".join(f"{key}={value}" for key, value in zip(keys, values, strict=True))
    plain = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)
    if plain == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{plain[:_LONGEST_NAME]}-{files.sha256_text(name)[:6]}"


def _check(
    source: Path, trials: Mapping[Path, schema.Recipe], begun: Mapping[Path, StoredRun]
) -> None:
    """Trace each setting once, and hold each trial that has begun to the recipe it began with."""
    traced = set()
    for path, recipe in trials.items():
        with in_recipe(source, f" ({path.name})"):
            if run := begun.get(path):
                keys = changes.compare(run.recipe, resolve(changes.inherit(recipe, run)).recipe)
                if changed := [key for key in keys if not key.startswith(INCIDENTAL)]:
                    raise InputError(
                        f"{path} began with another {changed[0]}, so its result would not "
                        "compare with the rest. Sweep into a new --dir."
                    )
                continue
            RunFolder(path).check_unused()
            setting = str(recipe.with_values({"run.seed": 0}))
            if setting not in traced:
                traced.add(setting)
                make_plan(recipe)
