"""What the runner knows of a layer that is trained by rows, and of a target's lazy copy."""

from typing import Protocol, runtime_checkable

import jax
from flax import nnx

from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import PyTree


class RowLookup(nnx.Module):
    """A layer that reads only some rows of its `table`. The runner sets the other attributes.

    Attributes:
        table_name: The table's parameter name.
        learning: Whether the model is being trained.
    """

    table: nnx.Param
    table_name: str
    learning: bool


@runtime_checkable
class Relative(Protocol):
    """A target's array, kept as its difference from the model's."""

    def added_to(self, weight: jax.Array) -> jax.Array:
        """The whole array."""

    def serve(self, target: Model, name: str, weight: jax.Array) -> None:
        """Let the layers of `target` read parts of the array, without working out the whole."""


def overlay(model: dict[str, PyTree], copy: dict[str, PyTree]) -> dict[str, PyTree]:
    """All of a target's arrays: those of its `copy`, and the model's for the rest."""
    return model | {
        name: own.added_to(model[name]) if isinstance(own, Relative) else own
        for name, own in copy.items()
    }
