"""All that training changes, as one pytree, and the names under which it is stored."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax

from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.parameters.tables import overlay
from trainer.core.engine.protocols.spec import PyTree


class TrainState(NamedTuple):
    """The state after `step` updates.

    Attributes:
        key: The run's random key as raw words. Each step folds its number into it.
        params: The weights that the optimizer updates.
        buffers: The model's other arrays: frozen weights, BatchNorm statistics, constants.
        optimizer: The state of each of the optimizer's groups.
        targets: Other versions of the weights, such as an EMA or a teacher. Each holds only the
            arrays in which it may differ from the model.
        carry: What the task keeps between steps, such as a replay buffer.
        guard: If spikes are skipped, the recent values of each loss.
    """

    step: jax.Array
    key: jax.Array
    params: Weights
    buffers: Weights
    optimizer: dict[str, PyTree]
    targets: dict[str, dict[str, PyTree]]
    carry: PyTree
    guard: PyTree = None

    @property
    def weights(self) -> Weights:
        return self.params | self.buffers

    def without(self, frozen: Collection[str]) -> "TrainState":
        return self._replace(buffers={n: a for n, a in self.buffers.items() if n not in frozen})

    def with_group(self, label: str, params: Weights, own: PyTree) -> "TrainState":
        """With new weights for one of the optimizer's groups, and that group's `own` new state."""
        return self._replace(params=self.params | params, optimizer=self.optimizer | {label: own})

    def for_evaluation(self, which: str, eval_weights: Weights) -> "EvalState":
        """With the model or the target `which` chosen. The `eval_weights` replace the model's."""
        model = self.weights | eval_weights
        chosen = overlay(model, self.targets.get(which, {}))
        return EvalState(chosen, self.step, self.key, model, self.targets, self.carry)


class EvalState(NamedTuple):
    """The weights `chosen` to be evaluated, with the parts of the state that a loss may read."""

    chosen: Weights
    step: jax.Array
    key: jax.Array
    weights: Weights
    targets: dict[str, dict[str, PyTree]]
    carry: PyTree


def to_leaves(state: TrainState) -> dict[str, PyTree]:
    """The state's arrays under their stored names, in the order of `jax.tree.leaves`.

    The names leave out positions in Optax's chains, which may differ between its releases;
    arrays that would then share a name are numbered.
    """
    leaves = {}
    seen: Counter[str] = Counter()
    for (field, *path), leaf in jax.tree.leaves_with_path(state):
        parts = [getattr(entry, "name", getattr(entry, "key", None)) for entry in path]
        section = "model" if field.name in ("params", "buffers") else field.name
        name = "/".join([section, *(str(part) for part in parts if part is not None)])
        seen[name] += 1
        leaves[name if seen[name] == 1 else f"{name}#{seen[name]}"] = leaf
    return leaves


def overwritten(fresh: Weights, stored: Weights) -> Weights:
    """The `fresh` arrays with the `stored` ones in their place or, if smaller, at their start."""

    def over(new: jax.Array, old: jax.Array) -> jax.Array:
        old = old if old.dtype == new.dtype else old.astype(new.dtype)
        return (
            old
            if old.shape == new.shape
            else jax.lax.dynamic_update_slice(new, old, [0] * new.ndim)
        )

    return fresh | {name: over(fresh[name], array) for name, array in stored.items()}


def from_leaves(leaves: Mapping[str, PyTree], like: TrainState) -> TrainState:
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in to_leaves(like)])
