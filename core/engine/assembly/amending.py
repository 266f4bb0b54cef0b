"""The recipe with which a run goes on: the one that it stored, with the user's changes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from trainer.config.errors import InputError
from trainer.config.overrides import flatten
from trainer.config.recipe import check_unscheduled
from trainer.config.schema import Recipe
from trainer.core.engine.assembly import components, optimizers
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.assembly.plugins import file_of, plugin_files, with_neighbours
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.host import files, trust
from trainer.core.engine.storage.stored import StoredRun

# A default that the run filled in is found anew when a key that it followed from changes.
_FOLLOWS_FROM = {
    "eval.mode": ("eval.metric",),
    "data.holdout": ("data.eval_path", "data.eval_source.kind"),
    "data.split": ("data.group",),
    "run.microbatches": ("run.batch_size",),
}


def amended(run: StoredRun, given: Recipe, asked: Sequence[str] = ()) -> Recipe:
    """The run's recipe, changed wherever `given` differs from what the user gave it before."""
    recipe = with_changes(run.recipe, run.given_recipe, given)
    was = flatten(run.given_recipe.as_dict())
    now = flatten(given.as_dict())
    changed = [key for key in now | was if was.get(key) != now.get(key)]
    check_unscheduled(given, [key for key in changed if key in was and key in now])
    anew = [key for key, causes in _FOLLOWS_FROM.items() if set(causes) & set(changed)]
    if any(key.startswith(("run.", "data.")) for key in changed):  # They decide the run's length.
        anew += [f"{key}.steps" for key in recipe.rate_schedules]
    if any(key.startswith("schedules") for key in changed):  # Their first values were filled in.
        curves = [*(run.recipe.schedules or ()), *(given.schedules or ())]
        anew += [curve.key for curve in curves if curve.key in flatten(recipe.as_dict())]
    for name in recipe.targets:
        if {f"targets.{name}.decay", f"targets.{name}.final_decay"} & set(changed):
            anew.append(f"targets.{name}.warmup")
    recipe = recipe.with_values({key: now.get(key) for key in [*anew, *asked]})
    return recipe.with_defaults({"devices.platform": run.metadata.devices.get("platform")})


def with_changes(recipe: Recipe, was: Recipe, now: Recipe) -> Recipe:
    """The recipe with each change that leads from `was` to `now`."""
    tables = _merged(recipe.as_dict(), was.as_dict(), now.as_dict())
    return Recipe.model_validate(tables).written_as(recipe, now)


def _merged(base: Any, was: Any, now: Any) -> Any:
    if was == now:
        return base
    if all(isinstance(each, list) and len(each) == len(base) for each in (base, was, now)):
        return list(map(_merged, base, was, now))
    if not (isinstance(base, dict) and isinstance(now, dict)):
        return now
    was = was if isinstance(was, dict) else {}
    if now.get("kind") not in (None, was.get("kind"), base.get("kind")):
        return now  # The old kind's defaults go with it.
    merged = {key: _merged(base.get(key), was.get(key), now.get(key)) for key in base | now}
    return {key: value for key, value in merged.items() if value is not None}


def with_own_plugins(recipe: Recipe, run: StoredRun) -> Recipe:
    """The recipe with the run's copies in place of the plug-in files of the same names."""
    if trust.unmet(run.needs_of_trust(run.recipe_text)):
        _trust_own(recipe)
    stored = plugin_files(run.recipe)
    copies = {}
    for key, path in plugin_files(recipe).items():
        candidates = [stored.get(key, ""), *stored.values()]
        alike = (ours for ours in candidates if Path(ours).name == Path(path).name)
        copies[key] = next(alike, path)
    return recipe.with_values(copies)


def _trust_own(recipe: Recipe) -> None:
    """A scheduler may give the user's own command again on a machine that has not seen the run."""
    resolved = resolve(recipe).recipe
    named = filter(None, map(file_of, plugin_files(recipe).values()))
    hashes = {each: files.sha256(each) for file in named for each in with_neighbours(file)}
    for each in (recipe, resolved):
        trust.remember(trust.needs_of(each.as_stored(), hashes))


def with_device_count(recipe: Recipe, run: StoredRun) -> Recipe:
    """The recipe with as few devices as the run was told to use, where this machine has more."""
    count = run.metadata.devices.get("count")
    if not count or recipe.devices.mesh or jax.process_count() > 1 or count > jax.device_count():
        return recipe
    return recipe.with_defaults({"devices.count": count})


def on_fewer_devices(recipe: Recipe) -> Recipe:
    """The recipe without a mesh that this machine is too small for."""
    if math.prod((recipe.devices.mesh or {}).values()) <= jax.device_count():
        return recipe
    return recipe.with_values({"devices.mesh": None, "devices.rules": None})


def cooldown_keys(recipe: Recipe, step: int, length: int) -> dict[str, Any]:
    """The overrides that take every rate linearly from its value at `step` to 0."""
    schedules = recipe.rate_schedules
    if any(each.cooldown and each.cooldown[0] < step for each in schedules.values()):
        raise InputError(
            "--cooldown: this run is in a cooldown already. Fork the one it came from."
        )
    keys: dict[str, Any] = {f"{key}.cooldown": [step, step + length] for key in schedules}
    keys |= {f"{key}.steps": each.steps for key, each in schedules.items() if each.steps}
    return keys | {"run.steps": step + length}


def stale_keys(recipe: Recipe, overrides: Mapping[str, Any]) -> list[str]:
    """Those that belong to a kind which the overrides replace: its defaults, and its own keys."""
    stale = []
    for table in ("data", "model", "task", "optimizer"):
        old = getattr(recipe, table)
        kind = overrides.get(f"{table}.kind")
        if old and isinstance(kind, str) and old.kind and kind != old.kind:
            was, now = (parameters_of(_factory(table, each)) for each in (old.kind, kind))
            stale += [
                f"{table}.{name}"
                for name, value in old.arguments.items()
                if name not in now
                or (name in was and value in (was[name].default, _listed(was[name].default)))
            ]
    return [key for key in stale if key not in overrides]


def _listed(default: Any) -> Any:
    return list(default) if isinstance(default, tuple) else default


def _factory(table: str, kind: str) -> Any:
    if table == "optimizer":
        return optimizers.find_rule(kind, "optimizer.kind")
    return components.find(table, kind)
