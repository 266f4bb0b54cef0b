"""How state and batches are laid out over devices."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.adapters.base import Gather
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.parameters.nf4 import stored_form
from trainer.core.engine.protocols.hardware import DATA, Hardware
from trainer.core.engine.protocols.spec import Batch

DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
# For a parameter's name, the mesh's axis along which each of its own is split, or "".
Splits = Mapping[str, Sequence[str]]


def hardware_of(device: Any) -> Hardware:
    capability = str(getattr(device, "compute_capability", ""))  # AMD's are such as "gfx942".
    is_nvidia = device.platform == "gpu" and capability.replace(".", "").isdecimal()
    return Hardware(
        device.platform,
        float(capability) if is_nvidia else 0.0,
        is_deterministic=is_nvidia and DETERMINISTIC in os.environ.get("XLA_FLAGS", ""),
    )


def arranged(devices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """The devices in this shape, with neighbours along the last axis the most closely linked."""
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    if ordered[0].platform != "tpu":
        return np.reshape(ordered, shape)
    slices = len({getattr(device, "slice_index", 0) for device in ordered})
    if slices > 1 and shape[0] % slices == 0:  # Only the batch is split over the slow links.
        within = (shape[0] // slices, *shape[1:])
        between = (slices, *[1] * len(shape[1:]))
        return mesh_utils.create_hybrid_device_mesh(
            within, between, ordered, allow_split_physical_axes=True
        )
    try:
        return mesh_utils.create_device_mesh(shape, ordered, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError):  # They are no whole block of chips.
        return np.reshape(ordered, shape)


class Layout:
    """A mesh of devices. Batches are split along its axis "data"; with `fsdp`, so is the state.

    Attributes:
        sizes: The length of each of the mesh's axes.
        shards: The number of parts into which a batch is split.
        hardware: What the programs for these devices are traced with.
    """

    def __init__(
        self,
        devices: Sequence[Any],
        fsdp: bool = False,
        sizes: Mapping[str, int] | None = None,
        is_fused: bool = False,
    ) -> None:
        # Data comes first, so that the other axes, which talk more, stay within a host.
        self.sizes = {DATA: 1, **sizes} if sizes else {DATA: len(devices)}
        self.shards = self.sizes[DATA]
        self._mesh = Mesh(arranged(devices, tuple(self.sizes.values())), tuple(self.sizes))
        self.devices = list(self._mesh.devices.flat)
        self._fsdp = fsdp
        self._splits: Splits = {}
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        mesh = self._mesh if len(devices) > 1 else None
        self.hardware = replace(hardware_of(devices[0]), mesh=mesh, is_fused=is_fused)

    def with_native_kernels(self) -> "Layout":
        layout = copy.copy(self)
        layout.hardware = replace(self.hardware, native=True)
        return layout

    def with_splits(self, splits: Splits) -> "Layout":
        layout = copy.copy(self)
        layout._splits = splits
        return layout

    def along(self, axis: int, length: int) -> NamedSharding:
        """Split along `axis` if its `length` divides among the shards, else copied to each."""
        if length % self.shards or self.shards == 1:
            return self.replicated
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, DATA))

    def of_weight(self, path: Sequence[Any], array: Any, whole: bool = False) -> NamedSharding:
        """For a weight, or its like in the optimizer or a target, at this path in a tree.

        `fsdp` splits the first free axis that divides, which for a table is its rows, unless the
        weight is wanted `whole`.
        """
        shape = array.shape
        axes = [""] * len(array.shape)
        for rule in (self._splits.get(getattr(entry, "key", ""), ()) for entry in path):
            if len(rule) == len(shape):  # The state of a table's rows is wider than the table.
                pairs = zip(rule, shape, strict=True)
                axes = ["" if n % self.sizes.get(axis, 1) else axis for axis, n in pairs]
        free = [i for i, n in enumerate(shape) if n and not axes[i] and n % self.shards == 0]
        if self._fsdp and not whole and free and DATA not in axes:
            axes[free[0]] = DATA
        named = [axis if self.sizes.get(axis, 1) > 1 else None for axis in axes]
        return NamedSharding(self._mesh, PartitionSpec(*named)) if any(named) else self.replicated

    def gathers(self, parameters: Sequence[Parameter]) -> dict[str, Gather]:
        """For the weights that `fsdp` splits. A table that is read by rows stays in its shards."""
        gathers = {}
        for p in (p for p in parameters if p.role == "weight"):
            path = [jax.tree_util.DictKey(p.name)]
            form = stored_form(p)
            stored = self.of_weight(path, form)
            used = self.of_weight(path, form, whole=True)
            if stored != used:
                gathers[p.name] = Gather(form.shape, stored, used)
        return gathers

    def of_state(self, shapes: TrainState) -> TrainState:
        """The sharding of each array of the state."""
        carry, guard = jax.tree.map(lambda _: self.replicated, (shapes.carry, shapes.guard))
        shardings = jax.tree.map_with_path(self.of_weight, shapes)
        return shardings._replace(key=self.replicated, carry=carry, guard=guard)

    def spread(self, batch: Batch) -> Batch:
        """Inside a compiled function, the batch split by examples, even if they do not divide."""
        return jax.tree.map(lambda array: self.hardware.split(array, DATA), batch)

    def share(self, length: int) -> np.ndarray:
        """The positions in a batch of `length` that this process must read."""
        if length % self.shards:
            return np.arange(length)
        mine = [device.process_index == jax.process_index() for device in self.devices]
        shards = np.reshape(mine, (self.shards, -1)).any(axis=1)
        return np.arange(length).reshape(self.shards, -1)[shards].ravel()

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
        """A tree of arrays that every process can read whole, on the devices, one at a time."""

        def place(path: Sequence[Any], stored: Any) -> jax.Array:
            array = np.asarray(stored)
            sharding = self.of_weight(path, stored)
            placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            return placed.block_until_ready()

        return jax.tree.map_with_path(place, weights)

    def fetch(self, array: jax.Array) -> np.ndarray:
        """The whole of an array, in the memory of every process."""
        return jax.device_get(
            array if array.is_fully_addressable else jax.device_put(array, self.replicated)
        )
