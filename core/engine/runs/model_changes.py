"""What a change of recipe does, found by tracing the run with the old keys and with the new.

No component has to declare that. A new dropout rate leaves the evaluation as it was, a new
activation does not, and a new range of initial values leaves even the training step as it was.
"""

from typing import NamedTuple

import jax
import numpy as np

from trainer.config.errors import RecipeError
from trainer.config.schema import Group, Optimizer, Recipe
from trainer.core.engine.assembly.assemble import assemble, build_model_and_task
from trainer.core.engine.assembly.resolve import resolve, resolve_components
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.host import notices
from trainer.core.engine.learner.forward import ModelAndTask
from trainer.core.engine.protocols.spec import batch_of
from trainer.core.engine.runs.changes import NEW_RUN, Changes, refusal

_CHOOSING = ("eval.metric", "eval.mode", "eval.weights", "task.kind")


def initialization_text(run: Run) -> str:
    return jax.jit(run.learner.init).lower(np.uint32(0), {}).as_text()


def step_text(run: Run) -> str:
    learner = run.learner
    state = jax.eval_shape(learner.init, np.uint32(0), {})
    data = run.data
    batch = batch_of(data.schema.spec, run.settings.batch_size) if data.train else {}
    return jax.jit(learner.step, static_argnums=2).lower(state, batch, False).as_text()


def check_takes_effect(changed: Changes, run: Run) -> None:
    """Refuse a component's argument that only decides how the state begins."""
    own = {*Optimizer.model_fields, *Group.model_fields}
    for key, (was, now) in changed.items():
        is_argument = key.startswith(("model.", "task.", "optimizer."))
        if is_argument and own.isdisjoint(key.split(".")[-2:]) and _only_begins(run, key, was):
            why = "it only decides how the state begins, before the first step"
            raise RecipeError(refusal(key, was, now, why, NEW_RUN))


def _only_begins(run: Run, key: str, was: object) -> bool:
    recipe = run.recipe
    try:
        recipe = recipe.without([key]) if was is None else recipe.with_values({key: was})
        with notices.hushed():
            before = assemble(resolve(recipe), run.past, run.layout)
        initialization = initialization_text(before)
        is_drawn_on_host = key.startswith("model.") and "callback" in initialization
        if initialization == initialization_text(run) and not is_drawn_on_host:
            return False
        return step_text(before) == step_text(run)
    except Exception:  # The old value need not fit the other changes.
        return False


class Effect(NamedTuple):
    """A key that changed what the weights compute, and whether the old scores no longer compare."""

    rewired_by: str | None
    rescored: bool


def effect_of(changed: Changes, before: Recipe, run: Run) -> Effect:
    def alters(table: str) -> str | None:
        key = next((key for key in changed if key.startswith(f"{table}.")), None)
        return key if key and not _scores_alike(run, before, table) else None

    rewired_by = alters("model")
    is_of_questions = run.own_metric.partition("/")[0] in run.data.questions
    sources = ["eval.sets."] if is_of_questions or run.own_metric != run.settings.metric else []
    if not (is_of_questions or run.own_metric in run.task.modes):
        sources.append("eval.hooks.")
    chosen_anew = any(key in _CHOOSING or key.startswith(tuple(sources)) for key in changed)
    return Effect(rewired_by, bool(rewired_by or chosen_anew or alters("task") or alters("losses")))


def _scores_alike(run: Run, before: Recipe, table: str) -> bool:
    """Whether the run would evaluate in just the same way with this table as it was `before`."""
    try:
        both = _with_table(run, table, before), run.learner.model_and_task
        was, now = (
            (run.programs.lower_scoring(each).as_text(), each.task.episodes) for each in both
        )
        return was == now
    except Exception:  # The old code may be gone, or be the very thing that the change mends.
        return False


def _with_table(run: Run, table: str, other: Recipe) -> ModelAndTask:
    """Its model and task as they would be with this table from an `other` recipe."""
    spec = run.data.schema.spec
    resolved = resolve_components(run.recipe.with_values({table: other.as_dict().get(table)}))
    return build_model_and_task(resolved, spec, resolved.build_task(run.data.schema), run.layout)[0]
