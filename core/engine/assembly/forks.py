"""A fork's recipe and experiment, and which of the old state's arrays still have a meaning."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.core.engine.assembly import changes
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly import optimizers
from trainer.core.engine.assembly.ancestry import ancestors_of, lineage_of_run
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.assembly.experiment import Experiment, Past, assemble
from trainer.core.engine.assembly.first_weights import with_teachers
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.data.hashing import merged
from trainer.core.engine.data.inputs import DataChangedError
from trainer.core.engine.parameters.lora import is_adapter
from trainer.core.engine.protocols.data import Inherited
from trainer.core.engine.protocols.spec import Json
from trainer.core.engine.storage.metadata import Seen
from trainer.core.engine.storage.stored import StoredRun

_OPTIMIZER = re.compile(r"optimizer/(.+?)/((?:state|rows|float32)(?:[/#].*)?)")
_SAME_STATE = {"adamw": "adam", "nadam": "adam", "nadamw": "adam"}


def cooldown_keys(recipe: schema.Recipe, step: int, length: int) -> dict[str, Any]:
    """The overrides that take every rate linearly from its value at `step` to 0."""
    schedules = recipe.rate_schedules
    if any(each.cooldown and each.cooldown[0] < step for each in schedules.values()):
        raise InputError(
            "--cooldown: this run is in a cooldown already. Fork the one it came from."
        )
    keys: dict[str, Any] = {f"{key}.cooldown": [step, step + length] for key in schedules}
    keys |= {f"{key}.steps": each.steps for key, each in schedules.items() if each.steps}
    return keys | {"run.steps": step + length}


def stale_keys(recipe: schema.Recipe, overrides: Mapping[str, Any]) -> list[str]:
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


def build_fork(recipe: schema.Recipe, run: StoredRun, step: int, position: Json) -> Experiment:
    """It goes on in the old data if that is unchanged, and else begins the new with the old ids."""
    has_new_task = recipe.task.kind != run.recipe.task.kind
    resolved = resolve(with_teachers(recipe, is_trained=has_new_task))
    metadata = run.metadata
    steps = step - metadata.seen.step
    examples = metadata.seen.examples + steps * run.recipe.run.batch_size
    tokens = metadata.seen.tokens + steps * _tokens_per_step(run)
    past = Past(initial_format=metadata.initial_format, trained_since=metadata.trained_since)
    changed = changes.differences(run.recipe, resolved.recipe)
    if not any(changes.alters_data(key, *values) for key, values in changed.items()):
        is_alike = "run.batch_size" not in changed
        seen = metadata.seen if is_alike else Seen(step=step, examples=examples, tokens=tokens)
        with suppress(DataChangedError):
            return assemble(resolved, replace(past, schema=run.data_schema, seen=seen))
    before = run.data_schema
    inherited = Inherited(before.encoder, True, "fork", step, position, before.spec)
    ancestors = lineage_of_run(run)
    if any(re.fullmatch(r"targets\.[\w-]+\.path", key) for key in changed):
        ancestors = merged(ancestors, ancestors_of(recipe.with_values({"warm_start": None})))
    seen = Seen(step=step, tokens=tokens)
    return assemble(resolved, replace(past, inherited=inherited, seen=seen, ancestors=ancestors))


def _tokens_per_step(run: StoredRun) -> int:
    """Before format 3, no run recorded it."""
    y = run.data_schema.spec.example.get("y")
    tokens = y.size if y is not None and y.ndim else 0
    return run.metadata.tokens_per_step or tokens * run.recipe.run.batch_size


def must_merge_adapters(before: schema.Recipe, after: schema.Recipe, lost: Iterable[str]) -> bool:
    """Whether the old adapters cannot go on as they are, so that their layers take them in."""
    forms = [each.lora and (each.lora.rank, each.lora.alpha) for each in (before, after)]
    return bool(before.lora) and (forms[0] != forms[1] or any(map(is_adapter, lost)))


def meaningful(
    stored: Collection[str], wanted: Collection[str], before: schema.Recipe, experiment: Experiment
) -> dict[str, str]:
    """For each wanted array that may take a stored one, the name of that one."""
    changed = changes.differences(before, experiment.recipe)
    void = ["guard/", "optimizer/"]
    void += ["key"] * ("run.seed" in changed)
    void += ["carry"] * any(key in changed for key in ("task.kind", "task.env"))
    for key in changed:
        if found := re.fullmatch(r"targets\.([\w-]+)\.(path|weights|model\..*|outputs|width)", key):
            void.append(f"targets/{found[1]}/")
    sources = {name: name for name in wanted if name in stored and not name.startswith(tuple(void))}
    return sources | _optimizer_sources(stored, wanted, before, experiment)


def _optimizer_sources(
    stored: Collection[str], wanted: Collection[str], before: schema.Recipe, experiment: Experiment
) -> dict[str, str]:
    """A weight takes its state along to any group of the same kind. The counts follow."""
    old: dict[tuple[str, str], list[str]] = {}
    for found in filter(None, map(_OPTIMIZER.fullmatch, stored)):
        old.setdefault((_kind_of(found[1], before), found[2]), []).append(found[1])
    sources: dict[str, str] = {}
    for label, group in experiment.learner.optimizer.groups.items():
        kind = _SAME_STATE.get(group.kind, group.kind.rpartition("/")[2])
        parts = [m[2] for m in map(_OPTIMIZER.fullmatch, wanted) if m and m[1] == label]
        weights = tuple(f"/{name}" for name in group.names)
        own = [part for part in parts if part.partition("#")[0].endswith(weights)]
        homes = {part: old[kind, part][0] for part in own if (kind, part) in old}
        if homes or not own:
            home = label if label in homes.values() or not own else next(iter(homes.values()))
            shared = (part for part in parts if part not in own)
            homes |= {part: home for part in shared if home in old.get((kind, part), ())}
        sources |= {f"optimizer/{label}/{p}": f"optimizer/{home}/{p}" for p, home in homes.items()}
    return sources


def _kind_of(label: str, recipe: schema.Recipe) -> str:
    name = label.rpartition("/")[2]
    if name.endswith("_tables"):
        return "sparse_adam"
    name = name.partition("@")[0]
    group = None if name == "main" else recipe.optimizer.groups[int(name.removeprefix("group"))]
    kind = (group and group.kind) or recipe.optimizer.kind
    return _SAME_STATE.get(kind, kind.rpartition("/")[2])
