"""The arrays that a checkpoint stores for a state, checked to be finite."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from trainer.config.errors import DivergedError, listing
from trainer.core.state import State, to_leaves
from trainer.core.step import Learner


def snapshot(learner: Learner, state: State) -> dict[str, Any]:
    """The state by name and, under "averaged/", a schedule-free optimizer's evaluation weights."""
    averaged = learner.optimizer.averaged(state.optimizer, state.params)
    leaves = to_leaves(state) | {f"averaged/{name}": array for name, array in averaged.items()}
    # Constants and a task's carry may hold infinities on purpose, as attention masks do.
    constants = {p.name for p in learner.network.parameters if p.role == "buffer"}
    unbounded = {name for name in leaves if name.split("/")[0] == "carry"}
    for prefix in ("model", *(f"targets/{target}" for target in learner.targets)):
        unbounded |= {f"{prefix}/{name}" for name in constants}
    floats = {name: a for name, a in leaves.items() if jnp.issubdtype(a.dtype, jnp.floating)}
    sound = jax.device_get(_sound(floats, frozenset(unbounded)))
    if bad := [name for name, ok in zip(sorted(floats), sound, strict=True) if not ok]:
        raise DivergedError(
            f"Training diverged by step {int(state.step)}: {listing(bad, 3)} held values that are "
            "not finite, so nothing was saved. Earlier checkpoints are kept. Try a lower "
            "optimizer.learning_rate, or optimizer.clip_norm."
        )
    return leaves


@partial(jax.jit, static_argnums=1)
def _sound(arrays: dict[str, jax.Array], unbounded: frozenset[str]) -> jax.Array:
    checks = {
        name: ~jnp.isnan(array) if name in unbounded else jnp.isfinite(array)
        for name, array in arrays.items()
    }
    return jnp.stack([checks[name].all() for name in sorted(arrays)])
