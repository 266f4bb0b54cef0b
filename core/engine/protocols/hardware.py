"""The devices that a program is traced for. They need not be this machine's."""

import math
from dataclasses import dataclass

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DATA = "data"


@dataclass(frozen=True)
class Hardware:
    """What decides the choice of kernels. A model's constructor may ask for it.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        compute_capability: That of an NVIDIA GPU, such as 9.0, and 0 for any other device.
        mesh: None for one device. Batches are split along its axis "data".
        is_fused: Whether the step serves a fused sweep, which on an accelerator is under `vmap`.
        native: Whether the C++ kernels are to be used, which run on one CPU device.
        is_deterministic: Whether XLA is held to the GPU kernels that give the same bits each time.
    """

    platform: str = "cpu"
    compute_capability: float = 0.0
    mesh: Mesh | None = None
    is_fused: bool = False
    native: bool = False
    is_deterministic: bool = False

    @property
    def is_one_cpu(self) -> bool:
        return self.platform == "cpu" and self.mesh is None

    @property
    def has_bfloat16(self) -> bool:
        """Whether its matrix units take bfloat16."""
        return self.platform == "tpu" or self.compute_capability >= 8

    @property
    def model_axes(self) -> tuple[str, ...]:
        """The mesh's axes other than "data"."""
        return tuple(axis for axis in self.mesh.axis_names if axis != DATA) if self.mesh else ()

    def size(self, *axes: str) -> int:
        """The number of devices along these axes together."""
        return math.prod(self.mesh.shape[axis] for axis in axes) if self.mesh else 1

    def split(self, array: jax.Array, *axes: str | tuple[str, ...] | None) -> jax.Array:
        """In a compiled function, the array with each of its axes split over these of the mesh."""
        if self.mesh is None:
            return array
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.lax.with_sharding_constraint(array, sharding)
