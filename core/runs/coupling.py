"""Whether a loss couples the examples of a batch, as a contrastive one does.

Such a loss changes with the size of the batch that it is shown, so splitting a batch changes it.
"""

import copy
from dataclasses import replace

import numpy as np

from trainer.core.assembly.experiment import Experiment
from trainer.core.data.order import examples_at
from trainer.core.devices.stopping import Interrupted, Stop
from trainer.core.host import notices
from trainer.core.learner.state import EvalState
from trainer.core.loop.evaluation import Evaluator

_HALF = 4
_TRIES = 4


def warn_of_lone_examples(experiment: Experiment) -> None:
    is_lone = experiment.settings.batch_size == experiment.learner.microbatches
    if is_lone and experiment.network.statistics:
        notices.warn(
            "Each micro-batch has one example, so BatchNorm normalizes it against itself alone, "
            "which leaves nothing of a dense layer's output. Raise run.batch_size, lower "
            "run.microbatches, or use LayerNorm."
        )


def warn_of_coupling(experiment: Experiment, state: EvalState, stop: Stop) -> None:
    batch_size = experiment.settings.batch_size
    learner = experiment.learner
    effects = []
    if learner.microbatches > 1:
        part = batch_size // learner.microbatches
        effects.append(f"run.microbatches shows it {part} at a time, which trains another loss")
    size = experiment.settings.eval_batch_size
    if size != batch_size and experiment.data.heldout and not learner.model_and_task.task.evaluates:
        effects.append(
            f"with an eval.batch_size of {size}, eval/loss is not the loss that is trained"
        )
    if effects and experiment.data.train and _couples(experiment, state, stop):
        notices.warn(
            "The loss is not a sum over examples: it couples those of a batch. So it depends on "
            f"seeing all {batch_size} together, but {', and '.join(effects)}."
        )


def _couples(experiment: Experiment, state: EvalState, stop: Stop) -> bool:
    """A sum over examples has `L(a, b) + L(c, d) == L(a, d) + L(c, b)` for any half-batches."""
    source = experiment.data.train
    model_and_task = experiment.learner.model_and_task
    assert source is not None
    task = copy.copy(model_and_task.task)
    task.evaluates = False  # So that it is scored by its losses.
    evaluator = Evaluator(replace(model_and_task, task=task), source, 2 * _HALF, experiment.layout)
    rows = examples_at(np.arange(_TRIES * 4 * _HALF), len(source), 0).reshape(_TRIES, 4, _HALF)
    for a, b, c, d in rows:
        try:
            batches = [np.concatenate(pair) for pair in ((a, b), (c, d), (a, d), (c, b))]
            scores = [evaluator.score(state, batch, 0, stop).sums for batch in batches]
        except Interrupted:
            raise
        except Exception:  # It may insist on its own batch size. Any other fault will come again.
            return False
        totals = np.array(
            [[sums[f"{prefix}loss"].total for sums in scores] for prefix in task.losses]
        )
        if (np.abs(totals @ [1, 1, -1, -1]) > 1e-5 * np.abs(totals).sum(axis=1)).any():
            return True
    return False
