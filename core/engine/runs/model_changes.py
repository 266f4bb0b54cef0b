"""What a change of recipe does, found by tracing the run with the old keys and with the new.

No component has to declare that. A new dropout rate leaves the evaluation as it was, a new
activation does not, and a new range of initial values leaves even the training step as it was.
"""

from typing import NamedTuple

import jax
import numpy as np

from trainer.config.errors import RecipeError
from trainer.config.schema import Group, Optimizer, Recipe
from trainer.core.engine.assembly.changes import NEW_RUN, Changes, refusal
from trainer.core.engine.assembly.experiment import Experiment, assemble
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.spec import batch_of
from trainer.core.engine.runs.plan import Plan

_CHOOSING = ("eval.metric", "eval.mode", "eval.weights", "task.kind")


def initialization_text(experiment: Experiment) -> str:
    return jax.jit(experiment.learner.init).lower(np.uint32(0), {}).as_text()


def step_text(experiment: Experiment) -> str:
    learner = experiment.learner
    state = jax.eval_shape(learner.init, np.uint32(0), {})
    data = experiment.data
    batch = batch_of(data.schema.spec, experiment.settings.batch_size) if data.train else {}
    return jax.jit(learner.step, static_argnums=2).lower(state, batch, False).as_text()


def check_takes_effect(changed: Changes, experiment: Experiment) -> None:
    """Refuse a component's argument that only decides how the state begins."""
    own = {*Optimizer.model_fields, *Group.model_fields}
    for key, (was, now) in changed.items():
        is_argument = key.startswith(("model.", "task.", "optimizer."))
        if (
            is_argument
            and own.isdisjoint(key.split(".")[-2:])
            and _only_begins(experiment, key, was)
        ):
            why = "it only decides how the state begins, before the first step"
            raise RecipeError(refusal(key, was, now, why, NEW_RUN))


def _only_begins(experiment: Experiment, key: str, was: object) -> bool:
    recipe = experiment.recipe
    try:
        recipe = recipe.without([key]) if was is None else recipe.with_values({key: was})
        with notices.hushed():
            before = assemble(resolve(recipe), experiment.past, experiment.layout)
        initialization = initialization_text(before)
        is_drawn_on_host = key.startswith("model.") and "callback" in initialization
        if initialization == initialization_text(experiment) and not is_drawn_on_host:
            return False
        return step_text(before) == step_text(experiment)
    except Exception:  # The old value need not fit the other changes.
        return False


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
