"""A model's weights on their own, out of a checkpoint."""

import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, listing, suggestion
from trainer.core.engine.host.tensors import read_safetensors
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.parameters.tables import overlay
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.sparse.lazy_ema import LazyEMA
from trainer.core.engine.sparse.rows import round_stochastically
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint


def section(checkpoint: Checkpoint, prefix: str) -> HostWeights:
    """The arrays stored under `prefix`, by the rest of their names."""
    names = [name for name in checkpoint.arrays if name.startswith(f"{prefix}/")]
    return {n.removeprefix(f"{prefix}/"): a for n, a in arrays.read(checkpoint, names).items()}


def read_copy(checkpoint: Checkpoint, target: str) -> dict[str, Any]:
    """A target's own arrays, as the train state holds them."""
    copy: dict[str, Any] = section(checkpoint, f"targets/{target}")
    for table in [name.removesuffix("/gaps") for name in copy if name.endswith("/gaps")]:
        if f"model/{table}" in checkpoint.arrays:
            copy[table] = LazyEMA(copy.pop(f"{table}/gaps"), copy.pop(f"{table}/clock"))
    return copy


def read_weights(
    checkpoint: Checkpoint, which: str, targets: list[str], parameters: list[Parameter]
) -> HostWeights:
    """All the model's arrays as "model", one of the `targets`, or a safetensors file has them."""
    model = section(checkpoint, "model") | section(checkpoint, "averaged")
    if which == "model":
        return model
    if which in targets:
        return jax.device_get(overlay(model, read_copy(checkpoint, which)))
    if not which.endswith(".safetensors") and not Path(which).is_file():
        raise InputError(
            f"--weights {which}: not 'model', a target or a safetensors file. "
            f"{suggestion(which, ['model', *targets])}"
        )
    loaded = read_safetensors(Path(which))
    check_alike(nf4.expanded(model, parameters), loaded, str(checkpoint.folder), which)
    return loaded


def round_mean(name: str, mean: np.ndarray, dtype: Any) -> np.ndarray:
    """A mean of weights, which may lie nearer to one of them than 16 bits can tell.

    Rounding to the nearest would lose that difference. This keeps it on average, and is repeatable.
    """
    if np.dtype(dtype).itemsize < mean.dtype.itemsize:
        key = jax.random.key(zlib.crc32(name.encode()))
        mean = np.asarray(round_stochastically(jax.numpy.asarray(mean), dtype, key))
    return mean.astype(dtype, copy=False)


def check_alike(a: HostWeights, b: HostWeights, a_source: str, b_source: str) -> None:
    """Refuse two sets of weights that differ in names or shapes."""
    shapes = {n: [w[n].shape if n in w else "absent" for w in (a, b)] for n in sorted({*a, *b})}
    if unlike := [f"{name} is {x} against {y}" for name, (x, y) in shapes.items() if x != y]:
        raise InputError(f"{a_source} and {b_source} differ in shapes: {listing(unlike, 6)}.")
