"""What the runner needs of a model, however it is written."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from trainer.config import schema
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.protocols.hardware import Hardware

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class Gather:
    """Brings a weight from its FSDP shards to the form in which it is used.

    Left to itself, XLA may keep a weight in shards and move the whole batch's activations instead.
    """

    shape: tuple[int, ...]
    stored: jax.sharding.Sharding
    used: jax.sharding.Sharding

    def __call__(self, variable: Any, value: jax.Array) -> jax.Array:
        if value.shape != self.shape:  # It has been indexed, or stacked for a scan.
            return value
        # The first constraint is what shards its gradient.
        value = jax.lax.with_sharding_constraint(value, self.stored)
        return jax.lax.with_sharding_constraint(value, self.used)


@dataclass(frozen=True)
class TorchSource:
    """A PyTorch model as it was `made`, and a way to `make` it again under the run's seed."""

    made: Any
    make: Callable[[], Any]
    key: jax.Array
    lora: schema.Lora | None
    hardware: Hardware


class Adapter:
    """A model's structure without its arrays. It is built from the model and the compute dtype."""

    parameters: list[Parameter]

    def bind(self, values: Weights, key: jax.Array, training: bool, held: Collection[str]) -> Any:
        """The model with these arrays. The layers `held` stay on their running statistics."""
        raise NotImplementedError

    def read(self, model: Any) -> Mapping[str, Any]:
        """The arrays, by name, of the model as it was built or as a forward pass has left it."""
        raise NotImplementedError

    def gather_on_use(self, gathers: Mapping[str, Gather]) -> None:
        """Have these weights gathered where they are read, if such a model has a way to."""

    def batched(self, model: Any, key: jax.Array) -> Any:
        """The model as a function of whole batches, which looks after its own state and keys."""
        return model

    def state_of(self, model: Any) -> Any:
        """The state that a caller must pass to the model and hand back, if it works that way."""
        return None

    def with_state(self, model: Any, state: Any) -> Any:
        return model


def name_of(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def parameter_of(name: str, array: Any, role: str) -> Parameter:
    dtype = jnp.result_type(array)
    floats = jnp.issubdtype(dtype, jnp.floating)
    return Parameter((name,), jnp.shape(array), dtype, role if floats else "buffer")


def lowered(tree: Any, dtype: Any) -> Any:
    """The tree's floating-point arrays in the compute dtype, if there is one."""

    def cast(array: Any) -> Any:
        floats = hasattr(array, "astype") and jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(dtype) if floats else array

    return jax.tree.map(cast, tree) if dtype else tree
