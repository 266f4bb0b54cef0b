"""What a step tells the host, at as little cost to the step as possible."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.core.learner.gradients import Backward
from trainer.core.learner.optimizer import Gradients, Occasion, Update, gradient_norm
from trainer.core.parameters.embedding import NO_STRAY
from trainer.core.parameters.network import Weights

_LARGE = 2**20
_ZERO = np.float32(0)
_UNMEASURED: Any = dict.fromkeys(("grad_norm", "update_norm", "weight_norm"), _ZERO)


class StepMetrics(NamedTuple):
    """One step's report, or several stacked.

    Attributes:
        sums: The weighted sum of the loss and of each metric, with the sum of its weights.
        gauges: The learning rate and the norms. They are measured only on logged steps, and
            are negative for a loss that sat the step out.
        table_squares: For each table that is updated by rows, what its sum of squares gained. The
            host adds these tables to the weight norm, so that no step reads one whole.
        finite: False if the step was skipped or, where none may be, if it went wrong.
        strays: For each embedding table, an id that lay outside it, or NO_STRAY.
    """

    sums: dict[str, Any]
    gauges: dict[str, Any]
    table_squares: dict[str, Any]
    finite: Any
    strays: dict[str, Any]

    def means(self, name: str) -> np.ndarray:
        """On the host, a metric's mean in each step that has one and was not skipped."""
        total, weight = self.sums[name][self.finite & (self.sums[name][:, 1] != 0)].T
        return total / weight

    def idle(self) -> "StepMetrics":
        """From the shapes of a loss's report, its report of a step in which it does not run."""
        sums, squares = optax.tree.zeros_like((self.sums, self.table_squares))
        gauges = dict.fromkeys(self.gauges, np.float32(-1))
        return StepMetrics(
            sums, gauges, squares, np.True_, dict.fromkeys(self.strays, np.int32(NO_STRAY))
        )


def report(
    prefix: str, backward: Backward, update: Update, now: Occasion, rate: jax.Array, is_logged: Any
) -> tuple[Weights, StepMetrics]:
    """The update's weights, and its metrics under names that begin with `prefix`."""
    squares = update.table_squares
    dense = {name: array for name, array in update.params.items() if name not in squares}
    if isinstance(is_logged, bool):
        norms = _measure_apart(backward.grads, update, dense) if is_logged else _UNMEASURED
    else:
        norms, dense = _measure_if(is_logged, backward.grads, update.changes, dense)
    finite = now.ok
    if finite is True:
        # On an accelerator, a sample of each result would cost a kernel, and a collective too.
        results = dense | squares if now.platform == "cpu" else {"": gradient_norm(backward.grads)}
        finite = _looks_finite(now.loss, results)
    sums = {name: jnp.stack(each) for name, each in backward.forward.metrics.items()}
    parts = sums, {"learning_rate": rate, **norms}, squares
    named = [{prefix + name: value for name, value in part.items()} for part in parts]
    return update.params | dense, StepMetrics(named[0], named[1], named[2], finite, backward.strays)


def combine(reports: list[StepMetrics]) -> StepMetrics:
    """One step's report from those of its losses."""
    whole, *rest = reports
    for part in rest:
        strays = {n: jnp.maximum(s, whole.strays.get(n, NO_STRAY)) for n, s in part.strays.items()}
        whole = StepMetrics(
            whole.sums | part.sums,
            whole.gauges | part.gauges,
            whole.table_squares | part.table_squares,
            whole.finite & part.finite,
            whole.strays | strays,
        )
    return whole


def _measure_if(
    logged: jax.Array, grads: Gradients, changes: Weights, params: Weights
) -> tuple[dict[str, jax.Array], Weights]:
    """The norms, or zeros unless `logged`, and the dense `params` unchanged.

    A large weight's gradient and change are measured on their own, and the weight is made to
    wait for that. Otherwise XLA would keep them all until the step's end, for the norms alone.
    """
    grads, changes, params = dict(grads), dict(changes), dict(params)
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
    changes, weights = dict(update.changes), {}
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
def sum_of_squares(weights: Any) -> jax.Array:
    # As a dot product, because optax.tree.norm would first square a large array into a copy.
    weights = optax.tree.cast(weights, jnp.float32)
    return jnp.float32(optax.tree.vdot(weights, weights))


def _each_norm(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(_norm, arrays))


def _norm(weights: Any) -> jax.Array:
    return jnp.sqrt(sum_of_squares(weights))
