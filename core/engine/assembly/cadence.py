"""When a run logs, evaluates, saves and ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Cadence:
    """Periods in steps, and `save_seconds`. The last step is always logged and saved."""

    steps: int
    log_every: int
    eval_every: int | None = None
    save_every: tuple[int, ...] = ()
    layers_every: int | None = None
    snapshot_every: Mapping[str, int] = field(default_factory=dict)
    save_seconds: float = float("inf")
    stop_at: int | None = None
    collect_every: int | None = None

    @property
    def end(self) -> int:
        """The step at which this process stops."""
        return self.steps if self.stop_at is None else min(self.steps, self.stop_at)

    def logs(self, steps: np.ndarray) -> np.ndarray:
        return (steps % self.log_every == 0) | (steps == self.steps)

    def evaluates(self, step: int) -> bool:
        return step == self.steps or (self.eval_every is not None and step % self.eval_every == 0)

    def measures_layers(self, step: int) -> bool:
        return self.layers_every is not None and step % self.layers_every == 0

    def saves(self, step: int) -> bool:
        return any(step % period == 0 for period in self.save_every)

    def until_pause(self, step: int) -> int:
        """The steps from `step` to the next one at which the host needs the state."""
        periods = [
            *self.save_every,
            *self.snapshot_every.values(),
            *filter(None, [self.eval_every, self.collect_every]),
        ]
        pauses = [self.end - step, *(period - step % period for period in periods)]
        if self.layers_every:  # The step that is measured is a chunk of its own.
            pauses.append(-(step + 1) % self.layers_every or 1)
        return min(pauses)
