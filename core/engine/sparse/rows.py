"""Row-wise update rules for embedding tables, after PaddlePaddle's parameter server.

A rule sees only the rows that a batch touched: their weights `w`, their summed gradient `g` and
their state, which is one float32 array so that a row costs one trip to memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.schema import BelowOne, NonNegative, Positive

PADDING = 2**31 - 1


class Rows(NamedTuple):
    """The gradient of some rows of a table. An id of the table's length or more is padding."""

    ids: jax.Array
    values: jax.Array


class RowRule(NamedTuple):
    """`init(features)` is a row's first state; `update(g, state, w)` gives a change and a state.

    Attributes:
        kernel: The rule's name in core/native, and then its settings.
    """

    init: Callable[[int], jax.Array]
    update: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    kernel: tuple[Any, ...] | None = None


def sparse_sgd(learning_rate: float, weight_decay: NonNegative = 0.0) -> RowRule:
    """`w -= lr * g`, with no state."""

    def update(g: jax.Array, state: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        return -learning_rate * (g + weight_decay * w), state

    return RowRule(lambda features: jnp.zeros(0), update, ("sgd", learning_rate, weight_decay))


def sparse_adagrad(
    learning_rate: float, initial_g2sum: Positive = 3.0, weight_decay: NonNegative = 0.0
) -> RowRule:
    """`w -= lr * g * sqrt(G0 / (G0 + G))`, and after that `G += mean(g^2)`. The state is `[G]`."""

    def update(g: jax.Array, state: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.sqrt(initial_g2sum / (initial_g2sum + state))
        change = -learning_rate * (g * scale + weight_decay * w)
        return change, state + jnp.mean(g * g, axis=1, keepdims=True)

    kernel = "adagrad", learning_rate, weight_decay, initial_g2sum
    return RowRule(lambda features: jnp.zeros(1), update, kernel)


def sparse_adam(
    learning_rate: float,
    b1: BelowOne = 0.9,
    b2: BelowOne = 0.999,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> RowRule:
    """Adam in which each row counts its own updates. The state is `[m..., v..., p1, p2]`.

    `w -= lr * sqrt(1 - p2) / (1 - p1) * m / (sqrt(v) + eps)`, then `p1 *= b1` and `p2 *= b2`.
    """

    def init(features: int) -> jax.Array:
        return jnp.concatenate([jnp.zeros(2 * features), jnp.array([b1, b2])])

    def update(g: jax.Array, state: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = g.shape[1]
        m, v, p1, p2 = jnp.split(state, [features, 2 * features, 2 * features + 1], axis=1)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        direction = jnp.sqrt(1 - p2) / (1 - p1) * m / (jnp.sqrt(v) + eps)
        state = jnp.concatenate([m, v, p1 * b1, p2 * b2], axis=1)
        return -learning_rate * (direction + weight_decay * w), state

    kernel = "adam", learning_rate, weight_decay, b1, 1 - b1, b2, 1 - b2, eps
    return RowRule(init, update, kernel)


ROW_RULES = {rule.__name__: rule for rule in (sparse_sgd, sparse_adagrad, sparse_adam)}


def round_stochastically(values: jax.Array, dtype: Any, key: jax.Array) -> jax.Array:
    """Each float32 value as one of its two neighbours that `dtype` holds, and unchanged on average.

    Rounding to the nearest would lose small updates, and a float32 copy would undo the saving.
    """
    lost = np.uint32(2 ** (jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant) - 1)
    noise = jax.random.bits(key, values.shape, jnp.uint32) & lost
    rounded = ((values.view(jnp.uint32) + noise) & ~lost).view(jnp.float32)
    return jnp.where(jnp.isfinite(values), rounded, values)


def merge_repeats(gradient: Rows, rows: int, platform: str) -> Rows:
    """The same gradient with each id once, in order of first use, and the padding after them."""
    ids, values = gradient
    first = _first_places(ids) if platform == "cpu" else _first_places_by_sorting(ids)
    is_new = (first == jnp.arange(len(ids), dtype=first.dtype)) & (ids < rows)
    places = jnp.where(ids < rows, (jnp.cumsum(is_new, dtype=first.dtype) - 1)[first], len(ids))
    return Rows(
        jnp.full_like(ids, PADDING).at[places].set(ids, mode="drop"),
        jnp.zeros_like(values).at[places].add(values, mode="drop"),
    )


def _first_places_by_sorting(ids: jax.Array) -> jax.Array:
    """For each id, the first place where it occurs. This takes a fixed number of operations."""
    places = jnp.arange(len(ids))
    ordered, order = jax.lax.sort((ids, places), num_keys=1, is_stable=True)
    starts = jax.lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), places, 0))
    return jnp.zeros_like(places).at[order].set(order[starts], unique_indices=True)


def _first_places(ids: jax.Array) -> jax.Array:
    """For each id, the first place where it occurs.

    On a CPU, sorting would take longer than the update itself. Instead the ids are hashed into a
    small scratch array, where the earliest place claims each slot. Ids that lost their slot to a
    different id try again with another hash. Places take as few bytes as they can, so that the
    scratch array stays in the cache.
    """
    count = len(ids)
    bits = min(max(8 * count, 2).bit_length(), 30)
    word = np.min_scalar_type(count)
    places = jnp.arange(count, dtype=word)

    def claim(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, multiplier = carry
        slots = ids.astype(jnp.uint32) * multiplier >> (32 - bits)
        waiting = first == count
        unclaimed = jnp.full(2**bits, count, word)
        claims = unclaimed.at[slots].min(jnp.where(waiting, places, count))
        winner = claims[slots]
        first = jnp.where(waiting & (ids[winner] == ids), winner, first)
        return first, multiplier * jnp.uint32(0x2C9277B5)

    start = jnp.full(count, count, word), jnp.uint32(0x9E3779B1)
    return jax.lax.while_loop(lambda carry: (carry[0] == count).any(), claim, start)[0]
