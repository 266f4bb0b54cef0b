"""The optimizer of a whole model: groups of parameters, each with its own rule and rate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from trainer.config.errors import RecipeError
from trainer.core.engine.learner.curves import Curve, values_at
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import PyTree

Aux = TypeVar("Aux")
# For each weight an array of its shape, or else a pytree of the ids and values of some of its rows.
Gradients = dict[str, PyTree]

UNMEASURED = -1  # In place of a rate or a norm that a step has not measured.


class UpdateContext(NamedTuple):
    """The loss, whether to apply the update at all, and the platform that it is traced for."""

    loss: jax.Array
    ok: jax.Array | bool
    platform: str


class Update(NamedTuple):
    """The new state, and what its norms are measured from.

    Attributes:
        changes: Each weight's change, or just the norm of it.
        exact: Each weight that was updated whole, in float32, before and after.
        square_gains: For each other weight, what its sum of squares gained.
    """

    state: TrainState
    changes: Weights
    exact: dict[str, tuple[jax.Array, jax.Array]]
    square_gains: Weights


@dataclass(frozen=True)
class Group:
    """Parameters updated by one Optax optimizer.

    Attributes:
        make: The rule at a given learning rate. It is called inside the step with that step's
            rate, so a schedule adds nothing to the state and can change on resuming.
        knows_rate: False for a rule that came with a rate of its own, which ours only scales.
        curves: The arguments that change with the step, and perhaps the rate and `clip_value`.
        scales: For some weights, a factor on the rate.
    """

    kind: str
    names: tuple[str, ...]
    make: Callable[..., PyTree]
    learning_rate: float
    schedule: optax.Schedule
    clip_value: jax.Array | float | None = None
    bounds: tuple[float, float] | None = None
    knows_rate: bool = True
    curves: Mapping[str, Curve] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)

    def at(self, step: jax.Array) -> "Group":
        """The group with the values that its arguments have after `step` updates."""
        values = values_at(self.curves, step)
        values.pop("learning_rate", None)
        clip_value = values.pop("clip_value", self.clip_value)
        return replace(self, clip_value=clip_value, make=partial(self.make, **values))

    def rate(self, step: jax.Array | int) -> jax.Array:
        """The learning rate of the update that follows `step` earlier ones."""
        curve = self.curves.get("learning_rate")
        return jnp.float32((curve(step) if curve else self.learning_rate) * self.schedule(step))

    def bound(self, weight: jax.Array) -> jax.Array:
        return jnp.clip(weight, *self.bounds) if self.bounds else weight

    def clip(self, gradient: jax.Array) -> jax.Array:
        if self.clip_value is None:
            return gradient
        return jnp.clip(gradient, -self.clip_value, self.clip_value)

    def init(self, params: Weights) -> PyTree:
        exact = optax.tree.cast(params, jnp.float32)
        # Small updates would round away in a bfloat16 weight, so they add up in a float32 twin.
        twins = {name: exact[name] for name in params if params[name].dtype != jnp.float32}
        return {"state": self.make(self.learning_rate).init(exact), "float32": twins}

    def update(
        self, grads: Gradients, state: TrainState, label: str, context: UpdateContext
    ) -> Update:
        """`label` is the key of this group's own state in `state.optimizer`."""
        params = self.part_of(state.params)
        own = state.optimizer[label]
        exact = params | own["float32"]
        rule = optax.with_extra_args_support(self.make(self.rate(state.step)))
        grads = jax.tree.map(self.clip, self.part_of(grads))
        try:
            changes, inner = rule.update(grads, own["state"], exact, value=context.loss)
        except TypeError as error:
            if "required" not in str(error):
                raise
            raise RecipeError(
                f"optimizer: {self.kind} cannot work here: it needs more than the gradients, the "
                f"parameters and the loss's value ({error})."
            ) from None
        changes = changes | {n: self.scales[n] * changes[n] for n in params if n in self.scales}
        moved = jax.tree.map(self.bound, optax.apply_updates(exact, changes))
        if self.bounds:
            changes = optax.tree.sub(moved, exact)
        twins = {name: moved[name] for name in own["float32"]}
        new = optax.tree.cast_like(moved, params), {"state": inner, "float32": twins}
        if context.ok is not True:
            new = optax.tree.where(context.ok, new, (params, own))
        params, own = new
        after = params | own["float32"]
        both = {name: (exact[name], after[name]) for name in after}
        return Update(state.with_group(label, params, own), changes, both, {})

    def part_of(self, tree: Mapping[str, PyTree]) -> dict[str, PyTree]:
        return {name: tree[name] for name in self.names}


@dataclass(frozen=True)
class Optimizer:
    """All groups that have parameters, the main one first, and the clipping that spans them."""

    groups: Mapping[str, Group]
    clip_norm: Curve | float | None = None

    @property
    def partly_updated(self) -> list[str]:
        """The weights of which a step reads and writes only a part."""
        return []

    def rate(self, step: jax.Array | int) -> jax.Array:
        """The learning rate that is logged: the first group's, if that is known."""
        first = next(iter(self.groups.values()))
        return first.rate(step) if first.knows_rate else jnp.float32(UNMEASURED)

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups.values() for name in group.names]

    def first_params(self, weights: Weights) -> Weights:
        """The trained ones among `weights`, each held within its group's bounds."""
        return {n: g.bound(weights[n]) for g in self.groups.values() for n in g.names}

    def init(self, params: Weights) -> dict[str, PyTree]:
        return {label: group.init(group.part_of(params)) for label, group in self.groups.items()}

    def gradient(
        self, loss: Callable[[Weights], tuple[jax.Array, Aux]], params: Weights
    ) -> tuple[Gradients, Aux]:
        return jax.grad(loss, has_aux=True)(optax.tree.cast(params, jnp.float32))

    def consolidate(self, grads: Gradients, params: Weights, platform: str) -> Gradients:
        """The gradients of a whole batch, in the form that `update` takes."""
        return grads

    def update(self, grads: Gradients, state: TrainState, context: UpdateContext) -> Update:
        """One update. Unless `context.ok`, the state stays as it was."""
        if self.clip_norm:
            most = self.clip_norm(state.step) if callable(self.clip_norm) else self.clip_norm
            factor = most / jnp.maximum(gradient_norm(grads), most)
            grads = scale_gradients(factor, grads)
        whole = Update(state, {}, {}, {})
        for label, group in self.groups.items():
            part = group.at(state.step).update(grads, whole.state, label, context)
            whole = Update(
                part.state,
                whole.changes | part.changes,
                whole.exact | part.exact,
                whole.square_gains | part.square_gains,
            )
        return whole


def gradient_norm(grads: Gradients) -> jax.Array:
    return optax.tree.norm(list(filter(_is_float, jax.tree.leaves(list(grads.values())))))


def scale_gradients(factor: jax.Array, grads: Gradients) -> Gradients:
    def scaled(array: jax.Array) -> jax.Array:
        return factor * array if _is_float(array) else array

    return {name: jax.tree.map(scaled, gradient) for name, gradient in grads.items()}


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
