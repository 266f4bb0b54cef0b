"""Starting JAX on this machine: which devices, how many threads, which kernels."""

import math
import os
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from trainer.config.errors import RecipeError, install_line
from trainer.config.schema import Devices
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices.cards import cuda_extra, has_gpu
from trainer.core.engine.devices.launchers import place_on_host
from trainer.core.engine.devices.sharding import DETERMINISTIC, Layout
from trainer.core.engine.host import notices
from trainer.core.engine.native import library
from trainer.core.engine.protocols.hardware import Hardware

# Without this, these releases add to repeated rows of an array in a loop of retries on a GPU,
# hundreds of times more slowly (XLA's issue 46225).
_SLOW_SCATTERS = ("0.10.2", "0.11.0")
_ATOMIC_ADD = "--xla_backend_extra_options=-nvptx-allow-ftz-atomics"
# XLA splits sums among its threads, so their number changes the last bits of a result.
_THREADS = "PJRT_NPROC"

# JAX would take 0.75 of a GPU's memory. NCCL, cuBLAS and the kernels' code live outside this share.
_MEMORY_FRACTION = 0.9
_FRACTION_NAMES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def configure(settings: Devices, threads: int | None = None, trains: bool = True) -> int:
    """Make the settings that JAX reads once, when it starts. Returns its number of CPU threads.

    `threads` is the number that a run began with, if it is being continued. Once JAX has started,
    it keeps the number that it has. If the process `trains`, that is refused for a deterministic
    run, and for a resume that asks for a new number.
    """
    current = int(os.environ.get(_THREADS) or os.environ.get("NPROC") or _cores())
    flags = os.environ.get("XLA_FLAGS", "")
    wants_flag = settings.deterministic and DETERMINISTIC not in flags
    if not _has_started():
        threads = settings.threads or threads
        os.environ[_THREADS] = str(threads or current)
        if not any(name in os.environ for name in _FRACTION_NAMES):
            os.environ[_FRACTION_NAMES[0]] = str(_MEMORY_FRACTION)
        if wants_flag:
            os.environ["XLA_FLAGS"] = flags = f"{flags} {DETERMINISTIC}".strip()
        if jax.__version__ in _SLOW_SCATTERS and has_gpu() and "extra_options" not in flags:
            os.environ["XLA_FLAGS"] = f"{flags} {_ATOMIC_ADD}".strip()
        if cluster.is_alone():
            cluster.use_gpus(*place_on_host())
        if settings.platform == "cpu":
            jax.config.update("jax_platforms", "cpu")
        return threads or current
    wanted = settings.threads or threads
    is_late = trains and wanted not in (None, current) and jax.default_backend() == "cpu"
    if settings.deterministic and is_late:
        raise _too_late("deterministic", f"{_THREADS}={wanted}")
    if threads and settings.threads and is_late:
        raise _too_late("threads", f"{_THREADS}={wanted}")
    if trains and wants_flag and jax.default_backend() == "gpu":
        raise _too_late("deterministic", f"XLA_FLAGS={DETERMINISTIC}")
    if threads and is_late:
        notices.warn(
            f"This run began on {threads} CPU cores, but JAX has already started with {current}, "
            f"so the last bits may differ from an unbroken run. Set {_THREADS}={threads} before "
            "JAX starts, or resume from the command line."
        )
    return threads or current


def _too_late(key: str, setting: str) -> RecipeError:
    return RecipeError(
        f"devices.{key}: it needs {setting}, but JAX has already started without that. Set it in "
        "the environment before JAX starts, or use the command line."
    )


def one_device_a_core(earlier: int | None) -> None:
    """Before JAX starts, make each core a device, for work that needs no talk between them.

    Their number decides the last bits, so an `earlier` number is used again.
    """
    if not _has_started() and "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", earlier or _cores())


