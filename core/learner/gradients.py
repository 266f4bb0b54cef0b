"""The gradient of a batch's loss: by micro-batches, and for embedding tables by rows."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.config.errors import RecipeError
from trainer.core.learner.averages import WeightedSum
from trainer.core.learner.optimizer import Gradients, scale_gradients
from trainer.core.learner.rows import Rows, merge_repeats
from trainer.core.parameters import embedding
from trainer.core.parameters.network import Weights
from trainer.core.protocols.spec import Batch


class Forward(NamedTuple):
    """What a forward pass gives: the loss to differentiate, metrics, and updated buffers."""

    loss: WeightedSum
    metrics: dict[str, WeightedSum]
    buffers: Weights


class Backward(NamedTuple):
    """The gradient of the mean loss, its forward pass, and the ids that lay outside each table."""

    grads: Gradients
    forward: Forward
    strays: dict[str, jax.Array]


Objective = Callable[[Weights, Weights, Batch, jax.Array], Forward]


def differentiate(
    objective: Objective,
    params: Weights,
    buffers: Weights,
    batch: Batch,
    key: jax.Array,
    *,
    tables: Collection[str],
    microbatches: int,
    platform: str,
) -> Backward:
    """The gradient of `objective(params, buffers, batch, key)`; `tables` get theirs as Rows."""

    def backward(buffers: Weights, batch: Batch, key: jax.Array) -> Backward:
        return _backward(lambda params: objective(params, buffers, batch, key), params, tables)

    if microbatches == 1:
        result = backward(buffers, batch, key)
    else:
        result = _accumulate(backward, buffers, batch, jax.random.split(key, microbatches), tables)
    merged = {
        name: merge_repeats(result.grads[name], len(params[name]), platform) for name in tables
    }
    return result._replace(grads=result.grads | merged)


def _backward(
    forward: Callable[[Weights], Forward], params: Weights, names: Collection[str]
) -> Backward:
    tables = {name: params[name] for name in names}
    dense = optax.tree.cast({n: p for n, p in params.items() if n not in tables}, jnp.float32)

    def mean_loss(dense: Weights, probes: Mapping[str, Any]) -> tuple[jax.Array, Any]:
        with embedding.recording(tables, probes) as tape:
            result = forward(dense | tables)
        return result.loss.mean, (result, tape.ids, tape.strays)

    probes = _probes(lambda held: forward(dense | held), tables) if tables else {}
    (grads, rows), (result, ids, strays) = jax.grad(mean_loss, (0, 1), has_aux=True)(dense, probes)
    for name, table in tables.items():
        padding = Rows(jnp.full(1, len(table)), jnp.zeros((1, table.shape[1])))
        lookups = [Rows(*lookup) for lookup in zip(ids[name], rows[name], strict=True)] or [padding]
        grads[name] = jax.tree.map(lambda *parts: jnp.concatenate(parts), *lookups)
    return Backward(grads, result, strays)


def _probes(forward: Callable[[Weights], Forward], tables: Weights) -> dict[str, list[jax.Array]]:
    """Zeros in the shape of each lookup, found by tracing the forward pass.

    In that trace the model holds stand-ins while its lookups read the real tables, so any use of
    a stand-in is a direct read, which would get no gradient.
    """

    def lookups(stand_ins: Weights) -> dict[str, list[jax.Array]]:
        with embedding.recording(tables) as tape:
            forward(stand_ins)
        return tape.ids

    program, ids = jax.make_jaxpr(lookups, return_shape=True)(tables)
    used = {id(variable) for equation in program.eqns for variable in equation.invars}
    for name, stand_in in zip(sorted(tables), program.jaxpr.invars, strict=True):
        if id(stand_in) in used:
            raise RecipeError(
                f"model: {name} is updated by rows, but the model or loss also reads the whole "
                f"table, and that use would get no gradient. {embedding.DENSE_REMEDY}"
            )
    return {
        name: [jnp.zeros((len(lookup), table.shape[1])) for lookup in ids[name]]
        for name, table in tables.items()
    }


def _accumulate(
    backward: Callable[[Weights, Batch, jax.Array], Backward],
    buffers: Weights,
    batch: Batch,
    keys: jax.Array,
    tables: Collection[str],
) -> Backward:
    """The whole batch's result from its parts, each counted by the weight of its examples."""
    # Part i takes every nth example from i, so that each device keeps its own examples.
    parts = jax.tree.map(lambda a: a.reshape(-1, len(keys), *a.shape[1:]).swapaxes(0, 1), batch)
    backward = jax.jit(backward)  # Finding its shapes and scanning it then share one trace.
    shapes = jax.eval_shape(backward, buffers, jax.tree.map(lambda a: a[0], parts), keys[0])
    zeros = optax.tree.zeros_like({n: g for n, g in shapes.grads.items() if n not in tables})

    def add(carry: tuple[Weights, Weights], part: tuple[Batch, jax.Array]) -> tuple[Any, Any]:
        total, buffers = carry
        grads, (loss, metrics, buffers), strays = backward(buffers, *part)
        grads = scale_gradients(loss.weight, grads)
        rows = {name: grads.pop(name) for name in tables}
        return (optax.tree.add(total, grads), buffers), (rows, (loss, metrics), strays)

    (total, buffers), (rows, sums, strays) = jax.lax.scan(add, (zeros, buffers), (parts, keys))
    loss, metrics = jax.tree.map(jnp.sum, sums)
    rows = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), rows)
    grads = scale_gradients(1 / jnp.where(loss.weight > 0, loss.weight, 1), total | rows)
    return Backward(grads, Forward(loss, metrics, buffers), jax.tree.map(jnp.max, strays))
