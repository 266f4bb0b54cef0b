"""Targets: lagging copies of the weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from trainer.core.parameters.network import Weights

Value = TypeVar("Value")


@dataclass(frozen=True)
class Target:
    """A copy of the arrays in `names` that follows the model every `every` updates.

    Without a `decay` it becomes the model. With one it becomes, in float32,
    `decay * target + (1 - decay) * model`; `warmup` lowers the decay of the kth averaging to at
    most `(1 + k) / (10 + k)`.
    """

    names: tuple[str, ...]
    every: int = 1
    decay: float | None = None
    warmup: bool = False

    def init(self, weights: Mapping[str, jax.Array]) -> Weights:
        return {
            name: weights[name].astype(jnp.float32)
            if self._averages(weights[name])
            else weights[name]
            for name in self.names
        }

    def advance(
        self, copy: Weights, weights: Weights, updates: jax.Array, applied: jax.Array | bool
    ) -> Weights:
        """The copy after update number `updates`. A skipped update is not averaged in."""

        def follow(copy: Weights) -> Weights:
            model = self.init(weights)
            return {
                name: optax.incremental_update(model[name], copy[name], self._rate(updates))
                if self._averages(copy[name])
                else model[name]
                for name in self.names
            }

        if self.every == 1 and applied is True:
            return follow(copy)
        due = updates % self.every == 0
        return when(due if self.decay is None else due & applied, follow, copy)

    def _averages(self, array: jax.Array) -> bool:
        return self.decay is not None and jnp.issubdtype(array.dtype, jnp.floating)

    def _rate(self, updates: jax.Array) -> jax.Array | float:
        assert self.decay is not None
        if not self.warmup:
            return 1 - self.decay
        return jnp.maximum(1 - self.decay, 9 / jnp.float32(10 + updates // self.every))


def when(due: jax.Array, change: Callable[[Value], Value], value: Value) -> Value:
    """`change(value)` if `due`, else `value` at no cost.

    This is a loop that runs once or not at all, because a loop updates its arrays in place,
    while `lax.cond` may copy them on the branch that does nothing.
    """
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.bool_(False), change(carry[1])), (due, value)
    )[1]
