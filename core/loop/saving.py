"""The arrays that a checkpoint stores for a state, checked to be finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import DivergedError, listing
from trainer.core.learner.state import TrainState, to_leaves
from trainer.core.learner.step import Learner
from trainer.core.parameters.network import Weights


def checked_leaves(learner: Learner, state: TrainState, averaged: Weights) -> dict[str, Any]:
    """The state by name and, under "averaged/", a schedule-free optimizer's evaluation weights."""
    leaves = to_leaves(state) | {f"averaged/{name}": array for name, array in averaged.items()}
    floats = {name: a for name, a in leaves.items() if jnp.issubdtype(a.dtype, jnp.floating)}
    # A finite sum proves its terms finite, and needs no memory. Only the others need a closer look.
    suspects = [
        name for name, total in jax.device_get(_sums(floats)).items() if not np.isfinite(total)
    ]
    if bad := [name for name in suspects if not _is_sound(learner, name, leaves[name])]:
        raise DivergedError(
            f"Training diverged by step {int(state.step)}: {listing(bad, 3)} held values that are "
            "not finite, so nothing was saved. Earlier checkpoints are kept. Try a lower "
            "optimizer.learning_rate, or optimizer.clip_norm."
        )
    return leaves


@jax.jit
def _sums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: array.sum() for name, array in arrays.items()}


def _is_sound(learner: Learner, name: str, array: jax.Array) -> bool:
    """Constants and a task's carry may hold infinities on purpose, as attention masks do."""
    networks = [learner.problem.network, *learner.problem.teachers.values()]
    constants = [p.name for network in networks for p in network.parameters if p.role == "buffer"]
    if name.startswith("carry") or any(name.endswith(f"/{constant}") for constant in constants):
        return not jnp.isnan(array).any()
    return bool(jnp.isfinite(array).all())
