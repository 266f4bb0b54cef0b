"""The host's account of a run: from each step's metrics to records, the best step and patience."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.core.engine.evaluation.goal import Estimate, Goal
from trainer.core.engine.host import notices
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.learner.optimizer import UNMEASURED
from trainer.core.engine.protocols.spec import Json

Record = dict[str, Json]


@dataclass
class Progress:
    """What the host knows after `step` updates. Each checkpoint stores it.

    Attributes:
        sums: Each training metric summed over the steps since the last logged one.
        counts: How many of those steps gave it a value.
        skipped: How many steps were skipped.
        pending: The record of `step`, held back from the history until its evaluation is done.
        leader: Of the steps that have been the best, the lowest cost's `value` and `parts`, with
            the mean of the `first` evaluation.
        stale: The evaluations since the leader's that have not become the best.
        squares: The sum of squares of each weight that a step updates only in part.
        position: Where each process stands in a stream.
        snapshots: The steps at which each target has had a snapshot written.
        losses: For each loss, its `first` few values and its `recent` ones.
        worst: The step whose loss has stood out most, as a Spike's fields.
        spiked: The last step whose loss was a spike.
        doubts: What is wrong with the result, once the run has ended.
        before: Each score of step 0, and whether its "min" or "max" is best, if that is known.
    """

    step: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    skipped: int = 0
    pending: Record | None = None
    best_step: int | None = None
    best_value: float | None = None
    leader: dict[str, Any] | None = None
    stale: int = 0
    squares: dict[str, float] = field(default_factory=dict)
    position: list[Json] | None = None
    snapshots: dict[str, list[int]] = field(default_factory=dict)
    losses: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    worst: Record | None = None
    spiked: int | None = None
    doubts: list[str] = field(default_factory=list)
    before: dict[str, list[Json]] = field(default_factory=dict)

    def absorb(
        self, metrics: StepMetrics, logged: np.ndarray, extra: Mapping[str, float]
    ) -> list[Record]:
        """Account for the next `len(logged)` steps, and return the records of the logged ones."""
        records = []
        start = 0
        for end in (np.flatnonzero(logged) + 1).tolist():
            self._add(metrics, start, end)
            gauges = {name: float(values[end - 1]) for name, values in metrics.gauges.items()}
            gauges = {name: value for name, value in gauges.items() if value != UNMEASURED}
            for name in [name for name in gauges if name.endswith("weight_norm")]:
                prefix = name.removesuffix("weight_norm")
                others = sum(sum_ for key, sum_ in self.squares.items() if key.startswith(prefix))
                gauges[name] = math.hypot(gauges[name], math.sqrt(max(others, 0)))
            records.append(self.close_window({**gauges, **extra}))
            start = end
        self._add(metrics, start, len(logged))
        return records

    def close_window(self, extra: Mapping[str, float]) -> Record:
        """This step's record, with the means since the last logged step."""
        means = {
            name: total / self.counts[name] if self.counts[name] else math.nan
            for name, total in self.sums.items()
        }
        values = {**means, **extra}
        if self.skipped:
            values["skipped"] = self.skipped
        self.sums = {}
        self.counts = {}
        return {"step": self.step} | {
            f"train/{name}": finite_or_none(v) for name, v in values.items()
        }

    def add_evaluation(
        self, metrics: Mapping[str, float], goal: Goal | None, estimates: Mapping[str, object]
    ) -> Record:
        """Take in this step's evaluation, and return the record that it completes."""
        assert self.pending is not None
        record = self.pending
        self.pending = None
        if goal and self.step:  # The start is only there to compare with.
            value = metrics[goal.metric]
            if math.isnan(value):
                notices.warn(
                    f"The held-out {goal.metric} is undefined, as an AUC of one class is. Such an "
                    "evaluation neither chooses a checkpoint nor counts against eval.patience."
                )
            else:
                is_best = math.isfinite(value) and self._rank(
                    value, estimates.get(goal.metric), goal
                )
                self.stale += not is_best and self.skipped < self.step
        if self.out_of_patience(goal) and any(self.counts.values()):
            record |= self.close_window({})
        return record | {f"eval/{name}": finite_or_none(value) for name, value in metrics.items()}

    def _rank(self, value: float, estimate: object, goal: Goal) -> bool:
        """Whether this is now the best step. Only one that is also a gain renews the patience."""
        parts = estimate.parts.tolist() if isinstance(estimate, Estimate) else []
        leader = self.leader or {"value": self.best_value, "parts": [], "first": sum(parts)}
        if self.best_step is None:
            leader = {"value": None, "parts": [], "first": sum(parts)}
        is_best = None
        if isinstance(estimate, Estimate):
            is_best = goal.prefers(estimate, leader["parts"], leader["first"])
        if is_best is None:
            is_gain = leader["value"] is None or goal.cost(value) < goal.cost(leader["value"])
            is_best = is_gain
        else:
            is_gain = goal.cost(sum(parts)) < goal.cost(sum(leader["parts"]))
        if not is_best:
            return False
        self.best_step = self.step
        self.best_value = value
        if is_gain:
            self.leader = leader | {"value": value, "parts": parts}
            self.stale = 0
        return True

    def out_of_patience(self, goal: Goal | None) -> bool:
        return goal is not None and goal.patience is not None and self.stale >= goal.patience

    def is_finished(self, steps: int, goal: Goal | None) -> bool:
        return not self.pending and (self.step >= steps or self.out_of_patience(goal))

    def _add(self, metrics: StepMetrics, start: int, end: int) -> None:
        sums = {name: rows[start:end] for name, rows in metrics.sums.items()}
        steps = metrics._replace(sums=sums, finite=metrics.finite[start:end])
        self.step += len(steps.finite)
        self.skipped += int((~steps.finite).sum())
        for name in steps.sums if len(steps.finite) else ():
            means = steps.means(name)
            self.sums[name] = _total(self.sums.get(name, 0.0), means)
            self.counts[name] = self.counts.get(name, 0) + len(means)
        for name, values in metrics.square_gains.items():
            self.squares[name] = _total(self.squares[name], values[start:end])


def _total(start: float, terms: np.ndarray) -> float:
    """The terms added one by one, so that the sum does not depend on where the chunks ended."""
    return float(np.add.accumulate(np.append(np.float64(start), terms))[-1])


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None
