"""A close look at one step, in programs of their own that leave the state as it is."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.extend import core

from trainer.core.engine.learner import keys
from trainer.core.engine.learner.metrics import sum_of_squares
from trainer.core.engine.learner.optimizer import UpdateContext, gradient_norm
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.protocols.spec import Batch, PyTree

Statistics = dict[str, dict[str, PyTree]]


def look_at_step(learner: Learner, state: TrainState, batch: Batch) -> tuple[PyTree, Statistics]:
    """The next step's losses, and for each parameter the norms that the log has of them all.

    `dead` is the share of a parameter's units, along its last axis, with no gradient at all. A
    loss that sits this step out is measured too, but the losses after it see no change.
    """
    state, batch, key = learner.prepare(learner.rollouts.in_step(state, batch), batch)
    losses = {}
    statistics = {}
    for objective in learner.objectives:
        grads, result = learner.gradient(objective, batch, keys.named(key, objective.prefix), state)
        context = UpdateContext(result.loss.mean, True, learner.platform)
        update = objective.optimizer.update(grads, state, context)
        losses[f"{objective.prefix}loss"] = result.metrics["loss"].mean
        for name, gradient in grads.items():
            values = jnp.atleast_1d(jax.tree.leaves(gradient)[-1])
            statistics[name] = {
                "grad_norm": gradient_norm({name: gradient}),
                "update_norm": jnp.sqrt(sum_of_squares(update.changes[name])),
                "weight_norm": jnp.sqrt(sum_of_squares(update.state.params[name])),
                "start_norm": jnp.sqrt(sum_of_squares(state.params[name])),
                "dead": (values == 0).all(axis=range(values.ndim - 1)).mean(),
            }
        moved = update.state._replace(buffers=state.buffers | result.buffers)
        state = _if_due(objective.every, state, moved)
    return losses, statistics


def _if_due(period: int, state: TrainState, moved: TrainState) -> TrainState:
    if period == 1:
        return moved
    return jax.lax.cond((state.step + 1) % period == 0, lambda: moved, lambda: state)


def results_of_step(learner: Learner, state: TrainState, batch: Batch) -> list[PyTree]:
    """What must be finite in the next step, in the order in which it is computed."""
    losses, statistics = look_at_step(learner, state, batch)
    norms = [[each[key] for each in statistics.values()] for key in ("grad_norm", "update_norm")]
    return [losses, *norms]


def example_losses(learner: Learner, prefix: str, state: TrainState, batch: Batch) -> jax.Array:
    """Each example's loss in a batch of its own, with no augmentation or dropout."""
    model_and_task = replace(learner.model_and_task, augment=())
    key = keys.key_for(state.key, keys.TRAIN, state.step)

    def alone(example: Batch) -> jax.Array:
        _, own = model_and_task.prepare(state, {n: a[None] for n, a in example.items()}, key)
        result = model_and_task.forward(prefix, state, {}, {}, own, key, training=False)
        return result.metrics["loss"].mean

    return jax.lax.map(alone, batch)


def order_of_use(learner: Learner, state: TrainState, batch: Batch) -> list[str]:
    """The trained parameters, in the order in which they first meet the batch."""

    def losses(params: PyTree, state: TrainState, batch: Batch) -> PyTree:
        state, batch, key = learner.prepare(state, batch)
        forward = learner.model_and_task.forward
        return [forward(o.prefix, state, params, {}, batch, key).loss for o in learner.objectives]

    jaxpr = jax.make_jaxpr(losses)(state.params, state, batch).jaxpr
    names = sorted(state.params)
    made_of = {variable: [name] for variable, name in zip(jaxpr.invars, names, strict=False)}
    order = []
    for equation in jaxpr.eqns:
        inputs = [each for each in equation.invars if not isinstance(each, core.Literal)]
        used = [name for each in inputs for name in made_of.get(each, ())]
        if all(each in made_of for each in inputs):  # Such as a cast of a weight.
            made_of |= dict.fromkeys(equation.outvars, used)
        else:
            order += used
    return list(dict.fromkeys([*order, *names]))
