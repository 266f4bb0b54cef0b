"""Whether a change to [model] or [task] alters what a run's weights compute, or how they score.

No component has to declare that: evaluation is traced with the old tables and with the new, and
the programs are compared. A new dropout rate thus changes nothing, and a new activation does.
"""

from typing import NamedTuple

from trainer.config.schema import Recipe
from trainer.core.assembly import components
from trainer.core.assembly.resolve import resolve_components
from trainer.core.runs.changes import Changes
from trainer.core.runs.plan import Plan

_CHOOSING = ("eval.metric", "eval.mode", "eval.weights", "task.kind")


class Effect(NamedTuple):
    """A key that changed what the weights compute, and whether the old scores no longer compare."""

    rewired_by: str | None
    rescored: bool


def effect_of(changed: Changes, before: Recipe, plan: Plan) -> Effect:
    model_key, task_key = (
        next((k for k in changed if k.startswith(t)), None) for t in ("model.", "task.")
    )
    rewired = model_key is not None and not _scores_alike(plan, before, "model")
    rescored = rewired or any(key in changed for key in _CHOOSING)
    rescored = rescored or (task_key is not None and not _scores_alike(plan, before, "task"))
    return Effect(model_key if rewired else None, rescored)


def _scores_alike(plan: Plan, before: Recipe, table: str) -> bool:
    """Whether the plan would evaluate in just the same way with this table as it was `before`."""
    recipe, learner = plan.experiment.recipe, plan.experiment.learner
    spec = plan.experiment.data.schema.spec
    try:
        old = resolve_components(recipe.with_values({table: before.as_dict()[table]}))
        assert old.task is not None
        network = components.build_network(old.model, spec, recipe.run.precision)
        task = components.build_task(old.task, spec if old.data else None, recipe.run.batch_size)
        episodes = [getattr(each.own, "episodes", None) for each in (task, learner.task)]
        was, now = (
            plan.lower_scoring(network, task),
            plan.lower_scoring(learner.network, learner.task),
        )
        return was.as_text() == now.as_text() and episodes[0] == episodes[1]
    except Exception:  # The old code may be gone, or be the very thing that the change mends.
        return False
