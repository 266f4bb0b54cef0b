"""`average`: the mean of the weights of checkpoints, targets and safetensors files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.data.inheriting import check_encoding
from trainer.core.engine.host.tensors import metadata_of, write_safetensors
from trainer.core.engine.parameters import lora, nf4
from trainer.core.engine.protocols.data import Dataset, Inherited
from trainer.core.engine.storage.outputs import check_output
from trainer.core.engine.storage.stored import ENCODING, weights_at
from trainer.core.engine.storage.weights import check_alike, round_mean


def average(
    sources: Sequence[str], out: Path, shares: Sequence[float] = (), weights: str | None = None
) -> dict[str, Any]:
    """Write the mean of the sources, each counting by its share."""
    runs = [source.rpartition(":")[0] for source in sources]  # Those of RUN:TARGET.
    check_output(out, (".safetensors",), *sources, *runs, weights=weights)
    shares = list(shares) or [1.0] * len(sources)
    if len(sources) < 2:
        raise InputError("An average needs at least two runs, checkpoints or files.")
    if len(shares) != len(sources) or not all(0 <= s < math.inf for s in shares) or not sum(shares):
        raise InputError(f"--shares: give {len(sources)} numbers, none negative and not all 0.")
    shares = [share / sum(shares) for share in shares]
    found = weights_at(sources[0], weights)
    first, _, scale, known, encoding = found
    floats = [name for name, array in first.items() if jnp.issubdtype(array.dtype, jnp.floating)]
    total = {name: first[name].astype(np.float32) for name in floats}
    for source, share in zip(sources, shares, strict=True):
        each = found if source == sources[0] else weights_at(source, weights)
        other, _, own_scale, schema, own_encoding = each
        check_alike(first, other, sources[0], source)
        known = known or schema
        if known and schema:
            inherited = Inherited(known.encoder, True, "average", spec=known.spec)
            check_encoding(Dataset(None, None, schema), inherited, lambda misfit: [])
        encoding = encoding or own_encoding
        if own_encoding not in (None, encoding):
            raise InputError(
                f"{source} cannot be averaged with those before it, as its run had other "
                "categories, scales, classes or tokens."
            )
        for name in floats:
            differs = other[name] != first[name]  # The rest stay exact, infinities too.
            theirs, ours = (arrays[name][differs].astype(np.float32) for arrays in (other, first))
            total[name][differs] += share * (theirs - ours)
        for name, change in lora.changes(other, own_scale):
            total[name] += share * change
    # The mean of products is not the product of the means, so the kernels take the difference.
    for name, change in lora.changes(total, scale):
        total[name] -= change
    mean = first | {name: round_mean(name, total[name], first[name].dtype) for name in floats}
    metadata = lora.file_metadata(scale) | ({ENCODING: encoding} if encoding else {})
    files = [Path(source) for source in sources if source.endswith(".safetensors")]
    if scale or any(nf4.MERGED in metadata_of(file) for file in files):
        metadata[nf4.MERGED] = "true"
    write_safetensors(out, mean, weights=f"mean of {len(sources)}", **metadata)
    return {"out": out, "sources": list(sources), "shares": shares, "arrays": len(first)}
