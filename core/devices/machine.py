"""Starting JAX on this machine: which devices, how many threads, which kernels."""

import os
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge
from jax.experimental.compilation_cache import compilation_cache

from trainer.config.errors import RecipeError
from trainer.config.schema import Devices
from trainer.core.devices.sharding import Layout
from trainer.core.host import notices

_INSTALL = {"gpu": 'pip install "jax[cuda13]"', "tpu": 'pip install "jax[tpu]"'}
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
# XLA splits sums among its threads, so their number changes the last bits of a result.
_THREADS = "PJRT_NPROC"

_CPU_OPTIONS: dict[str, Any] = {
    # Use each array while it is in the cache, rather than hand many small operations to threads.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Without this, XLA copies weights that it could update in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}
# At higher levels LLVM vectorizes across a table's short rows, not along them, and is far slower.
_ROW_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}


def configure(settings: Devices, threads: int | None = None) -> int:
    """Make the settings that JAX reads once, when it starts. Returns its number of CPU threads.

    `threads` is the number that a run began with, if it is being continued. Once JAX has started,
    `settings.threads` comes too late, and the run takes the number that JAX has.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    current = int(os.environ.get(_THREADS) or os.environ.get("NPROC") or cores)
    flags = os.environ.get("XLA_FLAGS", "")
    wants_flag = settings.deterministic and _DETERMINISTIC not in flags
    if not xla_bridge.backends_are_initialized():
        threads = settings.threads or threads
        os.environ[_THREADS] = str(threads or current)
        if wants_flag:
            os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC}".strip()
        if settings.platform == "cpu":
            jax.config.update("jax_platforms", "cpu")
        return threads or current
    if threads not in (None, current) and jax.default_backend() == "cpu":
        notices.warn(
            f"This run began on {threads} CPU cores, but JAX has already started with {current}, "
            f"so the last bits may differ from an unbroken run. Set {_THREADS}={threads} before "
            "JAX starts, or resume from the command line."
        )
    if wants_flag and jax.default_backend() == "gpu":
        notices.warn(
            "devices.deterministic has no effect, because JAX has already started. "
            f"Set XLA_FLAGS={_DETERMINISTIC} before it does."
        )
    return threads or current


def compile_steps(program: jax.stages.Lowered, device: Any, by_rows: bool) -> jax.stages.Compiled:
    """Compile the training steps, on a CPU with the options measured to be quickest there."""
    options = _CPU_OPTIONS | (_ROW_OPTIONS if by_rows else {}) if device.platform == "cpu" else {}
    flags = os.environ.get("XLA_FLAGS", "")
    try:
        return program.compile({name: v for name, v in options.items() if name not in flags})
    except jax.errors.JaxRuntimeError as error:
        # XLA's options come and go between its releases.
        if not any(name in str(error) for name in options):
            raise
        return program.compile()


def find_devices(settings: Devices) -> list[Any]:
    """The devices that the recipe asks for, over all processes."""
    try:
        devices = jax.devices(settings.platform)
    except RuntimeError as error:
        if settings.platform not in _INSTALL:
            raise RecipeError(f"devices.platform: JAX could not start: {error}") from None
        raise RecipeError(
            f"devices.platform: JAX found no {settings.platform.upper()}. If this machine has one, "
            f"run: {_INSTALL[settings.platform]}. Otherwise use --set devices.platform=cpu."
        ) from None
    chose_cpu = settings.platform or os.environ.get("JAX_PLATFORMS") == "cpu"
    if devices[0].platform == "cpu" and not chose_cpu and has_gpu():
        notices.warn(
            "This machine has a GPU, but JAX cannot use it and will train on the CPU. "
            f'Run: {_INSTALL["gpu"]}. To silence this, set devices.platform = "cpu".'
        )
    count = settings.count or len(devices)
    if count > len(devices):
        raise RecipeError(
            f"devices.count: asks for {count}, but JAX has {describe(devices)}. Lower it; on a "
            f"CPU, JAX_NUM_CPU_DEVICES={count} simulates that many."
        )
    if count < len(devices) and jax.process_count() > 1:
        raise RecipeError(
            f"devices.count: with several processes all {len(devices)} devices take part, not "
            f"{count}. Remove the key, and hide devices with CUDA_VISIBLE_DEVICES."
        )
    if devices[0].platform == "cpu" and jax.process_count() > 1:
        # On jax 0.12, a program read back from the cache deadlocks in Gloo's collectives.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    return devices[:count]


def find_layout(settings: Devices) -> Layout:
    return Layout(find_devices(settings), settings.sharding == "fsdp")


def has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def describe(devices: list[Any]) -> str:
    return f"{len(devices)} x {devices[0].device_kind}"


def memory_of(device: Any) -> int | None:
    """The bytes that JAX may use on a device of this process, if that is known."""
    if device.platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (device.memory_stats() or {}).get("bytes_limit")