def _has_started() -> bool:
    """JAX refuses a new number of CPU devices once it has started, and has no other way to tell."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    finally:
        jax.config.update("jax_num_cpu_devices", count)
    return False


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def memory_fraction() -> float:
    """The share of a GPU's memory that a run takes."""
    given = (float(os.environ[name]) for name in _FRACTION_NAMES if os.environ.get(name))
    return next(given, _MEMORY_FRACTION)


def find_devices(settings: Devices) -> list[Any]:
    """The devices that the recipe asks for, over all processes."""
    try:
        devices = jax.devices(settings.platform)
    except RuntimeError as error:
        if settings.platform not in ("gpu", "tpu"):
            raise RecipeError(f"devices.platform: JAX could not start: {error}") from None
        raise RecipeError(
            f"devices.platform: JAX found no {settings.platform.upper()}. If this machine has one, "
            f"run: {_install(settings.platform)}. Otherwise use --set devices.platform=cpu."
        ) from None
    chose_cpu = settings.platform or os.environ.get("JAX_PLATFORMS") == "cpu"
    if devices[0].platform == "cpu" and not chose_cpu and has_gpu():
        notices.warn(
            "This machine has a GPU, but JAX cannot use it and will train on the CPU. "
            f'Run: {_install("gpu")}. To silence this, set devices.platform = "cpu".'
        )
    meshed = math.prod(settings.mesh.values()) if settings.mesh else None
    count = settings.count or meshed or len(devices)
    if meshed and (meshed != count or meshed > len(devices)):
        has = f"devices.count is {count}" if meshed != count else f"JAX has {describe(devices)}"
        raise RecipeError(
            f"devices.mesh: its axes multiply to {meshed} devices, but {has}. Change it, or remove "
            "it with --set devices.mesh={}."
        )
    if count > len(devices):
        raise RecipeError(
            f"devices.count: asks for {count}, but JAX has {describe(devices)}. Lower it; on a "
            f"CPU, JAX_NUM_CPU_DEVICES={count} simulates that many."
        )
    if count < len(devices) and jax.process_count() > 1:
        raise RecipeError(
            f"devices.{'mesh' if meshed else 'count'}: with several processes all {len(devices)} "
            f"devices take part, not {count}. Remove the key, and hide devices with "
            "CUDA_VISIBLE_DEVICES."
        )
    if jax.process_count() > 1 and cluster.is_alone():
        raise RecipeError("devices: these span several hosts. Add --coordinator auto on each.")
    if devices[0].platform == "cpu" and jax.process_count() > 1:
        # On jax 0.12, a program read back from the cache deadlocks in Gloo's collectives.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    return devices[:count]


def _install(platform: str) -> str:
    """The command that gives this very Python and this version of JAX their plug-in."""
    extra = "tpu" if platform == "tpu" else {"cuda": "cuda13", "cuda12": "cuda12"}[cuda_extra()]
    return install_line(f"jax[{extra}]=={jax.__version__}")


def find_layout(settings: Devices, is_fused: bool = False) -> Layout:
    layout = Layout(find_devices(settings), settings.sharding == "fsdp", settings.mesh, is_fused)
    if settings.kernels == "jax" or not layout.hardware.is_one_cpu:
        return layout
    if library.is_built():
        return layout.with_native_kernels()
    if settings.kernels:
        notices.warn(
            'devices.kernels is "native", but this installation has no C++ kernels. The JAX code '
            "takes their place, which is slower and may differ in the last bits. To build them, "
            'install g++ and then trainer again. To silence this, set devices.kernels = "jax".'
        )
    return layout


def mention_precision(hardware: Hardware, precision: str) -> None:
    short = {"gpu": "TF32, with 11", "tpu": "bfloat16, with 8"}.get(hardware.platform)
    is_old = 0 < hardware.compute_capability < 8
    if short and not is_old and precision == "float32" and not jax.default_matmul_precision.value:
        notices.say(
            f"On this device, float32 matrix products round their inputs to {short} significant "
            "bits. For all 24, at some cost in speed, set JAX_DEFAULT_MATMUL_PRECISION=highest."
        )


def describe(devices: list[Any]) -> str:
    return f"{len(devices)} x {devices[0].device_kind}"
