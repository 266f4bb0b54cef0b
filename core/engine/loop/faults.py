"""Reading a chunk's metrics for what a run cannot go on from, and saying what went wrong."""

import jax
import numpy as np

from trainer.config.errors import DivergedError
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.loop.spikes import Spike, failure_at
from trainer.core.engine.protocols import checks


class Fault(DivergedError):
    """A step that went wrong. A rewind may get the run past it."""

    def __init__(self, message: str, spike: Spike) -> None:
        super().__init__(message)
        self.spike = spike


def sound_steps(learner: Learner, metrics: StepMetrics) -> int:
    """How many steps came before the first that was not finite, or failed a check."""
    good = metrics.finite | learner.guard.skips_nonfinite
    if metrics.spiked is not None:
        good = good | metrics.spiked
    for results in metrics.checks.values():
        good = good & (results == checks.PASSED)
    return len(good) if good.all() else int(good.argmin())


def fault_at(learner: Learner, metrics: StepMetrics, index: int, step: int) -> Fault:
    """That of the chunk's step at `index`, which is number `step` of the run."""
    row = jax.tree.map(lambda rows: rows[index], metrics)
    checks.raise_failure(row.checks, f"At step {step}")
    sums = {name: row.sums[name] for name in learner.loss_names}
    losses = {name: float(total) / float(weight or 1) for name, (total, weight) in sums.items()}
    name = min(losses, key=lambda name: np.isfinite(losses[name]))
    what = f"the {name.replace('/', ' ')} was {losses[name]:.4g}"
    if np.isfinite(losses[name]):
        what = f"the update was not finite, though {what}"
    return Fault(f"Training diverged at step {step}: {what}.", failure_at(step, name, losses[name]))


def check_something_was_learned(skipped: int, steps: int) -> None:
    if skipped == steps:
        raise DivergedError(
            f"Nothing was learned: all {steps:,} steps were skipped. To see why, leave "
            "run.on_nonfinite, on_spike and skip_steps at their defaults."
        )
