"""Ranking runs by their scores, with seeds grouped."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from trainer.config.errors import listing
from trainer.config.overrides import flatten
from trainer.config.secrets import VARIABLE
from trainer.core.engine.host import notices
from trainer.core.tools.sweeps.comparability import differences
from trainer.core.tools.sweeps.scores import Ranking, RunSummary, Score

_LEVEL = 0.05
_FEW_KEYS = 3
_MOST_KEYS = 5


def ranking_of(runs: Sequence[RunSummary]) -> Ranking:
    """The recipes' metric, else the held-out loss, else the training loss (the first one)."""
    goals = {(each.recipe.eval.metric, each.recipe.eval.mode) for each in runs}
    metric, mode = next(iter(goals))
    if len(goals) == 1 and metric and not VARIABLE.search(metric):  # Its value is not stored.
        return Ranking(f"eval/{metric}", mode or "min", best=True)
    finished = [run for run in runs if run.status == "finished" and not run.damage] or runs
    losses = runs[0].recipe.losses
    loss = f"{losses[0].name}/loss" if losses else "loss"
    return Ranking(
        f"eval/{loss}" if all(t.curve(f"eval/{loss}") for t in finished) else f"train/{loss}"
    )


def compare_runs(runs: Sequence[RunSummary]) -> dict[str, Any]:
    """A row for each setting, best first. Settings with a run that diverged come last."""
    ranking = ranking_of(runs)
    scores = [run.score(ranking) for run in runs]
    known = []
    groups: dict[str, tuple[dict[str, Any], str | None, list[tuple[RunSummary, Score | None]]]] = {}
    for run, score in zip(runs, scores, strict=True):
        step = score.step if score else run.metadata.steps + 1
        settings = run.settings(step)
        earlier = run.earlier(step) if settings else "unknown settings"
        group = json.dumps([settings or run.folder.path, earlier], default=str, sort_keys=True)
        groups.setdefault(group, (settings or {}, earlier, []))[2].append((run, score))
        if settings:
            known.append(settings)
    keys = _telling_keys(known)
    rows: list[dict[str, Any]] = [
        {"settings": {key: settings.get(key) for key in keys}, "earlier": earlier} | _row(members)
        for settings, earlier, members in groups.values()
    ]
    rows.sort(key=lambda row: row["runs"])  # A tie goes by name, in whatever order runs are given.
    rows.sort(
        key=lambda row: (row["mean"] is None, row["diverged"] > 0, ranking.cost(row["mean"] or 0))
    )
    _name(rows, keys)
    if unlike := differences([score.meaning for score in scores if score]):
        notices.warn(
            "These runs were scored on different data or in different ways, so their "
            f"{ranking.metric} cannot be compared, and none is named best. They differ in: "
            f"{listing(sorted(unlike))}."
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


def _telling_keys(settings: list[dict[str, Any]]) -> list[str]:
    """Those that differ, without any that merely follows from another."""
    keys = differences(settings)
    if any(key.startswith("data.") for key in keys):
        keys = [key for key in keys if key != "data"]
    if all(each.get("optimizer.schedule.steps") == each.get("run.steps") for each in settings):
        keys = [key for key in keys if key != "optimizer.schedule.steps"]
    return keys


def best_of(runs: Sequence[RunSummary], comparison: dict[str, Any]) -> RunSummary:
    """The best run of the best setting. A tie goes to the lowest seed."""
    ranking = ranking_of(runs)
    by_path = {str(run.folder.path): run for run in runs}

    def cost(run: RunSummary) -> float:
        score = run.score(ranking)
        return ranking.cost(score.value) if score else math.inf

    return min((by_path[path] for path in comparison["rows"][0]["runs"]), key=cost)


def has_winner(comparison: dict[str, Any]) -> bool:
    return comparison["comparable"] and comparison["rows"][0]["mean"] is not None


def winner_of(runs: Sequence[RunSummary], comparison: dict[str, Any]) -> dict[str, Any] | None:
    """The best run, and the overrides with which it would train on."""
    if not has_winner(comparison):
        return None
    best = best_of(runs, comparison)
    longer = {}
    flat = flatten(best.recipe.as_dict())
    if best.status == "finished":
        lengths = ["run.steps", *(key for key in flat if key.endswith("schedule.steps"))]
        longer = dict.fromkeys(lengths, 2 * best.metadata.steps)
        longer |= {"eval.patience": 2 * flat["eval.patience"]} if "eval.patience" in flat else {}
    return {
        "dir": str(best.folder.path),
        "set": [f"{key}={value}" for key, value in longer.items()],
    }


def _row(members: list[tuple[RunSummary, Score | None]]) -> dict[str, Any]:
    """Only different seeds are repeats. Of the runs with one seed, the longest counts."""
    members = sorted(members, key=lambda m: (m[0].seed, -len(m[0].history), m[0].folder.path))
    runs = [run for run, _ in members]
    counted: dict[int, Score] = {}
    for run, score in members:
        if score:
            counted.setdefault(run.seed, score)
    values = [score.value for score in counted.values()]
    return {
        "runs": [str(run.folder.path) for run in runs],
        "seeds": [run.seed for run in runs],
        "values": values,
        "steps": [score.step for score in counted.values()],
        "weights": next((score.weights for score in counted.values()), None),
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
    if min(len(a), len(b)) < 2 or len(set(a)) == len(set(b)) == 1:
        return None
    from scipy import stats

    summaries = [number for x in (a, b) for number in (fmean(x), stdev(x), len(x))]
    return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)


def _name(rows: list[dict[str, Any]], keys: list[str]) -> None:
    """Name each row by its settings. Of many keys, it lists only those in which it stands out."""
    short = {key: _shortest(key, keys) for key in keys}
    texts = [{key: _text(row["settings"][key]) for key in keys} for row in rows]
    for row, own in zip(rows, texts, strict=True):
        shared = {key: sum(other[key] == own[key] for other in texts) for key in keys}
        telling = [key for key in keys if len(keys) <= _FEW_KEYS or 2 * shared[key] <= len(rows)]
        # The keys of a table that another kind has replaced only follow from that.
        kinds = tuple(key.removesuffix("kind") for key in telling if key.endswith(".kind"))
        telling = [key for key in telling if key.endswith(".kind") or not key.startswith(kinds)]
        words = [f"{short[key]}={own[key]}" for key in telling]
        more = [f"+{len(words) - _MOST_KEYS} more"] if words[_MOST_KEYS:] else []
        row["name"] = " ".join(words[:_MOST_KEYS] + more) or Path(row["runs"][0]).name
    names = Counter(row["name"] for row in rows)
    for row in rows:
        if names[row["name"]] > 1:
            row["name"] += f" ({row['runs'][0]})"


def _shortest(key: str, keys: list[str]) -> str:
    """Its last parts, as few as tell it from the others. "kind" or a number says nothing alone."""
    parts = key.split(".")
    for first in reversed(range(1, len(parts))):
        end = ".".join(parts[first:])
        is_vague = parts[first] in ("kind", "path", "every") or parts[first].isdecimal()
        if not is_vague and sum(f".{other}".endswith(f".{end}") for other in keys) == 1:
            return end
    return key


def _text(value: Any) -> str:
    if isinstance(value, str):
        return Path(value).name if value.startswith("/") else value
    return "unset" if value is None else json.dumps(value, separators=(",", ":"))


def table_of(comparison: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The comparison as a header and rows of text, for the terminal and the report."""
    header = ["setting", comparison["metric"], "step", "runs", "95% interval", "folder"]
    header.append("against the best")
    lines = []
    for rank, row in enumerate(comparison["rows"]):
        notes = [
            f"{row[what]} {what}" for what in ("diverged", "pruned", "unfinished") if row[what]
        ]
        if (seeds := len(set(row["seeds"]))) < len(row["runs"]):
            notes.append(f"only {seeds} seed(s)")
        if row["weights"] not in (None, "model"):
            notes.append(f"weights {row['weights']}")
        if row["earlier"]:
            notes.append(f"after {row['earlier']}")
        if not comparison["comparable"]:
            notes.insert(0, "not comparable")
        elif rank == 0 and row["mean"] is not None:
            notes.insert(0, "best")
        elif row["p_value"] is not None:
            verdict = "differs" if row["differs"] else "not shown to differ"
            notes.insert(0, f"{verdict} (p = {row['p_value']:.2g})")
        steps = sorted({min(row["steps"]), max(row["steps"])}) if row["steps"] else []
        folder = Path(row["runs"][0]).name  # A sweep's only repeats the setting.
        lines.append(
            [
                row["name"],
                "-" if row["mean"] is None else f"{row['mean']:.5g}",
                " to ".join(f"{step:,}" for step in steps) or "-",
                str(len(row["runs"])),
                "{:.5g} to {:.5g}".format(*row["interval"]) if row["interval"] else "",
                "" if "=" in folder or folder == row["name"] or row["runs"][1:] else folder,
                ", ".join(notes),
            ]
        )
    blank = {"runs": "1"}
    used = [n for n, name in enumerate(header) if any(x[n] != blank.get(name, "") for x in lines)]
    return [header[n] for n in used], [[line[n] for n in used] for line in lines]
