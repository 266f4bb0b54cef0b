"""What a step tells the host, at as little cost to the step as possible."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.core.engine.learner.gradients import Forward
from trainer.core.engine.learner.optimizer import (
    UNMEASURED,
    Gradients,
    Update,
    UpdateContext,
    gradient_norm,
)
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.parameters.tables import overlay
from trainer.core.engine.protocols.checks import PASSED
from trainer.core.engine.protocols.spec import PyTree

_LARGE = 2**20
_ZERO = np.float32(0)
_UNMEASURED: PyTree = dict.fromkeys(("grad_norm", "update_norm", "weight_norm"), _ZERO)


class StepMetrics(NamedTuple):
    """One step's report, or several stacked.

    Attributes:
        sums: The weighted sum of the loss and of each metric, with the sum of its weights.
        gauges: The learning rate and the norms. They are measured only on logged steps, and
            are negative for a loss that sat the step out.
        square_gains: For each weight that is updated in part, what its sum of squares gained. The
            host adds these weights to the weight norm, so that no step reads one whole.
        finite: False if the step was skipped or, where none may be, if it went wrong.
        checks: The results of the model's own checks.
        spiked: Whether the step was skipped as a spike, in a run that skips those.
    """

    sums: dict[str, PyTree]
    gauges: dict[str, PyTree]
    square_gains: dict[str, PyTree]
    finite: PyTree
    checks: dict[str, PyTree]
    spiked: PyTree = None

    def means(self, name: str) -> np.ndarray:
        """On the host, a metric's mean in each step that has one and was not skipped."""
        total, weight = self.sums[name][self.finite & (self.sums[name][:, 1] != 0)].T
        return total / weight

    def idle(self) -> "StepMetrics":
        """From the shapes of a loss's report, its report of a step in which it does not run."""
        sums, gains = optax.tree.zeros_like((self.sums, self.square_gains))
        gauges = dict.fromkeys(self.gauges, np.float32(UNMEASURED))
        checks = dict.fromkeys(self.checks, np.int32(PASSED))
        spiked = None if self.spiked is None else np.False_
        return StepMetrics(sums, gauges, gains, np.True_, checks, spiked)


def plain(value: Any) -> Any:
    """Any kind of number as Python's own, and an array as a list. All else is left as it is."""
    if isinstance(value, str) or type(value) is int or not hasattr(value, "__float__"):
        return value
    return np.asarray(value).tolist() if np.ndim(value) else float(value)


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's metrics that are one number, without its counts of examples."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, int | float) and name.rpartition("/")[2] != "examples"
    }


def measure(
    prefix: str,
    grads: Gradients,
    forward: Forward,
    update: Update,
    context: UpdateContext,
    rate: jax.Array,
    is_logged: jax.Array | bool,
) -> tuple[TrainState, StepMetrics]:
    """The update's state, and its metrics under names that begin with `prefix`."""
    weights = {name: update.state.params[name] for name in update.exact}
    if isinstance(is_logged, bool):
        norms = _measure_apart(grads, update, weights) if is_logged else _UNMEASURED
    else:
        norms, weights = _measure_if(is_logged, grads, update.changes, weights)
    finite = context.ok
    if finite is True and context.platform == "cpu":
        finite = _looks_finite(context.loss, weights | update.square_gains)
    elif finite is True:  # A sample of each weight would cost a kernel, and a collective too.
        finite = _looks_finite(context.loss, {"": gradient_norm(grads)})
    sums = {name: jnp.stack(each) for name, each in forward.metrics.items()}
    sums, gauges, gains = (
        {prefix + name: value for name, value in part.items()}
        for part in (sums, {"learning_rate": rate, **norms}, update.square_gains)
    )
    state = update.state._replace(params=update.state.params | weights)
    return state, StepMetrics(sums, gauges, gains, finite, forward.checks)


def combine(reports: list[StepMetrics]) -> StepMetrics:
    """One step's report from those of its losses."""
    whole, *rest = reports
    for part in rest:
        checks = {n: jnp.maximum(c, whole.checks.get(n, PASSED)) for n, c in part.checks.items()}
        whole = StepMetrics(
            whole.sums | part.sums,
            whole.gauges | part.gauges,
            whole.square_gains | part.square_gains,
            whole.finite & part.finite,
            whole.checks | checks,
            None if whole.spiked is None else whole.spiked | part.spiked,
        )
    return whole


def _measure_if(
    logged: jax.Array, grads: Gradients, changes: Weights, params: Weights
) -> tuple[dict[str, jax.Array], Weights]:
    """The norms, or zeros unless `logged`, and the `params` unchanged.

    A large weight's gradient and change are measured on their own, and the weight is made to
    wait for that. Otherwise XLA would keep them all until the step's end, for the norms alone.
    """
    grads = dict(grads)
    changes = dict(changes)
    params = dict(params)
    for name in [name for name, weight in params.items() if weight.size >= _LARGE]:
        grads[name], changes[name] = jax.lax.cond(
            logged, _each_norm, lambda _: (_ZERO, _ZERO), (grads[name], changes[name])
        )
        params[name] = jnp.where(changes[name] < 0, 0, params[name])  # No norm is negative.
    return jax.lax.cond(logged, lambda: _norms(grads, changes, params), lambda: _UNMEASURED), params


def _measure_apart(grads: Gradients, update: Update, params: Weights) -> dict[str, jax.Array]:
    """The norms, in a program of their own that must round the update as the unlogged one does.

    They read the update's results only through a barrier, which XLA fuses nothing across.
    """
    changes = dict(update.changes)
    weights = {}
    for name, weight in params.items():
        before, after = update.exact[name]
        before, after, weights[name] = jax.lax.optimization_barrier((before, after, weight))
        changes[name] = after - before
    return _norms(grads, changes, weights)


def _norms(grads: Gradients, changes: Weights, params: Weights) -> dict[str, jax.Array]:
    return {
        "grad_norm": gradient_norm(grads),
        "update_norm": _norm(changes),
        "weight_norm": _norm(params),
    }


def _looks_finite(loss: jax.Array, results: Weights) -> jax.Array:
    """Whether the loss and the first few entries of each of an update's results are finite.

    Reading every entry would slow each step. A bad gradient nearly always spreads to whole arrays;
    one that does not shows in the next loss, and all the state is checked before it is saved.
    """
    samples = [jnp.float32(array.reshape(-1)[:8]) for array in results.values()]
    return jnp.isfinite(jnp.concatenate([loss[None], *samples])).all()


@jax.jit
def sum_of_squares(weights: PyTree) -> jax.Array:
    # As a dot product, because optax.tree.norm would first square a large array into a copy.
    weights = optax.tree.cast(weights, jnp.float32)
    return jnp.float32(optax.tree.vdot(weights, weights))


@jax.jit
def distances(model: Weights, targets: Mapping[str, dict[str, PyTree]]) -> dict[str, jax.Array]:
    """Each target's Euclidean distance from these weights, as a share of their norm."""
    found = {}
    for target, copy in targets.items():
        own = optax.tree.cast({name: model[name] for name in copy if name in model}, jnp.float32)
        whole = overlay(own, {name: copy[name] for name in own})
        found[target] = _norm(optax.tree.sub(whole, own)) / _norm(own)
    return found


def _each_norm(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(_norm, arrays))


def _norm(weights: PyTree) -> jax.Array:
    return jnp.sqrt(sum_of_squares(weights))
