"""How long a compiled program might take on a GPU. None of this has been checked against one.

Each kernel takes the longer of its arithmetic and its memory traffic, and nothing overlaps.
"""

from collections.abc import Iterable

from trainer.core.engine.compile.gpus import GPU, PER_HOST
from trainer.core.engine.compile.hlo import Kernel

KINDS = ("products", "convolutions", "attention", "memory", "communication")
# The shares of the makers' peaks that are assumed.
_ARITHMETIC = {"products": 0.7, "convolutions": 0.5, "attention": 0.35, "memory": 1.0}
_MEMORY = 0.85
_LINKS = 0.8
_LAUNCH_SECONDS = 2e-6
_COLLECTIVE_SECONDS = 2e-5
_NETWORK_GBS = 50  # For each GPU, between hosts.


def seconds_by_kind(kernels: Iterable[Kernel], gpu: GPU) -> dict[str, float]:
    seconds = dict.fromkeys(KINDS, 0.0)
    for kernel in kernels:
        seconds[kernel.kind] += kernel.times * seconds_of(kernel, gpu)
    return seconds


def seconds_of(kernel: Kernel, gpu: GPU) -> float:
    if kernel.kind == "communication":
        rate = gpu.link_gbs
        if kernel.devices > PER_HOST:  # The GPUs of a host share their ring's way out of it.
            rate = min(rate, PER_HOST * _NETWORK_GBS)
        return _COLLECTIVE_SECONDS + kernel.bytes / (_LINKS * rate * 1e9)
    arithmetic = kernel.operations / (_ARITHMETIC[kernel.kind] * gpu.peak(kernel.dtype))
    traffic = kernel.bytes / (_MEMORY * gpu.memory_gbs * 1e9)
    return _LAUNCH_SECONDS + max(arithmetic, traffic)
