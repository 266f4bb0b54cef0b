"""A float of the recipe as a function of the number of updates so far."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.protocols.spec import PyTree

# From the share of the way between two points, to the later one's share of the value.
_SHAPES: dict[str, Callable[[PyTree, ModuleType], PyTree]] = {
    "linear": lambda way, xp: way,
    "cosine": lambda way, xp: (1 - xp.cos(xp.pi * way)) / 2,
    "step": lambda way, xp: xp.floor(way),
}


@dataclass(frozen=True, eq=False)
class Curve:
    """It runs through its `points` and is level beyond them, unless it is the user's `function`.

    Attributes:
        level_from: The step after which it keeps its value, as a rate does in a cooldown.
    """

    key: str
    points: Sequence[Sequence[float]]
    shape: str = "linear"
    function: Callable[..., PyTree] | None = None
    level_from: int | None = None

    def __call__(self, step: jax.Array | int) -> jax.Array:
        """Inside a compiled step."""
        if self.level_from is not None:
            step = jnp.minimum(step, self.level_from)
        value = self.function(step) if self.function else self._between(step, jnp)
        return jnp.asarray(value, jnp.float32)

    def at(self, step: int) -> float:
        if self.level_from is not None:
            step = min(step, self.level_from)
        return float(self.function(step) if self.function else self._between(step, np))

    def _between(self, step: PyTree, xp: ModuleType) -> PyTree:
        value = self.points[0][1]
        for (start, first), (end, last) in itertools.pairwise(self.points):
            way = xp.clip((step - start) / (end - start), 0, 1) if end > start else 1.0
            share = _SHAPES[self.shape](way, xp)
            value = xp.where(step >= start, first * (1 - share) + last * share, value)
        return value


def values_at(arguments: Mapping[str, Any], step: jax.Array | int) -> dict[str, jax.Array]:
    """Those of the arguments that follow a curve."""
    return {name: each(step) for name, each in arguments.items() if isinstance(each, Curve)}
