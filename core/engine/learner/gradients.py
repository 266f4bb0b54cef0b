"""The gradient of a batch's loss, in one piece or by micro-batches."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.core.engine.learner.averages import WeightedSum
from trainer.core.engine.learner.optimizer import Gradients, Optimizer, scale_gradients
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.checks import Checks
from trainer.core.engine.protocols.spec import Batch, PyTree


class Forward(NamedTuple):
    """What a forward pass gives: the loss to differentiate, metrics, new buffers, and checks."""

    loss: WeightedSum
    metrics: dict[str, WeightedSum]
    buffers: Weights
    checks: Checks


def differentiate(
    forward: Callable[[Weights, Weights, Batch, jax.Array], Forward],
    optimizer: Optimizer,
    params: Weights,
    buffers: Weights,
    batch: Batch,
    key: jax.Array,
    microbatches: int,
) -> tuple[Gradients, Forward]:
    """The gradient of the mean loss of `forward(params, buffers, batch, key)`, and its result."""

    def backward(buffers: Weights, batch: Batch, key: jax.Array) -> tuple[Gradients, Forward]:
        def mean_loss(params: Weights) -> tuple[jax.Array, Forward]:
            result = forward(params, buffers, batch, key)
            return result.loss.mean, result

        return optimizer.gradient(mean_loss, params)

    if microbatches == 1:
        return backward(buffers, batch, key)
    keys = jax.random.split(key, microbatches)
    return _accumulate(backward, buffers, batch, keys, optimizer.partly_updated)


def _accumulate(
    backward: Callable[[Weights, Batch, jax.Array], tuple[Gradients, Forward]],
    buffers: Weights,
    batch: Batch,
    keys: jax.Array,
    joined: list[str],
) -> tuple[Gradients, Forward]:
    """The whole batch's result from its parts, each counted by the weight of its examples.

    The gradients named in `joined` are lists of rows, which are put end to end and not added.
    """
    # Part i takes every nth example from i, so that each device keeps its own examples.
    parts = jax.tree.map(lambda a: a.reshape(-1, len(keys), *a.shape[1:]).swapaxes(0, 1), batch)
    backward = jax.jit(backward)  # Finding its shapes and scanning it then share one trace.
    shapes, _ = jax.eval_shape(backward, buffers, jax.tree.map(lambda a: a[0], parts), keys[0])
    zeros = optax.tree.zeros_like({n: g for n, g in shapes.items() if n not in joined})

    def add(carry: tuple[Weights, Weights], part: tuple[Batch, jax.Array]) -> PyTree:
        total, buffers = carry
        grads, (loss, metrics, buffers, checks) = backward(buffers, *part)
        grads = scale_gradients(loss.weight, grads)
        rows = {name: grads.pop(name) for name in joined}
        return (optax.tree.add(total, grads), buffers), (rows, (loss, metrics), checks)

    (total, buffers), (rows, sums, checks) = jax.lax.scan(add, (zeros, buffers), (parts, keys))
    loss, metrics = jax.tree.map(jnp.sum, sums)
    rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), rows)
    grads = scale_gradients(1 / jnp.where(loss.weight > 0, loss.weight, 1), total | rows)
    return grads, Forward(loss, metrics, buffers, jax.tree.map(jnp.max, checks))
