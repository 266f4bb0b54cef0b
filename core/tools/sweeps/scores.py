"""A run's score, with all that made it. Whatever ranks, searches, prunes or reports asks here."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.config.errors import listing
from trainer.config.places import user_path
from trainer.config.schema import Recipe
from trainer.config.validation import shown
from trainer.core.engine.evaluation.goal import Goal
from trainer.core.engine.host import files, notices
from trainer.core.engine.runs import changes
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.folder import RunFolder, runs_in
from trainer.core.engine.storage.history import read_history
from trainer.core.engine.storage.metadata import Metadata
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.stores import store_at
from trainer.core.tools.sweeps.comparability import differences, is_under, keys_of, meaning_of

# The keys that never change a result.
INCIDENTAL = (
    *("log", "checkpoint", "run.max_time", "data.workers"),
    *("devices.timeout", "devices.count"),
)


@dataclass(frozen=True)
class Ranking(Goal):
    """The key of the history by which runs are ranked, at its `best` value or else its last."""

    best: bool = False

    def pick(self, points: Sequence[tuple[int, float]]) -> tuple[int, float]:
        """The step and value that stand for a curve."""
        return min(points, key=lambda point: self.cost(point[1])) if self.best else points[-1]


@dataclass(frozen=True)
class Score:
    """The value that stands for a run.

    Attributes:
        weights: "model", or the target that was scored.
        meaning: Two scores compare if this is the same in both.
    """

    step: int
    value: float
    weights: str
    meaning: dict[str, Any]


@dataclass(frozen=True)
class RunSummary:
    """One run, as far as its files tell. None of its code is executed."""

    run: StoredRun
    history: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: RunFolder) -> "RunSummary":
        return cls(StoredRun(folder), read_history(folder.history))

    @property
    def folder(self) -> RunFolder:
        return self.run.folder

    @property
    def metadata(self) -> Metadata:
        return self.run.metadata

    @property
    def status(self) -> str:
        if self.metadata.diverged:
            return "diverged"
        if self.metadata.pruned:
            return "pruned"
        return "finished" if self.metadata.finished else "unfinished"

    @cached_property
    def recipe(self) -> Recipe:
        """The one that it would go on with."""
        return self.run.recipe_in_force(self.metadata.steps + 1)

    @cached_property
    def seed(self) -> int:
        """That of its initialization, which a fork shares with its parent whatever its own."""
        return self.run.recipe_in_force(0).run.seed

    @cached_property
    def latest(self) -> Checkpoint | None:
        for step in reversed(self.folder.steps()):
            with suppress(DamagedError):
                return self.folder.open(step)
        return None

    @cached_property
    def damage(self) -> dict[str, str]:
        """What is wrong with each file that a score depends on."""
        folder = self.folder
        faults = self.run.changed_files | {folder.history.name: folder.history_fault(self.latest)}
        harmless = (folder.recipe.name, folder.metadata.name)
        return {name: fault for name, fault in faults.items() if fault and name not in harmless}

    def curve(self, key: str) -> list[tuple[int, float]]:
        return [(r["step"], r[key]) for r in self.history if r.get(key) is not None]

    def points(self, metric: str) -> list[tuple[int, float]]:
        """The curve since the last change of what it measures, such as a fork to new data."""
        after = max(self.metadata.scored_after, 0)  # Step 0 is no result of the run.
        return [point for point in self.curve(metric) if point[0] > after]

    def meaning(self, metric: str, step: int) -> dict[str, Any]:
        recipe = self.run.recipe_in_force(step)
        meaning = meaning_of(
            metric, recipe, self.run.data_schema, self.metadata.eval_sets, self.metadata.held_out
        )
        return self._with_environment(meaning)

    def score(self, ranking: Ranking) -> Score | None:
        points = self.points(ranking.metric)
        if not points or self.status == "diverged" or self.damage:
            return None
        step, value = ranking.pick(points)
        if ranking.best and self.latest:  # A killed run may have lost the weights of a later best.
            progress = self.folder.progress_at(self.latest)
            if progress["best_step"] is not None:
                step, value = progress["best_step"], progress["best_value"]
        side, *parts, _ = ranking.metric.split("/")
        others = (name for name in self.recipe.also_scored if name in parts)
        weights = next(others, self.recipe.eval.weights)
        meaning = self.meaning(ranking.metric, step)
        return Score(step, value, weights if side == "eval" else "model", meaning)

    def settings(self, step: int) -> dict[str, Any] | None:
        """The keys in force at this step, and a hash of the `data`. None if it is not known."""
        if 0 < step <= self.metadata.recorded_after:
            return None
        content = None if self.damage else self.run.data_schema.fingerprint
        return self._keys(step) | {"data": files.sha256_text(str(content))[:6]}

    def earlier(self, step: int) -> str | None:
        """How the training before this step differed from the settings in force at it."""
        return "; ".join(self._stages(step)) or None

    def _stages(self, step: int) -> Iterator[str]:
        since = self.metadata.since
        ends = {since, *(each.through for each in self.metadata.earlier)}
        ends = {end for end in ends if 0 < end < step}
        for end, later in itertools.pairwise([*sorted(ends), step]):
            was, now = self._keys(end), self._keys(later)
            changed = [
                f"{key} = {shown(was[key])}" if key in was else f"{key} unset"
                for key in differences([was, now])
                if changes.alters_training({key: (was.get(key), now.get(key))})
            ]
            if changed or end == since:
                yield f"{listing(changed) or 'other data, code or settings'} through step {end:,}"

    def _keys(self, step: int) -> dict[str, Any]:
        keys = self._with_environment(keys_of(self.run.recipe_in_force(step))).items()
        return {key: value for key, value in keys if not is_under(key, ("run.seed", *INCIDENTAL))}

    def _with_environment(self, keys: dict[str, Any]) -> dict[str, Any]:
        """A `${env:NAME}` is stored as written, so only the hash of its value tells runs apart."""
        found = dict(keys)
        for place, digest in self.metadata.environment.items():
            for key in keys:
                if is_under(place, [key]) and "${env:" in str(keys[key]):
                    found[key] = f"{found[key]} ({digest[:6]})"
        return found


def find_runs(paths: Sequence[Path]) -> list[RunSummary]:
    """The runs at `paths`, each of which is a run or a folder of runs, such as a sweep."""
    folders: dict[Path, RunFolder] = {}
    for path in map(user_path, paths):
        names = [] if RunFolder(path).exists else store_at(path).names()
        places = [path / name for name in names if RunFolder(path / name).exists]  # Links too.
        places += [each.path for each in runs_in(path)] if names else []
        for place in places or [path]:
            folder = RunFolder.locate(place)[0]
            folders.setdefault(folder.path.resolve(), folder)
    runs = [RunSummary.read(folder) for folder in folders.values()]
    for run in runs:
        for name, fault in run.damage.items():
            notices.warn(f"{run.folder.path / name} {fault}, so that run's score is left out.")
    return runs
