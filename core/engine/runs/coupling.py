"""Whether splitting a batch into micro-batches changes what is trained."""

import copy
from dataclasses import replace

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.data.order import examples_at
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.evaluation.scorer import Evaluator
from trainer.core.engine.learner.state import EvalState
from trainer.core.engine.restoring.state import Initialization, initial_state

_HALF = 4
_TRIES = 4
_IF_MEANT = "If that is meant, set run.per_microbatch = true."


def check_microbatches(run: Run) -> None:
    microbatches = run.learner.microbatches
    size = run.settings.batch_size // microbatches
    if run.settings.per_microbatch:
        return
    if size == 1 and set(run.network.statistics) & set(run.network.changing):
        raise RecipeError(
            "run.batch_size: each micro-batch has one example, so BatchNorm normalizes it against "
            "itself alone, which leaves nothing of a dense layer's output. Raise run.batch_size, "
            f"lower run.microbatches, or use LayerNorm. {_IF_MEANT}"
        )
    if microbatches == 1 or not run.data.train:
        return
    state = initial_state(run, Initialization(), Stop())
    if _couples(run, state.for_evaluation("model", {})):
        raise RecipeError(
            "run.microbatches: the loss is not a sum over examples, but compares those of a batch. "
            f"Showing it {size} at a time would train another loss. {_IF_MEANT}"
        )


def _couples(run: Run, state: EvalState) -> bool:
    """A sum over examples has `L(a, b) + L(c, d) == L(a, d) + L(c, b)` for any half-batches."""
    source = run.data.train
    model_and_task = run.learner.model_and_task
    assert source is not None
    task = copy.copy(model_and_task.task)
    task.evaluates = False  # So that it is scored by its losses.
    evaluator = Evaluator(replace(model_and_task, task=task), source, 2 * _HALF, run.layout)
    rows = examples_at(np.arange(_TRIES * 4 * _HALF), len(source), 0).reshape(_TRIES, 4, _HALF)
    for a, b, c, d in rows:
        try:
            batches = [np.concatenate(pair) for pair in ((a, b), (c, d), (a, d), (c, b))]
            scores = [evaluator.score(state, batch, 0, Stop()).sums for batch in batches]
        except Exception:  # It may insist on its own batch size. Any other fault will come again.
            return False
        totals = np.array(
            [[sums[f"{prefix}loss"].total for sums in scores] for prefix in task.losses]
        )
        if (np.abs(totals @ [1, 1, -1, -1]) > 1e-5 * np.abs(totals).sum(axis=1)).any():
            return True
    return False
