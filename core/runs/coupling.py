"""Whether a loss couples the examples of a batch, as a contrastive one does.

Such a loss changes with the size of the batch that it is shown, so splitting a batch changes it.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from trainer.core.assembly.experiment import Experiment, eval_batch_size
from trainer.core.data.order import examples_at
from trainer.core.devices.stopping import Interrupted, Stop
from trainer.core.host import notices
from trainer.core.learner.state import EvalState
from trainer.core.loop.evaluation import Evaluator
from trainer.core.protocols.task import Task

_HALF, _TRIES = 4, 4


def warn_of_lone_examples(experiment: Experiment) -> None:
    run = experiment.recipe.run
    if run.batch_size == run.microbatches and experiment.network.statistics:
        notices.warn(
            "Each micro-batch has one example, so BatchNorm normalizes it against itself alone, "
            "which leaves nothing of a dense layer's output. Raise run.batch_size, lower "
            "run.microbatches, or use LayerNorm."
        )


def warn_of_coupling(experiment: Experiment, state: EvalState, stop: Stop) -> None:
    run, own = experiment.recipe.run, experiment.learner.problem.task.own
    effects, part = [], run.batch_size // run.microbatch_count
    if run.microbatch_count > 1:
        effects.append(f"run.microbatches shows it {part} at a time, which trains another loss")
    size = eval_batch_size(experiment.recipe)
    if size != run.batch_size and experiment.data.heldout and not hasattr(own, "evaluate"):
        effects.append(
            f"with an eval.batch_size of {size}, eval/loss is not the loss that is trained"
        )
    if effects and experiment.data.train and _couples(experiment, state, stop):
        notices.warn(
            "The loss is not a sum over examples: it couples those of a batch. So it depends on "
            f"seeing all {run.batch_size} together, but {', and '.join(effects)}."
        )


def _couples(experiment: Experiment, state: EvalState, stop: Stop) -> bool:
    """A sum over examples has `L(a, b) + L(c, d) == L(a, d) + L(c, b)` for any half-batches."""
    source, problem = experiment.data.train, experiment.learner.problem
    assert source is not None
    parts = {"prepare": problem.task.own.prepare} if hasattr(problem.task.own, "prepare") else {}
    # The task without its own evaluation.
    task = Task(SimpleNamespace(**parts, batched=problem.task.batched), problem.task.losses)
    evaluator = Evaluator(replace(problem, task=task), source, 2 * _HALF, experiment.layout)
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
