"""Watching each step's loss on the host, from the metrics that a chunk returns in any case."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainer.core.engine.learner.guard import WINDOW, usual_and_margin
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.loop.progress import Progress, finite_or_none

_FIRST = 8  # So many losses say where a run began.
_RISE = 32  # The furthest back that a spike's onset is looked for.


class Spike(NamedTuple):
    """A step whose loss stood out, or was not finite, in which case `loss` is None.

    Attributes:
        score: Its distance above the `usual` loss, in margins. A spike's is over 1.
        onset: The step at which the loss began to rise.
    """

    step: int
    name: str
    loss: float | None
    usual: float | None
    score: float
    onset: int

    @property
    def limit(self) -> float:
        """The loss above which the step was a spike."""
        if self.loss is None or self.usual is None or self.score <= 1:
            return math.inf
        return self.usual + (self.loss - self.usual) / self.score

    @property
    def words(self) -> str:
        name = self.name.replace("/", " ")
        if self.loss is None or self.usual is None or self.score <= 1:
            return f"the {name}'s gradient was far above its usual size"
        return f"the {name} was {self.loss:.4g}, against a usual {self.usual:.4g}"


def failure_at(step: int, name: str = "loss", loss: float = math.nan) -> Spike:
    return Spike(step, name, finite_or_none(loss), None, 0, step)


def find_spikes(
    progress: Progress, metrics: StepMetrics, count: int, names: list[str], tolerance: float
) -> list[Spike]:
    """Those among the `count` steps that follow the `progress`, which takes their losses in."""
    found = [spike for name in names for spike in _scan(progress, metrics, count, name, tolerance)]
    return sorted(found, key=lambda spike: (spike.step, -spike.score))


def _scan(
    progress: Progress, metrics: StepMetrics, count: int, name: str, tolerance: float
) -> Iterator[Spike]:
    totals, weights = metrics.sums[name][:count].T
    skipped = np.zeros(count, bool) if metrics.spiked is None else metrics.spiked[:count]
    places = np.flatnonzero((metrics.finite[:count] | skipped) & (weights != 0))
    if not places.size:
        return
    losses = totals[places] / weights[places]
    steps = progress.step + 1 + places
    known = progress.losses.setdefault(name, {"first": [], "recent": []})
    blank = np.full(WINDOW - len(known["recent"]), np.nan)
    series = np.concatenate([blank, known["recent"], losses], dtype=np.float32)
    first = [*known["first"], *known["recent"], losses[0]][0]
    usual, margin = usual_and_margin(sliding_window_view(series[:-1], WINDOW), first, np)
    scores = np.nan_to_num((losses - usual) / (tolerance * margin))
    is_spike = scores > 1 if metrics.spiked is None else skipped[places]
    known["recent"] = series[max(len(blank), len(losses)) :].tolist()
    if (progress.step == 0 or known["first"]) and progress.spiked is None:
        known["first"] += losses[(steps <= _FIRST) & (np.cumsum(is_spike) == 0)].tolist()

    def spike_at(index: int) -> Spike:
        before = series[WINDOW + index - _RISE : WINDOW + index][::-1]
        rise = np.append(before > usual[index] + tolerance * margin[index] / 3, False).argmin()
        step = int(steps[index])
        values = float(losses[index]), finite_or_none(float(usual[index])), float(scores[index])
        return Spike(step, name, *values, step - int(rise))

    worst = spike_at(int(scores.argmax()))
    if worst.score > (progress.worst or {"score": 0})["score"]:
        progress.worst = worst._asdict()
    yield from map(spike_at, np.flatnonzero(is_spike).tolist())
