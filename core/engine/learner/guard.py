"""What counts as a spike, and the test inside the step that leaves a bad update out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from trainer.core.engine.learner.gradients import Forward
from trainer.core.engine.learner.optimizer import Gradients, gradient_norm
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import PyTree

WINDOW = 128
_GRADIENTS_NEEDED = 64
_LONGEST_STREAK = 64  # After so many spikes in a row, the new level is taken to be the usual one.


def usual_and_margin(recent: PyTree, first: PyTree, xp: ModuleType) -> tuple[PyTree, PyTree]:
    """The median of the `recent` losses, and how far above it a spike begins.

    The losses lie along the last axis, with NaN where there is none yet. `first` is the run's first
    loss, and `xp` is numpy or jax.numpy. docs/trouble.md gives the reason for each term.
    """
    median, spread, count = _summary(recent, xp)
    size = xp.abs(median)
    start = xp.clip(xp.abs(first), 1, xp.maximum(100 * size, 10))
    share = xp.maximum(size, start - 10 * size) / 4
    early = 10 * size / xp.maximum(count, 1)
    return median, xp.maximum(5 * spread, xp.maximum(share, early))


def _summary(recent: PyTree, xp: ModuleType) -> tuple[PyTree, PyTree, PyTree]:
    """The median, its distance to the 95th percentile, and the number of values."""
    ordered = xp.sort(recent, axis=-1)
    count = (~xp.isnan(recent)).sum(axis=-1)
    places = xp.stack([(count - 1) // 2, (count - 1) * 19 // 20], axis=-1)
    quantiles = xp.take_along_axis(ordered, places, axis=-1)
    return quantiles[..., 0], quantiles[..., 1] - quantiles[..., 0], count


class Verdict(NamedTuple):
    """What becomes of one update. `buffers` are those of its forward pass, if it is applied."""

    is_applied: jax.Array | bool
    is_spike: jax.Array | None
    buffers: Weights


@dataclass(frozen=True)
class Guard:
    """Which updates are left out. If none are, the host answers a bad one when it sees the metrics.

    Attributes:
        tolerance: A factor on the margin of a spike, or None if spikes are trained on.
    """

    skips_nonfinite: bool
    tolerance: float | None

    @property
    def is_on(self) -> bool:
        return self.skips_nonfinite or bool(self.tolerance)

    def init(self, loss_names: Sequence[str]) -> PyTree:
        """What it remembers of each loss: rows of that loss and the gradient's norm."""
        return {name: self._blank() for name in loss_names} if self.is_on else None

    def before_update(
        self, state: TrainState, loss_name: str, grads: Gradients, result: Forward
    ) -> tuple[TrainState, Verdict]:
        """The state with what it now remembers, and the verdict on these gradients."""
        if not self.is_on:
            return state, Verdict(True, None, result.buffers)
        loss = result.metrics["loss"].mean
        is_applied, is_spike, memory = self._judge(
            state.guard[loss_name], loss, gradient_norm(grads)
        )
        before = {name: state.buffers[name] for name in result.buffers}
        buffers = optax.tree.where(is_applied, result.buffers, before)
        state = state._replace(guard=state.guard | {loss_name: memory})
        return state, Verdict(is_applied, is_spike, buffers)

    def after_step(
        self, state: TrainState, old_carry: PyTree, is_applied: jax.Array
    ) -> tuple[TrainState, jax.Array | bool]:
        """The state with a sound carry, and whether all of the step's updates were applied."""
        if not self.is_on:
            return state, True
        return state._replace(carry=_kept_sound(is_applied, state.carry, old_carry)), is_applied

    def _blank(self) -> PyTree:
        if self.tolerance is None:
            return None
        recent = jnp.full((WINDOW, 2), jnp.nan)
        return {"recent": recent, "first": recent[0], "streak": jnp.int32(0)}

    def _judge(
        self, memory: PyTree, loss: jax.Array, norm: jax.Array
    ) -> tuple[jax.Array, jax.Array | None, PyTree]:
        """Whether to apply this update, whether it is a spike, and the new memory."""
        is_finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        if self.tolerance is None:
            return is_finite, None, memory
        recent = memory["recent"]
        first = memory["first"]
        usual, margin = usual_and_margin(recent[:, 0], first[0], jnp)
        is_spike = loss > usual + self.tolerance * margin
        usual, spread, count = _summary(recent[:, 1], jnp)
        margin = jnp.maximum(5 * jnp.maximum(spread, usual), first[1])
        is_spike |= (norm > usual + self.tolerance * margin) & (count >= _GRADIENTS_NEEDED)
        is_spike &= is_finite & (memory["streak"] < _LONGEST_STREAK)
        is_applied = is_finite & ~is_spike
        now = jnp.stack([loss, norm])
        has_adapted = memory["streak"] >= _LONGEST_STREAK + WINDOW // 16
        continues = is_spike | (memory["streak"] >= _LONGEST_STREAK) & ~has_adapted
        memory = {
            "recent": jnp.where(is_applied, jnp.concatenate([recent[1:], now[None]]), recent),
            "first": jnp.where(is_applied & (count == 0), now, first),
            "streak": jnp.where(continues, memory["streak"] + 1, 0),
        }
        return is_applied, is_spike, memory


def _kept_sound(applied: jax.Array | bool, new: PyTree, old: PyTree) -> PyTree:
    """The `new` carry if its step was applied and put no NaN into it, and else the `old` one."""
    for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        if jnp.issubdtype(after.dtype, jnp.inexact):
            applied &= ~(jnp.isnan(after) & ~jnp.isnan(before)).any()
    return jax.tree.map(partial(jax.lax.select, applied), new, old)
