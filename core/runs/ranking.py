"""Ranking runs, with seeds grouped. It reads files only, and needs no JAX."""

import json
import math
import re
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
from trainer.core.host import files, notices
from trainer.core.storage.checkpoint import DamagedError
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import read_history
from trainer.core.storage.metadata import Metadata

_LEVEL = 0.05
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
class Trial:
    """One run, as far as its recipe and history tell."""

    folder: RunFolder
    recipe: dict[str, Any]
    metadata: Metadata
    history: list[dict[str, Any]]
    progress: dict[str, Any] | None  # That of its latest checkpoint.

    @classmethod
    def read(cls, folder: RunFolder) -> "Trial":
        metadata, latest = folder.read_metadata(), None
        for step in reversed(folder.steps()):
            with suppress(DamagedError):
                latest = latest or folder.open(step)
        faults = folder.changed_files() | {folder.history.name: folder.history_fault(latest)}
        for name in filter(faults.get, faults):
            notices.warn(f"{folder.path / name} {faults[name]} since the run wrote it.")
        recipe = read_recipe(folder.recipe, text=metadata.recipe).as_dict()
        progress = folder.progress_at(latest) if latest else None
        return cls(folder, recipe, metadata, read_history(folder.history), progress)

    def scored_on(self, key: str) -> dict[str, Any]:
        """All that decides which examples its metric `key` was measured on, and in what units."""
        recipe, stored = flatten(self.recipe), files.read_json(self.folder.data)
        content = dict(stored.get("fingerprint", {}) if isinstance(stored, dict) else {})
        keys = ["task.env", *(f"data.{name}" for name in ("label", "weight", "field"))]
        keys += [
            k
            for k in recipe
            if re.fullmatch(r"(task|losses\.\d+)\.kind", k) and key.endswith("/loss")
        ]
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
        tokens = "data.tokenizer" in recipe and (
            "alphabet" in stored["encoder"] or stored["encoder"]
        )
        return (
            {f"the data's {name.removeprefix('data.')}": v for name, v in content.items()}
            | named
            | {"data.tokenizer": tokens}
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe's keys, with each plug-in's content standing beside its name."""
        ignored = ("run.seed", *INCIDENTAL)
        settings = {k: v for k, v in flatten(self.recipe).items() if not k.startswith(ignored)}
        root = f"{absolute(self.folder.plugins)}/"
        for key, value in settings.items():
            if isinstance(value, str) and value.startswith(root):
                content = files.sha256(Path(value.rpartition(":")[0]))[:6]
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

    def score(self, key: str, mode: str, best: bool) -> tuple[int, float] | None:
        """The step and value that stand for this run: its best, or else its last."""
        points = [p for p in self.curve(key) if not best or p[0] > self.metadata.scored_after]
        if not points or self.status == "diverged":
            return None
        if best and self.progress and self.progress["best_step"] is not None:
            return self.progress["best_step"], self.progress["best_value"]
        return (min if mode == "min" else max)(points, key=lambda p: p[1]) if best else points[-1]


@dataclass(frozen=True)
class Ranking:
    """What runs are ranked by. With `best` a run counts by its best value, else by its last."""

    key: str
    mode: str = "min"
    best: bool = False


def find_trials(paths: Sequence[Path]) -> list[Trial]:
    """The runs at `paths`, each of which is a run or a folder of runs, such as a sweep."""
    folders: dict[Path, RunFolder] = {}
    for path in map(user_path, paths):
        inside = sorted(path.iterdir()) if path.is_dir() and not RunFolder(path).exists else []
        for run in [child for child in inside if RunFolder(child).exists] or [path]:
            folder = RunFolder.locate(run)[0]
            folders.setdefault(folder.path.resolve(), folder)
    return [Trial.read(folder) for folder in folders.values()]


def ranking_of(trials: Sequence[Trial]) -> Ranking:
    """The recipes' metric, else the held-out loss, else the training loss (the first one)."""
    goals = {(t.recipe["eval"].get("metric"), t.recipe["eval"].get("mode")) for t in trials}
    metric, mode = next(iter(goals))
    if len(goals) == 1 and metric:
        return Ranking(f"eval/{metric}", mode, best=True)
    finished = [trial for trial in trials if trial.status == "finished"] or trials
    loss = "".join(f"{each['name']}/" for each in trials[0].recipe.get("losses", [])[:1]) + "loss"
    return Ranking(
        f"eval/{loss}" if all(t.curve(f"eval/{loss}") for t in finished) else f"train/{loss}"
    )


def compare_trials(trials: Sequence[Trial]) -> dict[str, Any]:
    """A row for each setting, best first. Settings with a run that diverged come last."""
    ranking = ranking_of(trials)
    settings = [trial.settings for trial in trials]
    keys = [
        key
        for key in dict.fromkeys(key for each in settings for key in each)
        if len({json.dumps(each.get(key), default=str) for each in settings}) > 1
    ]
    if "run.steps" in keys and all(
        s.get("optimizer.schedule.steps") == s.get("run.steps") for s in settings
    ):
        keys = [key for key in keys if key != "optimizer.schedule.steps"]
    groups: dict[str, list[Trial]] = {}
    for trial, each in zip(trials, settings, strict=True):
        setting = json.dumps({key: each.get(key) for key in keys}, default=str)
        groups.setdefault(setting, []).append(trial)
    rows = [_row(json.loads(setting), group, ranking) for setting, group in groups.items()]
    sign = 1 if ranking.mode == "min" else -1
    rows.sort(key=lambda row: row["runs"])  # A tie goes by name, in whatever order runs are given.
    rows.sort(key=lambda row: (row["mean"] is None, row["diverged"] > 0, sign * (row["mean"] or 0)))
    bases = [trial.scored_on(ranking.key) for trial in trials]
    if unlike := sorted({k for a in bases for k in a | bases[0] if a.get(k) != bases[0].get(k)}):
        notices.warn(
            "These runs were scored on different data or in different ways, so their "
            f"{ranking.key} cannot be compared, and none is named best. They differ in: "
            f"{listing(unlike)}."
        )
    for row in [] if unlike else rows[1:]:
        row["p_value"] = _welch(rows[0]["values"], row["values"])
        row["differs"] = None if row["p_value"] is None else row["p_value"] < _LEVEL
    return {
        "metric": ranking.key,
        "mode": ranking.mode,
        "keys": keys,
        "comparable": not unlike,
        "rows": rows,
    }


def best_of(trials: Sequence[Trial], comparison: dict[str, Any]) -> Trial:
    """The best run of the best setting. A tie goes to the lowest seed."""
    ranking, by_path = ranking_of(trials), {str(trial.folder.path): trial for trial in trials}

    def cost(trial: Trial) -> float:
        score = trial.score(ranking.key, ranking.mode, ranking.best)
        return math.inf if score is None else score[1] if ranking.mode == "min" else -score[1]

    return min((by_path[run] for run in comparison["rows"][0]["runs"]), key=cost)


def winner_of(trials: Sequence[Trial], comparison: dict[str, Any]) -> dict[str, Any] | None:
    """The best run, and the overrides with which it would train on."""
    if not comparison["comparable"] or comparison["rows"][0]["mean"] is None:
        return None
    best = best_of(trials, comparison)
    longer, flat = {}, flatten(best.recipe)
    if best.status == "finished":
        lengths = ["run.steps", *(key for key in flat if key.endswith("schedule.steps"))]
        longer = dict.fromkeys(lengths, 2 * best.metadata.steps)
        longer |= {"eval.patience": 2 * flat["eval.patience"]} if "eval.patience" in flat else {}
    return {
        "dir": str(best.folder.path),
        "set": [f"{key}={value}" for key, value in longer.items()],
    }


def _row(settings: dict[str, Any], trials: list[Trial], ranking: Ranking) -> dict[str, Any]:
    trials = sorted(trials, key=lambda trial: trial.recipe["run"]["seed"])
    scores = [trial.score(ranking.key, ranking.mode, ranking.best) for trial in trials]
    values = [score[1] for score in scores if score]
    return {
        "settings": settings,
        "runs": [str(trial.folder.path) for trial in trials],
        "seeds": [trial.recipe["run"]["seed"] for trial in trials],
        "values": values,
        "mean": fmean(values) if values else None,
        "interval": _interval(values),
        "diverged": sum(trial.status == "diverged" for trial in trials),
        "unfinished": sum(trial.status == "unfinished" for trial in trials),
        "pruned": sum(trial.status == "pruned" for trial in trials),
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
