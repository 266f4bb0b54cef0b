"""A moving average of an embedding table that costs only the rows which a step changes.

While a row stands still, its average closes in on it by each step's decay. So it is enough to keep
the gap between the two as it was when the row last moved, and the product of the decays since then.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_FORGOTTEN = -80.0  # The logarithm that stands for a decay of 0.


class Lag(NamedTuple):
    """How far an average is behind its table.

    Attributes:
        gaps: For each row, `average - table` when it last moved, and then the clock at that time.
        clock: The sum of the logarithms of all decays so far, as a float32 and its rounding error.
    """

    gaps: Any
    clock: Any

    @classmethod
    def none(cls, table: jax.Array) -> "Lag":
        return cls(jnp.zeros((len(table), table.shape[1] + 2)), jnp.zeros(2))

    def decayed(self, rate: Any) -> "Lag":
        """After one averaging, in which the table's share is `rate`."""
        total, term = self.clock[0], jnp.maximum(jnp.log1p(-rate), _FORGOTTEN) + self.clock[1]
        later = total + term
        return self._replace(clock=jnp.stack([later, term - (later - total)]))

    def moved(self, ids: jax.Array, change: jax.Array) -> "Lag":
        """After the rows `ids`, each named once, have changed. Ids past the end are padding."""
        stamps = jnp.broadcast_to(self.clock, (len(ids), 2))
        rows = jnp.concatenate([self.at(ids, "clip") - change, stamps], axis=1)
        return self._replace(gaps=self.gaps.at[ids].set(rows, mode="drop"))

    def at(self, ids: jax.Array, mode: str = "fill") -> jax.Array:
        """`average - table` now, in the rows `ids`."""
        return self._now(self.gaps.at[ids].get(mode=mode, fill_value=0))

    def average(self, table: Any) -> jax.Array:
        return jnp.float32(table) + self._now(self.gaps)

    def _now(self, rows: jax.Array) -> jax.Array:
        since = (self.clock[0] - rows[..., -2:-1]) + (self.clock[1] - rows[..., -1:])
        return rows[..., :-2] * jnp.exp(since)


def overlay(model: dict[str, Any], copy: dict[str, Any]) -> dict[str, Any]:
    """All of a target's arrays: those of its `copy`, and the model's for the rest."""
    return model | {n: a.average(model[n]) if isinstance(a, Lag) else a for n, a in copy.items()}
