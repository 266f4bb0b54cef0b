"""`--search` and `--prune`, through Optuna.

The run folders are the only record of results. Each question gets a new study that is told them
all, so any worker can ask, and a search goes on wherever it was stopped.
"""

import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.config.grid import Span
from trainer.core.engine.host import notices
from trainer.core.engine.runs.launch import new_run
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.tools.buckets.client import BucketError
from trainer.core.tools.sweeps.scores import Ranking, RunSummary
from trainer.core.tools.sweeps.trials import Sweep, Trial, name_of

Axes = Mapping[str, list[Any] | Span]

_RANDOM_AT_FIRST = 8
_REDRAWS = 50
# A trial stops once it is worse than this percentile of the finished ones were at its step.
_PERCENTILE = 25.0
_FINISHED_BEFORE_PRUNING = 3


class Study:
    """Optuna's view of the trials so far."""

    def __init__(self, ranking: Ranking, axes: Axes, seeds: int) -> None:
        self.optuna = notices.import_extra("optuna", "A search")
        self.ranking = ranking
        self._axes = axes
        self._random_trials = _RANDOM_AT_FIRST * seeds
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self._ended: dict[Path, Any] = {}
        self.trials: list[Trial] = []

    def draw(self, number: int, attempt: int) -> dict[str, Any]:
        samplers = self.optuna.samplers
        seed = number * _REDRAWS + attempt
        with warnings.catch_warnings(action="ignore"):  # It calls these two options experimental.
            sampler = samplers.TPESampler(
                n_startup_trials=self._random_trials,
                multivariate=True,
                constant_liar=True,
                seed=seed,
            )
            sampler = samplers.RandomSampler(seed) if attempt > 2 else sampler
            study = self.create(self.trials, sampler=sampler)
            drawn = study.ask(self._distributions()).params
        return {key: _value(axis, drawn[key]) for key, axis in self._axes.items()}

    def create(self, trials: Iterable[Trial], **parts: Any) -> Any:
        direction = "minimize" if self.ranking.mode == "min" else "maximize"
        study = self.optuna.create_study(direction=direction, **parts)
        for trial in trials:
            study.add_trial(self._ended.get(trial.folder.path) or self._told(trial))
        return study

    def _told(self, trial: Trial) -> Any:
        states = self.optuna.trial.TrialState
        ending = trial.ending
        run = RunSummary.read(trial.folder)
        curve = dict(run.points(self.ranking.metric)) if ending else {}
        params = {}
        for key, axis in self._axes.items():
            params[key] = (
                trial.settings[key] if isinstance(axis, Span) else axis.index(trial.settings[key])
            )
        told = {"state": states.PRUNED if ending else states.RUNNING}  # Divergence ranks last, too.
        if ending == "finished" and (score := run.score(self.ranking)):
            told = {"state": states.COMPLETE, "value": score.value}
            # One that ran out of patience stands at its last value from then on.
            every = trial.written.eval.every
            steps = run.metadata.steps
            curve |= dict.fromkeys(range(max(curve), steps, every or steps), curve[max(curve)])
        created = self.optuna.trial.create_trial(
            params=params, distributions=self._distributions(), intermediate_values=curve, **told
        )
        return self._ended.setdefault(trial.folder.path, created) if ending else created

    def _distributions(self) -> dict[str, Any]:
        kinds = self.optuna.distributions

        def of(axis: list[Any] | Span) -> Any:
            if not isinstance(axis, Span):
                return kinds.CategoricalDistribution(range(len(axis)))
            if axis.form == "int":
                return kinds.IntDistribution(axis.low, axis.high)
            return kinds.FloatDistribution(axis.low, axis.high, log=axis.form == "loguniform")

        return {key: of(axis) for key, axis in self._axes.items()}


class Pruner:
    """Holds a trial against those finished ones whose scores compare with its own."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._metric = study.ranking.metric
        self._meanings: dict[Path, dict[str, Any]] = {}

    def should_prune(self, folder: RunFolder) -> bool:
        rule = self._study.optuna.pruners.PercentilePruner(
            _PERCENTILE, n_startup_trials=_FINISHED_BEFORE_PRUNING
        )
        try:
            meaning = self._meaning(folder)
            finished = [trial for trial in self._study.trials if trial.ending == "finished"]
            rivals = [trial for trial in finished if self._meaning(trial.folder) == meaning]
            asked = self._study.create(rivals, pruner=rule).ask()
            points = RunSummary.read(folder).points(self._metric)
        except BucketError:  # The other trials cannot be read just now.
            return False
        # Only the latest value, as Optuna would go by the best of all that it is told.
        for step, value in points[-1:]:
            asked.report(value, step)
        return bool(asked.should_prune())

    def _meaning(self, folder: RunFolder) -> dict[str, Any]:
        if folder.path not in self._meanings:
            run = RunSummary.read(folder)
            self._meanings[folder.path] = run.meaning(self._metric, run.metadata.steps)
        return self._meanings[folder.path]


class Search:
    """The settings that have been drawn, which all workers share through search.json."""

    def __init__(self, sweep: Sweep, axes: Axes, count: int, study: Study) -> None:
        self._sweep = sweep
        self._count = count
        self._study = study
        self._file = sweep.store / "search.json"
        self._space = repr(dict(axes))
        self._points: list[dict[str, Any]] = []
        self._rounds: list[list[Trial]] = []
        self._possible: dict[str, bool] = {}

    def rounds(self) -> list[list[Trial]]:
        """The trials so far, as they were drawn together."""
        stored: dict[str, Any] = (
            self._file.get_json() if self._file.exists() else {"space": self._space, "rounds": []}
        )
        if stored["space"] != self._space:
            raise InputError(
                f"{self._sweep.folder} holds a search of other ranges. Choose another --dir."
            )
        for points in stored["rounds"][len(self._rounds) :]:
            self._rounds.append(
                [t for point in filter(self._is_possible, points) for t in self._sweep.at(point)]
            )
        self._stored = stored
        self._points = [point for each in stored["rounds"] for point in each]
        self._study.trials = [trial for each in self._rounds for trial in each]
        return self._rounds

    def _is_possible(self, point: dict[str, Any]) -> bool:
        """Ranges that are each sound may still meet in a setting that is not."""
        if (name := name_of(point)) not in self._possible:
            try:
                trial = self._sweep.at(point)[0]
                with self._sweep.about(trial):
                    self._possible[name] = trial.folder.exists or bool(new_run(trial.written))
            except InputError as error:
                self._possible[name] = False
                notices.say(f"Passing over a draw that cannot be trained. {error}")
        return self._possible[name]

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
            tries = (self._study.draw(number, attempt) for attempt in range(_REDRAWS))
            new = (point for point in tries if point not in self._points and point not in fresh)
            if point := next(filter(self._is_possible, new), None):
                fresh.append(point)
                self._study.trials += self._sweep.at(point)
        if fresh:
            self._file.put_json(self._stored | {"rounds": [*self._stored["rounds"], fresh]})
        return bool(fresh)


def _value(axis: list[Any] | Span, drawn: Any) -> Any:
    """A float is rounded, as it becomes part of a folder's name."""
    if not isinstance(axis, Span):
        return axis[drawn]
    return (
        drawn if axis.form == "int" else float(min(max(float(f"{drawn:.4g}"), axis.low), axis.high))
    )
