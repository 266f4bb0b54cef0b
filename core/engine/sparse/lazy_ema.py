"""A moving average of an embedding table that costs only the rows which a step changes.

While a row stands still, its average closes in on it by each step's decay. So it is enough to keep
the gap between the two as it was when the row last moved, and the product of the decays since then.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.core.engine.learner.targets import Target
from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import PyTree
from trainer.core.engine.sparse.embedding import SparseEmbed, gather

_FORGOTTEN = -80.0  # The logarithm that stands for a decay of 0.


class LazyEMA(NamedTuple):
    """How far an average is behind its table.

    Attributes:
        gaps: For each row, `average - table` when it last moved, and then the clock at that time.
        clock: The sum of the logarithms of all decays so far, as a float32 and its rounding error.
    """

    gaps: jax.Array
    clock: jax.Array

    @classmethod
    def none(cls, table: jax.Array) -> "LazyEMA":
        return cls(jnp.zeros((len(table), table.shape[1] + 2)), jnp.zeros(2))

    def decayed(self, rate: jax.Array | float) -> "LazyEMA":
        """After one averaging, in which the table's share is `rate`."""
        total = self.clock[0]
        term = jnp.maximum(jnp.log1p(-rate), _FORGOTTEN) + self.clock[1]
        later = total + term
        return self._replace(clock=jnp.stack([later, term - (later - total)]))

    def moved(self, ids: jax.Array, change: jax.Array) -> "LazyEMA":
        """After the rows `ids`, each named once, have changed. Ids past the end are padding."""
        stamps = jnp.broadcast_to(self.clock, (len(ids), 2))
        rows = jnp.concatenate([self.at(ids, "clip") - change, stamps], axis=1)
        return self._replace(gaps=self.gaps.at[ids].set(rows, mode="drop"))

    def at(self, ids: jax.Array, mode: str = "fill") -> jax.Array:
        """`average - table` now, in the rows `ids`."""
        return self._now(self.gaps.at[ids].get(mode=mode, fill_value=0))

    def added_to(self, weight: jax.Array) -> jax.Array:
        return jnp.float32(weight) + self._now(self.gaps)

    def serve(self, target: Model, name: str, weight: jax.Array) -> None:
        assert isinstance(target, nnx.Module)
        for _, layer in nnx.iter_modules(target):
            if isinstance(layer, SparseEmbed) and layer.table_name == name:
                layer.quick_rows = lambda ids: gather(weight, ids) + self.at(ids)

    def _now(self, rows: jax.Array) -> jax.Array:
        since = (self.clock[0] - rows[..., -2:-1]) + (self.clock[1] - rows[..., -1:])
        return rows[..., :-2] * jnp.exp(since)


@dataclass(frozen=True)
class LazyTarget(Target):
    """A moving average that keeps each of its `tables` as a LazyEMA."""

    tables: tuple[str, ...] = ()

    def start(self, name: str, weight: jax.Array) -> PyTree:
        return LazyEMA.none(weight) if name in self.tables else super().start(name, weight)

    def follow(self, own: PyTree, weight: jax.Array, updates: jax.Array) -> PyTree:
        if self.rate and isinstance(own, LazyEMA):
            return own.decayed(self.rate(updates))
        return super().follow(own, weight, updates)
