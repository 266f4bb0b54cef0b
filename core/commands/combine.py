"""`diff` and `average`: arithmetic on the weights of checkpoints, targets and safetensors files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainer.config.errors import InputError
from trainer.core import files
from trainer.core.assembly.stored import StoredRun
from trainer.core.names import Parameter, narrow
from trainer.core.storage.weights import (
    HostWeights,
    check_alike,
    read_safetensors,
    write_safetensors,
)


def diff(
    a: str,
    b: str,
    scope: str | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
) -> dict[str, Any]:
    """The distances between two sets of weights, for each parameter and in all."""
    (first, known), (second, also_known) = _read(a, weights), _read(b, weights)
    check_alike(first, second, a, b)
    described = known or also_known or {name: {"names": [name]} for name in first}
    parameters = [
        Parameter(tuple(facts["names"]), first[name].shape, first[name].dtype)
        for name, facts in sorted(described.items())
    ]
    kept = [p.name for p in narrow(parameters, scope, exclude)[0]]
    # In float64: the cosine of two near checkpoints differs from 1 beyond float32's digits.
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        sums = {name: _sums(first[name], second[name]) for name in kept}
    rows = [{"name": name, **_distances([sums[name]])} for name in kept]
    return {"a": a, "b": b, **_distances(list(sums.values())), "parameters": rows}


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
    first = _read(sources[0], weights)[0]
    floats = {n: a for n, a in first.items() if jnp.issubdtype(a.dtype, jnp.floating)}
    total = optax.tree.scale(shares[0], optax.tree.cast(floats, np.float32))
    for source, share in zip(sources[1:], shares[1:], strict=True):
        other = _read(source, weights)[0]
        check_alike(first, other, sources[0], source)
        total = optax.tree.add_scale(
            total, share, optax.tree.cast({n: other[n] for n in floats}, np.float32)
        )
    write_safetensors(out, first | jax.device_get(optax.tree.cast_like(total, floats)))
    return {"out": out, "sources": list(sources), "shares": shares, "arrays": len(first)}


def _read(source: str, weights: str | None) -> tuple[HostWeights, dict[str, Any] | None]:
    """The weights of a file, a run or `RUN:TARGET`, and for a run its parameters' tied names."""
    path, colon, name = source.rpartition(":")
    if Path(source).exists() or not colon:
        path, name = source, ""
    if Path(path).is_file() or path.endswith(".safetensors"):
        return read_safetensors(Path(path)), None
    run = StoredRun.open(path)
    return run.weights(name or weights or "model")[1], run.facts["parameters"]


def _sums(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    x, y = jnp.asarray(a, jnp.float64), jnp.asarray(b, jnp.float64)
    change = optax.tree.sub(y, x)
    return {
        "l1": float(optax.tree.norm(change, 1)),
        "squares": float(optax.tree.norm(change, squared=True)),
        "largest": float(optax.tree.norm(change, "inf")) if x.size else 0.0,
        "ab": float(optax.tree.vdot(x, y)),
        "aa": float(optax.tree.vdot(x, x)),
        "bb": float(optax.tree.vdot(y, y)),
    }


def _distances(sums: list[dict[str, float]]) -> dict[str, float | None]:
    def total(key: str) -> float:
        return sum(part[key] for part in sums)

    lengths = math.sqrt(total("aa") * total("bb"))
    return {
        "l1": total("l1"),
        "l2": math.sqrt(total("squares")),
        "cosine": total("ab") / lengths if lengths else None,
        "max": max((part["largest"] for part in sums), default=0.0),
    }
