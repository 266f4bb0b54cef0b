"""What a step tells the host, at as little cost to the step as possible."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.core.network import Weights
from trainer.core.optimizer.groups import Gradients, gradient_norm


class Reading(NamedTuple):
    """One step's report, or several stacked.

    Attributes:
        metrics: The batch's mean loss and metrics.
        gauges: The learning rate and the norms. They are measured only on logged steps.
        growth: For each table that is updated by rows, what its sum of squares gained. The host
            adds these tables to the weight norm, so that no step reads one whole.
        finite: False if the step was skipped or, where none may be, if it went wrong.
        strays: For each embedding table, an id that lay outside it, or NO_STRAY.
    """

    metrics: dict[str, Any]
    gauges: dict[str, Any]
    growth: dict[str, Any]
    finite: Any
    strays: dict[str, Any]


def measure(
    logged: jax.Array, rate: jax.Array, grads: Gradients, changes: Weights, params: Weights
) -> dict[str, jax.Array]:
    """The gauges if `logged`, and otherwise zeros for the norms."""
    sizes = [_size(change, logged) for change in changes.values()]

    def norms() -> dict[str, jax.Array]:
        return {
            "grad_norm": gradient_norm(grads),
            "update_norm": optax.tree.norm(sizes),
            "weight_norm": _norm(params),
        }

    zeros = dict.fromkeys(("grad_norm", "update_norm", "weight_norm"), jnp.float32(0))
    return {"learning_rate": rate, **jax.lax.cond(logged, norms, lambda: zeros)}


def looks_finite(loss: jax.Array, results: Weights) -> jax.Array:
    """Whether the loss and the first few entries of each of an update's results are finite.

    Reading every entry would slow each step. A bad gradient nearly always spreads to whole arrays;
    one that does not shows in the next loss, and all the state is checked before it is saved.
    """
    samples = [array.reshape(-1)[:8] for array in results.values()]
    return jnp.isfinite(jnp.concatenate([loss[None], *samples])).all()


@jax.jit
def sum_of_squares(weights: Any) -> jax.Array:
    # As a dot product, because optax.tree.norm would first square a large array into a copy.
    weights = optax.tree.cast(weights, jnp.float32)
    return jnp.float32(optax.tree.vdot(weights, weights))


def _size(array: jax.Array, logged: jax.Array) -> jax.Array:
    """On logged steps, something with the norm of `array`. A large one need not then be kept."""
    if array.size < 2**20:
        return array
    return jax.lax.cond(logged, lambda: _norm(array), lambda: jnp.float32(0))


def _norm(weights: Any) -> jax.Array:
    return jnp.sqrt(sum_of_squares(weights))
