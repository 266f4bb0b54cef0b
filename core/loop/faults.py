"""Reading a chunk's metrics for what ends a run, and saying what went wrong."""

import jax
import numpy as np

from trainer.config.errors import DivergedError
from trainer.core.learner.metrics import StepMetrics
from trainer.core.learner.step import Learner
from trainer.core.loop.feed import Feed
from trainer.core.protocols import checks


def sound_steps(learner: Learner, metrics: StepMetrics) -> int:
    """How many steps came before the first that ends the run."""
    good = metrics.finite | learner.skip_nonfinite
    for results in metrics.checks.values():
        good = good & (results == checks.PASSED)
    return len(good) if good.all() else int(good.argmin())


def fail(learner: Learner, feed: Feed, metrics: StepMetrics, index: int, step: int) -> None:
    """Raise for the chunk's step at `index`, which is number `step` of the run."""
    row = jax.tree.map(lambda rows: rows[index], metrics)
    checks.raise_failure(row.checks, f"At step {step}")
    losses = {
        f"{o.prefix.replace('/', ' ')}loss": row.sums[f"{o.prefix}loss"][0]
        for o in learner.objectives
    }
    faults = [f"the {name} was {loss}" for name, loss in losses.items() if not np.isfinite(loss)]
    remedy = "Try a lower optimizer.learning_rate, optimizer.clip_norm"
    if spoiled := feed.not_finite(step - 1):
        remedy = f"That batch's {spoiled[0]!r} holds NaN or infinity. Mend the data"
    raise DivergedError(
        f"Training diverged at step {step}: {[*faults, 'the update was not finite'][0]}. Earlier "
        f'checkpoints are kept. {remedy}, or set run.on_nonfinite = "skip".'
    )


def check_something_was_learned(skipped: int, steps: int) -> None:
    if skipped == steps:
        raise DivergedError(
            f"Nothing was learned: all {steps:,} steps were skipped, because the loss or its "
            'gradient was not finite. Set run.on_nonfinite = "stop" to see why.'
        )
