"""The options with which XLA compiles for each platform, each with its reason."""

import os
from typing import Any

import jax

CPU_STEPS: dict[str, Any] = {
    # Use each array while it is in the cache, rather than hand many small operations to threads.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Without this, XLA copies weights that it could update in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_prefer_vector_width": 512,
}
# At higher levels LLVM vectorizes across a table's short rows, not along them, and is far slower.
CPU_ROWS: dict[str, Any] = {"xla_backend_optimization_level": 1}
GPU: dict[str, Any] = {
    # cuBLAS does the matrix products, as in MaxText. This has not been measured here.
    "xla_gpu_enable_triton_gemm": False,
    # Products that share an input stay apart, as cutting a merged result costs a pass over it.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def compile_steps(program: jax.stages.Lowered, platform: str, by_rows: bool) -> jax.stages.Compiled:
    if platform != "cpu":
        return compile_for(program, platform)
    return _compile(program, CPU_STEPS | (CPU_ROWS if by_rows else {}))


def compile_for(program: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    return _compile(program, GPU if platform == "gpu" else {})


def _compile(program: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    flags = os.environ.get("XLA_FLAGS", "")
    options = {name: value for name, value in options.items() if name not in flags}
    try:
        return program.compile(options or None)
    except jax.errors.JaxRuntimeError as error:
        # XLA's options come and go between its releases.
        known = {name: value for name, value in options.items() if name not in str(error)}
        if known == options:
            raise
        return _compile(program, known)
