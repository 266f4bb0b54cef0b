"""A sweep's trials: their folders and recipes, and which worker has claimed each."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.config.grid import MAX_TRIALS
from trainer.config.recipe import in_recipe, read_recipe
from trainer.core.engine.assembly.amending import amended, with_own_plugins
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.host import files
from trainer.core.engine.runs import changes
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.store import InUseError, Store
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.stores import store_at
from trainer.core.tools.sweeps.comparability import is_under
from trainer.core.tools.sweeps.scores import INCIDENTAL

_LONGEST_NAME = 120


@dataclass(frozen=True, eq=False)
class Trial:
    """One trial. `settings` are the values that the sweep gives it, and its seed."""

    folder: RunFolder
    written: schema.Recipe
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def run(self) -> StoredRun | None:
        return StoredRun(self.folder) if self.folder.exists else None

    @property
    def recipe(self) -> schema.Recipe:
        return with_own_plugins(self.written, run) if (run := self.run) else self.written

    @property
    def ending(self) -> str | None:
        """How it has ended for good, if it has."""
        metadata = self.folder.read_metadata() if self.folder.exists else None
        return next(
            (e for e in ("diverged", "pruned", "finished") if getattr(metadata, e, None)), None
        )


@dataclass(frozen=True)
class Sweep:
    source: Path
    folder: Path
    overrides: Mapping[str, Any]
    seeds: int
    is_fused: bool = False

    @cached_property
    def store(self) -> Store:
        """Every trial's folder comes from this one, and so sees what this process has written."""
        return store_at(self.folder)

    @property
    def cores(self) -> Store:
        """The file with the number of devices on which its fused trials began."""
        return self.store / "cores.json"

    def grid(self, axes: Mapping[str, list[Any]]) -> list[Trial]:
        if (count := self.seeds * math.prod(map(len, axes.values()))) > MAX_TRIALS:
            raise InputError(f"That is {count:,} trials, and the limit is {MAX_TRIALS:,}.")
        points = (
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        )
        return [trial for point in points for trial in self.at(point)]

    def at(self, point: Mapping[str, Any]) -> list[Trial]:
        """A trial for each seed. Names come from the values, so that a grid can grow."""
        first = read_recipe(self.source, {**self.overrides, **point}).run.seed
        trials = []
        for seed in range(first, first + self.seeds):
            settings = {**point, "run.seed": seed}
            recipe = read_recipe(self.source, {**self.overrides, **settings})
            if self.is_fused and not recipe.devices.mesh and recipe.devices.sharding == "data":
                recipe = recipe.with_defaults({"devices.count": 1})  # It is trials that are spread.
            trials.append(Trial(RunFolder(self.store / name_of(settings)), recipe, settings))
        return trials

    def about(self, trial: Trial) -> Any:
        """A context that says which trial a recipe error is in."""
        return in_recipe(self.source, f" ({trial.name})")

    def check_unchanged(self, trial: Trial) -> None:
        """Hold a trial that has begun to the recipe that it began with."""
        with self.about(trial):
            if run := trial.run:
                keys = changes.compare(run.recipe, resolve(amended(run, trial.recipe)).recipe)
                if changed := [key for key in keys if not is_under(key, INCIDENTAL)]:
                    raise InputError(
                        f"{trial.folder.path} began with another {changed[0]}, so its result would "
                        "not compare with the rest. Sweep into a new --dir."
                    )
                return
        try:
            trial.folder.check_unused()
        except InputError:
            if not trial.folder.exists:  # Else another worker has just begun it.
                raise

    @contextmanager
    def claim(self, names: Sequence[str]) -> Iterator[bool]:
        """Whether this process now holds all of these. The kernel frees a dead worker's."""
        with ExitStack() as held:
            try:
                for name in names:
                    held.enter_context((self.store / ".claims" / name).locked(tries=0))
                is_ours = True
            except InUseError:
                held.close()
                is_ours = False
            yield is_ours


def name_of(settings: Mapping[str, Any]) -> str:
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
