"""`--search` and `--prune`, through Optuna.

The run folders are the only record of results. Each question gets a new study that is told them
all, so any worker can ask, and a search goes on wherever it was stopped.
"""

import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.config.grid import Span
from trainer.core.host import files, notices
from trainer.core.runs.ranking import Ranking
from trainer.core.storage.history import read_history
from trainer.core.sweeps.trials import Entry, Sweep

Axes = Mapping[str, list[Any] | Span]

_RANDOM_AT_FIRST, _REDRAWS = 8, 50
# A trial stops once it is worse than this percentile of the finished ones were at its step.
_PERCENTILE, _FINISHED_BEFORE_PRUNING = 25.0, 3


class Judge:
    """Optuna's view of the trials so far."""

    def __init__(self, ranking: Ranking, axes: Axes) -> None:
        self._optuna, self._ranking, self._axes = (
            notices.import_extra("optuna", "A search"),
            ranking,
            axes,
        )
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._ended: dict[Path, Any] = {}
        self.entries: list[Entry] = []

    def is_hopeless(self, folder: Path, step: int) -> bool:
        pruner = self._optuna.pruners.PercentilePruner(
            _PERCENTILE, n_startup_trials=_FINISHED_BEFORE_PRUNING
        )
        trial = self._study(pruner=pruner).ask()
        for at, value in self._curve(folder).items():
            trial.report(value, at)
        return trial.should_prune()

    def draw(self, number: int, attempt: int) -> dict[str, Any]:
        samplers, seed = self._optuna.samplers, number * _REDRAWS + attempt
        with warnings.catch_warnings(action="ignore"):  # It calls these two options experimental.
            sampler = samplers.TPESampler(
                n_startup_trials=_RANDOM_AT_FIRST, multivariate=True, constant_liar=True, seed=seed
            )
            study = self._study(sampler=samplers.RandomSampler(seed) if attempt > 2 else sampler)
            drawn = study.ask(self._distributions()).params
        return {key: _value(axis, drawn[key]) for key, axis in self._axes.items()}

    def _study(self, **parts: Any) -> Any:
        direction = "minimize" if self._ranking.mode == "min" else "maximize"
        study = self._optuna.create_study(direction=direction, **parts)
        for entry in self.entries:
            study.add_trial(self._ended.get(entry.folder.path) or self._told(entry))
        return study

    def _told(self, entry: Entry) -> Any:
        states, ending = self._optuna.trial.TrialState, entry.ending
        curve, params = self._curve(entry.folder.path), {}
        for key, axis in self._axes.items():
            params[key] = (
                entry.settings[key] if isinstance(axis, Span) else axis.index(entry.settings[key])
            )
        told = {"state": states.PRUNED if ending else states.RUNNING}  # Divergence ranks last, too.
        if ending == "finished" and curve:
            best = (min if self._ranking.mode == "min" else max)(curve.values())
            told = {
                "state": states.COMPLETE,
                "value": best if self._ranking.best else curve[max(curve)],
            }
            # One that ran out of patience stands at its last value from then on.
            every, steps = entry.written.eval.every, entry.folder.read_metadata().steps
            curve |= dict.fromkeys(range(max(curve), steps, every or steps), curve[max(curve)])
        trial = self._optuna.trial.create_trial(
            params=params, distributions=self._distributions(), intermediate_values=curve, **told
        )
        return self._ended.setdefault(entry.folder.path, trial) if ending else trial

    def _curve(self, folder: Path) -> dict[int, float]:
        """At each evaluation, the value by which the run would be ranked if it ended there."""
        key, curve = self._ranking.key, {}
        best: list[float] = []
        for record in read_history(folder / "metrics.jsonl"):
            if record.get(key) is not None:
                best = [(min if self._ranking.mode == "min" else max)([*best, record[key]])]
                curve[record["step"]] = best[0] if self._ranking.best else record[key]
        return curve

    def _distributions(self) -> dict[str, Any]:
        kinds = self._optuna.distributions

        def of(axis: list[Any] | Span) -> Any:
            if not isinstance(axis, Span):
                return kinds.CategoricalDistribution(range(len(axis)))
            if axis.form == "int":
                return kinds.IntDistribution(axis.low, axis.high)
            return kinds.FloatDistribution(axis.low, axis.high, log=axis.form == "loguniform")

        return {key: of(axis) for key, axis in self._axes.items()}


class Search:
    """The settings that have been drawn, which all workers share through search.json."""

    def __init__(self, sweep: Sweep, axes: Axes, count: int, judge: Judge) -> None:
        self._sweep, self._count, self._judge = sweep, count, judge
        self._file, self._space = sweep.folder / "search.json", repr(dict(axes))
        self._points: list[dict[str, Any]] = []
        self._rounds: list[list[Entry]] = []

    def rounds(self) -> list[list[Entry]]:
        """The trials so far, as they were drawn together."""
        stored: dict[str, Any] = (
            files.read_json(self._file)
            if self._file.exists()
            else {"space": self._space, "rounds": []}
        )
        if stored["space"] != self._space:
            raise InputError(
                f"{self._sweep.folder} holds a search of other ranges. Choose another --dir."
            )
        for points in stored["rounds"][len(self._rounds) :]:
            self._rounds.append([entry for point in points for entry in self._sweep.at(point)])
        self._stored, self._points = stored, [point for each in stored["rounds"] for point in each]
        self._judge.entries = [entry for each in self._rounds for entry in each]
        return self._rounds

    def draw(self, most: int) -> bool:
        """Add a round of up to `most` settings. False once there are enough, or no new ones."""
        while True:
            with self._sweep.claim(["search"]) as is_ours:
                if is_ours:
                    return self._draw(most)
            time.sleep(0.05)

    def _draw(self, most: int) -> bool:
        self.rounds()
        fresh: list[dict[str, Any]] = []
        for number in range(len(self._points), min(len(self._points) + most, self._count)):
            tries = (self._judge.draw(number, attempt) for attempt in range(_REDRAWS))
            if point := next((p for p in tries if p not in self._points and p not in fresh), None):
                fresh.append(point)
                self._judge.entries += self._sweep.at(point)
        if fresh:
            files.write_json(
                self._file, self._stored | {"rounds": [*self._stored["rounds"], fresh]}
            )
        return bool(fresh)


def _value(axis: list[Any] | Span, drawn: Any) -> Any:
    """A float is rounded, as it becomes part of a folder's name."""
    if not isinstance(axis, Span):
        return axis[drawn]
    return (
        drawn if axis.form == "int" else float(min(max(float(f"{drawn:.4g}"), axis.low), axis.high))
    )
