"""Ranking runs, with seeds grouped. It reads files only, and needs no JAX."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from trainer.config.errors import listing
from trainer.config.overrides import flatten
from trainer.config.places import absolute, user_path
from trainer.config.recipe import read_recipe
from trainer.core.host import notices
from trainer.core.loop.goal import Goal
from trainer.core.storage.checkpoint import DamagedError
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import read_history
from trainer.core.storage.metadata import Metadata
from trainer.core.storage.stores import store_at

_LEVEL = 0.05
_ONLY_TRAINED = ("label_smoothing", "class_weights", "z_loss")  # Held-out losses leave these out.
# The keys that never change a result.
INCIDENTAL = (
    "run.max_time",
    "log.",
    "checkpoint.",
    "devices.timeout",
    "data.workers",
    "devices.count",
)


@dataclass(frozen=True)
class RunSummary:
    """One run, as far as its recipe and history tell."""

    folder: RunFolder
    recipe: dict[str, Any]
    metadata: Metadata
    history: list[dict[str, Any]]
    progress: dict[str, Any] | None  # That of its latest checkpoint.

    @classmethod
    def read(cls, folder: RunFolder) -> "RunSummary":
        metadata = folder.read_metadata()
        latest = None
        for step in reversed(folder.steps()):
            with suppress(DamagedError):
                latest = latest or folder.open(step)
        faults = folder.changed_files() | {folder.history.name: folder.history_fault(latest)}
        for name in filter(faults.get, faults):
            notices.warn(f"{folder.path / name} {faults[name]} since the run wrote it.")
        recipe = read_recipe(folder.recipe.path, text=metadata.recipe).as_dict()
        progress = folder.progress_at(latest) if latest else None
        return cls(folder, recipe, metadata, read_history(folder.history), progress)

    def scored_on(self, key: str) -> dict[str, Any]:
        """All that decides which examples its metric `key` was measured on, and in what units."""
        recipe = flatten(self.recipe)
        stored = self.folder.data.get_json()
        content = dict(stored.get("fingerprint", {}) if isinstance(stored, dict) else {})
        keys = ["task.env", *(f"data.{name}" for name in ("label", "weight", "field"))]
        keys += self._defining(key, recipe) if key.endswith("/loss") else []
        separate = content.pop("data.eval_path", recipe.get("data.eval_path"))
        if key.startswith("eval/") and separate:
            content = {"data.eval_path": separate}
        elif key.startswith("eval/"):
            keys += [f"data.{name}" for name in ("holdout", "split", "split_seed", "group")]
        keys += ["data.validation"]
        if recipe.get("data.validation") and separate:  # Then the history is not about that file.
            content = dict(stored["fingerprint"]) | {"seed": recipe.get("data.split_seed")}
        keys += [name for name in recipe if name.startswith("data.label_map.")]
        named = {
            k: Path(str(recipe.get(k))).name if ".py:" in str(recipe.get(k)) else recipe.get(k)
            for k in keys
        }
        encoder = {k: v for k, v in stored["encoder"].items() if k not in ("ends", "generation")}
        tokens = "data.tokenizer" in recipe and ("alphabet" in encoder or encoder)
        return (
            {f"the data's {name.removeprefix('data.')}": v for name, v in content.items()}
            | named
            | {"data.tokenizer": tokens}
        )

    def _defining(self, key: str, recipe: dict[str, Any]) -> list[str]:
        """The keys that decide what this loss is: its function, and any arguments of that."""
        names = [each["name"] for each in self.recipe.get("losses", ())]
        own = key.split("/")[1]
        table = f"losses.{names.index(own)}." if own in names else "task."
        unread = {"train", "every", "name", *(_ONLY_TRAINED if key.startswith("eval/") else ())}
        return [k for k in recipe if k.startswith(table) and k.removeprefix(table) not in unread]

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe's keys, with each plug-in's content standing beside its name."""
        ignored = ("run.seed", *INCIDENTAL)
        settings = {k: v for k, v in flatten(self.recipe).items() if not k.startswith(ignored)}
        root = f"{absolute(self.folder.plugins.path)}/"
        for key, value in settings.items():
            if isinstance(value, str) and value.startswith(root):
                content = (
                    self.folder.plugins / value.removeprefix(root).rpartition(":")[0]
                ).sha256()[:6]
                settings[key] = f"{value.removeprefix(root)} ({content})"
        return settings

    @property
    def status(self) -> str:
        if self.metadata.diverged:
            return "diverged"
        if self.metadata.pruned:
            return "pruned"
        return "finished" if self.metadata.finished else "unfinished"

    def curve(self, key: str) -> list[tuple[int, float]]:
        return [(r["step"], r[key]) for r in self.history if r.get(key) is not None]

    def score(self, ranking: "Ranking") -> tuple[int, float] | None:
        """The step and value that stand for this run: its best, or else its last."""
        first = self.metadata.scored_after if ranking.best else -1
        points = [point for point in self.curve(ranking.metric) if point[0] > first]
        if not points or self.status == "diverged":
            return None
        if ranking.best and self.progress and self.progress["best_step"] is not None:
            return self.progress["best_step"], self.progress["best_value"]
        return ranking.pick(points)


