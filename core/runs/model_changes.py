"""Whether a change of recipe alters what a run's weights compute, or how they score.

No component has to declare that: evaluation is traced with the old tables and with the new, and
the programs are compared. A new dropout rate thus changes nothing, and a new activation does.
"""

from typing import NamedTuple

from trainer.config.schema import Recipe
from trainer.core.assembly.changes import Changes
from trainer.core.runs.plan import Plan

_CHOOSING = ("eval.metric", "eval.mode", "eval.weights", "task.kind")


class Effect(NamedTuple):
    """A key that changed what the weights compute, and whether the old scores no longer compare."""

    rewired_by: str | None
    rescored: bool


def effect_of(changed: Changes, before: Recipe, plan: Plan) -> Effect:
    def alters(table: str) -> str | None:
        key = next((key for key in changed if key.startswith(f"{table}.")), None)
        return key if key and not _scores_alike(plan, before, table) else None

    rewired_by = alters("model")
    experiment = plan.experiment
    sources = ["eval.sets."] if experiment.own_metric != experiment.settings.metric else []
    if experiment.own_metric not in experiment.learner.model_and_task.task.modes:
        sources.append("eval.hooks.")
    chosen_anew = any(key in _CHOOSING or key.startswith(tuple(sources)) for key in changed)
    return Effect(rewired_by, bool(rewired_by or chosen_anew or alters("task") or alters("losses")))


def _scores_alike(plan: Plan, before: Recipe, table: str) -> bool:
    """Whether the plan would evaluate in just the same way with this table as it was `before`."""
    try:
        both = plan.experiment.with_table(table, before), plan.experiment.learner.model_and_task
        was, now = ((plan.lower_scoring(each).as_text(), each.task.episodes) for each in both)
        return was == now
    except Exception:  # The old code may be gone, or be the very thing that the change mends.
        return False
