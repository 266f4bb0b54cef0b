"""`doctor`: whether this machine's compiler, devices and disk can be trusted."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config import schema
from trainer.core.engine.devices import machine, probes
from trainer.core.engine.host import files
from trainer.core.engine.host.memory import memory_of
from trainer.core.engine.native import library
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint, hash_files
from trainer.core.engine.storage.metadata import versions
from trainer.core.engine.storage.store import Store

_WIDE = ("float64", "int64", "uint64", "complex128")


def examine() -> dict[str, Any]:
    devices = machine.find_devices(schema.Devices())
    kinds = {device.device_kind: device for device in reversed([*devices, *jax.devices("cpu")])}
    checks = [_round_trip(), *(check for device in kinds.values() for check in _operations(device))]
    return {
        "ok": all(check["ok"] for check in checks),
        "versions": versions(),
        "devices": [
            {"kind": d.device_kind, "platform": d.platform, "memory": memory_of(d)} for d in devices
        ],
        "cores": os.cpu_count(),
        "native_kernels": library.instructions(),
        "gflops": {dtype: matrix_rate(dtype) / 1e9 for dtype in ("float32", "bfloat16")},
        "float32_product_bits": _product_bits(),
        "checks": checks,
    }


def matrix_rate(dtype: str) -> float:
    """The default device's floating-point operations a second in a large matrix product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jax.device_put(np.ones((size, size), jnp.dtype(dtype)))
    product = jax.jit(jnp.matmul)
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def _product_bits() -> int:
    """The significant bits of its inputs that a float32 matrix product keeps by default."""
    barely_more = np.diag(1 + 0.5 ** np.arange(128)).astype(np.float32)
    kept = np.diag(jax.jit(jnp.matmul)(barely_more, np.eye(128, dtype=np.float32)))
    return int((kept == 1 + 0.5 ** np.arange(128))[:24].sum())


def _operations(device: Any) -> Iterator[dict[str, Any]]:
    for dtype in (*probes.FLOATS, *probes.INTEGERS, *probes.COMPLEX):
        if dtype in _WIDE and device.platform == "tpu":
            continue
        cases = probes.probes(dtype)
        faults: dict[str, list[str | None]] = {case.operation: [] for case in cases}
        try:
            for case, result in zip(cases, _compute(cases, device, dtype in _WIDE), strict=True):
                faults[case.operation].append(case.fault(result))
        except jax.errors.JaxRuntimeError as error:
            faults = {operation: [files.reason(error)] for operation in faults}
        for operation, found in faults.items():
            yield _check(
                f"{operation} {dtype} on {device.device_kind}", "; ".join(filter(None, found))
            )


def _compute(cases: list[probes.Probe], device: Any, wide: bool) -> list[np.ndarray]:
    """All of one dtype's cases in one program, as compiling each alone would take a minute."""

    def program(inputs: list[tuple[jax.Array, ...]]) -> list[jax.Array]:
        return [case.compute(*given) for case, given in zip(cases, inputs, strict=True)]

    with jax.enable_x64(wide):
        return jax.device_get(jax.jit(program)(jax.device_put([c.inputs for c in cases], device)))


def _round_trip() -> dict[str, Any]:
    """Save through the same code as a run, on this machine's temporary disk, and read back."""
    values = np.linspace(-1, 1, 64).reshape(8, 8)
    saved = {
        dtype: (values * 100).astype(jnp.dtype(dtype)) for dtype in ("float32", "bfloat16", "int32")
    }
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Store(Path(scratch))
            arrays.start_writing(folder, jax.device_put(saved), timeout=60)()
            manifest = {"arrays": arrays.describe(saved), "files": hash_files(folder)}
            folder.sync(whole=True)
            restored = arrays.read(Checkpoint(folder, manifest).verify(), saved)
        wrong = [name for name in saved if restored[name].tobytes() != saved[name].tobytes()]
        fault = f"{', '.join(wrong)} came back changed" if wrong else ""
    except Exception as error:
        fault = files.reason(error)
    return _check("checkpoint save and restore", fault)


def _check(name: str, fault: str) -> dict[str, Any]:
    return {"name": name, "ok": not fault, "detail": fault or None}