@dataclass(frozen=True)
class Ranking(Goal):
    """The key of the history by which runs are ranked, at its `best` value or else its last."""

    best: bool = False

    def pick(self, points: Sequence[tuple[int, float]]) -> tuple[int, float]:
        """The step and value that stand for a curve."""
        return min(points, key=lambda point: self.cost(point[1])) if self.best else points[-1]


def find_runs(paths: Sequence[Path]) -> list[RunSummary]:
    """The runs at `paths`, each of which is a run or a folder of runs, such as a sweep."""
    folders: dict[Path, RunFolder] = {}
    for path in map(user_path, paths):
        inside = [] if RunFolder(path).exists else [path / name for name in store_at(path).names()]
        for place in [child for child in inside if RunFolder(child).exists] or [path]:
            folder = RunFolder.locate(place)[0]
            folders.setdefault(folder.path.resolve(), folder)
    return [RunSummary.read(folder) for folder in folders.values()]


def ranking_of(runs: Sequence[RunSummary]) -> Ranking:
    """The recipes' metric, else the held-out loss, else the training loss (the first one)."""
    goals = {(t.recipe["eval"].get("metric"), t.recipe["eval"].get("mode")) for t in runs}
    metric, mode = next(iter(goals))
    if len(goals) == 1 and metric:
        return Ranking(f"eval/{metric}", mode, best=True)
    finished = [run for run in runs if run.status == "finished"] or runs
    loss = "".join(f"{each['name']}/" for each in runs[0].recipe.get("losses", [])[:1]) + "loss"
    return Ranking(
        f"eval/{loss}" if all(t.curve(f"eval/{loss}") for t in finished) else f"train/{loss}"
    )


def compare_runs(runs: Sequence[RunSummary]) -> dict[str, Any]:
    """A row for each setting, best first. Settings with a run that diverged come last."""
    ranking = ranking_of(runs)
    settings = [run.settings for run in runs]
    keys = [
        key
        for key in dict.fromkeys(key for each in settings for key in each)
        if len({json.dumps(each.get(key), default=str) for each in settings}) > 1
    ]
    if "run.steps" in keys and all(
        s.get("optimizer.schedule.steps") == s.get("run.steps") for s in settings
    ):
        keys = [key for key in keys if key != "optimizer.schedule.steps"]
    groups: dict[str, list[RunSummary]] = {}
    for run, each in zip(runs, settings, strict=True):
        setting = json.dumps({key: each.get(key) for key in keys}, default=str)
        groups.setdefault(setting, []).append(run)
    rows = [_row(json.loads(setting), group, ranking) for setting, group in groups.items()]
    rows.sort(key=lambda row: row["runs"])  # A tie goes by name, in whatever order runs are given.
    rows.sort(
        key=lambda row: (row["mean"] is None, row["diverged"] > 0, ranking.cost(row["mean"] or 0))
    )
    bases = [run.scored_on(ranking.metric) for run in runs]
    if unlike := sorted({k for a in bases for k in a | bases[0] if a.get(k) != bases[0].get(k)}):
        notices.warn(
            "These runs were scored on different data or in different ways, so their "
            f"{ranking.metric} cannot be compared, and none is named best. They differ in: "
            f"{listing(unlike)}."
        )
    for row in [] if unlike else rows[1:]:
        row["p_value"] = _welch(rows[0]["values"], row["values"])
        row["differs"] = None if row["p_value"] is None else row["p_value"] < _LEVEL
    return {
        "metric": ranking.metric,
        "mode": ranking.mode,
        "keys": keys,
        "comparable": not unlike,
        "rows": rows,
    }


