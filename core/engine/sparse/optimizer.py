"""An optimizer some of whose tables get their gradients, and their updates, by rows."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import optax

from trainer.config.errors import RecipeError
from trainer.core.engine.learner import keys
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.optimizer import (
    Aux,
    Gradients,
    Group,
    Optimizer,
    Update,
    UpdateContext,
)
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import PyTree
from trainer.core.engine.sparse import embedding
from trainer.core.engine.sparse.lazy_ema import LazyEMA
from trainer.core.engine.sparse.rows import (
    PADDING,
    RowRule,
    Rows,
    merge_repeats,
    round_stochastically,
)

# Row state is padded to a multiple of this, so that it divides among devices whatever the table.
_ROW_MULTIPLE = 64
_CPU_BLOCK = 512


def optimizer_of(groups: Mapping[str, Group], clip_norm: Curve | float | None = None) -> Optimizer:
    by_rows = any(isinstance(group, RowGroup) for group in groups.values())
    return (SparseOptimizer if by_rows else Optimizer)(groups, clip_norm)


class SparseOptimizer(Optimizer):
    @property
    def partly_updated(self) -> list[str]:
        return list(self._group_of)

    @property
    def _group_of(self) -> dict[str, "RowGroup"]:
        groups = [group for group in self.groups.values() if isinstance(group, RowGroup)]
        return {name: group for group in groups for name in group.names}

    def gradient(
        self, loss: Callable[[Weights], tuple[jax.Array, Aux]], params: Weights
    ) -> tuple[Gradients, Aux]:
        tables = {name: params[name] for name in self.partly_updated}
        reads = {n: partial(group.gather, tables[n]) for n, group in self._group_of.items()}
        dense = optax.tree.cast({n: p for n, p in params.items() if n not in tables}, jnp.float32)

        def recorded(dense: Weights, probes: PyTree) -> tuple[jax.Array, PyTree]:
            with embedding.recording(reads, probes) as tape:
                value, aux = loss(dense | tables)
            return value, (aux, tape.ids)

        probes = _probes(lambda held: loss(dense | held), tables, reads)
        (grads, rows), (aux, ids) = jax.grad(recorded, (0, 1), has_aux=True)(dense, probes)
        for name, table in tables.items():
            padding = Rows(jnp.full(1, len(table)), jnp.zeros((1, table.shape[1])))
            lookups = list(map(Rows, ids[name], rows[name])) or [padding]
            grads[name] = jax.tree.map(lambda *parts: jnp.concatenate(parts), *lookups)
        return grads, aux

    def consolidate(self, grads: Gradients, params: Weights, platform: str) -> Gradients:
        return grads | {
            name: group.merge(grads[name], len(params[name]), platform)
            for name, group in self._group_of.items()
        }


def _probes(
    forward: Callable[[Weights], object], tables: Weights, reads: Mapping[str, embedding.Read]
) -> dict[str, list[jax.Array]]:
    """Zeros in the shape of each lookup, found by tracing the forward pass.

    In that trace the model holds stand-ins while its lookups read the real tables, so any use of
    a stand-in is a direct read, which would get no gradient.
    """

    def lookups(stand_ins: Weights) -> dict[str, list[jax.Array]]:
        with embedding.recording(reads) as tape:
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


class RowGroup(Group):
    """Tables updated by one row-wise rule. Rows that a batch does not touch stay as they are."""

    def init(self, params: Weights) -> PyTree:
        state = {}
        for name, table in params.items():
            row = self.make(self.learning_rate).init(table.shape[1])
            rows = -(-len(table) // _ROW_MULTIPLE) * _ROW_MULTIPLE
            if row.size:
                state[name] = jnp.broadcast_to(row, (rows, row.size))
        return {"rows": state}

    def update(
        self, grads: Gradients, state: TrainState, label: str, context: UpdateContext
    ) -> Update:
        rate = self.rate(state.step)
        row_states = dict(state.optimizer[label]["rows"])
        targets = {target: dict(copy) for target, copy in state.targets.items()}
        tables = {}
        changes = {}
        square_gains = {}
        for name in self.names:
            rule = self.make(rate * self.scales[name] if name in self.scales else rate)
            averages = {t: c[name] for t, c in targets.items() if isinstance(c.get(name), LazyEMA)}
            table = state.params[name]
            key = None
            if table.dtype != jnp.float32:
                key = keys.named(keys.key_for(state.key, keys.TRAIN, state.step), f"round/{name}")
            tables[name], rows, averages, (squares, square_gains[name]) = self.apply(
                rule, grads[name], row_states.get(name), table, averages, context, key
            )
            changes[name] = jnp.sqrt(squares)
            row_states |= {} if rows is None else {name: rows}
            for target, average in averages.items():
                targets[target][name] = average
        state = state.with_group(label, tables, {"rows": row_states})._replace(targets=targets)
        return Update(state, changes, {}, square_gains)

    def gather(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        return embedding.gather(table, ids)

    def merge(self, gradient: Rows, rows: int, platform: str) -> Rows:
        return merge_repeats(gradient, rows, platform)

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
        """The new table, row state and averages, and sums of `change**2` and `new**2 - old**2`.

        A CPU takes the rows in blocks: it then stops where the padding starts, and writes each
        row while that is still in its cache. The `key` rounds a table of 16 bits.
        """
        count = len(gradient.ids)
        in_blocks = context.platform == "cpu"
        size = min(count, _CPU_BLOCK) if in_blocks else count
        if not in_blocks:
            gradient = gradient._replace(ids=jnp.where(context.ok, gradient.ids, PADDING))

        def block(index: jax.Array | int, carry: PyTree) -> PyTree:
            table, state, averages, sums = carry
            # The last block may overlap the one before; it skips what that one has done.
            start = jnp.minimum(index * size, count - size)
            ids, g = (jax.lax.dynamic_slice_in_dim(part, start, size) for part in gradient)
            ids = jnp.where(start + jnp.arange(size) >= index * size, ids, PADDING)
            old = jnp.float32(table.at[ids].get(mode="clip"))
            rows = old[:, :0] if state is None else state.at[ids].get(mode="clip")
            change, rows = rule.update(self.clip(g), rows, old)
            new = self.bound(old + change)
            if key is not None:
                new = round_stochastically(new, table.dtype, jax.random.fold_in(key, index))
            change = jnp.where((ids != PADDING)[:, None], new - old, 0)
            squares = jnp.vdot(change, change)
            return (
                table.at[ids].set(new.astype(table.dtype), mode="drop"),
                None if state is None else state.at[ids].set(rows, mode="drop"),
                {target: average.moved(ids, change) for target, average in averages.items()},
                sums + jnp.stack([squares, squares + 2 * jnp.vdot(change, old)]),
            )

        if not in_blocks:
            return block(0, (table, state, averages, jnp.zeros(2)))
        blocks = jnp.where(context.ok, -(-jnp.sum(gradient.ids != PADDING) // size), 0)
        return jax.lax.fori_loop(0, blocks, block, (table, state, averages, jnp.zeros(2)))
