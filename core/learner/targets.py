"""Targets: lagging copies of the weights. Their kinds differ in the rate at which they follow."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from trainer.core.learner.optimizer import Lags
from trainer.core.learner.power import exponent_of
from trainer.core.parameters.lag import Lag
from trainer.core.parameters.network import Network, Weights

Value = TypeVar("Value")
Copies = dict[str, dict[str, Any]]
Rate = Callable[[jax.Array], Any]  # From an update's number, counted from 1, to the model's share.


@dataclass(frozen=True)
class Target:
    """A copy of the arrays in `names` that follows the model `every` so many updates, or never.

    Without a `rate` it becomes the model. With one it becomes, in float32,
    `(1 - rate) * target + rate * model`.

    Attributes:
        lazy: The tables among `names` whose average is kept as a Lag.
        network: Its form, if it is a teacher that does not have the model's.
    """

    names: tuple[str, ...]
    every: int | None = None
    rate: Rate | None = None
    lazy: tuple[str, ...] = ()
    network: Network | None = None

    def init(self, weights: Mapping[str, jax.Array]) -> dict[str, Any]:
        return {
            n: Lag.none(weights[n]) if n in self.lazy else self._exact(weights[n])
            for n in self.names
        }

    def advance(
        self, copy: dict[str, Any], model: Weights, updates: jax.Array, applied: Any, platform: str
    ) -> dict[str, Any]:
        """The copy after update number `updates`. One that was not `applied` is not averaged in."""

        def follow(name: str, own: Any) -> Any:
            if self.rate is None or not jnp.issubdtype(model[name].dtype, jnp.floating):
                return model[name]
            if isinstance(own, Lag):
                return own.decayed(self.rate(updates))
            return optax.incremental_update(self._exact(model[name]), own, self.rate(updates))

        def follow_all(copy: dict[str, Any]) -> dict[str, Any]:
            return {name: follow(name, own) for name, own in copy.items()}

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


def lags_of(copies: Copies, tables: Collection[str]) -> Lags:
    """For each of these tables, the lazy averages that must be told when its rows move."""
    return {
        table: {
            name: copy[table] for name, copy in copies.items() if isinstance(copy.get(table), Lag)
        }
        for table in tables
    }


def with_lags(copies: Copies, lags: Lags) -> Copies:
    return {
        name: copy | {table: each[name] for table, each in lags.items() if name in each}
        for name, copy in copies.items()
    }


def ema_rate(
    decay: float, final_decay: float | None, length: int, warmup: bool, every: int
) -> Rate:
    """`1 - decay`, which follows half a cosine to `1 - final_decay` over `length` updates.

    `warmup` lowers the decay of the kth averaging to at most `(1 + k) / (10 + k)`.
    """

    def rate(updates: jax.Array) -> Any:
        share: Any = 1 - decay
        if final_decay is not None:
            turn = jnp.float32(jnp.minimum(updates - 1, length)) / length
            share = 1 - final_decay + (final_decay - decay) * (jnp.cos(jnp.pi * turn) + 1) / 2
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