def best_of(runs: Sequence[RunSummary], comparison: dict[str, Any]) -> RunSummary:
    """The best run of the best setting. A tie goes to the lowest seed."""
    ranking = ranking_of(runs)
    by_path = {str(run.folder.path): run for run in runs}

    def cost(run: RunSummary) -> float:
        score = run.score(ranking)
        return math.inf if score is None else ranking.cost(score[1])

    return min((by_path[path] for path in comparison["rows"][0]["runs"]), key=cost)


def winner_of(runs: Sequence[RunSummary], comparison: dict[str, Any]) -> dict[str, Any] | None:
    """The best run, and the overrides with which it would train on."""
    if not comparison["comparable"] or comparison["rows"][0]["mean"] is None:
        return None
    best = best_of(runs, comparison)
    longer = {}
    flat = flatten(best.recipe)
    if best.status == "finished":
        lengths = ["run.steps", *(key for key in flat if key.endswith("schedule.steps"))]
        longer = dict.fromkeys(lengths, 2 * best.metadata.steps)
        longer |= {"eval.patience": 2 * flat["eval.patience"]} if "eval.patience" in flat else {}
    return {
        "dir": str(best.folder.path),
        "set": [f"{key}={value}" for key, value in longer.items()],
    }


def _row(settings: dict[str, Any], runs: list[RunSummary], ranking: Ranking) -> dict[str, Any]:
    runs = sorted(runs, key=lambda run: run.recipe["run"]["seed"])
    scores = [run.score(ranking) for run in runs]
    values = [score[1] for score in scores if score]
    return {
        "settings": settings,
        "runs": [str(run.folder.path) for run in runs],
        "seeds": [run.recipe["run"]["seed"] for run in runs],
        "values": values,
        "mean": fmean(values) if values else None,
        "interval": _interval(values),
        "diverged": sum(run.status == "diverged" for run in runs),
        "unfinished": sum(run.status == "unfinished" for run in runs),
        "pruned": sum(run.status == "pruned" for run in runs),
        "p_value": None,
        "differs": None,
    }


def _interval(values: list[float]) -> list[float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2:
        return None
    from scipy import stats

    half = stats.t.ppf(1 - _LEVEL / 2, len(values) - 1) * stdev(values) / len(values) ** 0.5
    return [float(fmean(values) + side) for side in (-half, half)]


def _welch(a: list[float], b: list[float]) -> float | None:
    """The two-sided p-value that two samples have one mean; None where the test says nothing."""
    if min(len(a), len(b)) < 2 or len({*a, *b}) == 1:
        return None
    from scipy import stats

    summaries = [number for x in (a, b) for number in (fmean(x), stdev(x), len(x))]
    return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)


def table_of(comparison: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The comparison as a header and rows of text, for the terminal and the report."""
    header = [*comparison["keys"], "runs", comparison["metric"], "95% interval", "against the best"]
    lines = []
    for rank, row in enumerate(comparison["rows"]):
        notes = [
            f"{row[what]} {what}" for what in ("diverged", "pruned", "unfinished") if row[what]
        ]
        if not comparison["comparable"]:
            notes.insert(0, "not comparable")
        elif rank == 0 and row["mean"] is not None:
            notes.insert(0, "best")
        elif row["p_value"] is not None:
            verdict = "differs" if row["differs"] else "not shown to differ"
            notes.insert(0, f"{verdict} (p = {row['p_value']:.2g})")
        values = [row["settings"][key] for key in comparison["keys"]]
        lines.append(
            [
                *("-" if v is None else v if isinstance(v, str) else json.dumps(v) for v in values),
                str(len(row["runs"])),
                "-" if row["mean"] is None else f"{row['mean']:.5g}",
                "{:.5g} to {:.5g}".format(*row["interval"]) if row["interval"] else "-",
                ", ".join(notes),
            ]
        )
    return header, lines
