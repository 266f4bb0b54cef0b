"""How state and batches are laid out over devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.core.learner.state import TrainState
from trainer.core.protocols.spec import Batch

_AXIS = "data"


class Layout:
    """One axis of devices. Batches are split along it; with `fsdp`, so is the state."""

    def __init__(self, devices: Sequence[Any], fsdp: bool = False) -> None:
        self.devices = sorted(devices, key=lambda device: (device.process_index, device.id))
        self._mesh = Mesh(np.array(self.devices), (_AXIS,))
        self._fsdp = fsdp
        self.replicated = NamedSharding(self._mesh, PartitionSpec())

    def along(self, axis: int, length: int) -> NamedSharding:
        """Split along `axis` if its `length` divides among the devices, else copied to each."""
        if length % len(self.devices) or len(self.devices) == 1:
            return self.replicated
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, _AXIS))

    def of_weight(self, shape: Sequence[int]) -> NamedSharding:
        """Under `fsdp`, split along the first axis that divides, which for a table is its rows."""
        for axis, length in enumerate(shape if self._fsdp else ()):
            if length and length % len(self.devices) == 0:
                return self.along(axis, length)
        return self.replicated

    def of_state(self, shapes: TrainState) -> TrainState:
        """The sharding of each array of the state."""
        shardings = jax.tree.map(lambda array: self.of_weight(array.shape), shapes)
        carry = jax.tree.map(lambda _: self.replicated, shapes.carry)
        return shardings._replace(key=self.replicated, carry=carry)

    def spread(self, batch: Batch) -> Batch:
        """Inside a compiled function, the batch split by examples."""
        if len(self.devices) == 1:
            return batch
        return jax.tree.map(
            lambda array: jax.lax.with_sharding_constraint(array, self.along(0, len(array))), batch
        )

    def share(self, length: int) -> np.ndarray:
        """The positions in a batch of `length` that this process must read."""
        if length % len(self.devices):
            return np.arange(length)
        mine = [device.process_index == jax.process_index() for device in self.devices]
        return np.arange(length).reshape(len(mine), -1)[mine].ravel()

    def place(self, share: Mapping[str, np.ndarray], axis: int, length: int) -> Batch:
        """Arrays on the devices, from this process's `share` of `length` examples along `axis`."""
        sharding = self.along(axis, length)
        if sharding.is_fully_addressable:
            return jax.device_put(dict(share), sharding)
        return {
            name: jax.make_array_from_process_local_data(
                sharding, array, (*array.shape[:axis], length, *array.shape[axis + 1 :])
            )
            for name, array in share.items()
        }

    def place_weights(self, weights: Any) -> Any:
        """A tree of arrays that every process holds whole, on the devices."""
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, self.of_weight(a.shape), a.__getitem__),
            weights,
        )

    def fetch(self, array: jax.Array) -> np.ndarray:
        """The whole of an array, in the memory of every process."""
        return jax.device_get(
            array if array.is_fully_addressable else jax.device_put(array, self.replicated)
        )
