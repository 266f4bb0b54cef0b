"""NVIDIA's GPUs as their compiler needs them described, to compile for those that are not here."""

import importlib.util
import math
import re
from dataclasses import dataclass
from typing import Any

from trainer.config.errors import InputError, install_line, listing
from trainer.core.engine.devices.peaks import peak_of

PER_HOST = 8
_MOST = 4096
_MIB = 2**20
# By compute capability: KiB of shared memory, threads, and float32 units in a multiprocessor.
_MULTIPROCESSORS = {
    7.5: (64, 1024, 64),
    8.0: (164, 2048, 64),
    8.6: (100, 1536, 128),
    8.9: (100, 1536, 128),
    9.0: (228, 2048, 128),
    10.0: (228, 2048, 128),
}


@dataclass(frozen=True)
class GPU:
    """One kind, by its maker's figures.

    Attributes:
        name: As its driver gives it.
        memory_mib: What CUDA reports, which is less than the name says.
        memory_gbs, link_gbs: GB/s from its memory, and in one direction to another in its host.
        float32_tflops: The peak for float32 products, which are TF32 where it has that.
    """

    name: str
    compute_capability: float
    multiprocessors: int
    clock_ghz: float
    cache_mib: int
    memory_mib: int
    memory_gbs: float
    link_gbs: float
    float32_tflops: float

    @property
    def memory(self) -> int:
        return self.memory_mib * _MIB

    def peak(self, dtype: str) -> float:
        """Its operations a second in products of this HLO dtype."""
        is_fast = dtype == "f16" or (dtype == "bf16" and self.compute_capability >= 8)
        return (is_fast and peak_of(self.name)) or self.float32_tflops * 1e12

    def devices(self, count: int) -> list[Any]:
        """So many devices, which compile but cannot run."""
        from jax._src.cudnn import fused_attention_stablehlo
        from jax.experimental import topologies

        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12)):
            raise InputError(
                "--on needs NVIDIA's compiler, though no GPU or driver. Install the `cuda` extra, "
                f"or run: {install_line('jax[cuda13]')}"
            )
        # JAX would ask this machine's own device which kinds of attention cuDNN has.
        vars(fused_attention_stablehlo)["check_compute_capability"] = self._is_at_least
        shape = f"1x{math.ceil(count / PER_HOST)}x{min(count, PER_HOST)}"
        described = topologies.get_topology_desc(
            platform="cuda", target_config=self._description(), topology=shape
        )
        return described.devices[:count]

    def _is_at_least(self, capability: str) -> bool:
        return self.compute_capability >= float(capability)

    def _description(self) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        shared_kib, threads, units = _MULTIPROCESSORS[self.compute_capability]
        major, minor = str(self.compute_capability).split(".")
        extension = "ACCELERATED_FEATURES" if self.compute_capability >= 9 else "NONE"
        reserved_kib = 1 if self.compute_capability >= 8 else 0
        device = {
            "core_count": self.multiprocessors,
            "fpus_per_core": units,
            "clock_rate_ghz": self.clock_ghz,
            "device_memory_size": self.memory,
            "memory_bandwidth": int(self.memory_gbs * 1e9),
            "l2_cache_size": self.cache_mib * _MIB,
            "shared_memory_per_core": shared_kib * 1024,
            "shared_memory_per_block": 48 * 1024,
            "shared_memory_per_block_optin": (shared_kib - reserved_kib) * 1024,
            "threads_per_core_limit": threads,
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "cuda_compute_capability": _message(
                {"major": major, "minor": minor, "feature_extension": extension}
            ),
        }
        target = {
            "gpu_device_info": _message(device),
            "platform_name": '"CUDA"',
            "device_description_str": f'"{self.name}"',
            "dnn_version_info": _message({"major": 9, "minor": 12}),
            "runtime_version": _message({"major": 13}),
        }
        return _message(target)[1:-1]


def _message(fields: dict[str, Any]) -> str:
    return "{" + " ".join(f"{name}: {value}" for name, value in fields.items()) + "}"


KINDS = {
    "t4": GPU("Tesla T4", 7.5, 40, 1.59, 4, 14_900, 320, 16, 8.1),
    "l4": GPU("NVIDIA L4", 8.9, 58, 2.04, 48, 22_500, 300, 32, 60),
    "l40s": GPU("NVIDIA L40S", 8.9, 142, 2.52, 96, 45_400, 864, 32, 183),
    "rtx3090": GPU("NVIDIA GeForce RTX 3090", 8.6, 82, 1.695, 6, 24_100, 936, 32, 35.6),
    "rtx4090": GPU("NVIDIA GeForce RTX 4090", 8.9, 128, 2.52, 72, 24_100, 1008, 32, 82.6),
    "a100": GPU("NVIDIA A100-SXM4-40GB", 8.0, 108, 1.41, 40, 40_300, 1555, 300, 156),
    "a100-80": GPU("NVIDIA A100-SXM4-80GB", 8.0, 108, 1.41, 40, 81_000, 2039, 300, 156),
    "h100": GPU("NVIDIA H100 80GB HBM3", 9.0, 132, 1.98, 50, 81_000, 3352, 450, 494),
    "h200": GPU("NVIDIA H200", 9.0, 132, 1.98, 60, 143_100, 4800, 450, 494),
    "b200": GPU("NVIDIA B200", 10.0, 148, 1.965, 126, 182_600, 7700, 900, 1100),
}


def parse_target(text: str) -> tuple[GPU, int | None]:
    """`KIND` or `KIND:COUNT`."""
    kind, colon, count = text.strip().lower().partition(":")
    if kind not in KINDS:
        raise InputError(f"--on {text}: the kinds are {listing(KINDS, len(KINDS))}.")
    if colon and not (re.fullmatch("[0-9]{1,4}", count) and 1 <= int(count) <= _MOST):
        raise InputError(f"--on {text}: the count must be from 1 to {_MOST:,}, as in {kind}:8.")
    return KINDS[kind], int(count) if colon else None
