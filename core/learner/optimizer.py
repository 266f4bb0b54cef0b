"""The optimizer of a whole model: groups of parameters, each with its own rule and rate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.config.errors import RecipeError
from trainer.core.learner.rows import PADDING, RowRule, Rows
from trainer.core.parameters.lag import Lag
from trainer.core.parameters.network import Weights

Gradients = dict[str, Any]  # An array for each weight, and Rows for each table trained by rows.
Lags = dict[str, dict[str, Lag]]  # By table, and then by target.

# Row state is padded to a multiple of this, so that it divides among devices whatever the table.
_ROW_MULTIPLE = 64
_CPU_BLOCK = 512


class Update(NamedTuple):
    """New weights and optimizer state.

    Attributes:
        changes: Each weight's change or, for a table updated by rows, the norm of its change.
        table_squares: For each such table, what its sum of squares gained.
        lags: For each such table, its moving averages after the change.
        exact: Each other weight in float32, before and after.
    """

    params: Weights
    state: Any
    changes: Weights
    table_squares: Weights
    lags: Lags
    exact: dict[str, tuple[jax.Array, jax.Array]]


class Occasion(NamedTuple):
    """An update's circumstances.

    Attributes:
        step: The steps so far.
        ok: Whether to apply the update at all.
        lags: The moving averages that follow each table's rows.
        platform: That of the devices which the update is traced for.
    """

    step: jax.Array
    loss: jax.Array
    ok: Any
    lags: Lags
    platform: str


@dataclass(frozen=True)
class Group:
    """Parameters updated by one Optax optimizer.

    Attributes:
        make: The rule at a given learning rate. It is called inside the step with that step's
            rate, so a schedule adds nothing to the state and can change on resuming.
    """

    kind: str
    names: tuple[str, ...]
    make: Callable[[Any], Any]
    learning_rate: float
    schedule: optax.Schedule
    clip_value: float | None = None
    bounds: tuple[float, float] | None = None

    def rate(self, step: jax.Array | int) -> jax.Array:
        """The learning rate of the update that follows `step` earlier ones."""
        return jnp.float32(self.learning_rate * self.schedule(step))

    def bound(self, weight: jax.Array) -> jax.Array:
        return jnp.clip(weight, *self.bounds) if self.bounds else weight

    def clip(self, gradient: jax.Array) -> jax.Array:
        return (
            jnp.clip(gradient, -self.clip_value, self.clip_value) if self.clip_value else gradient
        )

    def init(self, params: Weights) -> Any:
        exact = optax.tree.cast(params, jnp.float32)
        # Small updates would round away in a bfloat16 weight, so they add up in a float32 twin.
        twins = {name: exact[name] for name in params if params[name].dtype != jnp.float32}
        return {"state": self.make(self.learning_rate).init(exact), "float32": twins}

    def update(self, grads: Gradients, state: Any, params: Weights, now: Occasion) -> Update:
        exact = params | state["float32"]
        rule = optax.with_extra_args_support(self.make(self.rate(now.step)))
        grads = jax.tree.map(self.clip, grads)
        try:
            changes, inner = rule.update(grads, state["state"], exact, value=now.loss)
        except TypeError as error:
            if "required" not in str(error):
                raise
            raise RecipeError(
                f"optimizer: {self.kind} cannot work here: it needs more than the gradients, the "
                f"parameters and the loss's value ({error})."
            ) from None
        moved = jax.tree.map(self.bound, optax.apply_updates(exact, changes))
        if self.bounds:
            changes = optax.tree.sub(moved, exact)
        new = (
            optax.tree.cast_like(moved, params),
            {"state": inner, "float32": {name: moved[name] for name in state["float32"]}},
        )
        params, state = new if now.ok is True else optax.tree.where(now.ok, new, (params, state))
        after = params | state["float32"]
        return Update(params, state, changes, {}, {}, {n: (exact[n], after[n]) for n in after})

    def averaged(self, state: Any, params: Weights) -> Weights:
        """The weights to evaluate, if the rule is schedule-free and so trains on other ones."""

        def is_schedule_free(node: Any) -> bool:
            return isinstance(node, optax.contrib.ScheduleFreeState)

        for node in filter(is_schedule_free, jax.tree.leaves(state, is_schedule_free)):
            weights = optax.contrib.schedule_free_eval_params(node, params | state["float32"])
            return optax.tree.cast_like(jax.tree.map(self.bound, weights), params)
        return {}


class RowGroup(Group):
    """Tables updated by one row-wise rule. Rows that a batch does not touch stay as they are."""

    def init(self, params: Weights) -> Any:
        state = {}
        for name, table in params.items():
            row = self.make(self.learning_rate).init(table.shape[1])
            rows = -(-len(table) // _ROW_MULTIPLE) * _ROW_MULTIPLE
            if row.size:
                state[name] = jnp.broadcast_to(row, (rows, row.size))
        return {"rows": state}

    def update(self, grads: Gradients, state: Any, params: Weights, now: Occasion) -> Update:
        rule = self.make(self.rate(now.step))
        result = Update({}, {"rows": {}}, {}, {}, {}, {})
        for name, table in params.items():
            table, rows, result.lags[name], (squares, result.table_squares[name]) = self._apply(
                rule, grads[name], state["rows"].get(name), table, now.lags.get(name, {}), now
            )
            result.params[name], result.changes[name] = table, jnp.sqrt(squares)
            if rows is not None:
                result.state["rows"][name] = rows
        return result

    def _apply(
        self,
        rule: RowRule,
        gradient: Rows,
        state: jax.Array | None,
        table: jax.Array,
        lags: Any,
        now: Occasion,
    ) -> tuple[jax.Array, jax.Array | None, Any, jax.Array]:
        """The new table, row state and lags, and the sums of `change**2` and `new**2 - old**2`.

        A CPU takes the rows in blocks: it then stops where the padding starts, and writes each
        row while that is still in its cache.
        """
        count = len(gradient.ids)
        in_blocks = now.platform == "cpu"
        size = min(count, _CPU_BLOCK) if in_blocks else count
        if not in_blocks:
            gradient = gradient._replace(ids=jnp.where(now.ok, gradient.ids, PADDING))

        def block(index: Any, carry: Any) -> Any:
            table, state, lags, sums = carry
            # The last block may overlap the one before; it skips what that one has done.
            start = jnp.minimum(index * size, count - size)
            ids, g = (jax.lax.dynamic_slice_in_dim(part, start, size) for part in gradient)
            ids = jnp.where(start + jnp.arange(size) >= index * size, ids, PADDING)
            old = table.at[ids].get(mode="clip")
            rows = old[:, :0] if state is None else state.at[ids].get(mode="clip")
            change, rows = rule.update(self.clip(g), rows, old)
            new = self.bound(old + change).astype(table.dtype)
            change = jnp.where((ids != PADDING)[:, None], jnp.float32(new) - old, 0)
            squares = jnp.vdot(change, change)
            return (
                table.at[ids].set(new, mode="drop"),
                None if state is None else state.at[ids].set(rows, mode="drop"),
                {target: lag.moved(ids, change) for target, lag in lags.items()},
                sums + jnp.stack([squares, squares + 2 * jnp.vdot(change, old)]),
            )

        if not in_blocks:
            return block(0, (table, state, lags, jnp.zeros(2)))
        blocks = jnp.where(now.ok, -(-jnp.sum(gradient.ids != PADDING) // size), 0)
        return jax.lax.fori_loop(0, blocks, block, (table, state, lags, jnp.zeros(2)))


@dataclass(frozen=True)
class Optimizer:
    """All groups that have parameters, the main one first, and the clipping that spans them."""

    groups: Mapping[str, Group]
    clip_norm: float | None = None

    @property
    def tables(self) -> list[str]:
        """The parameters that are updated by rows."""
        groups = [group for group in self.groups.values() if isinstance(group, RowGroup)]
        return [name for group in groups for name in group.names]

    def rate(self, step: jax.Array | int) -> jax.Array:
        """The learning rate that is logged: the first group's."""
        return next(iter(self.groups.values())).rate(step)

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups.values() for name in group.names]

    def first_params(self, weights: Weights) -> Weights:
        """The trained ones among `weights`, each held within its group's bounds."""
        return {n: g.bound(weights[n]) for g in self.groups.values() for n in g.names}

    def init(self, params: Weights) -> dict[str, Any]:
        return {key: group.init(_part(params, group)) for key, group in self.groups.items()}

    def update(self, grads: Gradients, state: Any, params: Weights, now: Occasion) -> Update:
        """One update. Unless `now.ok`, weights and state stay as they were."""
        if self.clip_norm:
            factor = self.clip_norm / jnp.maximum(gradient_norm(grads), self.clip_norm)
            grads = scale_gradients(factor, grads)
        result = Update({}, {}, {}, {}, {}, {})
        for key, group in self.groups.items():
            part = group.update(_part(grads, group), state[key], _part(params, group), now)
            result.params.update(part.params)
            result.state[key] = part.state
            result.changes.update(part.changes)
            result.table_squares.update(part.table_squares)
            result.lags.update(part.lags)
            result.exact.update(part.exact)
        return result

    def averaged(self, state: Any, params: Weights) -> Weights:
        """The weights to evaluate and export, where they differ from those being trained."""
        averaged: Weights = {}
        for key, group in self.groups.items():
            averaged |= group.averaged(state[key], _part(params, group))
        return averaged


def gradient_norm(grads: Gradients) -> jax.Array:
    return optax.tree.norm([g.values if isinstance(g, Rows) else g for g in grads.values()])


def scale_gradients(factor: jax.Array, grads: Gradients) -> Gradients:
    return {
        name: Rows(g.ids, factor * g.values) if isinstance(g, Rows) else factor * g
        for name, g in grads.items()
    }


def _part(tree: Mapping[str, Any], group: Group) -> dict[str, Any]:
    return {name: tree[name] for name in group.names}
