"""A fork's first state, from all of a checkpoint's arrays that still have a meaning."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.learner.state import to_leaves
from trainer.core.engine.parameters import lora
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.restoring.restore import Report, restore, say_groups
from trainer.core.engine.restoring.sources import ROUNDED_AWAY
from trainer.core.engine.restoring.state import Initialization
from trainer.core.engine.restoring.teachers import teachers_weights
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.weights import section

_OPTIMIZER = re.compile(r"optimizer/(.+?)/((?:state|rows|float32)(?:[/#].*)?)")
_SAME_STATE = {"adamw": "adam", "nadam": "adam", "nadamw": "adam"}
Forms = dict[str, jax.ShapeDtypeStruct]


class ForkedState:
    """What becomes of each array. It is decided, or refused, before anything is written.

    Attributes:
        names: The checkpoint's name for each array that the fork may take from it.
    """

    def __init__(
        self, parent: StoredRun, checkpoint: Checkpoint, run: Run, changed: Collection[str]
    ) -> None:
        self._parent = parent
        self._run = run
        stored = _forms(checkpoint.arrays)
        wanted = _forms(arrays.describe(to_leaves(run.programs.shapes)))
        lost = [name for name in stored if name.startswith("model/") and name not in wanted]
        self._merges = _must_merge_adapters(parent.recipe, run.recipe, lost)
        if parent.metadata.is_quantized or run.network.is_quantized:
            _check_quantized(stored, wanted, self._merges)
        void = _voided_by(changed)
        names = {name: name for name in wanted if name in stored and not name.startswith(void)}
        names |= _optimizer_sources(stored, wanted, parent.recipe, run)
        if self._merges:
            names = {name: source for name, source in names.items() if not lora.is_adapter(name)}
        stale = _stale(*restore(stored, wanted, names), wanted, run)
        self.names = {name: source for name, source in names.items() if name not in stale}
        self._taken, self.report = restore(stored, wanted, self.names)
        if not any(name.startswith("model/") for name in self._taken):
            raise InputError(
                "Nothing can be carried: no array of the new model has the name of an old one and "
                "room for it. Start a new run, and rename the weights with [warm_start]."
            )

    def trained_since(self, run: Run, step: int) -> dict[str, int]:
        """For each weight whose optimizer state began after step 0, when it did."""
        weights = set(run.learner.optimizer.names)
        carried = {_weight_of(n, weights) for n in self.names if n.startswith("optimizer/")}
        before = self._parent.metadata.trained_since
        since = {}
        for name in run.learner.optimizer.names:
            since[name] = before.get(name, 0) if name in carried else step
        return {name: began for name, began in since.items() if began}

    def initialization(self, original: Checkpoint, copy: Checkpoint) -> Initialization:
        """The weights are read from the `original` now, the rest from its `copy` later."""
        scale = self._parent.lora_scale if self._merges else None
        model = lora.merged(section(original, "model"), scale)
        model = {name: array for name, array in model.items() if f"model/{name}" in self._taken}
        known = {name.split("/")[1] for name in self._taken if name.startswith("targets/")}
        weights = {"model": model, **teachers_weights(self._run, known)}
        kept, grown, made, dropped = self.report
        merged = ", with its adapters merged into their layers" if self._merges else ""
        groups = {"kept": kept, "grown": grown, "made afresh": made, "dropped": dropped}
        say_groups(f"The state of step {original.step}{merged}:", groups)
        return Initialization(weights, partial(self._rest, copy))

    def _rest(self, checkpoint: Checkpoint) -> Weights:
        wanted = to_leaves(self._run.programs.shapes)
        names = {name: self.names[name] for name in self._taken if not name.startswith("model/")}
        like = {}
        for name, source in names.items():
            grown = self._taken[name].update(sharding=self._run.layout.replicated)
            like[source] = wanted[name] if name in self.report.kept else grown
        restored = arrays.restore(checkpoint, like)
        # Two groups may take their counts from one, and an array can be donated only once.
        uses = Counter(names.values())
        return {n: restored[s].copy() if uses[s] > 1 else restored[s] for n, s in names.items()}


def _forms(described: Mapping[str, Mapping[str, Any]]) -> Forms:
    return {
        name: jax.ShapeDtypeStruct(form["shape"], form["dtype"])
        for name, form in described.items()
        if not name.startswith("averaged/")
    }


def _check_quantized(stored: Forms, wanted: Forms, merges: bool) -> None:
    unlike = [n for n in stored.keys() & wanted.keys() if stored[n] != wanted[n]]
    advice = "Start a new run with [warm_start]"
    if unlike := [n for n in unlike if "uint8" in (stored[n].dtype.name, wanted[n].dtype.name)]:
        raise InputError(
            f"model.quantize: a fork cannot change how {min(unlike)} is held. {advice}."
        )
    if merges:
        raise InputError(f"lora: {ROUNDED_AWAY} {advice} and no model.quantize.")


def _voided_by(changed: Collection[str]) -> tuple[str, ...]:
    """The beginnings of the names of the arrays that cannot simply be taken as they are."""
    void = ["guard/", "optimizer/"]
    if "run.seed" in changed:
        void.append("key")
    if "task.kind" in changed or "task.env" in changed:
        void.append("carry")
    for key in changed:
        if found := re.fullmatch(r"targets\.([\w-]+)\.(path|weights|model\..*|outputs|width)", key):
            void.append(f"targets/{found[1]}/")
    return tuple(void)


def _weight_of(array: str, weights: Collection[str]) -> str | None:
    """Whose state or target this is. The longest name wins: `layers/0/bias` also ends in `bias`."""
    parts = re.sub(r"#\d+$|/gaps$|/clock$", "", array).split("/")
    endings = ("/".join(parts[start:]) for start in range(2, len(parts)))
    return next((name for name in endings if name in weights), None)


def _stale(taken: Forms, report: Report, wanted: Forms, run: Run) -> set[str]:
    """A new weight's other arrays are new too, and so is all of a changed carry."""
    weights = {name.removeprefix("model/") for name in wanted if name.startswith("model/")}
    made = set(report.made)
    followers = [name for name in wanted if name.startswith(("optimizer/", "targets/"))]
    stale = {name for name in followers if f"model/{_weight_of(name, weights)}" in made}
    if any(name.startswith("carry") for name in (*report.made, *report.grown)):
        stale.update(name for name in wanted if name.startswith("carry"))
    for name in report.grown:
        is_packed = "/rows/" in name or name.endswith("/gaps")  # Several values lie side by side.
        if "/float32/" in name or (is_packed and taken[name].shape[1:] != wanted[name].shape[1:]):
            stale.add(name)
    teachers = tuple(f"targets/{name}/" for name in run.learner.model_and_task.teachers)
    return {name for name in stale if not name.startswith(teachers)}


def _must_merge_adapters(before: schema.Recipe, after: schema.Recipe, lost: list[str]) -> bool:
    """Whether the old adapters cannot go on as they are, so that their layers take them in."""
    forms = [each.lora and (each.lora.rank, each.lora.alpha) for each in (before, after)]
    return bool(before.lora) and (forms[0] != forms[1] or any(map(lora.is_adapter, lost)))


def _optimizer_sources(
    stored: Collection[str], wanted: Collection[str], before: schema.Recipe, run: Run
) -> dict[str, str]:
    """A weight takes its state along to any group of the same kind. The counts follow."""
    old: dict[tuple[str, str], list[str]] = {}
    for found in filter(None, map(_OPTIMIZER.fullmatch, stored)):
        old.setdefault((_kind_of(found[1], before), found[2]), []).append(found[1])
    sources: dict[str, str] = {}
    for label, group in run.learner.optimizer.groups.items():
        kind = _SAME_STATE.get(group.kind, group.kind.rpartition("/")[2])
        parts = [m[2] for m in map(_OPTIMIZER.fullmatch, wanted) if m and m[1] == label]
        names = set(group.names)
        own = [part for part in parts if _weight_of(f"optimizer/{label}/{part}", names)]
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
