"""Targets: lagging copies of the weights. Their kinds differ in the rate at which they follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.power import exponent_of
from trainer.core.engine.parameters.network import Network, Weights
from trainer.core.engine.protocols.spec import PyTree

Value = TypeVar("Value")
Copy = dict[str, PyTree]
# From an update's number, counted from 1, to the model's share.
Rate = Callable[[jax.Array], jax.Array | float]


@dataclass(frozen=True)
class Target:
    """A copy of the arrays in `names` that follows the model `every` so many updates, or never.

    Without a `rate` it becomes the model. With one it becomes, in float32,
    `(1 - rate) * target + rate * model`.

    Attributes:
        network: Its form, if it is a teacher that does not have the model's.
    """

    names: tuple[str, ...]
    every: int | None = None
    rate: Rate | None = None
    network: Network | None = None

    def init(self, weights: Mapping[str, jax.Array]) -> Copy:
        return {name: self.start(name, weights[name]) for name in self.names}

    def start(self, name: str, weight: jax.Array) -> PyTree:
        return self._exact(weight)

    def follow(self, own: PyTree, weight: jax.Array, updates: jax.Array) -> PyTree:
        if self.rate is None or not jnp.issubdtype(weight.dtype, jnp.floating):
            return weight
        return optax.incremental_update(self._exact(weight), own, self.rate(updates))

    def advance(
        self,
        copy: Copy,
        model: Weights,
        updates: jax.Array,
        applied: jax.Array | bool,
        platform: str,
    ) -> Copy:
        """The copy after update number `updates`. One that was not `applied` is not averaged in."""

        def follow_all(copy: Copy) -> Copy:
            return {name: self.follow(own, model[name], updates) for name, own in copy.items()}

        if self.every is None:
            return copy
        if self.every == 1 and applied is True:
            return follow_all(copy)
        due = updates % self.every == 0
        due = due if self.rate is None else due & applied
        if platform == "gpu":  # A pass over the weights, but no wait for the host.
            return jax.tree.map(partial(_select, due), follow_all(copy), copy)
        return when(due, follow_all, copy)

    def _exact(self, array: jax.Array) -> jax.Array:
        averages = self.rate is not None and jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.float32) if averages else array


def _select(due: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return old if new is old else jnp.where(due, new, old)


def ema_rate(
    decay: Curve | float, final_decay: float | None, length: int, warmup: bool, every: int
) -> Rate:
    """`1 - decay`, which follows half a cosine to `1 - final_decay` over `length` updates.

    `warmup` lowers the decay of the kth averaging to at most `(1 + k) / (10 + k)`.
    """

    def rate(updates: jax.Array) -> jax.Array | float:
        now = decay(updates - 1) if callable(decay) else decay
        share: jax.Array | float = 1 - now
        if final_decay is not None:
            turn = jnp.float32(jnp.minimum(updates - 1, length)) / length
            share = 1 - final_decay + (final_decay - now) * (jnp.cos(jnp.pi * turn) + 1) / 2
        return jnp.maximum(share, 9 / jnp.float32(10 + updates // every)) if warmup else share

    return rate


def power_rate(width: float) -> Rate:
    """`1 - (1 - 1/t)^(g + 1)` at update `t`, so that step `s` weighs about `s^g`."""
    power = exponent_of(width) + 1
    return lambda updates: -jnp.expm1(power * jnp.log1p(-1 / jnp.float32(updates)))


def when(due: jax.Array, change: Callable[[Value], Value], value: Value) -> Value:
    """`change(value)` if `due`, else `value` at no cost.

    This is a loop that runs once or not at all, because a loop updates its arrays in place,
    while `lax.cond` may copy them on the branch that does nothing.
    """
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.bool_(False), change(carry[1])), (due, value)
    )[1]
