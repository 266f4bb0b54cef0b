"""`average`: the mean of the weights of checkpoints, targets and safetensors files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError
from trainer.core.host import files
from trainer.core.host.tensors import write_safetensors
from trainer.core.storage.stored import weights_at
from trainer.core.storage.weights import check_alike


def average(
    sources: Sequence[str], out: Path, shares: Sequence[float] = (), weights: str | None = None
) -> dict[str, Any]:
    """Write the mean of the sources, each counting by its share."""
    files.check_output(out, (".safetensors",), tuple(map(Path, sources)))
    shares = list(shares) or [1.0] * len(sources)
    if len(sources) < 2:
        raise InputError("An average needs at least two runs, checkpoints or files.")
    if len(shares) != len(sources) or not all(0 <= s < math.inf for s in shares) or not sum(shares):
        raise InputError(f"--shares: give {len(sources)} numbers, none negative and not all 0.")
    shares = [share / sum(shares) for share in shares]
    first = weights_at(sources[0], weights)[0]
    floats = [name for name, array in first.items() if jnp.issubdtype(array.dtype, jnp.floating)]
    total = {name: shares[0] * first[name].astype(np.float32) for name in floats}
    for source, share in zip(sources[1:], shares[1:], strict=True):
        other = weights_at(source, weights)[0]
        check_alike(first, other, sources[0], source)
        total = {name: total[name] + share * other[name].astype(np.float32) for name in floats}
    write_safetensors(out, first | {name: total[name].astype(first[name].dtype) for name in floats})
    return {"out": out, "sources": list(sources), "shares": shares, "arrays": len(first)}
