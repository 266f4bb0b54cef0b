"""Groups of tables whose rows are read, merged and updated by the C++ kernels."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.learner.optimizer import UpdateContext
from trainer.core.engine.native.library import call
from trainer.core.engine.sparse.lazy_ema import LazyEMA
from trainer.core.engine.sparse.optimizer import RowGroup
from trainer.core.engine.sparse.rows import PADDING, RowRule, Rows


class NativeRowGroup(RowGroup):
    """The kernels take float32 tables and the built-in rules. The JAX code does the rest."""

    def gather(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        if table.dtype != jnp.float32:
            return super().gather(table, ids)
        vectors = jax.ShapeDtypeStruct((ids.size, table.shape[1]), table.dtype)
        return call("gather_rows", vectors, table, ids.ravel()).reshape(*ids.shape, table.shape[1])

    def merge(self, gradient: Rows, rows: int, platform: str) -> Rows:
        given = jnp.int32(gradient.ids), jnp.float32(gradient.values)
        return Rows(*call("merge_rows", given, *given, rows=np.int64(rows)))

    def apply(
        self,
        rule: RowRule,
        gradient: Rows,
        state: jax.Array | None,
        table: jax.Array,
        averages: dict[str, LazyEMA],
        context: UpdateContext,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None, dict[str, LazyEMA], jax.Array]:
        rows = jnp.zeros((len(table), 0), jnp.float32) if state is None else state
        floats = [table, rows, *jax.tree.leaves(averages)]
        if rule.kernel is None or any(array.dtype != jnp.float32 for array in floats):
            return super().apply(rule, gradient, state, table, averages, context, key)
        name, *own = rule.kernel
        clip = math.inf if self.clip_value is None else self.clip_value
        settings = jnp.array([clip, *(self.bounds or (-math.inf, math.inf)), *own], jnp.float32)
        ids = jnp.where(context.ok, gradient.ids, PADDING)
        results = table, rows, gradient.values, jnp.zeros(2, jnp.float32)
        given = table, rows, ids, gradient.values, settings
        table, rows, changes, squares = call("update_rows", results, *given, in_place=2, rule=name)
        moved = {
            target: LazyEMA(
                call("move_averages", gaps, gaps, clock, ids, changes, in_place=1), clock
            )
            for target, (gaps, clock) in averages.items()
        }
        return table, None if state is None else rows, moved, squares
